"""Locating and recovering on the fault cases of tests/cases/, beside anomaly mode."""

import contextlib
import io
import logging
import re
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch

from lightning_nanguard import NaNGuard, NaNGuardError
from tests import scoring


def anomaly_mode(case, path):
    """Whether it raised, and the innermost line of the case that its forward traceback names."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = scoring.run(case, detect_anomaly=True)
    text = next((str(warning.message) for warning in caught if "Error detected in" in str(warning.message)), "")
    lines = re.findall(rf'{re.escape(path.name)}", line (\d+)', text)
    return "returned nan values" in str(run.error), int(lines[-1]) if lines else None


def judge(path):
    case, guard = scoring.load(path), NaNGuard()
    expect, lines = case.EXPECT, scoring.origin_lines(path)
    if expect["kind"] != "fault" or not scoring.can_fail(path):
        return
    cured, guarded = scoring.run(case, fixed=True), scoring.run(case, guard)
    first, (raised, line) = guard.incidents[0], anomaly_mode(case, path)
    yield "fault detected", abs(first.step - expect["step"]) <= scoring.STEP_TOLERANCE, raised
    if lines:
        yield "right line", Path(first.file or "").name == path.name and first.line in lines, line in lines
    yield "right cause", first.cause in expect["causes"], None
    finished = scoring.finished(case, guarded, cured)
    if expect["outcome"] != "persistent":
        yield "passing fault: the run finishes and learns", finished, None
    else:
        yield "persistent fault: finishes, or stops safely", finished or isinstance(guarded.error, NaNGuardError), None
        healed = scoring.finished(case, scoring.run(case, NaNGuard(heal="all")), cured)
        yield 'persistent fault, `heal="all"`: finishes and learns', healed, None


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rows = defaultdict(list)
    for path in scoring.CASES:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            for title, *marks in judge(path):
                rows[title].append(marks)
    print("These are the model-labelled cases that the rules were developed on.\n")
    print("| | `NaNGuard` | `detect_anomaly` |\n|---|---|---|")
    for title, marks in rows.items():
        cells = ["-" if None in column else f"{sum(column)} of {len(column)}" for column in zip(*marks)]
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
