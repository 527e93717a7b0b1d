"""After a read has tripped: exactly what is non-finite, since when, and on which rank."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from lightning_nanguard import batches, reductions, tensors
from lightning_nanguard.carry import Carry
from lightning_nanguard.checks.gate import Gate, bad_rates
from lightning_nanguard.checks.overflows import FLOOR
from lightning_nanguard.checks.state import bad_optimizer_state
from lightning_nanguard.layout import parameters_of
from lightning_nanguard.ranks import Ranks
from lightning_nanguard.steps import Fault, Reading, Step

# Of two faults in one step, the earlier in this list explains the later.
_ORDER = ("weight", "optimizer state", "exception", "loss", "buffer", "gradient", "learning rate", "spike")
_NAMED = 3


def is_suspect(reading: Reading) -> bool:
    """Whether a reading needs a closer look. A finite sum that overflowed is cleared by that look."""
    loss, norm = reading.loss or 0.0, reading.grad_norm or 0.0
    gradients_ok = reading.overflow or math.isfinite(norm)
    return (
        reading.flags.raised
        or reading.flags.bad_rate
        or not (reading.state_ok and math.isfinite(loss) and gradients_ok)
    )


def inspect(gate: Gate, reading: Reading, window: Sequence[Step], now: Step, validated: bool) -> Fault | None:
    """This rank's fault, if it has one. `window` holds the unchecked steps, and `now` is the latest step of all."""
    if gate.ranks.loss_only:
        return _in_forward(reading, window, now)
    layout = gate.layout
    weights = gate.baseline.damaged(layout, layout.weights)
    buffers = gate.baseline.damaged(layout, layout.buffers(), between_steps=not window)
    fault = _in_update(gate, weights, now)
    if fault is None and weights and window and not validated and _all_finite(gate.at_start):
        fault = _in_forward(reading, window, now) or _listing(at(now, "weight", "backward"), weights, layout.weights)
        fault.spoilt, fault.broken = weights, True
    fault = fault or _between_steps(gate, weights, buffers, window, now, validated)
    buffers = gate.baseline.damaged(layout, {name: layout.buffers()[name] for name in buffers})  # it may have learnt
    if fault is None:
        fault = (
            _in_forward(reading, window, now) or _in_buffers(gate, buffers, window) or _in_backward(gate, reading, now)
        )
    if fault is None:
        return None
    if fault.optimizer is None:
        fault.optimizer = layout.index_of(reading.optimizer)
    kept = window[0].kept if window else None
    fault.broken |= any(kept is None or kept.buffer(name) is None for name in buffers)
    if reading.scale is not None:  # an overflow that the scaler handles would hide the real fault from a replay
        fault.scale = min(reading.scale, 1.0) if reading.protected or fault.symptom != "gradient" else reading.scale
        if fault.symptom == "gradient" and reading.scale <= FLOOR:  # so small that unscaling by it overflows
            fault.scale_before = reading.scale
        fault.evidence["loss scale"] = f"{reading.scale:g}"
    return fault


def at(step: Step, symptom: str, phase: str) -> Fault:
    return Fault(symptom, phase, step.index, step.epoch, step.batch_idx)


def bad_fields(step: Step | None) -> list[str]:
    return reductions.non_finite(batches.tensors_in(step.batch)) if step else []


def bad_carried(step: Step, carry: Carry) -> list[str]:
    """The plain attributes that held a NaN when a step began."""
    values = step.kept.values if step.kept else {}
    before = {name: values[id(tensor)][1] for name, tensor in carry.tensors().items() if id(tensor) in values}
    return [name for name in reductions.non_finite(before) if tensors.has_nan(before[name])]


def bad_gradients(gate: Gate, reading: Reading) -> list[str]:
    parameters = parameters_of(reading.optimizer) if reading.optimizer else []
    return reductions.non_finite({gate.layout.name(p): p.grad for p in parameters if p.grad is not None})


