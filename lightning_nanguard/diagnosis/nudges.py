"""Small changes to one op that a user could make, such as an epsilon or a clamp, so that a replay can try them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_nanguard.core.enums import MechanismKind, Trait
from lightning_nanguard.diagnosis.tracing import mechanisms
from lightning_nanguard.diagnosis.tracing.call import REFUSALS, Call
from lightning_nanguard.diagnosis.tracing.dataflow import squashed
from lightning_nanguard.diagnosis.tracing.offence import Offence
from lightning_nanguard.diagnosis.tracing.provenance import Provenance
from lightning_nanguard.diagnosis.tracing.sites import Site
from lightning_nanguard.diagnosis.tracing.spelling import op_of_node
from lightning_nanguard.utils import tensors, torch_compat

_MARGIN = 1e-6
_MARGIN_IN_FLOAT16 = 1e-4
_JITTERS = (1e-6, 1e-4, 1e-2)  # of the mean of a matrix's diagonal


@dataclass(frozen=True)
class Target:
    """One operand of all the ops of one name on one line. A name of None stands for any that decomposes a matrix."""

    site: Site
    op: str | None
    operand: int = 0

    def matches(self, call: Call, site: Site) -> bool:
        if self.op is None:
            return site.line == self.site.line and mechanisms.decomposes(call.name)
        lines = [(each.user, each.library, each.in_backward) for each in (site, self.site)]
        return lines[0] == lines[1] and squashed(call.name) == squashed(self.op) and not call.takes_lists


@dataclass(frozen=True)
class Nudge(ABC):
    """A change to the target's operand, or to its result."""

    target: Target

    @property
    @abstractmethod
    def change(self) -> str:
        """For the report's table of experiments."""

    @property
    @abstractmethod
    def advice(self) -> str:
        """The same as an instruction."""

    def operand(self, tensor: Tensor) -> Tensor:
        return tensor

    def result(self, tensor: Tensor) -> Tensor:
        return tensor


@dataclass(frozen=True)
class AwayFromZero(Nudge):
    """Elements that are nearer to 0 than a margin are moved out to it."""

    margin: float
    role: str

    @property
    def change(self) -> str:
        return f"with the {self.role} at least {self.margin:g} from 0"

    @property
    def advice(self) -> str:
        return f"keep the {self.role} at least {self.margin:g} from 0, with an epsilon or a clamp"

    def operand(self, tensor: Tensor) -> Tensor:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.masked_fill(tensor == 0, 1)
        sign = torch.where(tensor.real < 0, -1, 1).to(tensor.dtype)
        return torch.where(tensor.abs() < self.margin, sign * self.margin, tensor)


@dataclass(frozen=True)
class Clamp(Nudge):
    """The operand is kept within bounds."""

    low: float | None
    high: float | None

    @property
    def bounds(self) -> str:
        named = {"min": self.low, "max": self.high}
        return ", ".join(f"{name}={bound:.7g}" for name, bound in named.items() if bound is not None)

    @property
    def change(self) -> str:
        return f"with clamp({self.bounds}) before it"

    @property
    def advice(self) -> str:
        return f"put clamp({self.bounds}) on the op's input"

    def operand(self, tensor: Tensor) -> Tensor:
        return (tensor if tensor.is_floating_point() else tensor.float()).clamp(self.low, self.high)


@dataclass(frozen=True)
class FiniteMask(Nudge):
    """A mask's -inf becomes the lowest finite number."""

    change = "with a finite mask"
    advice = "mask with torch.finfo(dtype).min in place of -inf, or leave one element of every row unmasked"

    def operand(self, tensor: Tensor) -> Tensor:
        return tensor.clamp(min=torch.finfo(tensor.dtype).min)


