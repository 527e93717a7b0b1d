"""`replay` and `nanguard replay` on code, configs and data that the user has mended, or has not."""

import shutil
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError

from lightning_nanguard import NaNGuard, NaNGuardError, replay
from lightning_nanguard.cli import main
from lightning_nanguard.formats import incident_folder
from tests import kit, scoring
from tests.kit import NAN, Net, data, fit


def folder_of(model, batches=None, **options):
    """Of the first incident."""
    guard = NaNGuard(on_nan="stop", monitors=False)
    with pytest.raises(NaNGuardError):
        loader = batches if isinstance(batches, DataLoader | None) else kit.loader(batches)
        datamodule = options.pop("datamodule", None)
        kit.trainer(guard, **options).fit(model, loader, datamodule=datamodule)
    return guard.incidents[0].folder


def answer(*args, **kwargs):
    incident = replay(*args, **kwargs)
    return incident.verdict, incident.cause


def rows(count=40, spoil=None):
    x = torch.rand(count, 4, generator=torch.Generator().manual_seed(0))
    if spoil is not None:
        x[20] = spoil
    return TensorDataset(x)


class Unit(L.LightningModule):
    """Divides each row by its length, and fails on a row of zeros only once it has counted two steps."""

    def __init__(self, eps: float = 0.0, norm: bool = False):
        super().__init__()
        self.eps, self.steps = eps, 0
        self.net = nn.Sequential(nn.Linear(4, 4), *[nn.LayerNorm(4)] * norm, nn.Linear(4, 4), nn.Linear(4, 4))

    def training_step(self, batch):
        self.steps += 1
        length = batch[0].norm(dim=1, keepdim=True) + (self.eps if self.steps > 2 else 1)
        return self.net(batch[0] / length).square().mean() if self.trainer.training else None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Rows(L.LightningDataModule):
    def __init__(self, spoil: float | None = 0.0):
        super().__init__()
        self.spoil = spoil

    def setup(self, stage):
        self.rows = rows(spoil=self.spoil)

    def train_dataloader(self):
        return DataLoader(self.rows, 8)


@pytest.fixture
def unit_folder():
    return folder_of(Unit(), datamodule=Rows())


def test_a_changed_setting_is_kept_and_the_runs_own_counter_is_restored(unit_folder):
    assert answer(unit_folder, Unit()) == ("still fails", "division-by-zero")
    again = replay(unit_folder, fixed := Unit(eps=1e-6))
    assert (again.verdict, again.cause, fixed.eps, fixed.steps) == ("fixed", "not-reproduced", 1e-6, 2)
    assert again.evidence["changed"] == "the module's eps is now 1e-06 (was 0)"


def test_an_inserted_layer_is_named_and_the_others_get_their_own_weights(unit_folder):
    replay(unit_folder, same := Unit())
    again = replay(unit_folder, grown := Unit(eps=1e-6, norm=True))
    assert again.verdict == "fixed"
    assert "added net.1.weight, net.1.bias" in again.evidence["changed"]
    for then, now in zip(same.net, grown.net[:1] + grown.net[2:], strict=True):
        kit.assert_same(now.state_dict(), then.state_dict())


def test_a_removed_layer_is_named():
    again = replay(folder_of(Net(), data(4, {2: "loss"})), Net(norm=False))
    assert (again.verdict, again.evidence["changed"]) == ("still fails", "removed body.1.weight, body.1.bias")


def test_a_step_that_now_gives_no_loss_proves_nothing(unit_folder):
    class Skipping(Unit):
        def training_step(self, batch):
            return None

    assert replay(unit_folder, Skipping()).verdict == "cannot tell"


