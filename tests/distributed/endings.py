"""Scenarios in which only the last rank has trouble, for the tests of the run's status."""

from contextlib import suppress

from lightning.pytorch.loggers import TensorBoardLogger

from lightning_nanguard import NaNGuard, NaNGuardError, PrecisionMonitor
from tests.distributed import runs
from tests.distributed.runs import Net
from tests.helpers.entropy import Entropy, confident
from tests.kit import At, loader


def _fit(model, *callbacks):
    runs.fit(model, *callbacks, logger=TensorBoardLogger(runs.FOLDER, name="", version=""))


def recovered():
    _fit(Net(faults={5: "gradient"}), NaNGuard())


def stopped():
    with suppress(NaNGuardError):
        _fit(Net(faults={5: "input"}), NaNGuard(on_nan="stop"))


def not_finite():
    _fit(Net(faults={5: "input"}), PrecisionMonitor())


def masked():
    class OnLastRank(Entropy):
        def train_dataloader(self):
            return loader(confident(samples=self.global_rank))

    _fit(OnLastRank(), NaNGuard())


def crashed():
    def crash(trainer, _):
        if trainer.global_rank == 1:
            raise MemoryError("only here")

    _fit(Net(), NaNGuard(), At([5], crash))
