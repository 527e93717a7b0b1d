"""`regression`: a model that gets worse without a NaN, and losses that rise on purpose."""

import re
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_nanguard import DivergenceMonitor, NaNGuard
from tests import kit, scoring
from tests.helpers import declines
from tests.helpers.declines import Classifier, burst, fit
from tests.helpers.loggers import Recorded

DEGRADATIONS = [path for path in scoring.CASES if '"kind": "degradation"' in path.read_text()]


def regressions(guard):
    return [finding for finding in guard.findings if finding.code == "regression"]


def saved_path(finding):
    return re.search(r"saved as (\S+\.ckpt)", finding.message)[1]


def outcome(trainer):
    return kit.state(trainer), torch.get_rng_state()


class Counted:
    """Counts the calls of a model's step, in a place that no replay puts back."""

    def __init__(self, model):
        self.calls = calls = []
        step = model.loss
        model.loss = lambda *batch: calls.append(None) or step(*batch)


@pytest.mark.long
@pytest.mark.parametrize("path", DEGRADATIONS, ids=lambda path: path.stem)
def test_a_degradation_is_warned_of_and_rescued(path):
    case, guard = scoring.load(path), NaNGuard(heal="all")
    healed = scoring.run(case, guard)
    (finding,) = regressions(guard)
    assert 0 <= finding.step - case.EXPECT["onset"] <= 3
    assert [(each.action, each.remedy) for each in guard.incidents] == [("repair", "cap-rate")]
    assert scoring.finished(case, healed, scoring.run(case, fixed=True))


def test_by_default_it_warns_and_saves_the_state_from_before_and_changes_nothing(console):
    states, logger = {}, Recorded()
    note = kit.At(range(80), lambda trainer, _: states.update({trainer.global_step: kit.state(trainer)}))
    guarded = outcome(fit(Classifier(burst), guard := NaNGuard(), note, logger=logger))
    kit.assert_same(guarded, outcome(fit(Classifier(burst))))
    (finding,) = regressions(guard)
    assert (finding.severity, finding.step, guard.incidents) == ("warning", 81, [])
    assert f"{finding.place} moved first" in finding.message
    assert "The learning rate of Adam group 0 rose from 0.01 to 1." in finding.message
    assert "Lower the learning rate of Adam group 0 to 0.01 or less" in finding.message
    assert "regression" in console()[-1]
    assert logger.values["regression/lost_share"][0] > 0.8

    checkpoint = torch.load(saved_path(finding), weights_only=True)
    before = states[int(re.search(r"from before step (\d+)", finding.message)[1])]
    kit.assert_same(dict(checkpoint["state_dict"]), before["weights"])
    kit.assert_same(checkpoint["optimizer_states"][0]["state"], before["optimizers"][0]["state"])
    fit(resumed := Classifier(), NaNGuard(), ckpt_path=saved_path(finding))
    assert resumed.quality() < 0.3


@pytest.mark.long
def test_only_the_group_that_did_it_is_capped_and_the_cap_outlasts_a_resume():
    class Model(Classifier):
        def groups(self):
            return [{"params": self.body.parameters()}, {"params": self.head.parameters()}]

    def model():
        return Model([lambda step: 1.0 if step >= 80 else 0.01, lambda step: 0.02])

    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=150)
    fit(healed := model(), guard := NaNGuard(heal="all"), saver)
    (incident,) = guard.incidents
    assert (incident.symptom, incident.cause, incident.onset) == ("regression", "divergence", 81)
    assert incident.restored_step <= 80
    assert incident.done.endswith("keeps the learning rate at most 0.01 for body")
    fit(resumed := model(), guard := NaNGuard(heal="all"), ckpt_path="saved/step=150.ckpt")
    assert len(guard.incidents) == 1
    assert max(healed.quality(), resumed.quality()) < 0.3


def test_an_outlier_is_named_and_left_out_when_it_returns():
    fit(model := declines.Outlier(), guard := NaNGuard(heal="all"), max_epochs=2, max_steps=290)
    assert "position 5 in the batch; data-set index 1285" in regressions(guard)[0].message
    rescue, skip = guard.incidents
    assert (rescue.onset, rescue.remedy, rescue.sample_indices) == (80, "skip-outliers", (1285,))
    assert (skip.step, skip.cause, skip.action, skip.samples) == (280, "loss-spike", "skip", (5,))
    assert model.quality() < 0.4


@pytest.mark.long
def test_the_state_from_before_a_slow_decline_is_kept_even_across_a_stage():
    freeze = kit.At([300], lambda _, module: module.body[0].requires_grad_(False))
    fit(model := declines.Fading(), guard := NaNGuard(snapshot_every_n_steps=10), freeze, max_steps=400)
    (finding,) = regressions(guard)
    assert finding.place == "head"
    assert model.quality() > 0.9
    model.load_state_dict(torch.load(saved_path(finding), weights_only=True)["state_dict"])
    assert model.quality() < 0.3


@pytest.mark.long
@pytest.mark.parametrize("was_guarded", [True, False])
def test_a_resume_at_a_ruinous_rate_is_named(was_guarded):
    fit(Classifier(), *[NaNGuard()] * was_guarded, max_steps=80).save_checkpoint("saved.ckpt")
    fit(Classifier(lambda step: 1.0), guard := NaNGuard(), ckpt_path="saved.ckpt", max_epochs=2, max_steps=140)
    assert "The run was resumed at step 80." in regressions(guard)[0].message


