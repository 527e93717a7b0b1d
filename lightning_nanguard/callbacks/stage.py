"""`StageMonitor` and `start_stage`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any

import lightning.pytorch as pl
from torch.nn.parallel import DistributedDataParallel

from lightning_nanguard import arguments, restage
from lightning_nanguard.layout import Layout, common_place
from lightning_nanguard.records import Finding
from lightning_nanguard.steps import Fault, Reading
from lightning_nanguard.watching.listener import Listener
from lightning_nanguard.watching.watch import Watch
from lightning_nanguard.watching.watcher import Watcher


def start_stage(
    trainer: pl.Trainer, *, freeze: Sequence[str] = (), unfreeze: Sequence[str] = (), keep_schedule: bool = False
) -> None:
    """Begin a new stage, after you have added, replaced or frozen modules. Call it on every rank, between steps.

    It clears stale gradients, moves new modules to the run's device and dtype, wraps the model in DDP again, and calls
    `configure_optimizers` again, keeping the optimizer state of the parameters that survive.

    Args:
        trainer: The trainer that is fitting.
        freeze: Names of modules or parameters to freeze. Normalisation layers also stop updating their statistics.
        unfreeze: Names to make trainable, after `freeze` is applied.
        keep_schedule: Whether the new schedulers go on from where the old ones were, instead of starting over.
    """
    if getattr(getattr(trainer, "state", None), "fn", None) != "fit" or not trainer.optimizers:
        arguments.refuse("trainer", trainer, "a Trainer that is fitting, as self.trainer is in on_train_epoch_start")
    restage.set_trainable(
        trainer.lightning_module, arguments.names("freeze", freeze), arguments.names("unfreeze", unfreeze)
    )
    restage.rebuild(trainer, arguments.flag("keep_schedule", keep_schedule))


class StageMonitor(Watcher):
    """Notices changes of input size, parameters, trainable set, optimizer or scheduler, and records what they did."""

    def _listen(self, watch: Watch) -> Listener:
        return _Stages(watch, self._findings, self._memory)


class _Stages(Listener):
    def __init__(self, watch: Watch, findings: list[Finding], memory: dict[str, Any]) -> None:
        super().__init__(watch, findings, memory)
        self._before = ""
        self._open: tuple[int, str] | None = None  # a change whose effect is still being measured
        self._last = watch.stage
        self._wrapper: Any = None

    def new_layout(self, old: Layout | None) -> None:
        layout, wrapper = self.watch.layout, self.watch.trainer.strategy.model
        trainable = {id(layout.parameters[name]): name for name in layout.parameters if name in layout.trainable}
        if old is None or wrapper is not self._wrapper:
            self._wrapper, self._wrapped = wrapper, trainable
        elif isinstance(wrapper, DistributedDataParallel) and self.watch.ranks.size > 1:
            unknown = [name for key, name in trainable.items() if key not in self._wrapped]
            frozen = [name for key, name in self._wrapped.items() if key not in trainable]
            if unknown or (frozen and not wrapper.find_unused_parameters):
                harm = (
                    "never averages its gradients, so the ranks drift apart"
                    if unknown
                    else "still waits for its gradients"
                )
                said = (
                    f"The trainable set changed under the old DistributedDataParallel wrapper, which {harm}. Call "
                    "start_stage(trainer) after the change."
                )
                self.find("stale-ddp-wrapper", "warning", common_place(unknown or frozen), said)

    def checked(self, reading: Reading) -> None:
        watch = self.watch
        if watch.stage is not self._last:
            self._close(watch.before_stage)
            self._open, self._last, self._before = watch.stage, watch.stage, _levels(watch.before_stage)
            self.memory["stage"] = self.memory.get("stage", 0) + 1
            watch.log({"stage": self.memory["stage"]})
        if len(watch.recent) == watch.recent.maxlen:
            self._close(watch.recent)
        self.rest_until(0 if self._open else math.inf)

    def faulted(self, fault: Fault) -> None:
        self._close(self.watch.recent)

    def finish(self) -> None:
        self._close(self.watch.recent)

    def _close(self, after: Sequence[Reading]) -> None:
        if self._open:
            (step, change), self._open = self._open, None
            said = f"{change[0].upper()}{change[1:]}. Before: {self._before}. After: {_levels(after)}."
            self.watch.report(self, Finding(code="stage-change", severity="info", step=step, place=None, message=said))


def _levels(readings: Sequence[Reading]) -> str:
    columns = {"loss": [r.loss for r in readings], "gradient norm": [r.grad_norm for r in readings]}
    finite = {name: [v for v in values if v is not None and math.isfinite(v)] for name, values in columns.items()}
    return (
        ", ".join(f"{name} {statistics.median(values):.3g}" for name, values in finite.items() if values)
        or "no finite update"
    )
