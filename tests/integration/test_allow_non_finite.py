"""Values that are non-finite on purpose."""

import re
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_nanguard import NaNGuard, NaNGuardError
from lightning_nanguard.cli import main
from tests import kit
from tests.kit import INF, NAN, At, Net, data, fit


class GroupErrors(nn.Module):
    """The last batch's mean error in each group: 0 / 0 for the group that never occurs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean_error", torch.zeros(3))

    def forward(self, error, ids):
        members = nn.functional.one_hot(ids % 2, 3).float()
        self.mean_error.copy_(error @ members / members.sum(0))


class ByGroup(Net):
    def __init__(self):
        super().__init__()
        self.fairness = GroupErrors()

    def training_step(self, batch, batch_idx):
        self.fairness(batch["y"].abs(), batch["id"])
        return self.loss(batch)

    def train_dataloader(self):
        return kit.loader(data(6))


class RetiresAnExpert(Net):
    """Marks an expert that it no longer uses with NaN."""

    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.zeros(3))

    def loss(self, batch):
        return super().loss(batch) + (self.experts[:2].sum() - 1).square()

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3:
            self.experts.data[2] = NAN


class SavesItsScores(Net):
    def __init__(self):
        super().__init__()
        self.scores = torch.zeros(3)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.scores = batch["y"][:3].log()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scores"] = self.scores


def assert_identical(guarded, plain):
    actual, expected = guarded.lightning_module.state_dict(), plain.lightning_module.state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "allowed"),
    [
        (ByGroup, ["fairness.mean_error"]),
        (ByGroup, ["fairness.*"]),
        (ByGroup, ["*.mean_err?r", "no.such.name"]),
        (RetiresAnExpert, ["experts"]),
        (SavesItsScores, ["scores"]),
    ],
    ids=["buffer", "prefix", "pattern", "parameter", "saved attribute"],
)
def test_a_run_with_an_allowed_nan_is_untouched(kind, allowed):
    plain = fit(kind(), data(8), max_epochs=2)
    guard = NaNGuard(allow_non_finite=allowed)
    guarded = fit(kind(), data(8), guard, At([5], lambda trainer, _: trainer.save_checkpoint("a.ckpt")), max_epochs=2)
    assert guard.incidents == []
    assert_identical(guarded, plain)


def test_an_allowed_logged_value_arrives_as_it_was_logged():
    class Model(Net):
        def training_step(self, batch, batch_idx):
            self.log("recall/rare", NAN, on_step=False, on_epoch=True, batch_size=8)
            return self.loss(batch)

    guard = NaNGuard(allow_non_finite=["recall/*"])
    fitted = fit(Model(), data(6, {2: "loss"}), guard)
    assert fitted.callback_metrics["recall/rare"].isnan()
    assert [incident.step for incident in guard.incidents] == [2]


def test_other_faults_are_still_recovered_from():
    batches, guard = data(14, {2: "input"}), NaNGuard(allow_non_finite=["fairness.*"])
    guarded = fit(ByGroup(), batches, guard, At([9], kit.poison))
    assert [(incident.step, incident.action) for incident in guard.incidents] == [(2, "skip"), (9, "rollback")]
    rollback = guard.incidents[1]
    lost = range(rollback.restored_step, rollback.restored_step + rollback.lost_steps)
    assert_identical(guarded, fit(ByGroup(), kit.without(batches, 2, *lost)))


def test_a_name_is_not_matched_as_part_of_another():
    with pytest.raises(NaNGuardError):
        fit(ByGroup(), data(30), NaNGuard(allow_non_finite=["mean", "fairness.mean"]))


def test_allowing_everything_does_not_let_a_nan_gradient_through():
    batches = data(6, {3: "gradient"})
    assert_identical(fit(Net(), batches, NaNGuard(allow_non_finite=["*"])), fit(Net(), kit.without(batches, 3)))


def test_a_resume_accepts_the_allowed_nan_in_its_checkpoint():
    fit(ByGroup(), data(4)).save_checkpoint("saved.ckpt")
    guard = NaNGuard(allow_non_finite=["fairness.mean_error"])
    assert fit(ByGroup(), data(4), guard, ckpt_path="saved.ckpt", max_epochs=2).global_step == 8
    assert guard.incidents == []


@pytest.mark.parametrize("value", [3, True, [3], [None], [""], [["scores"]]], ids=repr)
def test_a_bad_value_is_refused_by_name(value):
    with pytest.raises(ValueError, match="allow_non_finite"):
        NaNGuard(allow_non_finite=value)


@pytest.mark.parametrize("names", ['["*.mean_error", scores]', '"*.mean_error"'])
def test_it_can_be_set_in_yaml(names, monkeypatch):
    config = f"""
