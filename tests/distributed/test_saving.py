"""`last-good.ckpt` of sharded runs, `nanguard check` on their shards, and a requeue of several ranks."""

import pytest
import torch

from tests.distributed.test_distributed import results
from tests.distributed.test_sharded import skip_unless_it_runs

pytestmark = pytest.mark.long

PLACES = ["local", "async", "remote-file", "remote-folder"]


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot run FSDP2 on the CPU")
def test_sharded_checkpoints_are_replaced_anywhere_and_checked(tmp_path_factory):
    scenarios = [f"distributed.saving.stopped_twice:{where}" for where in PLACES]
    of = results(tmp_path_factory, "fsdp2", 2, [*scenarios, "distributed.saving.damaged_shard"])
    assert [of(scenario)[0] for scenario in scenarios] == ["good (global step 6)"] * len(PLACES)
    assert of("distributed.saving.damaged_shard")[0].startswith("BAD: body.0.weight")
    assert not list(of.folder.glob("bucket*")) and not list(of.folder.rglob("last-good.ckpt.*"))


@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp1-flat", "fsdp2"])
def test_checkpoints_that_the_user_saves_are_good_and_change_nothing(tmp_path_factory, strategy):
    skip_unless_it_runs(strategy)
    scenario = "distributed.saving.saved_by_hand"
    for result in results(tmp_path_factory, strategy, 2, [scenario])(scenario):
        assert [(each["step"], each["action"]) for each in result["incidents"]] == [(5, "skip"), (9, "rollback")]
        assert result["equals_plain"] and not result["warnings"]
        assert (result["verdicts"], result["resumed"]) == (["good"], [True, 2])


def test_fsdp_under_manual_optimization_leaves_its_last_good_state(tmp_path_factory):
    scenario = "distributed.saving.stopped_under_manual_optimization"
    assert results(tmp_path_factory, "fsdp1", 2, [scenario])(scenario) == [True, True]


def test_ranks_that_get_the_requeue_signal_at_different_moments_save_once_and_together(tmp_path_factory):
    scenarios = ["distributed.saving.requeue:0", "distributed.saving.requeue:2"]
    of = results(tmp_path_factory, "ddp", 2, scenarios)
    assert [of(scenario) for scenario in scenarios] == [[[[6, True, 1]], []]] * 2
