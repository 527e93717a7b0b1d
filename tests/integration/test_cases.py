"""Every training program in tests/cases/ gets what its EXPECT says."""

from pathlib import Path

import pytest
import torch

from lightning_nanguard import NaNGuard, NaNGuardError, replay
from lightning_nanguard.core import batches
from tests import kit, scoring
from tests.helpers.incidents import FirstOnly, Seen

NO_HONEST_REMEDY = {
    "damaged_pretrained_embedding_row": "the weights are damaged from the start",
    "correlation_matrix_logdet_negative": "the loss is undefined for the matrix that the model learns",
    "gumbel_temperature_annealed_to_zero": "only the user can choose a temperature",
    "sac_correction_uses_scaled_action": "the formula is wrong",
    "actnorm_constant_channel": "an epsilon would give the constant channel a huge scale",
    "whitening_inverts_masked_eigenvalues": "an epsilon would make the inputs huge",
}
FINITE_BUT_POOR = {
    "gan_gradient_penalty_fp16": "in float32 too, its generator saturates",
    "gp_noise_floor_too_low": "it trains in float64, and its quality is measured in float32",
    "swav_projection_not_normalised": "in float64, the scores go on growing",
}
SLOW = {
    "assay_nanmean_after_square",
    "bf16_sigmoid_clamp_is_noop",
    "gamma_augmentation_after_standardising",
    "gan_batchnorm_poisoned_fp16",
    "gan_gradient_penalty_fp16",
    "heading_acos_perfect_match",
    "packed_bilstm_std_pooling",
    "recurrent_long_clip_fp16",
    "second_optimizer_bypasses_scaler",
    "spiking_surrogate_backward_overflow",
    "srgb_where_reentrant_checkpoint",
}
REPLAYED_BY_DEFAULT = {
    "clip_norm_meets_one_inf",
    "gp_noise_floor_too_low",
    "linear_decay_runs_below_zero",
    "numpy_min_max_of_background_crop",
    "policy_inf_observation_valueerror",
    "siamese_duplicate_pair_sqrt",
    "staged_frozen_stale_grad",
    "vae_logvar_exp_overflow",
}
# An incident's folder holds neither the earlier weights nor the schedule.
CAUSE_LIES_IN_EARLIER_UPDATES = {"resume_from_half_second_moments", "linear_decay_runs_below_zero"}


def cases(*kinds):
    chosen = [path for path in scoring.CASES if any(f'"kind": "{kind}"' in path.read_text() for kind in kinds)]
    return [pytest.param(path, id=path.stem, marks=marks(path)) for path in chosen]


def is_quick(case):
    return not case.id.startswith("hf_") and scoring.can_fail(case.values[0])


def has_advice(path):
    return '"advice":' in path.read_text()


def if_it_can_fail(path):
    return pytest.mark.skipif(not scoring.can_fail(path), reason="this torch does not have the fault")


def marks(path):
    absent = if_it_can_fail(path)
    if has_advice(path) or path.stem in SLOW:  # by default, only its first report is looked at
        return [absent, pytest.mark.long]
    return [absent, pytest.mark.pretrained, pytest.mark.long] if path.stem.startswith("hf_") else [absent]


def check_diagnosis(path, expect, first):
    assert abs(first.step - expect["step"]) <= scoring.STEP_TOLERANCE
    assert first.phase == expect["phase"]
    assert first.cause in expect["causes"]
    assert first.explanation and first.advice and first.done
    if lines := scoring.origin_lines(path):
        assert (Path(first.file).name, first.line in lines) == (path.name, True)
    if "place" in expect:
        assert scoring.same_place(first.place, expect["place"])
    if "trigger" in expect:
        assert first.trigger == expect["trigger"]
    assert expect.get("advice", "") in first.advice


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=if_it_can_fail(path))
        for path in scoring.CASES
        if has_advice(path) or path.stem in SLOW
    ],
)
def test_the_first_report_leads_to_the_cure(path):
    case, guard = scoring.load(path), FirstOnly()
    assert isinstance(scoring.run(case, guard).error, Seen)
    check_diagnosis(path, case.EXPECT, guard.incidents[0])