seed_everything: 0
trainer:
  accelerator: cpu
  max_epochs: 1
  logger: false
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_nanguard.NaNGuard
      init_args:
        allow_non_finite: {names}
"""
    Path("run.yaml").write_text(config)
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "run.yaml"])
    trainer = LightningCLI(ByGroup).trainer
    (guard,) = (callback for callback in trainer.callbacks if isinstance(callback, NaNGuard))
    assert trainer.global_step == 6
    assert guard.incidents == []


def test_check_fails_the_checkpoint_of_a_run_that_allowed_nothing():
    fit(ByGroup(), data(4)).save_checkpoint("saved.ckpt")
    assert main(["check", "saved.ckpt"]) == 1


@pytest.mark.parametrize(("kind", "allowed"), [(ByGroup, "fairness.*"), (RetiresAnExpert, "experts")])
def test_check_passes_what_the_run_allowed(kind, allowed):
    fit(kind(), data(6), NaNGuard(allow_non_finite=[allowed])).save_checkpoint("saved.ckpt")
    assert main(["check", "saved.ckpt"]) == 0


def test_check_still_names_what_the_run_did_not_allow(capsys):
    fit(ByGroup(), data(4), NaNGuard(allow_non_finite=["fairness.*"])).save_checkpoint("saved.ckpt")
    saved = torch.load("saved.ckpt", weights_only=True)
    saved["state_dict"]["head.bias"].fill_(NAN)
    torch.save(saved, "saved.ckpt")
    assert main(["check", "saved.ckpt"]) == 1
    output = capsys.readouterr().out
    assert "head.bias" in output
    assert "mean_error" not in output


def message(error):
    """Without the name of this file, which a report may point to."""
    return str(error).replace(Path(__file__).name, "")


@pytest.mark.parametrize("on_nan", ["recover", "stop"])
@pytest.mark.parametrize(("kind", "name"), [(ByGroup, "fairness.mean_error"), (RetiresAnExpert, "experts")])
def test_a_stop_that_it_would_have_prevented_suggests_it(kind, name, on_nan):
    with pytest.raises(NaNGuardError) as raised:
        fit(kind(), data(4), NaNGuard(on_nan=on_nan), max_epochs=12)
    assert re.search(f"allow_non_finite.*{name}", message(raised.value))


@pytest.mark.parametrize("fault", ["input", "loss", "gradient"])
def test_a_stop_over_bad_batches_does_not_suggest_it(fault):
    with pytest.raises(NaNGuardError) as raised:
        fit(Net(), data(6, {3: fault}), NaNGuard(on_nan="stop"))
    assert "allow_non_finite" not in message(raised.value)


def test_a_stop_over_a_weight_that_ruins_the_loss_does_not_suggest_it():
    with pytest.raises(NaNGuardError) as raised:
        fit(Net(), data(30), NaNGuard(), At(range(5, 30), kit.poison))
    assert "allow_non_finite" not in message(raised.value)


class Routed(kit.Validated):
    """Weighs its inputs by a softmax, in which a score of -inf turns an input off."""

    def __init__(self):
        super().__init__()
        self.router = nn.Parameter(torch.zeros(4))
        self.register_buffer("router_bias", torch.zeros(4))

    def forward(self, x):
        return super().forward(x * (self.router + self.router_bias).softmax(0))


@pytest.mark.parametrize("name", ["router", "router_bias"])
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end", "on_validation_end"])
def test_a_harmless_minus_infinity_that_is_written_between_steps_needs_no_argument(name, hook):
    def turn_off(trainer, module, *_):
        if trainer.global_step >= 3:
            getattr(module, name).data[3] = -INF

    guard = NaNGuard()
    plain = fit(Routed(), data(4), LambdaCallback(**{hook: turn_off}), val=data(1), max_epochs=2)
    guarded = fit(Routed(), data(4), LambdaCallback(**{hook: turn_off}), guard, val=data(1), max_epochs=2)
    assert guard.incidents == []
    assert_identical(guarded, plain)


def test_a_minus_infinity_that_ruins_the_loss_is_a_fault():
    guard, model = NaNGuard(), Routed()
    fit(model, data(12), guard, At([5], lambda _, module: module.router.fill_(-INF)))
    assert guard.incidents[-1].action == "rollback"
    assert kit.all_finite(model.state_dict())
