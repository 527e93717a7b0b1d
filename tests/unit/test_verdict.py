"""The verdict on a status, and the status as JSON."""

import json
import os
from dataclasses import replace

import pytest

from lightning_nanguard.core.enums import RunStatus
from lightning_nanguard.core.sound_drops import SoundDrops
from lightning_nanguard.core.status import (
    Heartbeat,
    NonFinite,
    RemedyText,
    Runaway,
    Status,
    Stop,
    standing_regression,
)
from lightning_nanguard.core.tally import Tally
from lightning_nanguard.core.verdict import Level, judge
from lightning_nanguard.formats import status_json
from lightning_nanguard.records import Finding, FormatError, Incident
from lightning_nanguard.utils.processes import this_machine

NOW = 1.7e9
RUNNING = Status(state=RunStatus.RUNNING, steps=9, heartbeat=Heartbeat(NOW, patience=300))
TROUBLES = [
    {"causes": {"overflow": 1}},
    {"warnings": ("stalled",)},
    {"is_guarded": False},
    {"runaway": Runaway(5, 1.0, 1e9)},
    {"non_finite": NonFinite(5, 1)},
    {"regressed_at": 5},
    {"error": "KeyError"},
    {"unhandled": 1},
    {"masked": SoundDrops("domain-error", 5, 20, samples=30, batches=10)},
    *({"state": state} for state in (None, RunStatus.RUNNING, RunStatus.STOPPED, RunStatus.INTERRUPTED)),
]


@pytest.mark.parametrize("trouble", TROUBLES, ids=str)
def test_only_a_guarded_run_that_has_finished_without_trouble_is_healthy(trouble):
    finished = replace(RUNNING, state=RunStatus.FINISHED)
    assert judge(finished, NOW + 1e6).level is Level.HEALTHY
    assert judge(replace(finished, **trouble), NOW).level is not Level.HEALTHY


@pytest.mark.parametrize(("later", "level"), [(-1000, Level.RUNNING), (299, Level.RUNNING), (301, Level.SILENT)])
def test_a_run_on_another_machine_is_silent_once_it_is_overdue(later, level):
    elsewhere = replace(RUNNING, heartbeat=Heartbeat(NOW, 300, "another machine", pid=2**22 + 1))
    assert judge(elsewhere, NOW + later).level is level


def test_a_process_that_is_there_and_overdue_may_hang():
    here = replace(RUNNING, heartbeat=Heartbeat(NOW, 300, this_machine(), os.getpid()))
    assert judge(here, NOW + 1).level is Level.RUNNING
    assert judge(here, NOW + 301).reason.endswith("it was killed, or it hangs")


def test_a_crash_is_told_beside_something_worse():
    crashed = replace(RUNNING, state=RunStatus.INTERRUPTED, error="OverflowError", runaway=Runaway(5, 1.0, 1e9))
    expected = "Diverged: the loss has grown from 1 to 1e+09, since step 5. Crashed: OverflowError"
    assert str(judge(crashed, NOW)) == expected


@pytest.mark.parametrize(("rollback", "onset"), [((90, 130), None), ((110, 130), 100), ((10, 20), 100)])
def test_a_regression_stands_unless_a_rollback_went_back_behind_it(rollback, onset):
    warning = Finding(code="regression", severity="warning", step=100, place=None, message="")
    incident = Incident(restored_step=rollback[0], step=rollback[1], epoch=0, symptom="loss", phase="forward")
    assert standing_regression([warning], [incident]) == onset


@pytest.mark.parametrize(
    ("steps", "stretch"),
    [
        (range(9), None),
        (range(0, 50_000, 200), None),
        (range(0, 1000, 100), (0, 900, 10)),
        ([3, *range(9000, 9010), 20_000], (9000, 20_000, 11)),
    ],
    ids=["few", "rare", "frequent", "frequent from late on"],
)
def test_only_frequent_drops_of_sound_samples_mask_a_fault(steps, stretch):
    tally = Tally()
    for step in steps:
        tally.add_sound_drops(SoundDrops("domain-error", step, step, samples=2))
    masked = tally.masked
    assert (masked and (masked.first_step, masked.last_step, masked.batches)) == stretch


def test_a_status_survives_json_and_keys_of_later_releases():
    status = replace(RUNNING, **{key: value for trouble in TROUBLES for key, value in trouble.items()})
    remedy = RemedyText("name", "change", "fix")
    status = replace(status, remedies=(remedy,), stop=Stop("reason", "last-good.ckpt", "all", remedy))
    text = json.dumps({"version": 1, "novelty": [], **status_json.encode(status)})
    assert status_json.parse(text.encode(), "file") == status


@pytest.mark.parametrize(
    "text",
    [b"", b"[]", b"[" * 100_000, b'{"version": 1, "steps": "9"}', b'{"version": 1, "runaway": {"onset": 1}}'],
    ids=lambda text: repr(text)[:40],
)
def test_a_damaged_status_is_refused_by_name(text):
    with pytest.raises(FormatError, match="the file"):
        status_json.parse(text, "the file")