def test_a_fix_of_the_data_is_tested_on_the_same_samples():
    folder = folder_of(Unit(), DataLoader(rows(spoil=NAN), 8, shuffle=True))
    assert answer(folder, Unit()) == ("still fails", "bad-input")
    assert answer(folder, Unit(), data=DataLoader(rows(spoil=NAN), 2)) == ("still fails", "bad-input")
    assert answer(folder, Unit(), data=DataLoader(rows(), 2)) == ("fixed", "not-reproduced")
    assert replay(folder, Unit(), data=rows()).verdict == "fixed"
    shorter = replay(folder, Unit(), data=rows(39))
    assert shorter.verdict == "cannot tell"
    assert "has 39 samples and had 40" in shorter.evidence["verdict"]


def test_a_fix_of_a_random_transfer_hook_is_tested_with_the_draw_that_failed():
    class Augmented(Net):
        def __init__(self, transform):
            super().__init__()
            self.transform = transform

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"x": self.transform(batch["x"])} if torch.rand(()) < 0.1 else batch

    folder = folder_of(Augmented(torch.sqrt), data(60))
    assert answer(folder, Augmented(torch.sqrt)) == ("still fails", "bad-input")
    assert replay(folder, Augmented(lambda x: x.abs().sqrt())).verdict == "fixed"


def test_an_edit_that_only_shifts_the_random_numbers_is_no_fix():
    class Unlucky(Net):
        def __init__(self, shift):
            super().__init__()
            self.shift = shift

        def loss(self, batch):
            return super().loss(batch) * (torch.rand(1 + self.shift)[-1] - 0.5).sqrt()

    folder = folder_of(Unlucky(0), data(20))
    assert {replay(folder, Unlucky(shift)).verdict for shift in range(4)} == {"still fails"}


class Weighted(Net):
    def __init__(self, table):
        super().__init__()
        self.register_buffer("table", table)

    def loss(self, batch):
        return super().loss(batch) * self.table.log().sum().abs()


def test_a_changed_buffer_is_tried_too():
    folder = folder_of(Weighted(torch.tensor(0.0)), data(2))
    assert replay(folder, Weighted(torch.tensor(0.0))).verdict == "still fails"
    assert replay(folder, fixed := Weighted(torch.tensor(0.5))).verdict == "fixed"
    assert fixed.table == 0.5


def test_mended_first_weights_are_seen():
    kit.poison(None, (damaged := Net()).requires_grad_(False))
    folder = folder_of(damaged.requires_grad_(True), data(2))
    assert replay(folder, Net()).verdict == "fixed"
    assert answer(folder, damaged) == ("still fails", "corrupt-state")


def test_a_changed_optimizer_setting_is_tested_in_the_update():
    def model(eps):
        net = Net(lambda parameters: torch.optim.Adam(parameters, eps=eps), norm=False)
        net.loss = lambda batch: 1e-4 * F.mse_loss(net(batch["x"]), batch["y"])
        return net

    folder = folder_of(model(1e-8), data(3), precision="16-true")
    assert replay(folder, model(1e-8)).verdict == "still fails"
    again = replay(folder, model(1e-3))
    assert (again.verdict, again.evidence["changed"]) == ("fixed", "Adam's eps is now 0.001 (was 1e-08)")


def test_an_update_that_fails_only_on_state_built_up_since_the_snapshot_still_fails():
    case = scoring.load(kit.ROOT / "tests" / "cases" / "rmsprop_centered_steady_gradient.py")
    scoring.run(case, guard := NaNGuard(on_nan="stop", monitors=False))
    verdicts = [replay(guard.incidents[0].folder, case.build(fixed)[0]).verdict for fixed in (False, True)]
    assert verdicts == ["still fails", "fixed"]


def test_a_mended_schedule_is_run_to_the_step_that_failed():
    class Decaying(Net):
        def __init__(self, short_by):
            super().__init__()
            self.short_by = short_by

        def configure_optimizers(self):
            optimizer, total = super().configure_optimizers(), self.trainer.estimated_stepping_batches - self.short_by
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: torch.tensor(1 - s / total).sqrt().item())
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    folder = folder_of(Decaying(3), data(10))
    assert [replay(folder, Decaying(short_by)).verdict for short_by in (3, 0)] == ["still fails", "fixed"]


