"""Real gloo processes on loopback. One launch runs many scenarios, under a time limit so that a hang fails."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from lightning_nanguard.cli import main
from tests import kit
from tests.helpers.journals import read_journal
from tests.kit import Net, line_of

FAULTS = {  # scenario: step, phase, cause, action
    "bad_input": (5, "input", "bad-input", "skip"),
    "bad_input_on_rank_0": (5, "input", "bad-input", "skip"),
    "bad_gradient": (5, "backward", "singular-gradient", "skip"),
    "bad_loss_with_scaler": (5, "forward", "domain-error", "skip"),
    "mid_accumulation": (4, "backward", "singular-gradient", "skip"),
    "damaged_weight": (9, "state", "corrupt-state", "rollback"),
    "damaged_before_validation": (7, "state", "corrupt-state", "rollback"),
    "exception": (4, "input", "bad-input", "skip"),
    "exception_on_the_first_step": (0, "input", "bad-input", "skip"),
    "exception_before_a_collective": (5, "input", "bad-input", "skip"),
    "exception_in_manual_optimization": (5, "input", "bad-input", "skip"),
    "gathering_loss": (5, "input", "bad-input", "skip"),
    "distributed.unusual.exception_on_a_step_with_a_collective": (5, "input", "bad-input", "skip"),
    "distributed.unusual.exception_before_a_collective_of_a_subgroup": (5, "input", "bad-input", "skip"),
    "distributed.unusual.exception_with_a_static_graph": (5, "input", "bad-input", "skip"),
}
OWN_STATE = {
    "distributed.unusual.state_split_by_hand:parameter": "rollback",
    "distributed.unusual.state_split_by_hand:element": "rollback",
    "distributed.unusual.hook_with_state:skip": "skip",
    "distributed.unusual.hook_with_state:rollback": "rollback",
}
HEALED = ["master-weights", "redraw", "lift-zeros", "lower-rate"]
VERDICTS = {  # level: steps, causes
    "recovered": (12, {"singular-gradient": 1}),
    "stopped": (6, {"bad-input": 1}),
    "masked": (24, {"domain-error": 12}),
    "not_finite": (12, {}),
}
OTHERS = [
    *(f"distributed.endings.{level}" for level in VERDICTS),
    *(f"distributed.healing.healed:{remedy}" for remedy in HEALED),
    "healthy",
    "flaky_device",
    "remedy",
    "stop_and_resume",
    "checkpoints",
    "stages",
    "finding_on_one_rank",
    "cost",
    "weights_of_one_rank",
    "overflow_on_one_rank",
    "failing_logger_on_rank_1",
    "distributed.lone_failures.in_a_remedy:propose",
    "distributed.lone_failures.in_a_remedy:attach",
    "distributed.lone_failures.in_nested_work",
    "distributed.lone_failures.in_the_optimizer",
    "distributed.unusual.collectives_in_a_replay",
    "distributed.unusual.broadcast_for_a_bad_input",
    *OWN_STATE,
]
PLANNED_FAILURE = "only rank 1 fails"


def launch(folder, strategy, ranks, scenarios, seconds=240):
    """As torchrun would. Returns the exit codes and the output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = os.environ | {"PYTHONPATH": str(kit.ROOT), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    env |= {"WORLD_SIZE": str(ranks), "NODE_RANK": "0"}
    command = [sys.executable, "-m", "tests.distributed", strategy, str(ranks), *scenarios]
    with open(folder / "output.txt", "w") as log:
        options = {"cwd": folder, "stdout": log, "stderr": log}
        processes = [subprocess.Popen(command, env=env | {"LOCAL_RANK": str(rank)}, **options) for rank in range(ranks)]
        deadline = time.monotonic() + seconds
        try:
            codes = [process.wait(max(0.1, deadline - time.monotonic())) for process in processes]
        finally:
            for process in processes:
                process.kill()
    return codes, (folder / "output.txt").read_text()


def our_warnings(output):
    """Of any rank. A contained failure is one, whatever failed."""
    return re.findall(r"\.py:\d+: (?:\w+: )?NaNGuard.*", output)  # Lightning may leave out the category


def results(tmp_path_factory, strategy, ranks, scenarios):
    folder = tmp_path_factory.mktemp(strategy)
    codes, output = launch(folder, strategy, ranks, scenarios)
    assert codes == [0] * ranks, output[-6000:]
    assert [warning for warning in our_warnings(output) if PLANNED_FAILURE not in warning] == []

    def of(scenario):
        files = [folder / f"{scenario}.{rank}.json" for rank in range(ranks)]
        assert all(file.exists() for file in files), output[-6000:]
        return [json.loads(file.read_text()) for file in files]

    of.folder = folder
    of.warnings = our_warnings(output)
    return of


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    return results(tmp_path_factory, "ddp", 2, [*FAULTS, *OTHERS])


def alike(by_rank):
    assert all(result == by_rank[0] for result in by_rank)
    assert by_rank[0].get("state") != "bad"
    return by_rank[0]


def check_fault(result, scenario, ranks):
    (incident,) = result["incidents"]
    assert tuple(incident[key] for key in ("step", "phase", "cause", "action")) == FAULTS[scenario]
    assert (incident["rank"], incident["host"]) == (
        0 if scenario.endswith("rank_0") else ranks - 1,
        socket.gethostname(),
    )
    # DDP's first step has buckets of its own, which changes the order of a sum over more than two ranks.
    assert result["equals_plain"] or (ranks > 2 and incident["step"] == 0 and result["state"] != "bad")
    assert not result["warnings"]
    assert incident["samples"] == ([3] if incident["phase"] != "state" else None)


def only_status(folder, capsys):
    """As `nanguard show` gives it. The tab reads it from the event file, of which rank 0's must be the only one."""
    assert len(list(folder.rglob("events.*"))) == 1
    assert main(["show", str(folder), "--json"]) == 0
    (status,) = json.loads(capsys.readouterr().out)["runs"]
    return status


@pytest.mark.xdist_group("ddp")
class TestDDP:
    @pytest.mark.parametrize("level", VERDICTS)
    def test_trouble_on_rank_1_gives_one_status_with_its_verdict(self, ddp, level, capsys):
        status = only_status(ddp.folder / f"distributed.endings.{level}", capsys)
        assert (status["level"], status["steps"], status["causes"]) == (level.replace("_", "-"), *VERDICTS[level])

    def test_a_healthy_run_is_untouched(self, ddp):
        result = alike(ddp("healthy"))
        assert result["equals_plain"] and not result["incidents"] and not result["warnings"]

    @pytest.mark.parametrize("scenario", FAULTS)
    def test_a_fault_on_one_rank_gives_one_decision_and_equal_weights(self, ddp, scenario):
        check_fault(alike(ddp(scenario)), scenario, 2)

    def test_a_replay_answers_the_steps_collectives(self, ddp):
        (incident,) = alike(ddp("distributed.unusual.collectives_in_a_replay"))["incidents"]
        assert (incident["cause"], incident["line"]) == ("domain-error", line_of(Net.loss, "sqrt"))

    def test_a_bad_input_sends_no_snapshot_between_the_ranks(self, ddp):
        assert max(ddp("distributed.unusual.broadcast_for_a_bad_input")) < 0.1

    def test_rank_1s_diagnosis_is_in_rank_0s_journal(self, ddp):
        (incident,) = read_journal(ddp.folder / "bad_gradient" / "nanguard" / "journal.jsonl")
        assert (incident.rank, incident.op, incident.line) == (1, "sqrt", line_of(Net.loss, "sqrt"))
        assert {path.name for path in Path(ddp.folder, incident.folder).iterdir()} == {
            "incident.json",
            "replay.pt",
            "report.txt",
        }

    def test_a_contained_failure_on_rank_1_is_seen(self, ddp):
        (warning,) = ddp.warnings
        assert PLANNED_FAILURE in warning

    def test_retries_do_not_hide_a_flaky_device(self, ddp):
        result = alike(ddp("flaky_device"))
        assert [(i["cause"], i["action"], i["rank"]) for i in result["incidents"]] == [
            ("not-reproduced", "repair", 1)
        ] * 3
        assert result["equals_plain"] and result["warnings"] == [
            ["suspect-device", f"rank 1 on {socket.gethostname()}"]
        ]

    def test_a_remedy_acts_on_all_ranks(self, ddp):
        assert [incident["action"] for incident in alike(ddp("remedy"))["incidents"]] == ["skip", "repair"]

    @pytest.mark.parametrize("remedy", HEALED)
    def test_ranks_agree_on_a_remedy_that_needs_a_trial_and_keep_equal_weights(self, ddp, remedy):
        assert alike(ddp(f"distributed.healing.healed:{remedy}"))["remedies"] == [remedy]

    def test_all_ranks_stop_together_and_resume(self, ddp):
        assert alike(ddp("stop_and_resume")) == {"stopped": 14, "steps": 30, "finite": True}

    def test_no_checkpoint_is_poisoned(self, ddp):
        assert alike(ddp("checkpoints")) == {"files": 13, "finite": True}

    def test_start_stage_wraps_again_and_an_old_wrapper_is_a_warning(self, ddp):
        result = alike(ddp("stages"))
        assert [incident["action"] for incident in result["incidents"]] == ["rollback"]
        assert result["warnings"][0] == [] and "stale-ddp-wrapper" in result["warnings"][1]

    def test_a_finding_of_one_rank_reaches_all(self, ddp):
        assert alike(ddp("finding_on_one_rank")) == {"warnings": ["low-headroom"]}

    def test_one_collective_per_update_and_one_copy_of_a_snapshot_between_the_ranks(self, ddp):
        for result in ddp("cost"):
            assert result["extra_collectives"] == result["updates"] + 2 * result["snapshots"]
            assert 0.4 < result["share_held"] < 0.6

    @pytest.mark.parametrize("scenario", OWN_STATE)
    def test_state_that_differs_between_ranks_is_restored_exactly(self, ddp, scenario):
        for result in ddp(scenario):
            assert [incident["action"] for incident in result["incidents"]] == [OWN_STATE[scenario]]
            assert result["equals_plain"]

    def test_parameters_that_ddp_ignores_stay_each_ranks_own(self, ddp):
        for scenario, actions in (("weights_of_one_rank", ["rollback"]), ("overflow_on_one_rank", [])):
            first, second = ddp(scenario)
            assert first["equals_plain"] and second["equals_plain"] and first["state"] != second["state"]
            assert [incident["action"] for incident in first["incidents"]] == actions

    def test_work_with_collectives_that_fails_on_one_rank_is_given_up_by_all(self, ddp):
        result = alike(ddp("distributed.lone_failures.in_a_remedy:propose"))
        assert (result["remedies"], result["warned"]) == ([], ["NaNGuard: choosing a remedy"])
        assert ddp("distributed.lone_failures.in_nested_work") == [[[0, 1], [0, 1]]] * 2

    def test_a_remedy_that_one_rank_cannot_apply_is_in_force_on_none(self, ddp):
        first, second = ddp("distributed.lone_failures.in_a_remedy:attach")
        assert second["warned"] == ["NaNGuard: applying a remedy"]
        assert (first["remedies"], first["state"]) == (second["remedies"], second["state"])
        assert "neutralise-gradient" not in first["remedies"]

    def test_an_exception_in_the_optimizer_of_one_rank_is_rolled_back_by_all(self, ddp):
        assert alike(ddp("distributed.lone_failures.in_the_optimizer"))["incidents"] == [[6, "optimizer", "rollback"]]


def test_an_exception_between_the_models_collectives_ends_the_job_with_its_report(tmp_path):
    codes, output = launch(tmp_path, "ddp", 2, ["exception_between_collectives"], seconds=55)  # the group waits for 60
    assert 0 not in codes
    assert [part for part in ("NaNGuardError", "rank 1 on", "bad-input") if part not in output] == []


@pytest.mark.long
def test_a_crash_of_rank_1_alone_is_a_crash_of_the_run(tmp_path, capsys):
    codes, _ = launch(tmp_path, "ddp", 2, ["distributed.endings.crashed"])
    assert 0 not in codes
    status = only_status(tmp_path, capsys)
    assert (status["level"], status["causes"]) == ("crashed", {})


@pytest.mark.long
def test_the_parent_of_ddp_spawn_gets_the_incidents(tmp_path):
    done = kit.python("-m", "tests.distributed", "spawn", 2, MASTER_ADDR="127.0.0.1", TMPDIR=str(tmp_path))
    result = json.loads(done.stdout.splitlines()[-1])
    assert [(i["step"], i["cause"], i["rank"]) for i in result["incidents"]] == [
        (5, "bad-input", rank) for rank in (0, 1)
    ]
    assert result["finite"]
    assert our_warnings(done.stderr) == []
    assert not list(tmp_path.glob("nanguard-*"))


@pytest.mark.long
def test_four_ranks(tmp_path_factory):
    of = results(tmp_path_factory, "ddp", 4, list(FAULTS))
    for scenario in FAULTS:
        check_fault(alike(of(scenario)), scenario, 4)
