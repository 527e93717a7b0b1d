"""`PrecisionMonitor`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torchmetrics import MinMetric

from lightning_nanguard import arguments, reductions, tensors
from lightning_nanguard.checks import activations
from lightning_nanguard.checks.activations import Sample
from lightning_nanguard.steps import Reading, Step
from lightning_nanguard.watching.listener import Listener
from lightning_nanguard.watching.watcher import Watcher

if TYPE_CHECKING:
    from lightning_nanguard.watching.watch import Watch

_LOW = 2.0  # bits of headroom: a quarter of the dtype's maximum
_CLOSE = 7.0  # bits, below which a falling headroom is sampled often
_LARGEST_LOST_GRADIENT = 2.0**-16


class PrecisionMonitor(Watcher):
    """Samples each layer's headroom to its dtype's maximum, and the gradients that underflow.

    Args:
        every_n_steps: The most batches between two samples. They come sooner at the start of a stage, and while a
            layer is closing in on the maximum.
    """

    def __init__(self, *, every_n_steps: int = 200) -> None:
        super().__init__()
        self.every_n_steps = arguments.whole("every_n_steps", every_n_steps, 1)

    def _listen(self, watch: Watch) -> Listener:
        return _Precision(watch, self)


class _Precision(Listener):
    def __init__(self, watch: Watch, monitor: PrecisionMonitor) -> None:
        super().__init__(watch, monitor._findings, monitor._memory)
        self._every = monitor.every_n_steps
        self._gap = 1
        self._sample: Sample | None = None
        self._handles: list[Any] = []
        self._epoch_least = math.inf
        self._scaled = False

    def step_start(self, step: Step) -> None:
        watch = self.watch
        first = step.index == watch.first_step or watch.stage_is_pending
        if first:  # it may compile code, which must not find our hooks
            self._gap = 1
            self.rest_until(step.index + 1)
            self._handles = activations.recurrent_dtypes(
                activations.hookable(watch.layout), self._compare, watch.output.failures
            )
        elif step.index >= self.resting_until and not watch.ranks.loss_only:
            self._sample = Sample(activations.hookable(watch.layout), watch.output.failures)
            self.rest_until(step.index + self._every)  # until its values have been read

    def checked(self, reading: Reading) -> None:
        self._scaled |= reading.scaler is not None
        episode = self.watch.trend.episode
        if self.watch.high and episode and 2 <= episode.length <= 8:  # so that the heat map shows who went first
            self.rest_until(self.watch.now.index + 1)
        if self._sample is not None and reading.vetoed:  # a bad batch says nothing about the model's range
            self.finish()
            self.rest_until(self.watch.now.index + 1)
        if self._sample is not None and not reading.overflow:
            self._log_gradients((reading.scale or 1.0) if reading.scaled else 1.0)

    def step_end(self, step: Step) -> None:
        sample = self._sample
        if sample is None and not self._handles:
            return
        self.finish()
        if sample is None or not sample.peaks:
            return
        device = self.watch.ranks.device
        peaks = [torch.stack(values).abs().max().to(device, torch.float32) for _, values in sample.peaks.values()]
        dtypes = {name: dtype for name, (dtype, _) in sample.peaks.items()}
        self.watch.gate.request(torch.stack(peaks), lambda values: self._headroom(step.index, dtypes, values))
        if sample.gradients:
            names = list(sample.gradients)
            counts = torch.stack([values.to(device) for values in sample.gradients.values()])
            self.watch.gate.request(counts, lambda values: self._underflow(names, values))

    def epoch_end(self) -> None:
        least = MinMetric().to(self.watch.ranks.device)  # over the ranks, each of which samples its own batches
        least.update(self._epoch_least)
        if math.isfinite(value := least.compute().item()):
            self.watch.log({"precision/headroom_epoch": value})
        self._epoch_least = math.inf

    def finish(self) -> None:
        for handle in self._handles:
            handle.remove()
        if self._sample is not None:
            self._sample.remove()
        self._sample, self._handles = None, []

    def _headroom(self, step: int, dtypes: dict[str, torch.dtype], peaks: list[float]) -> None:
        usable = {name: peak for name, peak in zip(dtypes, peaks) if 0 < peak < math.inf}
        bits = {name: math.log2(torch.finfo(dtypes[name]).max) - math.log2(peak) for name, peak in usable.items()}
        if not bits:
            return
        shown = {name: bits.get(name, math.nan) for name, peak in zip(dtypes, peaks) if peak}
        self.watch.output.layers("headroom", step, shown)
        tightest = min(bits, key=bits.__getitem__)
        least, (then, before) = bits[tightest], self.memory.get("headroom", (step, bits[tightest]))
        fall = (before - least) / max(1, step - then)  # bits a step
        self.memory["headroom"], self._epoch_least = [step, least], min(self._epoch_least, least)
        self.watch.log({"precision/headroom": least, "precision/headroom_trend": -100 * fall})
        self._gap = min(4 * self._gap, self._every)
        if fall > 0 and least < _CLOSE and least > _LOW:  # be back before a quarter of what is left has gone
            self._gap = max(1, min(self._gap, int(least / 4 / fall)))
        self.rest_until(step + self._gap)
        if least < _LOW and not self.has_found("low-headroom"):
            name = next(name for name in bits if bits[name] < _LOW)  # the first to run; later ones inherit from it
            dtype = dtypes[name]
            said = (
                f"Its outputs reach {usable[name]:.5g}, {usable[name] / torch.finfo(dtype).max:.0%} of the largest "
                f"{tensors.dtype_name(dtype)}"
            )
            said += f", and double every {round(1 / fall, None if fall < 1 else 2):g} steps" if fall > 0.002 else ""
            said += (
                f" (precision {self.watch.trainer.precision}). Normalise its inputs, run it in float32, or train in "
                "bf16."
            )
            self.find("low-headroom", "warning", name, said)

    def _underflow(self, names: list[str], values: list[float]) -> None:
        largest, nonzero, tiny = values[0::3], values[1::3], values[2::3]
        if not sum(nonzero) or not all(map(math.isfinite, largest)):
            return
        share = sum(tiny) / sum(nonzero)
        self.watch.log({"precision/underflow_share": share})
        lost = [name for name, top in zip(names, largest) if top < _LARGEST_LOST_GRADIENT]
        # Later in a run, tiny gradients are what a model that has learnt its task gives.
        early = self.watch.now.index < 100
        if (
            early
            and not (self._scaled or self.has_found("missing-scaler"))
            and share >= 0.5
            and 2 * len(lost) >= len(names)
        ):
            said = (
                f"{share:.0%} of the float16 gradients that are not yet 0 are below 1e-6, and nothing scales the "
                "loss. Use precision='16-mixed', which has a GradScaler, or bf16."
            )
            self.find("missing-scaler", "warning", lost[-1], said)

    def _log_gradients(self, scale: float) -> None:
        layout, step = self.watch.layout, self.watch.now.index
        grads = [
            (name.rpartition(".")[0] or name, p.grad) for name, p in layout.parameters.items() if p.grad is not None
        ]
        grads = grads[:: len(grads) // 2000 + 1]
        layers = [layer for layer, _ in grads]

        def receive(norms: list[float]) -> None:
            joined: dict[str, float] = {}
            for layer, norm in zip(layers, norms):
                joined[layer] = math.hypot(joined.get(layer, 0.0), norm / scale)
            self.watch.output.layers("gradient", step, joined)

        if grads and self.watch.trainer.loggers:
            self.watch.gate.request(reductions.each_norm([grad for _, grad in grads], self.watch.ranks.device), receive)

    def _compare(self, name: str, dtypes: dict[str, torch.dtype]) -> None:
        autocast = torch.is_autocast_enabled(self.watch.ranks.device.type)
        compared = {dtype for part, dtype in dtypes.items() if not (autocast and part == "weights")}
        if len(compared) > 1:
            said = ", ".join(f"{part} {tensors.dtype_name(dtype)}" for part, dtype in dtypes.items())
            said = (
                f"It is called with {said}. Make its initial states with input.new_zeros(...), or cast them to the "
                "input's dtype."
            )
            self.find(
                "dtype-mismatch",
                "info" if autocast and dtypes.get("weights") not in tensors.HALF else "warning",
                name,
                said,
            )
