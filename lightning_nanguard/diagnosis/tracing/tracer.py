"""Provenance of non-finite values: which op left each one, and which earlier one it came from.

Each op with a non-finite output gets a record. A mask or a decoy has its records too, but no chain leads from it to
the symptom.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_nanguard.core.enums import MechanismKind
from lightning_nanguard.diagnosis.tracing import mechanisms
from lightning_nanguard.diagnosis.tracing.call import Call
from lightning_nanguard.diagnosis.tracing.dataflow import Dataflow, Operation, Source
from lightning_nanguard.diagnosis.tracing.operands import BadOperands, RanOp, born_here, note_absorption, parent_of
from lightning_nanguard.diagnosis.tracing.sites import Site, Sites
from lightning_nanguard.diagnosis.tracing.spelling import op_of_node
from lightning_nanguard.diagnosis.tracing.traced_op import Birth, TracedOp
from lightning_nanguard.diagnosis.tracing.unsaved import UnsavedState
from lightning_nanguard.utils import norms, tensors, torch_compat
from lightning_nanguard.utils.tensors import address

_OVERWRITING = ("copy", "fill", "zero", "normal", "uniform", "bernoulli", "random", "exponential")


class Editor(Protocol):
    """Changes some ops of a replay. `node` is the number of the autograd node that runs one, in backward."""

    def edited(self, call: Call, site: Site, node: int | None) -> Call: ...

    def mend(self, call: Call, site: Site, outputs: Sequence[Tensor]) -> None: ...


class Tracer:
    """Runs each op of a replay, and keeps a record of those that leave a non-finite value.

    Args:
        may_abort: Is called between the parts of an op, of which a fused one has as many as the model has weights.
        wanted: The operations whose operands are kept.

    Attributes:
        half: The 16-bit dtypes that the step computes in.
        last_check: The latest op that has handed a tensor's truth to Python.
    """

    def __init__(
        self,
        sites: Sites,
        may_abort: Callable[[], None],
        wanted: Container[int] | None = None,
        editor: Editor | None = None,
    ) -> None:
        self.half: set[torch.dtype] = set()
        self.last_check: Operation | None = None
        self.unsaved = UnsavedState()
        self._sites = sites
        self._may_abort = may_abort
        self._editor = editor
        self._flow = Dataflow(wanted)
        self._events: dict[int, TracedOp] = {}  # by address: the last op that left this memory non-finite
        self._scratch: set[int] = set()  # the addresses of what a kernel keeps for its own backward
        self._order = 0
        self._decomposition: tuple[int, str] | None = None  # the latest op of torch.linalg
        self._last_use: TracedOp | None = None
        self._shaped_like: dict[int, TracedOp] = {}  # by the index of an `empty_like`: the record of its operand

    def seed(self, source: Source, named: Mapping[str, Tensor], may_be_infinite: Container[str] = ()) -> None:
        """Note the tensors that are there before the step begins."""
        self._flow.hold(source, named)
        for name in norms.non_finite(named):
            event = self._events[address(named[name])] = self._event(name, named[name])
            event.source = source
            event.deliberate = name in may_be_infinite and not event.nan

    def earliest(self, bad: Sequence[Tensor]) -> TracedOp | None:
        events = [event for event in map(self._event_of, bad) if event]
        return min(events, key=_nan_then_earliest, default=None)

    def last_used(self) -> TracedOp | None:
        """The non-finite value that an op made or was given last, unless it is there on purpose."""
        return self._last_use

    def __call__(self, call: Call) -> Any:
        self._order += 1
        site, node = self._sites.here(bool(call.written))
        if call.op.is_view and call.name != "tensor":
            return call.run()
        number = torch_compat.sequence_number(node)
        if self._editor:
            call = self._editor.edited(call, site, number if node else None)
        if "linalg" in call.name:
            self._decomposition = self._order, call.name
        self.unsaved.note(call, self._flow)
        known = self._known(call)
        before = {id(tensor): tensor.clone() for tensor in call.written}
        result = call.run()
        if self._editor and node is None:
            self._editor.mend(call, site, call.outputs(result))

        for part, outputs in call.parts(result):
            self._may_abort()
            values = [before.get(id(tensor), tensor) for tensor in part.inputs]
            operation = self._flow.add(part, values, site, node and node.name().rpartition(":")[2], number)
            bad = [(value, known[id(tensor)]) for tensor, value in zip(part.inputs, values) if id(tensor) in known]
            if torch.Tag.data_dependent_output in call.op.tags and [t.dtype for t in part.inputs] == [torch.bool]:
                self.last_check = operation
            ran = RanOp(part, values, operation, bad)
            self._note_infinities(operation, part, known)
            viewed = set(map(address, _read(part))) - {0}  # such ops as unsafe_split give views without saying so
            for position, output in enumerate(outputs):
                if id(output) in before or address(output) not in viewed:
                    self._note(ran, position, output, is_partial=id(output) in before and not _is_whole(output))
        return result

    def _known(self, call: Call) -> dict[int, TracedOp]:
        """The records of the non-finite operands, by the id of each."""
        read = _read(call)
        known = {id(t): event for t in read if (event := self._event_of(t)) and not tensors.is_finite(t)}
        if harmful := [event for event in known.values() if not event.deliberate]:
            self._last_use = harmful[0]
        return known

    def _note_infinities(self, operation: Operation, call: Call, known: Mapping[int, TracedOp]) -> None:
        operation.non_finite.update({place: known[id(t)] for place, t in enumerate(call.inputs) if id(t) in known})
        if call.name == "empty_like" and (like := self._event_of(call.inputs[0])):
            self._shaped_like[operation.index] = like

    def _note(self, ran: RanOp, position: int, output: Tensor, is_partial: bool) -> None:
        call = ran.live
        operation = ran.operation
        if output.dtype in tensors.HALF:
            self.half.add(output.dtype)
        if "empty" in call.name and tensors.is_dense(output):
            output.zero_()  # whatever was in that memory is not the step's doing
        self._scratch.discard(address(output))
        if position and "attention" in call.name and "backward" not in call.name:  # padded with infinities
            self._scratch.add(address(output))
        if address(output) in self._scratch or tensors.is_finite(output):
            if not is_partial:
                self._events.pop(address(output), None)
            if not position and operation.node is None:
                note_absorption(ran, output)
        else:
            event = self._event(call.name, output)
            event.site = operation.site
            event.node = operation.node
            self._link(event, ran if ran.bad else replace(ran, bad=self._unseen(ran)), position, output)
            self._last_use = self._last_use if event.deliberate else event
            earlier = self._events.get(address(output)) if is_partial else None
            if earlier is None or earlier.deliberate or not event.deliberate:
                self._events[address(output)] = event
        self._flow.note_write(operation, position, output, is_partial)

    def _link(self, event: TracedOp, ran: RanOp, position: int, output: Tensor) -> None:
        call = ran.call
        event.magnitude = max(map(mechanisms.magnitude, call.inputs), default=0.0) or None
        values = output if tensors.is_dense(output) else tensors.floats(output)
        assert values is not None
        dense = all(map(tensors.is_dense, (*call.inputs, output)))
        born = born_here(values, ran, dense)
        if born.any():
            event.mechanism = mechanisms.of_birth(call, values, born)
            if call.name == "scalar_tensor" and self._decomposition and self._order - self._decomposition[0] <= 3:
                # Such ops as logdet write their NaN or -inf as a constant, where the decomposition has failed.
                event.op = self._decomposition[1]
                event.mechanism = mechanisms.BAD_MATRIX
            event.deliberate = event.mechanism.kind is MechanismKind.CONSTANT and not event.nan
            if not (ran.bad and event.deliberate):
                event.operands = _ranges(call.inputs)
                event.birth = self._birth(ran.operation, position, born) if dense and not event.deliberate else None
                return
            event.mechanism = None
        if call.name in ("cat", "stack") and len(ran.bad) > 1:
            event.dim = call.args[1] if len(call.args) > 1 else 0
            origins = {id(tensor): parent for tensor, parent in ran.bad}
            event.parts = [
                (1 if call.name == "stack" else tensor.shape[event.dim], origins.get(id(tensor)))
                for tensor in call.inputs
                if tensor.numel()
            ]
        parent = parent_of(event, ran, values)
        event.descend_from(parent)
        event.deliberate = parent.deliberate and not event.nan
        if event.nan and not parent.nan and dense:
            event.mechanism = mechanisms.of_first_nan(call)
            event.operands = _ranges(call.inputs)
        elif not event.nan and dense and ran.operation.node is None and call.is_pointwise:
            note_absorption(ran, output)

    def _birth(self, operation: Operation, position: int, born: Tensor) -> Birth:
        forward = self._flow.maker_of(operation.number, op_of_node(operation.node)) if operation.node else None
        return Birth(operation, position, born.cpu(), forward)

    def _unseen(self, ran: RanOp) -> BadOperands:
        """Non-finite operands that no op has made: a global, a tensor in a closure, or the work of a custom kernel."""
        found = []
        for tensor, value in zip(ran.live.inputs, ran.values):
            is_read = any(tensor is each for each in _read(ran.live))
            if is_read and address(tensor) not in self._scratch and not tensors.is_finite(value):
                found.append((value, self._unseen_event(value, self._flow.last_writer(tensor))))
        return found

    def _unseen_event(self, tensor: Tensor, writer: object) -> TracedOp:
        if not isinstance(writer, Operation):
            event = self._event("a tensor from outside the step", tensor)
            event.source = Source.OUTSIDE
            event.deliberate = not event.nan
            return event
        event = self._event("a custom kernel", tensor)
        event.site = writer.site
        event.node = writer.node
        if parent := self._shaped_like.get(writer.index):
            event.descend_from(parent)
        else:
            event.mechanism = mechanisms.UNSEEN
        return event

    def _event(self, op: str, tensor: Tensor) -> TracedOp:
        values = tensor.detach() if tensors.is_dense(tensor) and tensor.element_size() > 1 else tensors.floats(tensor)
        assert values is not None
        rows = tensors.bad_rows(values) if values.ndim and len(values) <= 4096 else []
        count = int((~values.isfinite()).sum())
        return TracedOp(self._order, op, bool(values.isnan().any()), count, tuple(values.shape), tensor.dtype, rows)

    def _event_of(self, tensor: Tensor) -> TracedOp | None:
        event = self._events.get(address(tensor)) if self._events else None
        if event and event.parts and tensor.numel() < event.size:  # a slice of a concatenation
            lengths = torch.tensor([length for length, _ in event.parts])
            shape = [1] * len(event.shape)
            shape[event.dim] = -1
            owners = torch.arange(len(lengths), dtype=torch.int16).repeat_interleave(lengths).view(shape)
            owners = owners.expand(event.shape).contiguous()
            seen = owners.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())[~tensor.isfinite().cpu()]
            return event.parts[int(seen[0])][1] or event if len(seen) else event
        return event


def _read(call: Call) -> list[Tensor]:
    """The tensors whose values the op uses."""
    if not call.reads_values:
        return []
    return call.inputs[1:] if call.name in _OVERWRITING and call.written else call.inputs


def _is_whole(tensor: Tensor) -> bool:
    return not tensors.is_dense(tensor) or tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


def _nan_then_earliest(event: TracedOp) -> tuple[bool, int]:
    """A value that has been through backward dates from its first op there."""
    return not event.nan, next((step.order for step in event.chain() if step.node), event.root.order)


def _ranges(operands: Sequence[Tensor]) -> str:
    spans = [(operand, tensors.finite_range(operand)) for operand in operands[:3]]
    return "; ".join(
        f"{tensors.dtype_name(operand.dtype)}{list(operand.shape)} from {span[0]:.4g} to {span[1]:.4g}"
        for operand, span in spans
        if span
    )
