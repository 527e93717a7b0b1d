"""Real runs that end in every way, each in a folder of its own."""

import logging
import multiprocessing
import os
import signal
import time
import warnings
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from lightning_nanguard import DivergenceMonitor, NaNGuard, NaNGuardError, PrecisionMonitor
from tests import kit, scoring
from tests.helpers import declines
from tests.helpers.entropy import Entropy, confident
from tests.integration import test_attention
from tests.kit import At, Net, data

BAD_TRAINING_ROWS = [21, 77, 130, 205, 298]
BAD_VALIDATION_ROW = 13
FORMULA = "=cmd|' /c calc'!A1"
SPIKE, HOLE = 3217, 4500  # steps of the long run
COLLAPSES = scoring.can_fail(Path("noisy_or_scaler_collapse.py"))


@dataclass
class Run:
    """`said` is what its last fit printed."""

    folder: Path
    guard: NaNGuard | None = None
    said: list[str] = field(default_factory=list)

    def logger(self):
        return TensorBoardLogger(self.folder, name="", version="", default_hp_metric=False)

    def guarded(self, **arguments):
        self.guard = NaNGuard(**arguments)
        return self.guard

    def fit(self, model, batches, *callbacks, **options):
        self.said.clear()
        return kit.fit(model, batches, *callbacks, logger=self.logger(), **options)

    def case(self, name, guard, **options):
        case = scoring.load(kit.ROOT / "tests" / "cases" / f"{name}.py")
        error = scoring.run(case, guard, logger=self.logger(), **options).error
        assert isinstance(error, NaNGuardError | None), error


def raising(error):
    def action(*_):
        raise error

    return action


def killed_at(step, run, batches, *callbacks):
    """Fits in a process of its own, which dies without a word."""

    def die(trainer, _):
        trainer.logger.experiment.flush()  # as its thread would have, had the steps taken any time
        os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(
        target=lambda: run.fit(Net(), batches, NaNGuard(), *callbacks, At([step], die))
    )
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL


def killed(run):
    killed_at(250, run, data(300))


def requeued(run):
    """Its checkpoint has the incident of step 5, and not that of step 25, which the second fit meets again."""
    killed_at(
        28, run, data(40, {5: "input", 25: "gradient"}), ModelCheckpoint(run.folder, "at", every_n_train_steps=20)
    )
    time.sleep(1)  # TensorBoard reads event files in the order of their names, which have whole seconds
    run.fit(Net(), data(40, {5: "gradient"}), run.guarded(), ckpt_path=run.folder / "at.ckpt")


def healthy(run):
    run.fit(Net(), data(30), run.guarded())


def out_of_memory(run):
    with suppress(torch.OutOfMemoryError):
        run.fit(Net(), data(30), run.guarded(), At([25], raising(torch.OutOfMemoryError("CUDA out of memory."))))


def masked(run):
    run.fit(Entropy(), confident(), run.guarded())


def interrupted(run):
    with suppress(SystemExit):
        run.fit(Net(), data(30, {5: "input"}), run.guarded(), At([25], raising(SystemExit())))


def untracked_bias():
    """Gets a warning."""
    return Net(lambda parameters: kit.adam(parameters[:-1]))


def warned(run):
    run.fit(untracked_bias(), data(20), run.guarded())


def only_reported(run):
    run.fit(Net(), data(20, {15: "gradient"}), run.guarded(on_nan="report"))


def unprotected(run):
    run.fit(Net(), data(40, {20: "input"}), PrecisionMonitor(), DivergenceMonitor())


def monitors_only(run):
    run.fit(Net(), data(20), PrecisionMonitor())


def no_callback(run):
    run.fit(Net(), data(5))


def diverged(run):
    run.case("warmup_peak_lr_divergence", run.guarded(), max_steps=46)


def stopped(run):
    run.case("warmup_peak_lr_divergence", run.guarded())


def healed(run):
    run.case("warmup_peak_lr_divergence", run.guarded(heal="all"))


def healed_under_accumulation(run):
    run.case("warmup_peak_lr_divergence", run.guarded(heal="all"), accumulate_grad_batches=4, max_epochs=12)


def accumulated(run):
    run.fit(Net(), data(200, {152: "loss"}), run.guarded(), accumulate_grad_batches=8)


def resumed(run):
    """From the checkpoint of a run in another folder."""
    first = Run(run.folder.with_name("before_the_resume"))
    faults = dict.fromkeys(range(5, 124, 7), "input")
    saver = ModelCheckpoint(first.folder, "at", every_n_train_steps=125)
    first.fit(untracked_bias(), data(160, faults), NaNGuard(), saver, max_steps=125)
    run.fit(untracked_bias(), data(160), run.guarded(), ckpt_path=first.folder / "at.ckpt")


def collapsed(run):
    run.case("noisy_or_scaler_collapse", run.guarded(heal="none"))


def regressed(run):
    declines.fit(declines.Classifier(declines.burst), run.guarded(), logger=run.logger())


def rescued(run):
    declines.fit(declines.Classifier(declines.burst), run.guarded(heal="all"), logger=run.logger())


def attention_grows(run):
    run.fit(test_attention.Model(rate=3.0), test_attention.text(20), run.guarded())


def gan(run):
    run.case("gan_with_toggled_optimizers", run.guarded(), max_epochs=1)


class Line(L.LightningModule):
    """The cheapest model there is. A batch is the factor of its loss."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return batch * self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-6)


def long(run):
    factors = 1 + 0.1 * torch.rand(6000, generator=torch.Generator().manual_seed(0))
    factors[SPIKE], factors[HOLE] = 3.0, kit.NAN  # so small a spike is no finding: only its size can keep it in view
    kit.trainer(run.guarded(monitors=False), logger=run.logger()).fit(Line(), factors)


def rows(count, bad, seed):
    samples = [
        {key: batch[key][row] for key in ("x", "y", "gate")}
        for batch in data(count // 8, seed=seed)
        for row in range(8)
    ]
    for index, sample in enumerate(samples):
        sample["name"] = FORMULA if index == bad[0] else f"scan-{index:04d}"
        sample["gate"] = torch.tensor(-1.0 if index in bad else 1.0)
    return DataLoader(samples, batch_size=8)


def dirty(run):
    trainer = kit.trainer(run.guarded(sample_id_field="name"), logger=run.logger(), max_epochs=2)
    trainer.fit(kit.Validated(), rows(320, BAD_TRAINING_ROWS, seed=1), rows(64, [BAD_VALIDATION_ROW], seed=2))


RECIPES = [
    killed,  # first, so that it has long been silent when the others are done
    requeued,
    healthy,
    out_of_memory,
    interrupted,
    warned,
    only_reported,
    masked,
    unprotected,
    monitors_only,
    no_callback,
    diverged,
    stopped,
    healed,
    healed_under_accumulation,
    accumulated,
    resumed,
    collapsed,
    regressed,
    rescued,
    attention_grows,
    gan,
    dirty,
    long,
]


def make(folder, recipes=RECIPES):
    runs = {}
    for recipe in recipes:
        run = runs[recipe.__name__] = Run(Path(folder, recipe.__name__))
        with _listening(run.said), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
            recipe(run)
    return runs


@contextmanager
def _listening(said):
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logger = logging.getLogger("lightning_nanguard")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
