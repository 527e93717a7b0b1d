"""One whole report for each cause, from the manual's failing code, against a text that has been read and approved.

After a change of wording, run this with UPDATE_REPORTS=1 and read the difference in tests/reports/.
"""

import contextlib
import os
import re

import lightning as L
import pytest

from lightning_nanguard import DivergenceMonitor, NaNGuard, NaNGuardError
from lightning_nanguard.reporting import text
from tests import kit
from tests.integration.test_docs import CAUSES, PAGES, blocks, run, sections


def without_figures(report):
    """Rounding, versions and line numbers differ between machines and edits, and move the line breaks with them."""
    report = re.sub(r"Device .*", "Device", report)
    report = re.sub(r"  # type: .*", "", report)  # in a line of torch's
    return re.sub(r"-?\d[\d.,]*(e[+-]\d+)?", "#", report).split()


def check(cause, incident):
    approved = kit.ROOT / "tests" / "reports" / f"{cause}.txt"
    report = text.report(incident).replace(os.getcwd() + os.sep, "") + "\n"
    if os.environ.get("UPDATE_REPORTS"):
        approved.write_text(report)
    assert incident.cause == cause
    assert without_figures(report) == without_figures(approved.read_text())


@pytest.mark.parametrize("cause", sorted(CAUSES - {"loss-spike"}))
def test_the_report_of_a_cause(cause, tmp_path):
    code = blocks(sections("causes.md", "###")[cause], "python")
    snippet = run(blocks(PAGES["causes.md"], "python")[0] + "".join(code), tmp_path)
    L.seed_everything(0)
    model = snippet.Failing() if code else snippet.Base()
    if cause == "unknown":
        model.loss = lambda out, x: out / x
    guard = NaNGuard(diagnosis_seconds=1e-9) if cause == "unknown" else NaNGuard()
    with contextlib.suppress(NaNGuardError):
        kit.trainer(guard, limit_train_batches=30 if cause == "divergence" else 10, **model.trainer_options).fit(model)
    check(cause, guard.incidents[0])


def test_the_report_of_a_loss_spike():
    batches = kit.data(24)
    batches[20]["y"] += 100
    kit.fit(kit.Net(), batches, guard := NaNGuard(), DivergenceMonitor(on_spike="skip"))
    check("loss-spike", guard.incidents[0])
