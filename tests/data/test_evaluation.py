"""Bad batches in validation, the sanity check, test and prediction."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.metrics import mean_absolute_error
from torch.utils.data import DataLoader, default_collate
from torchmetrics import MaxMetric, MeanSquaredError, MeanSquaredLogError

from lightning_nanguard import NaNGuard, NaNGuardError, replay
from tests import kit
from tests.data.rows import actions, fit, indices, rows
from tests.helpers.loggers import Recorded
from tests.kit import NAN, Net, line_of

BAD = [5, 18]


class Logs(Net):
    def errors(self, batch):
        return (self(batch["x"]) * batch["gate"].sqrt() - batch["y"]).square()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("score", self.errors(batch).mean(), batch_size=len(batch["y"]))

    def test_step(self, batch):
        self.log("test_loss", self.errors(batch).mean(), batch_size=len(batch["y"]))

    def predict_step(self, batch):
        return {"errors": self.errors(batch), "masked": torch.full((2,), -kit.INF)}


class LogsFloat(Logs):
    def validation_step(self, batch, batch_idx):
        self.log("score", self.errors(batch).mean().item(), batch_size=len(batch["y"]))


class UsesMetric(Logs):
    def __init__(self):
        super().__init__()
        self.error, self.best = MeanSquaredError(), MaxMetric()

    def validation_step(self, batch, batch_idx):
        self.error.update(self.errors(batch).sqrt(), torch.zeros(len(batch["y"])))
        self.log("score", self.error)


class LogsInHook(Logs):
    def validation_step(self, batch, batch_idx):
        return {"errors": self.errors(batch)}

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.log("score", outputs["errors"].mean(), batch_size=len(batch["y"]))


class Collects(Logs):
    def on_validation_epoch_start(self):
        self.total, self.count = [], 0

    def validation_step(self, batch, batch_idx):
        self.total.append(self.errors(batch).sum())
        self.count += len(batch["y"])
        return self.total[-1]

    def on_validation_epoch_end(self):
        self.log("score", torch.stack(self.total).sum() / self.count)


class AddsUpInPlace(Logs):
    def on_validation_epoch_start(self):
        self.sums = {"errors": torch.zeros(()), "count": torch.zeros(())}

    def validation_step(self, batch, batch_idx):
        errors = self.errors(batch)
        self.sums["errors"] += errors.sum()
        self.sums["count"] += len(errors)
        return errors.mean()

    def on_validation_epoch_end(self):
        self.log("score", self.sums["errors"] / self.sums["count"])


class CollectsSilently(Collects):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)


class Raises(Logs):
    def errors(self, batch):
        return torch.distributions.Normal(super().errors(batch), 1).mean


class Scores(L.Callback):
    """The monitored value of each validation, beside its right value on the good samples."""

    def __init__(self):
        self.got, self.right = [], []

    def on_validation_end(self, trainer, module):
        if trainer.sanity_checking:
            return
        self.got.append(trainer.callback_metrics["score"].item())
        self.right.append(
            module.errors(default_collate([r for i, r in enumerate(rows(32)) if i not in BAD])).mean().item()
        )


def validated(model, *callbacks, kind="loss", bad=BAD, size=8, **options):
    stopping = EarlyStopping("score", patience=9)
    val = DataLoader(rows(32, bad, kind), size)
    return fit(model, DataLoader(rows(), 8), *callbacks, stopping, val=val, **{"max_epochs": 3} | options)


@pytest.mark.parametrize("model", [Logs, LogsFloat, UsesMetric, LogsInHook, Collects, AddsUpInPlace, Raises])
def test_a_monitored_value_is_computed_without_the_guilty_samples(model):
    guard, scores = NaNGuard(), Scores()
    trainer = validated(model(), guard, scores)

    assert scores.got == pytest.approx(scores.right) and len(scores.got) == 3
    assert [(i.step, i.phase, i.cause, i.action) for i in guard.incidents] == [
        (8, "validation", "domain-error", "drop")
    ] * 2
    assert (guard.incidents[0].line, indices(guard, "val")) == (line_of(Logs.errors, "sqrt"), BAD)
    kit.assert_same(kit.state(trainer), kit.state(fit(Net(), DataLoader(rows(), 8), max_epochs=3)))


def test_a_batch_of_one_is_left_out_whole_even_if_it_comes_first():
    guard = NaNGuard()
    trainer = validated(Collects(), guard, bad=[0, 18], size=1, max_epochs=2)
    assert indices(guard, "val") == [0, 18]
    assert trainer.callback_metrics["score"].isfinite()


def test_a_value_that_is_only_computed_at_the_end_is_traced_back_to_its_batches():
    guard, scores = NaNGuard(), Scores()
    validated(CollectsSilently(), guard, scores)
    assert (guard.incidents[0].line, indices(guard, "val")) == (line_of(Logs.errors, "sqrt"), BAD)
    assert scores.got[0] > 1e29 and scores.got[1:] == pytest.approx(scores.right[1:])


class KeepsPredictions(Logs):
    def __init__(self):
        super().__init__()
        self.kept = []

    def validation_step(self, batch, batch_idx):
        self.kept.append(self.errors(batch))

    def on_validation_epoch_end(self):
        self.log("score", self.summarise(torch.cat(self.kept)))
        self.kept.clear()


def test_a_hook_at_the_end_that_refuses_a_collected_nan_is_survived():
    class UsesSklearn(KeepsPredictions):
        def summarise(self, errors):
            return mean_absolute_error(errors.numpy(), 0 * errors.numpy())

    guard, scores = NaNGuard(), Scores()
    validated(UsesSklearn(), guard, scores, num_sanity_val_steps=1)
    assert indices(guard, "val") == BAD
    assert scores.got[-1] == pytest.approx(scores.right[-1])


def test_a_hook_that_counts_on_every_sample_gets_them_all_again():
    class ByPosition(KeepsPredictions):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            return self.kept[-1].mean()

        def summarise(self, errors):
            return (errors * torch.ones(32)).nanmean()

    guard = NaNGuard()
    trainer = validated(ByPosition(), guard)
    assert (trainer.current_epoch, kit.codes(guard, "warning")) == (3, ["non-finite-result"])
    assert trainer.callback_metrics["score"] < 10


def test_the_count_is_logged_and_the_best_checkpoint_moves_on():
    logger, best = Recorded(), ModelCheckpoint(monitor="score")
    validated(Logs(), NaNGuard(), best, kind="input", logger=logger)
    assert "epoch=2" in best.best_model_path
    assert logger.values["val_samples_left_out"] == [2] * 3
    assert logger.values["dropped_samples"][-1] == 2


def test_the_sanity_check_finds_them_before_training_and_its_folder_replays():
    guard = NaNGuard()
    validated(Logs(), guard, num_sanity_val_steps=1)
    assert [(i.step, i.phase, i.sample_indices) for i in guard.incidents] == [
        (0, "validation", (5,)),
        (8, "validation", (18,)),
    ]
    again = replay(guard.incidents[0].folder, Logs())
    assert (again.phase, again.cause, again.line) == ("validation", "domain-error", guard.incidents[0].line)


def test_several_loaders_are_told_apart():
    class Named(Logs):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("val_loss", self.errors(batch).mean(), batch_size=8)

    guard = NaNGuard()
    fit(Named(), DataLoader(rows(), 8), guard, val=[DataLoader(rows(16), 8), DataLoader(rows(16, [9]), 8)])
    assert [(sample.loader, sample.index) for sample in guard.bad_samples] == [("val/1", 9)]


class FailsInEvaluation(Logs):
    def errors(self, batch):
        return super().errors(batch) / self.training


@pytest.mark.parametrize(
    ("model", "bad", "said"), [(FailsInEvaluation, [], "the model"), (Logs, range(0, 32, 2), "more samples")]
)
def test_a_failure_that_dropping_would_hide_is_left_as_it_is(model, bad, said):
    guard = NaNGuard()
    trainer = validated(model(), guard, bad=bad, max_epochs=1)
    assert not trainer.callback_metrics["score"].isfinite()
    assert actions(guard)[-1] == "report" and said in guard.incidents[-1].done


def test_a_large_share_is_not_whittled_away_over_several_validations():
    trainer = fit(
        Logs(),
        DataLoader(rows(16), 8),
        NaNGuard(),
        ModelCheckpoint(monitor="score"),
        val=DataLoader(rows(32, range(0, 32, 2), "input"), 8),
        max_epochs=5,
    )
    assert not trainer.callback_metrics["score"].isfinite()


def test_samples_that_only_the_untrained_model_fails_on_are_validated_later():
    floor = Logs().eval()(default_collate(rows(32))["x"]).sort().values[:2].mean().item()

    class Warming(Logs):
        def errors(self, batch):
            out = self(batch["x"])
            return super().errors(batch) + 0 * (out - floor + self.global_step).log()

    guard = NaNGuard()
    trainer = validated(Warming(), guard, bad=[], num_sanity_val_steps=4, max_epochs=1)
    assert {incident.step for incident in guard.incidents} == {0}
    right = trainer.lightning_module.eval().errors(default_collate(rows(32))).mean().item()
    assert (guard.bad_samples, trainer.callback_metrics["score"].item()) == ([], pytest.approx(right))


def test_collected_targets_with_missing_labels_are_not_blamed_for_a_bad_result():
    class Labels(Net):
        def validation_step(self, batch, batch_idx):
            self.inputs = [batch["x"].clone()]

        def on_validation_epoch_end(self):
            self.log("score", NAN)

    guard = NaNGuard()
    validated(Labels(), guard, kind="input", num_sanity_val_steps=1)
    assert (guard.incidents, [finding.step for finding in guard.findings if finding.severity == "warning"]) == ([], [8])


def test_other_values_are_the_users_own():
    class Absent(Logs):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("dice_of_absent_class", NAN, batch_size=8)
            self.last = torch.tensor(NAN)

    guard = NaNGuard()
    validated(Absent(), guard, bad=[])
    assert not guard.incidents and not kit.codes(guard, "warning")


def test_allow_non_finite_covers_a_monitored_value():
    guard = NaNGuard(allow_non_finite="score")
    validated(Logs(), guard)
    assert not guard.incidents and not kit.codes(guard, "warning")


def test_a_monitored_value_that_no_batch_explains_gets_a_warning():
    class AtTheEnd(Net):
        def validation_step(self, batch, batch_idx):
            pass

        def on_validation_epoch_end(self):
            self.log("score", NAN)

    guard = NaNGuard()
    validated(AtTheEnd(), guard)
    assert kit.codes(guard, "warning") == ["non-finite-result"]


def test_on_nan_stop_saves_and_raises_after_the_validation():
    with pytest.raises(NaNGuardError, match=r"last-good\.ckpt") as raised:
        validated(Logs(), NaNGuard(on_nan="stop"))
    assert raised.value.incident.phase == "validation"
    assert f"stopped the run at step {raised.value.incident.step}:" in str(raised.value)


@pytest.mark.parametrize(("method", "phase"), [("test", "test"), ("predict", "predict"), ("validate", "validation")])
@pytest.mark.parametrize("kind", ["input", "loss"])
def test_outside_a_fit_samples_are_named_and_results_stay(method, phase, kind):
    guard, model = NaNGuard(), Collects if method == "validate" else Logs
    results = [
        getattr(kit.trainer(*callbacks), method)(model(), DataLoader(rows(32, BAD, kind), 8))
        for callbacks in ([guard], [])
    ]
    torch.testing.assert_close(*results, equal_nan=True, rtol=0, atol=0)
    assert [(i.phase, i.action, i.sample_indices) for i in guard.incidents] == [(phase, "report", (i,)) for i in BAD]
    assert guard.incidents[0].cause == {"input": "bad-input", "loss": "domain-error"}[kind]


def test_outside_a_fit_an_exception_is_reported_and_raised():
    guard = NaNGuard()
    with pytest.raises(ValueError, match="loc"):
        kit.trainer(guard).test(Raises(), DataLoader(rows(32, BAD), 8))
    assert [(i.phase, i.sample_indices) for i in guard.incidents] == [("test", (5,))]


def test_a_healthy_test_says_and_logs_nothing(console):
    logger = Recorded()
    kit.trainer(NaNGuard(), logger=logger).test(Logs(), DataLoader(rows(), 8))
    assert not console()
    assert set(logger.values) == {"test_loss", "epoch"}


class OnlyUpdatesMetric(Logs):
    """No loss shows the bad batches. The logarithm makes a NaN inside the metric, out of finite values."""

    def __init__(self):
        super().__init__()
        self.error, self.worst = MeanSquaredLogError(), MaxMetric()

    def scores(self, batch):
        return self(batch["x"]).sigmoid() + 2 * (batch["gate"] - 1)

    def test_step(self, batch):
        self.measure(self.scores(batch))

    def measure(self, scores):
        self.error.update(scores, torch.ones_like(scores))
        self.worst.update(scores.nan_to_num())
        self.log_dict({"error": self.error, "worst": self.worst})


class UpdatesMetricInHook(OnlyUpdatesMetric):
    def test_step(self, batch):
        return {"scores": self.scores(batch)}

    def on_test_batch_end(self, outputs, *_):
        self.measure(outputs["scores"])


@pytest.mark.parametrize(("model", "kind"), [(OnlyUpdatesMetric, "loss"), (UpdatesMetricInHook, "input")])
def test_a_metric_that_is_nan_already_hides_no_later_bad_batch(model, kind):
    guard, bad = NaNGuard(), [5, 18, 41]
    results = [kit.trainer(*callbacks).test(model(), DataLoader(rows(56, bad, kind), 8)) for callbacks in ([guard], [])]
    torch.testing.assert_close(*results, equal_nan=True, rtol=0, atol=0)
    assert not kit.all_finite(results[0][0]["error"])
    assert [(i.symptom, i.action, i.sample_indices) for i in guard.incidents] == [
        ("metric", "report", (i,)) for i in bad
    ]