@pytest.mark.parametrize("path", cases("fault"))
def test_fault(path):
    case, guard = scoring.load(path), NaNGuard()
    expect, cured, guarded = case.EXPECT, scoring.run(case, fixed=True), scoring.run(case, guard)
    assert cured.error is None

    check_diagnosis(path, expect, guard.incidents[0])
    assert set(expect.get("findings", ())) <= set(kit.codes(guard))

    if expect["outcome"] != "persistent":
        assert scoring.finished(case, guarded, cured)
        return
    if not scoring.finished(case, guarded, cured):
        assert isinstance(guarded.error, NaNGuardError)
        broken = scoring.non_finite(case.build()[0])
        assert scoring.non_finite(guarded.module) <= broken
        assert broken or kit.all_finite(torch.load("nanguard/last-good.ckpt", weights_only=True)["state_dict"])
        assert ('heal="all"' in str(guarded.error)) == (path.stem not in NO_HONEST_REMEDY)
    healed = scoring.run(case, NaNGuard(heal="all"))
    if path.stem in NO_HONEST_REMEDY:
        assert isinstance(healed.error, NaNGuardError)
    elif path.stem in FINITE_BUT_POOR:
        assert healed.error is None
        assert not scoring.non_finite(healed.module)
    else:
        assert scoring.finished(case, healed, cured)


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(case.values[0], id=case.id, marks=[] if case.id in REPLAYED_BY_DEFAULT else [pytest.mark.long])
        for case in cases("fault")
        if is_quick(case)
    ],
)
def test_diagnosis_leaves_no_trace_and_its_folder_reproduces_it(path):
    """Where faults are only reported, nothing but the replays tells the two runs apart."""
    case, guard = scoring.load(path), FirstOnly(on_nan="report")
    diagnosed, blind = scoring.run(case, guard), scoring.run(case, FirstOnly(on_nan="report", diagnosis_seconds=0))
    states = [kit.state(run.trainer) | {"rng": run.rng} for run in (diagnosed, blind)]
    torch.testing.assert_close(*map(batches.tensors_in, states), rtol=0, atol=0, equal_nan=True)

    first, fresh = guard.incidents[0], case.build()[0]
    if len(list(diagnosed.module.parameters())) > len(list(fresh.parameters())):
        fresh = diagnosed.module  # which has grown
    again = replay(first.folder, fresh)
    if path.stem in CAUSE_LIES_IN_EARLIER_UPDATES:
        assert again.step == first.step
        assert again.verdict in ("still fails", "cannot tell")
        return
    assert (again.step, again.phase, again.cause) == (first.step, first.phase, first.cause)
    if first.phase in ("forward", "backward"):
        assert (again.op, again.line, again.place) == (first.op, first.line, first.place)
    if first.phase == "input":  # a folder holds the batch, and not the pipeline that made it
        assert again.place == first.place


@pytest.mark.parametrize("path", cases("healthy", "finding"))
def test_untroubled(path):
    case, guard = scoring.load(path), NaNGuard(heal="all")
    plain, guarded = scoring.run(case), scoring.run(case, guard)
    expected = set(case.EXPECT.get("findings", ()))

    assert (plain.error, guarded.error) == (None, None)
    assert not guard.incidents
    assert set(kit.codes(guard, "warning")) <= expected | set(case.EXPECT.get("allowed", ()))
    assert expected <= set(kit.codes(guard))
    if expected and "place" in case.EXPECT:
        assert any(scoring.same_place(f.place, case.EXPECT["place"]) for f in guard.findings if f.code in expected)
    kit.assert_same(kit.state(guarded.trainer), kit.state(plain.trainer))
    assert torch.equal(guarded.rng, plain.rng)
