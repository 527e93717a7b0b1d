"""Each layer's headroom to its dtype's maximum, and the gradients that underflow."""

from __future__ import annotations

import math
from contextlib import ExitStack

import torch

from lightning_nanguard.core.enums import FindingCode, Severity
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.health import Observation, UpdateStatus
from lightning_nanguard.monitors.activations import Sample, watch_recurrent_dtypes
from lightning_nanguard.monitors.attention import Attention
from lightning_nanguard.monitors.base import Hazard, Monitor, MonitorContext
from lightning_nanguard.monitors.sample_schedule import SampleSchedule
from lightning_nanguard.utils import norms, tensors

_LOW = 2.0  # bits of headroom: a quarter of the dtype's maximum
_CLOSE = 7.0  # bits, below which a falling headroom is sampled often
_LARGEST_LOST_GRADIENT = 2.0**-16
_EARLY = 100  # steps. Later in a run, tiny gradients are what a model that has learnt its task gives.
_MAX_GRADIENTS = 2000  # in a column of the heat map


class Precision(Monitor):
    """Samples soon after a stage begins, then less and less often, down to one in `interval` steps."""

    name = "precision"

    def __init__(self, context: MonitorContext, interval: int) -> None:
        super().__init__(context)
        self._schedule = SampleSchedule(context.loop, context.trend, interval)
        self._sample: Sample | None = None
        self._hooks: ExitStack | None = None  # of the running step
        self._least_in_epoch = math.inf
        self._has_scaler = False
        self.companions = (Attention(context, interval),)

    def on_step_start(self, step: int, begins_stage: bool) -> None:
        if begins_stage:  # it may compile code, which must not find our hooks
            self._schedule.begin_stage(step)
            self._hooks = ExitStack()
            watch_recurrent_dtypes(self.model, self._compare_dtypes, self.context.errors, self._hooks)
        elif self._schedule.takes(step, self.model.topology.manual) and self.context.loop.capabilities.sees_gradients:
            self._hooks = ExitStack()
            self._sample = Sample(self.model, self.context.errors, self._hooks)

    def on_check(self, observation: Observation) -> None:
        self._has_scaler |= observation.health.scale is not None
        if not self._schedule.note_update(observation) and self._sample is None:
            return
        if observation.status is UpdateStatus.REJECTED:  # a bad batch says nothing about the model's range
            self.close()
            self._schedule.ask_again()
        elif observation.status is UpdateStatus.APPLIED and self.context.loop.loggers.scalar_loggers():
            self._log_gradients(observation)

    def on_step_end(self) -> None:
        sample = self._sample
        self.close()
        if sample is None or not sample.peaks:
            return
        device = self.context.world.device
        step = self.context.current_step()
        peaks = [torch.stack(each.values).abs().max().to(device, torch.float32) for each in sample.peaks.values()]
        dtypes = {name: each.dtype for name, each in sample.peaks.items()}
        self.fetch(torch.stack(peaks), lambda values: self._judge_headroom(step, dtypes, dict(zip(dtypes, values))))
        if names := list(sample.gradients):
            counts = torch.stack([values.to(device) for values in sample.gradients.values()])
            self.fetch(counts, lambda values: self._judge_underflow(names, values))

    def on_fault(self, fault: Fault) -> None:
        """A rollback or a remedy may follow."""
        if fault.needs_rollback or self.context.trend.onset is not None:
            self._schedule.start_over()
        else:
            self._schedule.ask_again()

    def on_epoch_end(self) -> None:
        least = min(self.context.world.all_gather_object(self._least_in_epoch))  # each rank samples its own batches
        self._least_in_epoch = math.inf
        if math.isfinite(least):
            self.context.log({"precision/headroom_epoch": least})

    def close(self) -> None:
        if self._hooks:
            self._hooks.close()
        self._hooks = None
        self._sample = None

    def _judge_headroom(self, step: int, dtypes: dict[str, torch.dtype], peaks: dict[str, float]) -> None:
        usable = {name: peak for name, peak in peaks.items() if 0 < peak < math.inf}
        bits = {name: math.log2(torch.finfo(dtypes[name]).max) - math.log2(peak) for name, peak in usable.items()}
        context = self.context
        context.log_layers("headroom", step, {name: bits.get(name, math.nan) for name, peak in peaks.items() if peak})
        if not bits:
            return
        least = min(bits.values())
        earlier_step, earlier_least = context.memory.get("headroom", (step, least))
        fall = (earlier_least - least) / max(1, step - earlier_step)  # bits a step
        context.memory["headroom"] = [step, least]
        context.log({"precision/headroom": least, "precision/headroom_trend": -100 * fall})
        self._least_in_epoch = min(self._least_in_epoch, least)
        is_closing_in = fall > 0 and _LOW < least < _CLOSE  # then be back before a quarter of what is left has gone
        self._schedule.plan_after(step, int(least / 4 / fall) if is_closing_in else None)
        if least < _LOW and not self.has_reported(FindingCode.LOW_HEADROOM):
            name = next(name for name in bits if bits[name] < _LOW)  # the first to run; later ones inherit from it
            self._report_low_headroom(name, peaks[name], dtypes[name], fall)

    def _report_low_headroom(self, name: str, peak: float, dtype: torch.dtype, fall: float) -> None:
        share = peak / torch.finfo(dtype).max
        message = f"This layer's outputs reach {peak:.5g}, {share:.0%} of the largest {tensors.dtype_name(dtype)}"
        if fall > 0.002:
            message += f", and double every {round(1 / fall, None if fall < 1 else 2):g} steps"
        message += (
            f" (precision {self.context.loop.settings.precision}). Normalise its inputs, run it in float32, or train "
            "in bf16."
        )
        self.report(Hazard(FindingCode.LOW_HEADROOM, Severity.WARNING, name, message))

    def _judge_underflow(self, names: list[str], values: list[float]) -> None:
        largest = values[0::3]
        nonzero = sum(values[1::3])
        if not nonzero or not all(map(math.isfinite, largest)):
            return
        share = sum(values[2::3]) / nonzero
        self.context.log({"precision/underflow_share": share})
        if self.context.current_step() >= _EARLY or self._has_scaler or self.has_reported(FindingCode.MISSING_SCALER):
            return
        lost = [name for name, peak in zip(names, largest) if peak < _LARGEST_LOST_GRADIENT]
        if share >= 0.5 and 2 * len(lost) >= len(names):
            message = (
                f"{share:.0%} of the float16 gradients that are not yet 0 are below 1e-6, and nothing scales the "
                "loss. Use precision='16-mixed', which has a GradScaler, or bf16."
            )
            self.report(Hazard(FindingCode.MISSING_SCALER, Severity.WARNING, lost[-1], message))

    def _log_gradients(self, observation: Observation) -> None:
        named = [(name, p.grad) for name, p in self.model.parameters.items() if p.grad is not None]
        named = named[:: len(named) // _MAX_GRADIENTS + 1]
        layers = [name.rpartition(".")[0] or name for name, _ in named]

        def receive(values: list[float]) -> None:
            by_layer: dict[str, float] = {}
            for layer, norm in zip(layers, values):
                by_layer[layer] = math.hypot(by_layer.get(layer, 0.0), norm / observation.gradient_scale)
            self.context.log_layers("gradient", observation.step, by_layer)

        if named:
            self.fetch(norms.each_norm([gradient for _, gradient in named], self.context.world.device), receive)

    def _compare_dtypes(self, name: str, dtypes: dict[str, torch.dtype]) -> None:
        autocast = torch.is_autocast_enabled(self.context.world.device.type)
        if len({dtype for part, dtype in dtypes.items() if not (autocast and part == "weights")}) < 2:
            return
        parts = ", ".join(f"{part} {tensors.dtype_name(dtype)}" for part, dtype in dtypes.items())
        message = (
            f"This layer is called with {parts}. Make its initial states with input.new_zeros(...), or cast them to "
            "the input's dtype."
        )
        is_harmless = autocast and dtypes.get("weights") not in tensors.HALF
        self.report(
            Hazard(FindingCode.DTYPE_MISMATCH, Severity.INFO if is_harmless else Severity.WARNING, name, message)
        )
