"""Remedies that act on gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard import batches
from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.layout import Layout
from lightning_nanguard.patches import wrap_method
from lightning_nanguard.recovery.remedies.base import Case, Remedy, widening

_Grads = Sequence[Tensor | None]


@dataclass
class ClearStaleGradients(Remedy):
    name = "clear-stale-gradients"
    level = "safe"
    fix = "call zero_grad(set_to_none=True) on the module when you freeze parameters or drop them from the optimizer"

    @classmethod
    def propose(cls, case: Case) -> Iterator[Remedy]:
        if case.incident.cause == "stale-gradient":
            yield cls()

    @property
    def change(self) -> str:
        return "clears the gradients of frozen parameters, and of those in no optimizer, before each step"

    def before_step(self, layout: Layout) -> None:
        for name in layout.idle_gradients():
            if id(layout.parameters[name]) not in layout.optimized or layout.module.automatic_optimization:
                layout.parameters[name].grad = None


@dataclass
class NeutraliseGradient(Remedy):
    module: str
    node: str | None  # None for each node of the module, where a masked value passes through several

    name = "neutralise-gradient"
    tried_by_replay = True
    fix = "keep the op's input away from the singular point, or replace masked values before the op"

    @classmethod
    def propose(cls, case: Case) -> Iterator[Remedy]:
        facts = case.incident.evidence
        if "node" in facts and case.incident.cause in ("singular-gradient", "overflow"):
            for node in (facts["node"], None) if "behind" in facts else (facts["node"],):
                yield from (cls(module, node) for module in widening(facts["module"], case.layout))

    @property
    def change(self) -> str:
        where = f"{self.node or 'a node'} in {self.module or 'the step'}"
        return f"sets the non-finite gradient entries made by {where} to 0, and keeps all others"

    def attach(self, layout: Layout, undo: ExitStack) -> None:
        def forward(_: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            newest = compat.sequence_number()
            result = original(*args, **kwargs)
            self._hook(list(batches.tensors_in(result).values()), newest)
            return result

        def backward(_: nn.Module, original: Callable[..., Any], /, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
            self._hook([loss], -1)
            return original(loss, *args, **kwargs)

        if self.module in layout.modules:
            wrapper = ("forward", forward) if self.module else ("backward", backward)
            undo.enter_context(wrap_method(layout.modules[self.module], *wrapper))

    def _hook(self, outputs: list[Tensor], after: int) -> None:
        pending, seen = [output.grad_fn for output in outputs], set()
        while pending:
            node = pending.pop()
            if node is None or node in seen or not node.next_functions or compat.sequence_number(node) <= after:
                continue
            seen.add(node)
            if self.node in (None, node.name().rpartition(":")[2]):
                node.register_hook(_neutralise)
            pending += [following for following, _ in node.next_functions]


def _neutralise(made: _Grads, received: _Grads) -> tuple[Tensor | None, ...] | None:
    """What arrives non-finite is passed on, so that a scaler and the guard still see other faults."""
    flags = [grad.isfinite().all() for grad in received if grad is not None]
    if not flags:
        return None
    arrived_bad = ~torch.stack(flags).all()
    return tuple(g if g is None or g.is_sparse else torch.where(g.isfinite() | arrived_bad, g, 0) for g in made)
