"""The repair rung, on real failures. test_remedies.py has the remedies that no example here needs."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from lightning_nanguard import NaNGuard, NaNGuardError
from lightning_nanguard.recovery.remedies import REMEDIES
from tests import kit, scoring
from tests.helpers.models import Custom, glitch
from tests.kit import At, Net, data, fit


def case(name):
    return scoring.load(kit.ROOT / "tests" / "cases" / f"{name}.py")


def remedies(guard):
    return [incident.remedy for incident in guard.incidents if incident.remedy]


EXAMPLES = {
    "clear-stale-gradients": "staged_frozen_stale_grad",
    "variance-floor": "rmsprop_centered_underflow",
    "cap-loss-scale": "second_optimizer_bypasses_scaler",
    "float32-module": "bf16_sigmoid_clamp_is_noop",
    "master-weights": "unfrozen_group_default_eps_half",
    "line-search": "lbfgs_overshoot_no_line_search",
    "lower-rate": "warmup_peak_lr_divergence",
    "hold-rate": "poly_schedule_nan_rate",
    "neutralise-gradient": "spiking_surrogate_backward_overflow",
    "shield-from-validation": "ema_cast_to_half_for_validation",
}


@pytest.mark.parametrize(
    "remedy", [remedy for remedy in REMEDIES if remedy.name in EXAMPLES], ids=lambda remedy: remedy.name
)
def test_a_remedy_comes_at_its_level_is_reported_and_leaves_with_the_fit(remedy, console):
    example = case(EXAMPLES[remedy.name])
    unhealed = scoring.run(example, below := NaNGuard(heal="none" if remedy.level.argument == "safe" else "safe"))
    assert isinstance(unhealed.error, NaNGuardError | None), unhealed.error
    assert below.incidents
    assert remedy.name not in remedies(below)
    run = scoring.run(example, guard := NaNGuard(heal=remedy.level.argument))
    assert run.error is None
    assert set(remedies(guard)) == {remedy.name}
    assert remedy.fix in " ".join(console()[-1].split())
    plain = scoring.run(example, fixed=True)
    assert plain.error is None
    assert run.module.state_dict().keys() == plain.module.state_dict().keys()
    assert not [
        key
        for module in run.module.modules()
        for key in ("forward", "backward", "training_step")
        if key in vars(module)
    ]
    assert all(
        group.get("line_search_fn") is None for optimizer in run.trainer.optimizers for group in optimizer.param_groups
    )


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 3}, {"precision": "16-mixed"}])
def test_a_retry_equals_a_run_without_the_glitch(options):
    class Model(Custom):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
            ]

    def run(at, *callbacks):
        fitted = fit(Model(glitch(at), dropout=0.3), data(12), *callbacks, **options)
        return kit.state(fitted), fitted.global_step, torch.get_rng_state(), fitted.callback_metrics["loss_epoch"]

    guard = NaNGuard()
    kit.assert_same(run({4}, guard), run(()))
    assert [(i.step, i.cause, i.remedy, i.lost_steps) for i in guard.incidents] == [(4, "not-reproduced", "retry", 0)]


def test_a_retry_that_fails_too_is_skipped():
    in_the_run = glitch({4, 5})

    def never_in_a_replay(model, out, gate):
        return out.square() if is_in_torch_dispatch_mode() else in_the_run(model, out, gate)

    guard = NaNGuard()
    fitted = fit(Custom(never_in_a_replay), data(12), guard)
    assert [(i.step, i.action) for i in guard.incidents] == [(4, "repair"), (4, "skip")]
    assert fitted.global_step == 12 and kit.all_finite(kit.state(fitted))


def test_glitches_that_keep_coming_are_called_a_suspect_device():
    fit(Custom(glitch({4, 14, 24})), data(30), guard := NaNGuard())
    assert kit.codes(guard, "warning") == ["suspect-device"]


@pytest.mark.parametrize(("heal", "lifted"), [("safe", True), ("none", False)])
def test_a_collapsed_scale_is_lifted(heal, lifted):
    guard = NaNGuard(heal=heal, diagnosis_seconds=0)  # a replay would find the fault before the scale had fallen
    fitted = fit(
        Net(),
        data(120, dict.fromkeys(range(100, 115), "gradient"), samples=kit.EVERY_SAMPLE),
        guard,
        precision="16-mixed",
    )
    assert (remedies(guard) == ["lift-loss-scale"]) == lifted
    if lifted:
        assert fitted.precision_plugin.scaler.get_scale() == 256


def test_a_scale_that_was_saved_at_zero_is_lifted():
    guard = NaNGuard()
    fitted = fit(Net(), data(30), guard, plugins=[kit.scaled(1e-45)])
    assert [(i.cause, i.remedy) for i in guard.incidents] == [("scaler-collapse", "lift-loss-scale")]
    assert fitted.precision_plugin.scaler.get_scale() > 1 and fitted.optimizers[0].state


def test_neutralising_keeps_the_other_samples_gradients():
    def distance(model, out, gate):
        return (gate * out.square()).sqrt()

    def by_hand(model, out, gate):
        return torch.where(gate > 0, (gate.clamp(min=1) * out.square()).sqrt(), 0)

    guard, batches = NaNGuard(heal="all"), data(20, dict.fromkeys(range(5, 20), "gradient"))
    for batch in batches[5:]:  # too many to drop
        batch["gate"][:3] = 0
    healed = kit.state(fit(Custom(distance), batches, guard))
    assert [incident.action for incident in guard.incidents] == ["skip", "repair"]
    kit.assert_same(healed, kit.state(fit(Custom(by_hand), kit.without(batches, 5, 6))))


class Amplifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        return self.norm(x) * 1e3 * 1e3


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.amplifier = Amplifier()

    def forward(self, x):
        return self.amplifier(x) * 1e-6


def overflowing():
    model = Net()
    model.drop = Stack()
    return model


def test_the_float32_module_widens_until_its_output_fits_and_is_kept_across_a_rollback_and_a_resume():
    guard, model, copies = NaNGuard(heal="all"), overflowing(), []
    duplicate = At([8], lambda _, module: copies.append(copy.deepcopy(module.drop)))
    fitted = fit(model, data(30), guard, At([15], kit.poison), duplicate, precision="16-true")
    assert [incident.action for incident in guard.incidents] == ["skip", "repair", "rollback"]
    assert "runs drop in float32; inference in 16 bits will need that too" in guard.incidents[1].done
    assert (
        model.drop.amplifier.norm.running_mean.abs().sum() > 0
        and model.drop.amplifier.norm.weight.dtype == torch.float16
    )
    assert copies[0].forward.__self__ is copies[0]

    fitted.save_checkpoint("saved.ckpt")
    fit(
        overflowing(),
        data(30),
        resumed := NaNGuard(heal="all"),
        ckpt_path="saved.ckpt",
        max_epochs=2,
        precision="16-true",
    )
    assert resumed.incidents == guard.incidents
    with pytest.raises(NaNGuardError, match='heal="all"'):
        fit(overflowing(), data(30), NaNGuard(), ckpt_path="saved.ckpt", max_epochs=2, precision="16-true")


def test_a_lowered_rate_stays_out_of_the_optimizer_and_its_scheduler():
    run = scoring.run(case("warmup_peak_lr_divergence"), guard := NaNGuard(heal="all"))
    assert run.error is None
    assert set(remedies(guard)) == {"lower-rate"}
    assert run.trainer.lr_scheduler_configs[0].scheduler.get_last_lr() == [0.4]
    assert run.trainer.optimizers[0].param_groups[0]["lr"] == 0.4


def test_a_remedy_that_does_not_help_is_withdrawn():
    class Model(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.body.requires_grad_(batch_idx < 4)
            if batch_idx == 4:
                self.trainer.strategy.setup_optimizers(self.trainer)

        def on_before_backward(self, loss):
            """The stale gradient is back after every clearing."""
            if not self.body[0].bias.requires_grad:
                self.body[0].bias.grad = torch.full((8,), kit.NAN)

        def configure_gradient_clipping(self, *args, **kwargs):
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    with pytest.raises(NaNGuardError):
        fit(Model(), data(40), guard := NaNGuard())
    assert remedies(guard) == ["clear-stale-gradients"]
    assert "withdrew the remedy clear-stale-gradients" in guard.incidents[2].done


def test_a_loss_that_is_undefined_on_every_batch_is_not_healed():
    with pytest.raises(NaNGuardError) as raised:
        fit(Net(), data(40, dict.fromkeys(range(40), "loss"), samples=kit.EVERY_SAMPLE), guard := NaNGuard(heal="all"))
    assert not remedies(guard) and "has a remedy" not in str(raised.value) and Path("nanguard/last-good.ckpt").exists()


def test_a_remedy_that_would_leave_no_gradient_is_not_adopted():
    with pytest.raises(NaNGuardError):
        fit(Custom(lambda m, out, gate: (0 * out).sqrt()), data(40), guard := NaNGuard(heal="all"))
    assert not remedies(guard)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("milestone_multiplies_rate", "multiplies the learning rate"),  # ASGD takes a new rate one update late
        ("loss_balancer_term_starts_at_zero", "moves an operand of div"),  # skips follow the step that did the damage
    ],
)
def test_a_stop_names_the_remedy_that_heal_all_has(name, change):
    error = scoring.run(case(name), NaNGuard()).error
    assert f'NaNGuard(heal="all") has a remedy for this: it {change}' in str(error)


def test_a_stale_gradient_that_is_only_reported_is_diagnosed_once_without_a_snapshot():
    scoring.run(case("staged_frozen_stale_grad"), guard := NaNGuard(on_nan="report"))
    assert [(i.step, i.cause, i.action) for i in guard.incidents] == [(21, "stale-gradient", "report")]