@dataclass(frozen=True)
class ZeroIfEmpty(Nudge):
    """A reduction of nothing gives 0."""

    change = "with 0 as the result of that op"
    advice = "let the result be 0 where there is nothing to reduce"

    def result(self, tensor: Tensor) -> Tensor:
        return tensor.nan_to_num(0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Jitter(Nudge):
    """A multiple of the identity is added to a square matrix."""

    share: float

    @property
    def change(self) -> str:
        return f"with {self.share:g} of its mean added to the diagonal"

    @property
    def advice(self) -> str:
        return f"add a jitter to the matrix's diagonal, or raise the one that it has: {self.share:g} of its mean"

    def operand(self, tensor: Tensor) -> Tensor:
        if tensor.ndim < 2 or tensor.shape[-1] != tensor.shape[-2]:
            return tensor
        size = tensor.diagonal(dim1=-2, dim2=-1).abs().mean(-1)[..., None, None]
        identity = torch.eye(tensor.shape[-1], dtype=tensor.dtype, device=tensor.device)
        return tensor + self.share * torch.where(size > 0, size, 1.0) * identity


@dataclass(frozen=True)
class Spread(Nudge):
    """Each element of a matrix's diagonal gets another small value added, so that no two eigenvalues are equal."""

    change = "with small unequal values added to the diagonal"
    advice = (
        "keep the matrix's eigenvalues or singular values apart, as by adding small unequal values to its diagonal; or "
        "use only the values and not the vectors"
    )

    def operand(self, tensor: Tensor) -> Tensor:
        ridge = torch.zeros_like(tensor)
        diagonal = ridge.diagonal(dim1=-2, dim2=-1)
        diagonal += torch.arange(1, diagonal.shape[-1] + 1, device=tensor.device)
        return tensor + _JITTERS[1] * (mechanisms.magnitude(tensor) or 1.0) * ridge


def proposed(provenance: Provenance, offence: Offence | None) -> list[Nudge]:
    """In the order to try them."""
    culprit = provenance.culprit
    mechanism = provenance.mechanism
    if culprit.source:
        return []
    if mechanism is mechanisms.BAD_MATRIX:
        return jitters(culprit.site)
    if offence is not None:
        return _for_operand(provenance, offence)
    if mechanism.kind is MechanismKind.EMPTY and not culprit.node:
        target = Target(culprit.site, culprit.op)
        return [FiniteMask(target) if provenance.masked_source else ZeroIfEmpty(target)]
    return []


def jitters(site: Site) -> list[Nudge]:
    return [Jitter(Target(site, None), share) for share in _JITTERS]


def _for_operand(provenance: Provenance, offence: Offence) -> list[Nudge]:
    operation = offence.operation
    operand = offence.operand
    target = Target(operation.site, operation.name, operand.position)
    node = operation.site.first_node or operation.node
    if node and node[-1].isdigit():  # the forward op is what the user can change
        forward_op = op_of_node(node)
        target = Target(operation.site, forward_op)
        turn = offence.lineage.turn
        if mechanisms.decomposes(forward_op):
            return [Spread(target)]
        if turn and turn.operation.node and turn.operation.site.line == operation.site.line:
            return []  # the value was made inside the gradient's own formula
    else:
        node = None
    dtype = provenance.chain[0].dtype
    margin = _MARGIN_IN_FLOAT16 if dtype == torch.float16 else _MARGIN
    domain = operand.domain if node is None else None
    if domain and operand.trait is Trait.HUGE and provenance.mechanism.is_overflow:  # half of it, so that a square fits
        return [
            Clamp(target, *(round(edge / 2) if math.isfinite(edge) else None for edge in (domain.low, domain.high)))
        ]
    if domain and not domain.low + margin < operand.value < domain.high - margin:
        low, high = (_inside(edge, side * margin, dtype) for edge, side in ((domain.low, 1), (domain.high, -1)))
        return [Clamp(target, low, high)]
    if operand.trait not in (Trait.ZERO, Trait.TINY):
        return []
    call = operation.call
    is_count = call is not None and not call.inputs[operand.position].is_floating_point()
    is_divisor = node is None and operation.name in ("div", "reciprocal")
    return [AwayFromZero(target, 1 if is_count else margin, "divisor" if is_divisor else "op's input")]


def _inside(edge: float, margin: float, dtype: torch.dtype) -> float | None:
    """A bound that is not the edge itself, once it is rounded to the dtype."""
    if math.isinf(edge):
        return None
    return edge + math.copysign(max(abs(margin), abs(edge) * torch.finfo(dtype).eps), margin)


class Nudger:
    """Makes a nudge in a replay. The op's backward gets the changed operand too.

    Attributes:
        was_made: Some op has matched the target.
        moved: How many of the op's results that were sound have changed.
        largest_move: The largest such change.
    """

    def __init__(self, nudge: Nudge) -> None:
        self.was_made = False
        self.moved = 0
        self.largest_move = 0.0
        self._nudge = nudge
        # By the number of the op's autograd node. They are kept, so that no other tensor gets their addresses.
        self._originals: dict[int, list[Tensor]] = {}

    def edited(self, call: Call, site: Site, node: int | None) -> Call:
        if node is not None and self._nudge.target.site.in_backward is None:
            return self._with_saved_operands(call, self._originals[node]) if node in self._originals else call
        position = self._nudge.target.operand
        if not self._nudge.target.matches(call, site) or position >= len(call.inputs):
            return call
        original = call.inputs[position]
        inputs = [*call.inputs[:position], self._nudge.operand(original), *call.inputs[position + 1 :]]
        edited = call.with_inputs(inputs)
        self.was_made = True
        self._compare(call, edited)
        if any(original is tensor for tensor in call.written):
            original.copy_(inputs[position])
            return call
        self._originals.setdefault(torch_compat.sequence_number(), []).append(original)
        return edited

    def mend(self, call: Call, site: Site, outputs: Sequence[Tensor]) -> None:
        if outputs and self._nudge.target.matches(call, site):
            mended = self._nudge.result(outputs[0])
            if mended is not outputs[0]:
                outputs[0].copy_(mended)

    def _with_saved_operands(self, call: Call, originals: list[Tensor]) -> Call:
        saved = set(map(tensors.address, originals))
        return call.with_inputs([self._nudge.operand(t) if tensors.address(t) in saved else t for t in call.inputs])

    def _compare(self, call: Call, edited: Call) -> None:
        try:
            before = call.evaluate()[0]
            after = edited.evaluate()[0]
        except REFUSALS:
            return
        moves = (after - before).abs()[before.isfinite() & (before != 0) & after.isfinite()]
        if moves.numel():
            self.moved += int(moves.count_nonzero())
            self.largest_move = max(self.largest_move, float(moves.max()))