def test_a_fit_that_ends_soon_after_the_onset_says_so(console):
    fit(Classifier(lambda step: 1.0 if step >= 80 else 0.01), guard := NaNGuard(heal="all"), max_steps=104)
    assert (len(regressions(guard)), guard.incidents) == (1, [])
    assert "regression" in console()[-1]


class ByHand(Classifier):
    def __init__(self, rate):
        super().__init__(rate)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(*batch))
        self.optimizers().step()
        self.lr_schedulers().step()


@pytest.mark.long
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (partial(ByHand, burst), {}),
        (partial(Classifier, burst), {"precision": "bf16-mixed", "gradient_clip_val": 1.0}),
        (partial(Classifier, lambda step: burst(step + 40)), {"accumulate_grad_batches": 2}),
    ],
    ids=["manual", "bf16", "accumulation"],
)
def test_the_rescue_in_other_loops(make, options):
    fit(model := make(), guard := NaNGuard(heal="all"), **options)
    assert [incident.remedy for incident in guard.incidents] == ["cap-rate"]
    assert model.quality() < 0.4


ON_PURPOSE = {
    "curriculum": declines.Curriculum,
    "warmed-up term": declines.WarmedUpTerm,
    "bootstrapping": declines.Bootstrapped,
    "reversed features": declines.DomainAdversarial,
    "simulator": declines.Acting,
    **{style: partial(declines.Constrained, style) for style in ("tensor hook", "module hook", "maximize")},
}
QUICK = ("curriculum", "simulator", "module hook")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in ON_PURPOSE]
)
def test_a_loss_that_rises_on_purpose_is_left_alone(name, console):
    losses = []

    def run(*callbacks):
        model = ON_PURPOSE[name]()
        model.on_train_batch_end = lambda outputs, *_: losses.append(outputs["loss"].item())
        return outcome(fit(model, *callbacks, max_steps=150))

    plain = run()
    levels = torch.tensor(losses).view(-1, 10).median(dim=1).values
    assert (levels / levels.cummin(0).values).max() > 3
    kit.assert_same(run(NaNGuard(heal="all")), plain)
    assert not console()


@pytest.mark.parametrize("options", [{"diagnosis_seconds": 0}, {"on_nan": "report"}])
def test_nothing_is_replayed_where_it_may_not_be(options):
    counted = Counted(model := Classifier(burst))
    fit(model, NaNGuard(**options), max_steps=130)
    assert len(counted.calls) == 130


@pytest.mark.long
def test_a_restless_loss_gets_few_replays(console):
    counted = Counted(model := declines.Restless())
    fit(model, NaNGuard(), max_epochs=5)
    budget = 6 + 10_000 // 800
    assert 5 < len(counted.calls) - 10_000 <= budget + 4  # a test that has begun is finished
    assert not console()


@pytest.mark.parametrize("is_on_purpose", [True, False])
def test_a_fault_under_a_rising_loss_costs_a_rollback_only_if_older_weights_do_better(is_on_purpose):
    class Model(Classifier):
        def loss(self, x, labels):
            loss = super().loss(x, labels)
            rise = 50 * max(0, self.global_step - 80) if is_on_purpose else 0
            return loss + rise + ((loss * 0).sqrt() if self.global_step == 86 else 0)

    model = Model(lambda step: 0.01 if is_on_purpose or step < 80 else 10.0)
    fit(model, guard := NaNGuard(), max_steps=88)
    assert [incident.action for incident in guard.incidents] == ["skip" if is_on_purpose else "rollback"]


@pytest.mark.parametrize("on_spike", ["report", "skip"])
def test_a_spike_names_its_layer_and_samples(on_spike):
    batches = kit.data(30)
    batches[20]["y"][[2, 6]] = 500.0
    kit.fit(kit.Net(norm=False), batches, guard := NaNGuard(), DivergenceMonitor(on_spike=on_spike))
    (finding,) = [each for each in guard.findings if (each.code, each.step) == ("loss-spike", 20)]
    layer = re.search(r"The largest gradient is that of (\S+)\. ", finding.message)[1]
    assert layer in ("body.0", "head")
    assert "field y reaches 500 in samples 2, 6," in finding.message
    assert [(each.place, each.samples) for each in guard.incidents] == [(layer, (2, 6))] * (on_spike == "skip")
    assert not guard.bad_samples


def test_a_cap_on_top_of_a_lowered_rate_lowers_the_rate_that_is_applied():
    applied = []

    class Line(L.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self.net(batch), batch.sum(1, keepdim=True))

        def configure_optimizers(self):
            return Noting(self.parameters(), lr=3.0)

    class Noting(torch.optim.SGD):
        def step(self, closure):
            loss = super().step(closure)
            applied.append(self.param_groups[0]["lr"])
            return loss

    batches = list(torch.randn(64, 4, generator=torch.Generator().manual_seed(0)).split(8))
    kit.trainer(guard := NaNGuard(heal="all")).fit(Line(), iter(batches * 15))
    assert [incident.remedy for incident in guard.incidents] == [None, "lower-rate", "cap-rate"]
    assert applied[-1] == pytest.approx(3.0 * 0.3 * 0.3)
