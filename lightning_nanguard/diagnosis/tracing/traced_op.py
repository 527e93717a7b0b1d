"""The record that the tracer keeps of a non-finite value."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_nanguard.core.enums import Phase
from lightning_nanguard.diagnosis.tracing.dataflow import Operation, Source
from lightning_nanguard.diagnosis.tracing.mechanisms import Mechanism
from lightning_nanguard.diagnosis.tracing.sites import Site

_PHASES = {
    Source.INPUT: Phase.INPUT,
    Source.GRADIENT: Phase.OPTIMIZER,
    Source.OPTIMIZER: Phase.OPTIMIZER,
    Source.WEIGHT: Phase.STATE,
    Source.BUFFER: Phase.STATE,
    Source.ATTRIBUTE: Phase.STATE,
}


@dataclass(frozen=True)
class Birth:
    """The elements of one of an operation's outputs that turned non-finite there.

    Attributes:
        forward: In backward, the op whose gradient it was computing.
    """

    operation: Operation
    output: int
    mask: Tensor
    forward: Operation | None = None


@dataclass(frozen=True)
class Absorption:
    """An op that computed a finite value from an infinite one, as x / inf does. A mask only leaves it out."""

    op: str
    site: Site


@dataclass(eq=False)
class TracedOp:
    """An op that left non-finite values or, with `source` set, a tensor that held them before the step.

    Attributes:
        op: The op's name, or the tensor's.
        nan: Whether there is a NaN among the `count` values, and not only infinities.
        rows: Where they lie along the first dimension.
        node: The autograd node that ran the op, in backward.
        deliberate: It is an infinity that was written on purpose, such as a mask.
        mechanism: Set where a value is born, or first turns into NaN.
        absorbed: Of a root: where its infinity first turned finite.
        parts: Of a concatenation along `dim`: the length and the origin of each.
    """

    order: int
    op: str
    nan: bool
    count: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: list[int]
    site: Site = field(default_factory=Site)
    node: str | None = None
    source: Source | None = None
    parent: TracedOp | None = None
    deliberate: bool = False
    mechanism: Mechanism | None = None
    birth: Birth | None = None
    absorbed: Absorption | None = None
    operands: str = ""
    magnitude: float | None = None
    parts: list[tuple[int, TracedOp | None]] = field(default_factory=list)
    dim: int = 0
    _root: TracedOp | None = field(default=None, init=False)  # as a cycle, a root would keep its replay's tensors

    @property
    def root(self) -> TracedOp:
        """The first op of its chain."""
        return self._root or self

    def descend_from(self, parent: TracedOp) -> None:
        self.parent = parent
        self._root = parent.root

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def phase(self) -> Phase:
        if self.source in _PHASES:
            return _PHASES[self.source]
        return Phase.BACKWARD if self.node else Phase.FORWARD

    def chain(self) -> list[TracedOp]:
        """From the root to this op."""
        ops = [self]
        while ops[-1].parent:
            ops.append(ops[-1].parent)
        return ops[::-1]