def agree(ranks: Ranks, fault: Fault | None) -> Fault | None:
    """The earliest fault of any rank. Every rank gets the same one."""
    if fault is not None:
        fault.rank, fault.host = ranks.rank, ranks.host
    faults = [found for found in ranks.gather(fault) if found is not None]
    if not faults:
        return None
    first = min(faults, key=lambda f: (not f.broken, f.symptom == "gradient", f.step, _ORDER.index(f.symptom)))
    first.witnesses = [found.rank for found in faults if (found.step, found.symptom) == (first.step, first.symptom)]
    if ranks.size > 1:
        first.evidence["ranks"] = f"seen on {first.witnesses} of {ranks.size}"
    return first


def _in_update(gate: Gate, weights: list[str], now: Step) -> Fault | None:
    layout = gate.layout
    for optimizer, step, verdict in gate.updates:
        own = {layout.name(parameter) for parameter in parameters_of(optimizer)}
        names = [name for name in weights if name in own]
        if names and not _all_finite(verdict):
            fault = _listing(at(step, "weight", "optimizer"), names, layout.weights)
            fault.optimizer, fault.broken = layout.index_of(optimizer), True
            return fault
    state = layout.optimizer_state()
    if weights or not (names := bad_optimizer_state(layout)):
        return None
    last, step = gate.updates[-1][:2] if gate.updates else (None, now)
    fault = _listing(at(step, "optimizer state", "optimizer"), names, state)
    fault.optimizer, fault.broken = layout.index_of(last), True
    return fault


def _between_steps(
    gate: Gate, weights: list[str], buffers: list[str], window: Sequence[Step], now: Step, validated: bool
) -> Fault | None:
    if window and window[0].kept:
        before = {name: value for name in buffers if (value := window[0].kept.buffer(name)) is not None}
        buffers = gate.baseline.damaged(gate.layout, before, between_steps=True)
    if not weights and not buffers:
        return None
    fault = at(now, "weight" if weights else "buffer", "validation" if validated else "state")
    fault.step = now.index + 1 if validated else max(0, window[0].index - 1) if window else max(0, now.index)
    fault.batch_idx, fault.broken = None, True
    return _listing(fault, weights or buffers, gate.layout.state())


def _in_forward(reading: Reading, window: Sequence[Step], now: Step) -> Fault | None:
    bad = {index: value for index, loss in reversed(reading.losses) if not math.isfinite(value := loss.item())}
    for step in window or [now]:
        if step.error:
            fault = at(step, "exception", "forward")
            fault.evidence["exception"] = step.error
            return fault
        if step.index in bad:
            break
    if not bad:
        return None
    fault = at(step, "loss", "forward")
    fault.evidence["loss"] = str(bad.get(step.index, math.nan))
    return fault


def _in_buffers(gate: Gate, buffers: list[str], window: Sequence[Step]) -> Fault | None:
    if not buffers or not window:
        return None
    afterwards = [step.kept.buffer(buffers[0]) if step.kept else None for step in window[1:]]
    step = next((step for step, t in zip(window, afterwards) if t is not None and not tensors.is_finite(t)), window[-1])
    return _listing(at(step, "buffer", "forward"), buffers, gate.layout.buffers())


def _in_backward(gate: Gate, reading: Reading, now: Step) -> Fault | None:
    if reading.optimizer is None:
        return None
    if not reading.overflow and (names := bad_gradients(gate, reading)):
        grads = {name: grad for name in names if (grad := gate.layout.weights[name].grad) is not None}
        return _listing(at(now, "gradient", "backward"), names, grads)
    if groups := bad_rates(reading.rates):
        fault = at(now, "learning rate", "optimizer")
        fault.names = [f"group {index}" for index in groups]
        fault.evidence["learning rate"] = str(reading.optimizer.param_groups[groups[0]]["lr"])
        return fault
    return None


def _all_finite(verdict: Sequence[torch.Tensor] | None) -> bool:
    return verdict is not None and all(part.isfinite() for part in verdict)


def _listing(fault: Fault, names: list[str], values: dict[str, torch.Tensor]) -> Fault:
    fault.names = names
    shown = "; ".join(f"{name} ({tensors.census(values[name])})" for name in names[:_NAMED])
    fault.evidence["non-finite"] = shown + (f"; and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
    return fault