def test_weights_that_had_diverged_cannot_test_a_lower_rate():
    def model(rate):
        net = Net(lambda parameters: torch.optim.SGD(parameters, rate))
        net.forward = lambda x: net.head(net.body[0](x)).squeeze(1)
        return net

    again = replay(folder_of(model(1.5), data(60)), model(0.01))
    assert again.verdict == "cannot tell"
    assert "resume from last-good.ckpt" in again.evidence["verdict"]


def test_a_failure_that_never_reproduced_cannot_be_called_fixed():
    calls = iter([1.0, NAN])
    glitching = Net()
    glitching.loss = lambda batch: Net.loss(glitching, batch) * next(calls, 1.0)
    assert answer(folder_of(glitching, data(3)), Net()) == ("cannot tell", "not-reproduced")


def test_a_field_that_could_not_be_saved_is_named():
    class Calling(Net):
        def loss(self, batch):
            return batch["reduce"](super().loss(batch))

    again = replay(folder_of(Calling(), [b | {"reduce": lambda x: x} for b in data(3, {1: "loss"})]), Calling())
    assert again.verdict == "cannot tell"
    assert "the batch's reduce could not be saved" in again.evidence["partial"]


def test_an_incident_of_validation_is_replayed_as_validation():
    class Evaluating(kit.Validated):
        def __init__(self, floor=-9.0):
            super().__init__()
            self.floor = floor

        def validation_step(self, batch, batch_idx):
            assert self.trainer.validating and not self.training
            self.log("val_loss", self.loss(batch | {"gate": batch["gate"].clamp(min=self.floor)}), batch_size=8)

    fit(Evaluating(), data(2), guard := NaNGuard(), val=data(3, {1: "loss"}))
    again = replay(guard.incidents[0].folder, Evaluating())
    assert (again.verdict, again.phase, again.cause) == ("still fails", "validation", "domain-error")
    assert replay(guard.incidents[0].folder, Evaluating(floor=0.0)).verdict == "fixed"


def test_a_metric_that_an_evaluation_step_spoils_is_seen():
    class Measuring(Net):
        def __init__(self, floor=-9.0):
            super().__init__()
            self.floor, self.error = floor, MeanSquaredError()

        def validation_step(self, batch, batch_idx):
            self.error.update(batch["gate"].clamp(min=self.floor).sqrt(), batch["y"])

    fit(Measuring(), data(2), guard := NaNGuard(monitors=False), val=data(3, {1: "loss"}))
    verdicts = [replay(guard.incidents[0].folder, Measuring(floor)).verdict for floor in (-9.0, 0.0)]
    assert verdicts == ["still fails", "fixed"]


class Adapted(Net):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Sequential(nn.Linear(4, 2**15), nn.Linear(2**15, 4)).requires_grad_(False)

    def forward(self, x):
        return super().forward(self.base(x))


def test_frozen_weights_are_stored_once_and_else_taken_from_the_module():
    fit(trained := Adapted(), data(8, {2: "loss", 4: "input", 6: "gradient"}), guard := NaNGuard(max_lost_share=1))
    base_size = sum(weight.nbytes for weight in trained.base.parameters())
    assert len({incident.folder for incident in guard.incidents}) == 3
    assert base_size < sum(file.stat().st_size for file in Path("nanguard").rglob("*")) < 1.2 * base_size
    other = Adapted(seed=1)
    assert answer(guard.incidents[0].folder, other) == ("still fails", "domain-error")
    kit.assert_same(other.base.state_dict(), trained.base.state_dict())

    class Mended(Adapted):
        def loss(self, batch):
            return super().loss(batch | {"gate": batch["gate"].abs()})

    moved = shutil.copytree(guard.incidents[0].folder, "elsewhere/incident")
    assert [replay(moved, Mended(seed)).verdict for seed in (0, 1)] == ["fixed", "cannot tell"]
    next(Path("nanguard/frozen").iterdir()).write_bytes(b"PK")
    with pytest.raises(ValueError, match="is damaged"):
        replay(guard.incidents[0].folder, Adapted())


