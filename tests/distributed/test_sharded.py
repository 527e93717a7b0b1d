"""FSDP and FSDP2 on two gloo ranks: the recovery, and the same reports as under DDP."""

import pytest
import torch

from tests.distributed.test_distributed import alike, results
from tests.kit import Net, line_of

FAULTS = {  # scenario: step, phase, cause, action
    "bad_input": (5, "input", "bad-input", "skip"),
    "bad_first_batch": (0, "input", "bad-input", "skip"),
    "bad_gradient": (5, "backward", "singular-gradient", "skip"),
    "damaged_weight": (9, "state", "corrupt-state", "rollback"),
    "damaged_before_validation": (7, "state", "corrupt-state", "rollback"),
    "damaged_after_validation": (8, "state", "corrupt-state", "rollback"),
}
DROPS = "distributed.dirty.drops:gradient"
TENSOR_PARALLEL = "distributed.unusual.tensor_parallel"
QUICK_CASES = ["siamese_duplicate_pair_sqrt"]
CASES = [
    *QUICK_CASES,
    "advantage_std_of_one_manual_accumulation",
    "assay_nanmean_after_square",
    "attention_scores_overflow_half",
    "ctc_repeats_need_more_frames",
    "detector_zero_width_box_log",
    "packed_bilstm_std_pooling",
    "phase_loss_atan2_fading_tail",
    "pointcloud_checkpointed_edge_length",
    "propensity_weight_inf_in_dataclass",
    "raster_nodata_nested_dict",
    "recommender_empty_history_attention",
    "sft_truncated_answer_accumulation",
    "silent_clip_standardisation",
    "tagger_all_targets_ignored",
    "vae_logvar_exp_overflow",
]

pytestmark = pytest.mark.xdist_group("sharded")


def case(name, strategy):
    """The replay has room for only a few layers at a time."""
    return f"distributed.cases.first_incident:{name}:{strategy}:2:0"


def skip_unless_it_runs(strategy):
    if strategy == "fsdp2" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on the CPU")


@pytest.fixture(scope="module", params=[pytest.param("fsdp1", marks=pytest.mark.long), "fsdp2"])
def sharded(request, tmp_path_factory):
    strategy = request.param
    skip_unless_it_runs(strategy)
    cases = [case(name, each) for name in QUICK_CASES for each in ("ddp", strategy)]
    others = ["healthy", DROPS, "remedy", "stop_and_resume", *([TENSOR_PARALLEL] if strategy == "fsdp2" else [])]
    of = results(tmp_path_factory, strategy, 2, [*FAULTS, *others, *cases])
    of.strategy = strategy
    return of


def test_a_healthy_run_is_untouched(sharded):
    assert all(r["equals_plain"] and not r["incidents"] and not r["warnings"] for r in sharded("healthy"))


@pytest.mark.parametrize("scenario", FAULTS)
def test_local_shards_are_restored(sharded, scenario):
    by_rank = sharded(scenario)
    (incident,) = alike([{"incidents": result["incidents"]} for result in by_rank])["incidents"]
    assert tuple(incident[key] for key in ("step", "phase", "cause", "action")) == FAULTS[scenario]
    assert incident["place"] and incident["rank"] == 1
    assert incident["samples"] == ([3] if incident["phase"] != "state" else None)
    assert scenario != "bad_gradient" or incident["line"] == line_of(Net.loss, "sqrt")
    assert all(result["equals_plain"] for result in by_rank)


def test_each_rank_drops_its_own_samples(sharded):
    for result in sharded(DROPS):
        assert result["samples"] == [["train", index] for index in (9, 26, 27, 45)]
        assert result["equals_plain"]


def test_a_remedy_acts_on_all_ranks(sharded):
    for result in sharded("remedy"):
        assert [incident["action"] for incident in result["incidents"]] == ["skip", "repair"]
        assert result["state"] != "bad"


def test_tensor_parallelism_skips_and_rolls_back(sharded):
    if sharded.strategy != "fsdp2":
        pytest.skip("only ModelParallelStrategy has it")
    for result in sharded(TENSOR_PARALLEL):
        assert [(each["step"], each["action"]) for each in result["incidents"]] == [(2, "skip"), (9, "rollback")]
        assert result["equals_plain"]
    first = sharded(TENSOR_PARALLEL)[0]  # a gradient that both ranks hold counts once
    assert first["logged_norms"] == [pytest.approx(first["true_norm"], rel=1e-5)]


def test_stop_and_resume(sharded):
    assert alike(sharded("stop_and_resume")) == {"stopped": 14, "steps": 30, "finite": True}


def check_case(of, name, strategy):
    expected = alike(of(case(name, "ddp")))
    assert expected["rank"] == 1 and expected["cause"] != "unknown"
    assert alike(of(case(name, strategy))) == expected, name


@pytest.mark.parametrize("name", QUICK_CASES)
def test_the_report_is_that_of_ddp(sharded, name):
    check_case(sharded, name, sharded.strategy)


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp1-flat", "fsdp2"])
def test_the_reports_of_many_programs_are_those_of_ddp(tmp_path_factory, strategy):
    skip_unless_it_runs(strategy)
    of = results(tmp_path_factory, strategy, 2, [case(name, each) for name in CASES for each in ("ddp", strategy)])
    for name in CASES:
        check_case(of, name, strategy)
