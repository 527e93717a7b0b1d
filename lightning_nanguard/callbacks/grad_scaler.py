"""`GradScalerMonitor`."""

from __future__ import annotations

import math
from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_nanguard import reductions, tensors
from lightning_nanguard.checks.overflows import FLOOR
from lightning_nanguard.layout import Layout, parameters_of
from lightning_nanguard.steps import Reading
from lightning_nanguard.watching.listener import Listener
from lightning_nanguard.watching.watcher import Watcher

if TYPE_CHECKING:
    from lightning_nanguard.watching.watch import Watch

_STALL = 12  # overflows in a row, after the warm-up: the scale has fallen 4096-fold
_STALL_OF_FAULTS = 5  # skips in a row that no scale could cure
_INSPECTED = 4  # first updates of an optimizer, in which clipping is looked for
_CLIP_THRESHOLD = 16.0  # above any that users clip at; far below a scaled gradient
_LOG_EVERY = 50


class GradScalerMonitor(Watcher):
    """Watches the loss scale of Lightning's GradScaler or the user's own, and every update that is skipped."""

    def _listen(self, watch: Watch) -> Listener:
        return _Scalers(watch, self._findings, self._memory)


class _Scalers(Listener):
    _after_backward: dict[int, Tensor | None]

    def new_layout(self, old: Layout | None) -> None:
        self._after_backward = {}
        if old is None or old.optimizers != self.watch.layout.optimizers:
            self._inspected: Counter[int] = Counter()

    def after_backward(self) -> None:
        layout = self.watch.layout
        for index, optimizer in enumerate(layout.optimizers) if layout.scalers else ():
            if self._inspected[index] < _INSPECTED:
                self._after_backward[index] = reductions.gradient_norm(
                    parameters_of(optimizer), self.watch.ranks.device
                )

    def checked(self, reading: Reading) -> None:
        skipped = reading.overflow or reading.vetoed
        self.rest_until(0 if skipped else math.inf)  # a run with a scaler never rests
        if reading.scaler is None and not skipped and not self.memory:
            return
        index = self.watch.layout.index_of(reading.optimizer) or 0
        counts = self.memory.setdefault(str(index), {"updates": 0, "skipped": 0, "streak": 0, "overflows": {}})
        previous = counts["streak"]
        counts["updates"] += not skipped
        counts["skipped"] += skipped
        counts["streak"] = previous + 1 if skipped else 0
        name = type(reading.optimizer).__name__
        if reading.scaled and not reading.protected:
            said = (
                "It is stepped directly, so it gets gradients that are still scaled, and no overflow is skipped. "
                "Step it through the scaler: in Lightning, through the object that self.optimizers() gives."
            )
            self.find("scaler-misuse", "warning", f"{name} {index}", said)
        if reading.overflow and not reading.vetoed:
            self._count_overflows(reading, counts["overflows"])
        if skipped:
            self._check_streak(reading, counts, f"{name} {index}")
        elif previous >= 3 and reading.scaler and reading.optimizer and self._steps_its_scheduler(reading.optimizer):
            said = (
                f"Its scheduler has advanced over {counts['skipped']} skipped updates. That matters only if the "
                "warm-up is about as short."
            )
            self.find("scheduler-ran-ahead", "info", f"{name} {index}", said)
        if reading.scale is not None and (skipped or previous or counts["updates"] % _LOG_EVERY == 1):
            self.watch.log(
                {
                    f"scaler/{index}/scale": reading.scale,
                    f"scaler/{index}/skipped": counts["skipped"],
                    f"scaler/{index}/streak": counts["streak"],
                }
            )

    def before_update(self, reading: Reading) -> None:
        """Clipping a scaled gradient leaves entries no larger than the threshold, where the scale made them huge."""
        index = self.watch.layout.index_of(reading.optimizer) or 0
        before, scale = self._after_backward.pop(index, None), reading.scale
        self._inspected[index] += 1
        if before is None or not scale or scale < 128 or reading.optimizer is None:
            return
        grads = [
            g
            for p in parameters_of(reading.optimizer)
            if p.grad is not None and (g := tensors.floats(p.grad)) is not None
        ]
        if not grads:
            return
        factor, device = 1.0 if reading.scaled else scale, self.watch.ranks.device
        largest = torch.stack(
            [torch.linalg.vector_norm(grad, math.inf).to(device, torch.float32) for grad in grads]
        ).max()
        place = f"{type(reading.optimizer).__name__} {index}"

        def receive(values: list[float]) -> None:
            was, now, top = values[0], values[1] * factor, values[2] * factor
            if 0 < now < 0.05 * was and top <= _CLIP_THRESHOLD:
                said = (
                    f"Its gradients are clipped while they still carry the loss scale, which left {now / was:.1g} of "
                    "them. Clip after unscaling: in on_before_optimizer_step, or after scaler.unscale_(optimizer)."
                )
                self.find("scaler-misuse", "warning", place, said)

        self.watch.gate.request(torch.stack([before, reductions.each_norm(grads, device).norm(), largest]), receive)

    def _check_streak(self, reading: Reading, counts: dict[str, Any], place: str) -> None:
        streak, scale = counts["streak"], reading.scale
        incurable = reading.vetoed or not math.isfinite(reading.loss or 0.0)
        collapsed = scale is not None and scale <= FLOOR and streak > 1
        if collapsed or (incurable and streak >= _STALL_OF_FAULTS) or (counts["updates"] and streak >= _STALL):
            worst = [name for name, _ in Counter(counts["overflows"]).most_common(3)]
            said = f"{streak} updates in a row were skipped" + (
                f", and the loss scale is {scale:g}" if scale is not None else ""
            )
            said += f". These overflow most: {', '.join(worst)}" if worst and not incurable else ""
            fix = "the incidents give the cause" if reading.vetoed else "find the op that is non-finite"
            self.find("stalled", "warning", place, f"{said}. The model is not learning: {fix}.")
        elif counts["updates"] and sum(counts["overflows"].values()) and counts["skipped"] == 10:
            worst = [f"{name} ({count})" for name, count in Counter(counts["overflows"]).most_common(3)]
            self.find(
                "routine-overflow",
                "info",
                place,
                f"The scaler has skipped 10 updates while probing. These overflow most: {', '.join(worst)}.",
            )

    def _count_overflows(self, reading: Reading, overflows: dict[str, int]) -> None:
        assert reading.optimizer is not None
        grads = {self.watch.layout.name(p): p.grad for p in parameters_of(reading.optimizer) if p.grad is not None}

        def receive(norms: list[float]) -> None:
            counted = Counter(overflows) + Counter(name for name, norm in zip(names, norms) if not math.isfinite(norm))
            overflows.clear()
            overflows.update(counted.most_common(32))

        names = list(grads)[::-1]  # an overflow spreads towards the input, so of equals the last layer is its source
        self.watch.gate.request(reductions.each_norm([grads[name] for name in names], self.watch.ranks.device), receive)

    def _steps_its_scheduler(self, optimizer: Any) -> bool:
        configs = self.watch.trainer.lr_scheduler_configs
        return any(config.interval == "step" and config.scheduler.optimizer is optimizer for config in configs)
