"""An exception inside `optimizer.step` is judged by what provoked it, like any other."""

import pytest
import torch
from torch import nn

from lightning_nanguard import NaNGuard, NaNGuardError, replay
from tests import kit
from tests.kit import Net, line_of

BAD_STEP = 6


class Whitening(torch.optim.Optimizer):
    """`decompose(state, gradient)` stands for a preconditioner, as Shampoo's or Muon's."""

    def __init__(self, parameters, decompose, before_closure=False):
        super().__init__(parameters, {"lr": 0.05})
        self.decompose, self.before_closure = decompose, before_closure

    def step(self, closure=None):
        if self.before_closure:
            for state in self.state.values():
                torch.linalg.svd(state["moment"])
        loss = closure() if closure else None
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                weight.sub_(self.param_groups[0]["lr"] * weight.grad.clamp(-1, 1))
                if weight.ndim == 2:
                    self.decompose(self.state[weight], weight.grad)
        return loss


def accumulate(state, gradient):
    state["moment"] = state.get("moment", 0) + (1e10 * gradient).square()


def overflowing_state(state, gradient):
    accumulate(state, gradient)
    if not state["moment"].isfinite().all():
        raise Exception("no")


def normalised(state, gradient):
    torch.linalg.svd(gradient / gradient.norm())


def factorised(state, gradient):
    torch.linalg.cholesky(gradient.square().sum().view(1, 1))


class Weighted(Net):
    """A batch's `weight` multiplies its gradients."""

    def __init__(self, decompose, **options):
        super().__init__(lambda parameters: Whitening(parameters, decompose, **options), norm=False)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss.detach() + (loss - loss.detach()) * batch["weight"]


class Manual(Weighted):
    def __init__(self, decompose):
        super().__init__(decompose)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


MODELS = [Weighted, pytest.param(Manual, marks=pytest.mark.long)]


def batches(weight, bad=(BAD_STEP,), count=12):
    return [batch | {"weight": torch.tensor(weight if i in bad else 1.0)} for i, batch in enumerate(kit.data(count))]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("decompose", "weight", "line"),
    [
        (overflowing_state, 1e12, line_of(accumulate, "square")),
        (normalised, 0.0, line_of(normalised, "svd")),
        (factorised, 0.0, line_of(factorised, "cholesky")),
    ],
)
def test_the_half_done_update_is_rolled_back_and_its_line_named(model, decompose, weight, line):
    guarded = kit.fit(model(decompose), batches(weight), guard := NaNGuard())

    (incident,) = guard.incidents
    assert (incident.step, incident.symptom, incident.phase) == (BAD_STEP, "exception", "optimizer")
    assert (incident.cause, incident.action, incident.line) == ("optimizer-state", "rollback", line)
    lost = range(incident.restored_step, BAD_STEP + 2)
    kit.assert_same(kit.state(guarded), kit.state(kit.fit(model(decompose), kit.without(batches(weight), *lost))))
    assert replay(incident.folder, model(decompose)).line == line


def test_so_is_one_whose_damage_makes_the_next_update_raise_before_its_closure():
    guarded = kit.fit(Weighted(accumulate, before_closure=True), batches(1e12), guard := NaNGuard())
    assert [(i.symptom, i.cause, i.action) for i in guard.incidents] == [("exception", "optimizer-state", "rollback")]
    assert kit.all_finite(kit.state(guarded))


@pytest.mark.long
def test_one_that_keeps_coming_stops_the_run_in_a_good_state():
    with pytest.raises(NaNGuardError, match=r"last-good\.ckpt"):
        kit.fit(Weighted(normalised), batches(0.0, range(BAD_STEP, 40), 40), NaNGuard())


@pytest.mark.parametrize("model", MODELS)
def test_one_that_the_values_did_not_provoke_passes_untouched(model):
    def complain(state, gradient):
        state["count"] = state.get("count", 0) + 1
        if state["count"] == BAD_STEP:
            raise ValueError("the gradient is NaN")

    with pytest.raises(ValueError, match="the gradient is NaN"):
        kit.fit(model(complain), batches(1.0), guard := NaNGuard())
    assert not guard.incidents


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("weight", "phase"), [(0.0, "optimizer"), (kit.NAN, "input")])
def test_with_on_nan_report_it_is_reported_once_and_raised(model, weight, phase):
    with pytest.raises(torch.linalg.LinAlgError):
        kit.fit(model(normalised), batches(weight), guard := NaNGuard(on_nan="report"))
    assert kit.brief(guard) == [(BAD_STEP, phase, "report")]


def test_so_is_the_fault_behind_a_hook_that_raises():
    class Clipping(Net):
        def configure_gradient_clipping(self, *_, **__):
            nn.utils.clip_grad_norm_(self.parameters(), 1.0, error_if_nonfinite=True)

    with pytest.raises(RuntimeError, match="non-finite"):
        kit.fit(Clipping(), kit.data(6, {3: "gradient"}), guard := NaNGuard(on_nan="report"))
    assert [(i.step, i.cause, i.action) for i in guard.incidents] == [(3, "singular-gradient", "report")]


def test_the_users_own_optimizer_step_may_refuse_a_bad_update():
    class Careful(Weighted):
        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            assert kit.all_finite(dict(self.optimizers().state))

    guarded = kit.fit(Careful(accumulate), batches(1e12), guard := NaNGuard())
    assert [(i.step, i.symptom, i.action) for i in guard.incidents] == [(BAD_STEP, "exception", "rollback")]
    assert kit.all_finite(kit.state(guarded))
