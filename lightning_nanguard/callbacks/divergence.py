"""`DivergenceMonitor`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

import lightning.pytorch as pl

from lightning_nanguard import arguments
from lightning_nanguard.steps import Reading
from lightning_nanguard.watching.listener import Listener
from lightning_nanguard.watching.watcher import Watcher

if TYPE_CHECKING:
    from lightning_nanguard.watching.watch import Watch

_PERSISTS = 20  # updates in a row with a loss far above that of the stage's start
_MOST_REJECTED = 3  # spikes in a row, after which the new level is let through


class DivergenceMonitor(Watcher):
    """Reports spikes and sustained growth of the loss and the gradient norm, before they overflow.

    Args:
        on_spike: "report" changes nothing. "skip" and "rollback" treat a finite spike as NaNGuard treats a NaN, and
            need one among the callbacks.
    """

    def __init__(self, *, on_spike: Literal["report", "skip", "rollback"] = "report") -> None:
        super().__init__()
        self.on_spike = arguments.choice("on_spike", on_spike, ("report", "skip", "rollback"))

    def setup(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        if self.on_spike != "report" and not any(isinstance(c, Watcher) and c._recovers for c in trainer.callbacks):
            arguments.refuse("on_spike", self.on_spike, "'report' unless NaNGuard is among the callbacks")
        super().setup(trainer, pl_module, stage)

    def _listen(self, watch: Watch) -> Listener:
        return _Divergence(watch, self)


class _Divergence(Listener):
    def __init__(self, watch: Watch, monitor: DivergenceMonitor) -> None:
        super().__init__(watch, monitor._findings, monitor._memory)
        self._on_spike = monitor.on_spike
        self._rejected = self._far_above = 0
        self._first_losses: dict[int, float] = {}
        watch.trend.load(self.memory.get("trend", []))

    def checked(self, reading: Reading) -> None:
        watch, trend = self.watch, self.watch.trend
        if reading.flags.new_stage:
            self._first_losses.clear()
        self.rest_until(0 if watch.high or trend.onset is not None or len(watch.recent) < 3 else math.inf)
        if reading.vetoed or reading.overflow or reading.loss is None:
            return
        first = self._first_losses.setdefault(watch.series, reading.loss)
        if watch.high and trend.episode:
            self._spike(reading)
        else:
            self._rejected = 0
        if trend.onset is None:
            self._far_above = 0
            return
        self._far_above += reading.loss > first + 10 * max(*map(abs, self._first_losses.values()), 0.1)
        severity: Literal["info", "warning"] = "warning" if self._far_above >= _PERSISTS else "info"
        if trend.growth or severity == "warning":
            said = (
                f"The loss or the gradient norm has been growing since step {trend.onset}; the loss is "
                f"{reading.loss:.3g}, from {first:.3g} at the stage's start. Lower the learning rate, or clip the "
                "gradients."
            )
            self.find("sustained-growth", severity, None, said)

    def remember(self) -> None:
        self.memory["trend"] = self.watch.trend.state()

    def _spike(self, reading: Reading) -> None:
        watch, episode = self.watch, self.watch.trend.episode
        assert episode is not None
        said = f"The {episode.signal} jumped from about {episode.usual:.3g} to {episode.peak:.3g}."
        if episode.length == 1:
            self.memory["spikes"] = self.memory.get("spikes", 0) + 1
            watch.log({"divergence/spikes": self.memory["spikes"]})
            self.find(
                "loss-spike",
                "info",
                episode.signal,
                f"{said} If spikes recur, clip the gradients or look at these batches.",
            )
        if self._on_spike != "report" and watch.guard and self._rejected < _MOST_REJECTED:
            self._rejected += 1
            watch.trend.episode = None  # its update is not applied, so no divergence starts here
            watch.guard.reject(reading, said, roll_back=self._on_spike == "rollback")