def test_a_base_that_is_past_the_cap_leaves_the_incident_replayable(monkeypatch):
    monkeypatch.setattr(incident_folder, "MAX_BYTES", 2**18)
    monkeypatch.setattr(incident_folder, "MAX_FROZEN_BYTES", 2**18)
    folder = folder_of(Adapted(), data(4, {2: "loss"}))
    assert not Path("nanguard/frozen").exists()
    assert answer(folder, Adapted()) == ("still fails", "domain-error")


def test_a_numpy_field_takes_its_own_bytes():
    image = np.arange(2**20, dtype=np.uint8)
    batches = DataLoader([b | {"image": image} for b in data(3, {1: "loss"})], batch_size=None, collate_fn=lambda b: b)
    assert image.nbytes < Path(folder_of(Net(), batches), "replay.pt").stat().st_size < 1.1 * image.nbytes


def command(capsys, folder, config, *more):
    Path("config.yaml").write_text(config if isinstance(config, str) else yaml.safe_dump(config))
    status = main(["replay", folder, "--config", "config.yaml", *more])
    return status, "".join(capsys.readouterr())


def section(kind, **arguments):
    return {"class_path": f"{__name__}.{kind.__name__}", "init_args": arguments}


def test_the_command_answers_by_its_exit_status(unit_folder, capsys):
    capsys.readouterr()
    trainer = {"logger": {"class_path": "not.Installed"}, "devices": 8, "precision": None, "max_epochs": 1}
    status, printed = command(capsys, unit_folder, {"model": section(Unit), "data": section(Rows), "trainer": trainer})
    assert (status, printed.startswith("Still fails: "), "division-by-zero" in printed) == (1, True, True)
    assert command(capsys, unit_folder, {"model": section(Unit)})[0] == 1
    status, printed = command(capsys, unit_folder, {"fit": {"model": section(Unit, eps=0.1)}})
    assert (status, printed.splitlines()[0]) == (0, "Fixed: the step is finite.")
    assert "eps is now 0.1 (was 0)" in printed
    assert command(capsys, unit_folder, {"model": section(Unit), "data": section(Rows, spoil=None)})[0] == 0
    assert command(capsys, unit_folder, {"model": {"eps": 0.1}}, "--model", f"{__name__}.Unit")[0] == 0


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"model": {"eps": 0.1}}, "add --model"),
        ({"model": {"class_path": "no_such_module.Model"}}, "no_such_module"),
        ({"model": section(Unit), "data": {"spoil": 1}}, "add --data"),
        ({"model": section(Unit, epsilon=1)}, "epsilon"),
        ("[", "not valid YAML"),
        ("a line", "not a LightningCLI config"),
    ],
)
def test_the_command_cannot_tell_from_a_config_that_it_cannot_use(config, said, unit_folder, capsys):
    status, printed = command(capsys, unit_folder, config)
    assert status == 2 and said in printed


class Large(Unit):
    def training_step(self, batch):
        return (300 * self.net(batch[0] + 1).abs() + 300).square().float().mean().log()


def test_the_command_tests_another_precision(capsys):
    folder = folder_of(Large(), datamodule=Rows(), precision="16-true")
    statuses = [
        command(capsys, folder, {"model": section(Large), "trainer": trainer})[0]
        for trainer in ({}, {"precision": "16-true"}, {"precision": "bf16-true"}, {"precision": 32})
    ]
    assert statuses == [1, 1, 0, 0]


def test_a_saved_incident_opens_with_a_rate_from_numpy():
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 10))
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    fit(Scheduled(), data(3, {2: "loss"}), guard := NaNGuard())
    assert replay(guard.incidents[0].folder, Scheduled()).op == "sqrt"
