"""What an op's non-finite operands had to do with its result. Running it again with other values shows that."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_nanguard.diagnosis.tracing.call import REFUSALS, Call
from lightning_nanguard.diagnosis.tracing.dataflow import Operation
from lightning_nanguard.diagnosis.tracing.traced_op import Absorption, TracedOp
from lightning_nanguard.utils import tensors

BadOperands = list[tuple[Tensor, TracedOp]]


@dataclass(frozen=True)
class RanOp:
    """An op that has run.

    Attributes:
        values: Its operands as they were before.
        bad: Those of them that are non-finite.
    """

    live: Call
    values: list[Tensor]
    operation: Operation
    bad: BadOperands

    @functools.cached_property
    def call(self) -> Call:
        return self.live.with_inputs(self.values)


def born_here(output: Tensor, ran: RanOp, dense: bool) -> Tensor:
    """Marks the non-finite elements that no non-finite operand explains."""
    born = ~output.isfinite()
    elementwise = dense and ran.call.is_pointwise and ran.call.name not in ("masked_fill", "where", "copy")
    for operand, _ in ran.bad:
        born = born & (operand.isfinite().to(born.device) if elementwise and operand.ndim <= born.ndim else False)
    return born


def parent_of(event: TracedOp, ran: RanOp, output: Tensor) -> TracedOp:
    """Of several non-finite operands, the one that matters: the result changes when it is made finite."""
    bad = ran.bad
    if _can_run_again(ran.call) and len({parent.root for _, parent in bad}) > 1 and output.numel() == event.size:
        bad = [(tensor, parent) for tensor, parent in bad if _matters(ran.call, tensor, output)] or bad
    parents = [parent for _, parent in bad]
    return min(parents, key=lambda p: (p.deliberate, p.node is None, event.nan and not p.nan, p.root.order))


def _matters(call: Call, operand: Tensor, output: Tensor) -> bool:
    result = _result_with(call, operand, lambda tensor: tensor.nan_to_num(1.0, 1.0, -1.0), output)
    return result is None or not (result.isnan().equal(output.isnan()) and result.isinf().equal(output.isinf()))


def note_absorption(ran: RanOp, output: Tensor) -> None:
    """An op has computed with an infinity if a NaN in its place would have spoiled an element that is now finite."""
    for operand, event in ran.bad:
        if event.nan or event.deliberate or event.root.absorbed or not _can_run_again(ran.call):
            continue
        result = _result_with(ran.call, operand, lambda tensor: tensor.masked_fill(tensor.isinf(), torch.nan), output)
        if result is not None and (result.isnan() & output.isfinite()).any():
            event.root.absorbed = Absorption(ran.call.name, ran.operation.site)


def _can_run_again(call: Call) -> bool:
    return all(map(tensors.is_dense, call.inputs)) and not call.is_random


def _result_with(call: Call, operand: Tensor, change: Callable[[Tensor], Tensor], output: Tensor) -> Tensor | None:
    try:
        results = call.with_inputs([change(each) if each is operand else each for each in call.inputs]).evaluate()
    except REFUSALS:
        return None
    return next((result.to(output.device) for result in results if result.shape == output.shape), None)
