"""Provenance of non-finite values: which op left each one, and which earlier one it came from.

Only records are kept, and only for ops with a non-finite output. A mask or a decoy has its records too, but no chain
leads from it to the symptom.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard import batches, reductions, tensors
from lightning_nanguard.diagnosis import mechanisms
from lightning_nanguard.diagnosis.mechanisms import Mechanism
from lightning_nanguard.diagnosis.mode import Call, address, tensors_of
from lightning_nanguard.diagnosis.scene import Scene
from lightning_nanguard.diagnosis.sites import Site, Sites
from lightning_nanguard.layout import Layout

_OVERWRITING = ("copy", "fill", "zero", "normal", "uniform", "bernoulli", "random", "exponential")
_NEARBY = 16  # ops between the last use of a value and an exception that it provoked


@dataclass(eq=False)
class Event:
    """An op that left non-finite values or, with `source` set, a tensor that held them before the step."""

    order: int
    op: str
    nan: bool
    count: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: list[int]  # along the first dimension
    site: Site = field(default_factory=Site)
    node: str | None = None  # the autograd node that ran it, in backward
    source: str | None = None  # input, weight, buffer, carried, gradient or outside; `op` is then the name
    parent: Event | None = None
    deliberate: bool = False  # an infinity that was written on purpose, such as a mask
    mechanism: Mechanism | None = None  # where a value is born, or first turns into NaN
    operands: str = ""
    magnitude: float | None = None
    parts: list[tuple[int, Event | None]] = field(default_factory=list)  # of a concatenation: length, origin
    dim: int = 0

    def __post_init__(self) -> None:
        self.root: Event = self

    def chain(self) -> list[Event]:
        """From the root to this event."""
        events = [self]
        while events[-1].parent:
            events.append(events[-1].parent)
        return events[::-1]


_Bad = list[tuple[Tensor, Event]]


class Tracer:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._sites = layout, Sites(layout)
        self._events: dict[int, Event] = {}  # by address: the last one that left this memory non-finite
        self._order = 0
        self._decomposition: tuple[int, str] | None = None  # the latest op of torch.linalg
        self._last_use: tuple[int, Event] | None = None
        self.half: set[torch.dtype] = set()

    def seed(self, batch: Any, weights: Mapping[str, Tensor], scene: Scene) -> None:
        groups = {
            "carried": scene.carry.tensors(),
            "buffer": self._layout.buffers(),
            "weight": weights,
            "gradient": {name: weight.grad for name, weight in weights.items() if weight.grad is not None},
            "input": batches.tensors_in(batch),
        }
        for source, named in groups.items():
            for name in reductions.non_finite(named):
                event = self._events[address(named[name])] = self._event(name, named[name])
                usual = source == "input" and scene.donor is not None and name not in scene.fault.inputs
                meant = usual or source == "carried" or (source != "gradient" and name in scene.allowed)
                event.source, event.deliberate = source, meant and not event.nan

    def earliest(self, bad: Sequence[Tensor]) -> Event | None:
        events = [event for event in map(self._event_of, bad) if event]
        return min(
            events, key=lambda e: (not e.nan, next((s.order for s in e.chain() if s.node), e.root.order)), default=None
        )

    def last_used(self) -> Event | None:
        """The non-finite value that was being looked at when the step ended."""
        return self._last_use[1] if self._last_use and self._order - self._last_use[0] <= _NEARBY else None

    def __call__(self, call: Call) -> Any:
        self._order += 1
        site, node = self._sites.here(bool(call.written))
        if call.op.is_view and call.name != "tensor":
            return call.run()
        if "linalg" in call.name:
            self._decomposition = self._order, call.name
        operands = call.inputs
        if call.name in _OVERWRITING and call.written:
            operands = operands[1:]
        elif call.name.endswith("_like") or call.name.startswith("new_") or call.name == "tensor":
            operands = []
        known = [(t, event) for t in operands if (event := self._event_of(t)) and not tensors.is_finite(t)]
        if harmful := [event for _, event in known if not event.deliberate]:
            self._last_use = self._order, harmful[0]
        before = {id(tensor): tensor.clone() for tensor in call.written}
        result = call.run()

        outputs = list({id(t): t for t in (*call.written, *tensors_of(result))}.values())
        viewed = set(map(address, operands)) - {0}  # such ops as unsafe_split give views without saying so
        for position, output in enumerate(outputs):
            if id(output) not in before and address(output) in viewed:
                continue
            if output.dtype in tensors.HALF:
                self.half.add(output.dtype)
            if "empty" in call.name and tensors.is_dense(output):
                output.zero_()  # whatever was in that memory is not the step's doing
            if tensors.is_finite(output):
                if id(output) not in before or _is_whole(output):
                    self._events.pop(address(output), None)
                continue
            own = _own_operands(call, position, len(outputs))
            inputs = [before.get(id(tensor), tensor) for tensor in own]
            bad = [(before.get(id(t), t), event) for t, event in known if any(t is other for other in own)]
            event = self._event(call.name, output)
            event.site, event.node = site, node and node.name().rpartition(":")[2]
            self._link(event, call, inputs, bad or self._outside(inputs, operands, own), output, before)
            earlier = self._events.get(address(output)) if id(output) in before and not _is_whole(output) else None
            if earlier is None or earlier.deliberate or not event.deliberate:
                self._events[address(output)] = event
        return result

    def _link(
        self, event: Event, call: Call, inputs: list[Tensor], bad: _Bad, output: Tensor, before: dict[int, Tensor]
    ) -> None:
        event.magnitude = max(map(mechanisms.magnitude, inputs), default=0.0) or None
        values = output if tensors.is_dense(output) else tensors.floats(output)
        assert values is not None
        born = ~values.isfinite()
        dense = all(map(tensors.is_dense, (*inputs, output)))
        if bad and dense and mechanisms.is_pointwise(call) and call.name not in ("masked_fill", "where", "copy"):
            for tensor, _ in bad:
                born = born & tensor.isfinite() if tensor.ndim <= born.ndim else born & False
        elif bad:
            born = born & False
        if born.any():
            event.mechanism = mechanisms.of_birth(call, inputs, values, born)
            if call.name == "scalar_tensor" and self._decomposition and self._order - self._decomposition[0] <= 3:
                # Such ops as logdet write their NaN or -inf as a constant, where the decomposition has failed.
                event.op, event.mechanism = self._decomposition[1], mechanisms.BAD_MATRIX
            event.deliberate = event.mechanism.kind == "constant" and not event.nan
            if not (bad and event.deliberate):
                event.operands = _ranges(inputs)
                return
            event.mechanism = None
        if call.name in ("cat", "stack") and len(bad) > 1:
            event.dim = call.args[1] if len(call.args) > 1 else 0
            origins = {id(tensor): parent for tensor, parent in bad}
            event.parts = [
                (1 if call.name == "stack" else t.shape[event.dim], origins.get(id(t))) for t in inputs if t.numel()
            ]
        parent = event.parent = self._parent(event, call, bad, values, before)
        event.root, event.deliberate = parent.root, parent.deliberate and not event.nan
        if event.nan and not parent.nan and dense:
            event.mechanism, event.operands = mechanisms.of_first_nan(call, inputs), _ranges(inputs)

    def _parent(self, event: Event, call: Call, bad: _Bad, output: Tensor, before: dict[int, Tensor]) -> Event:
        """Of several non-finite operands, the one that matters: the result changes when it is made finite."""
        pure = (
            not before
            and all(map(tensors.is_dense, call.inputs))
            and torch.Tag.nondeterministic_seeded not in call.op.tags
        )
        if pure and len({parent.root for _, parent in bad}) > 1 and output.numel() == _numel(event):
            bad = [(tensor, parent) for tensor, parent in bad if _matters(call, tensor, output)] or bad
        parents = [parent for _, parent in bad]
        return min(parents, key=lambda p: (p.deliberate, p.node is None, event.nan and not p.nan, p.root.order))

    def _outside(self, inputs: list[Tensor], operands: list[Tensor], own: list[Tensor]) -> _Bad:
        """Non-finite operands that no op of the step has made: a global, or a tensor in a closure."""
        found = []
        for tensor, original in zip(inputs, own):
            if any(original is operand for operand in operands) and not tensors.is_finite(tensor):
                event = self._event("a tensor from outside the step", tensor)
                event.source, event.deliberate = "outside", not event.nan
                found.append((tensor, event))
        return found

    def _event(self, op: str, tensor: Tensor) -> Event:
        values = tensor.detach() if tensors.is_dense(tensor) and tensor.element_size() > 1 else tensors.floats(tensor)
        assert values is not None
        rows = batches.bad_rows(values) if values.ndim and len(values) <= 4096 else []
        count = int((~values.isfinite()).sum())
        return Event(self._order, op, bool(values.isnan().any()), count, tuple(values.shape), tensor.dtype, rows)

    def _event_of(self, tensor: Tensor) -> Event | None:
        event = self._events.get(address(tensor)) if self._events else None
        if event and event.parts and tensor.numel() < _numel(event):  # a slice of a concatenation
            lengths = torch.tensor([length for length, _ in event.parts])
            shape = [1] * len(event.shape)
            shape[event.dim] = -1
            owners = torch.arange(len(lengths), dtype=torch.int16).repeat_interleave(lengths).view(shape)
            owners = owners.expand(event.shape).contiguous()
            seen = owners.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())[~tensor.isfinite().cpu()]
            return event.parts[int(seen[0])][1] or event if len(seen) else event
        return event


def _own_operands(call: Call, position: int, outputs: int) -> list[Tensor]:
    """The operands behind one output. A foreach op is many separate ops."""
    if "foreach" not in call.op.__name__:
        return call.inputs
    return [
        t
        for arg in call.args
        for t in tensors_of(arg[position] if isinstance(arg, list) and len(arg) == outputs else arg)
    ]


def _matters(call: Call, operand: Tensor, output: Tensor) -> bool:
    try:
        results = tensors_of(call.run(lambda t: t.nan_to_num(1.0, 1.0, -1.0) if t is operand else t))
        result = next(result for result in results if result.shape == output.shape)
    except (RuntimeError, StopIteration):
        return True
    return not (torch.equal(result.isnan(), output.isnan()) and torch.equal(result.isinf(), output.isinf()))


def _is_whole(tensor: Tensor) -> bool:
    return not tensors.is_dense(tensor) or tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


def _numel(event: Event) -> int:
    return torch.Size(event.shape).numel()


def _ranges(operands: Sequence[Tensor]) -> str:
    spans = [(operand, tensors.finite_range(operand)) for operand in operands[:3]]
    return "; ".join(
        f"{tensors.dtype_name(operand.dtype)}{list(operand.shape)} from {span[0]:.4g} to {span[1]:.4g}"
        for operand, span in spans
        if span
    )
