"""Remedies that act on an optimizer. Settings change only for the length of an update, so no scheduler undoes them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from lightning_nanguard.layout import Layout, state_of
from lightning_nanguard.patches import override
from lightning_nanguard.recovery.remedies.base import Case, Remedy

_CUT = 0.3
_DEEPEST_CUT = 1e-3  # a run that needs less than this share of its rate has another problem


@dataclass
class VarianceFloor(Remedy):
    name = "variance-floor"
    level = "safe"
    fix = "pass centered=False to RMSprop"

    @classmethod
    def propose(cls, case: Case) -> Iterator[Remedy]:
        if case.incident.evidence.get("term") == "centered variance":
            yield cls()

    @property
    def change(self) -> str:
        return "keeps RMSprop's square_avg a rounding error above grad_avg**2 before each update"

    @torch.no_grad()
    def around_update(self, layout: Layout, optimizer: Optimizer, undo: ExitStack) -> None:
        for state in state_of(optimizer).values():
            if "square_avg" in state and "grad_avg" in state:
                square, mean = (
                    torch.view_as_real(t) if t.is_complex() else t for t in (state["square_avg"], state["grad_avg"])
                )
                info = torch.finfo(square.dtype)
                least = max(1e-30, 8 * info.tiny * info.eps)
                torch.maximum(square, mean.square().mul_(1 + max(1e-5, 8 * info.eps)).add_(least), out=square)


@dataclass
class UsableEpsilon(Remedy):
    name = "usable-epsilon"
    tried_by_replay = True
    fix = "pass such an eps to the optimizer itself, so that groups added later get it too"

    @classmethod
    def propose(cls, case: Case) -> Iterator[Remedy]:
        if case.incident.evidence.get("term") == "epsilon":
            yield cls()

    @property
    def change(self) -> str:
        return "raises an eps that is 0 in its parameters' dtype to 1e-3 for float16, and to 1e-8 otherwise"

    def around_update(self, layout: Layout, optimizer: Optimizer, undo: ExitStack) -> None:
        for group in optimizer.param_groups:
            # In float16 the square of a gradient under 5e-3 is lost too, and eps alone then bounds the step.
            half = any(parameter.dtype == torch.float16 for parameter in group["params"])
            if isinstance(group.get("eps"), float | int) and group["eps"] < (6e-8 if half else 1e-38):
                override(group, "eps", 1e-3 if half else 1e-8, undo)


@dataclass
class LineSearch(Remedy):
    name = "line-search"
    fix = "pass line_search_fn='strong_wolfe' to LBFGS"

    @classmethod
    def propose(cls, case: Case) -> Iterator[Remedy]:
        groups = case.layout.optimizers[case.fault.optimizer or 0].param_groups
        overshot = "evaluation" in case.fault.evidence or case.incident.cause in ("divergence", "overflow")
        if overshot and groups[0].get("line_search_fn", "") is None:
            yield cls()

    @property
    def change(self) -> str:
        return "gives L-BFGS a strong Wolfe line search"

    def before_step(self, layout: Layout) -> None:  # L-BFGS reads this before it calls its closure
        for group in self._groups:
            group["line_search_fn"] = "strong_wolfe"

    def attach(self, layout: Layout, undo: ExitStack) -> None:
        self._groups = [g for optimizer in layout.optimizers for g in optimizer.param_groups if "line_search_fn" in g]
        for group in self._groups:
            override(group, "line_search_fn", "strong_wolfe", undo)


@dataclass
class LowerRate(Remedy):
    factor: float
    optimizer: int
    ceilings: list[float]  # that optimizer's rates at the onset, past which a warm-up must not climb

    name = "lower-rate"
    fix = "lower the peak learning rate to what the remedy uses"

    @classmethod
    def propose(cls, case: Case) -> Iterator[Remedy]:
        if case.incident.cause == "divergence":
            factor = _CUT * min((remedy.factor for remedy in case.in_force if isinstance(remedy, cls)), default=1.0)
            if factor >= _DEEPEST_CUT:
                yield cls(factor, case.fault.optimizer or 0, case.history.rates_at_onset)

    @property
    def change(self) -> str:
        most = f", and keeps it at most {max(self.ceilings) * self.factor:.3g}" if self.ceilings else ""
        return f"multiplies the learning rate by {self.factor:.3g} in each update{most}"

    def replaces(self, other: Remedy) -> bool:
        return isinstance(other, LowerRate)

    def around_update(self, layout: Layout, optimizer: Optimizer, undo: ExitStack) -> None:
        ceilings = self.ceilings if layout.index_of(optimizer) == self.optimizer else []
        for index, group in enumerate(optimizer.param_groups):
            if group.get("lr") is not None:
                capped = index < len(ceilings) and ceilings[index] > 0
                override(
                    group, "lr", (min(group["lr"], ceilings[index]) if capped else group["lr"]) * self.factor, undo
                )


@dataclass
class HoldRate(Remedy):
    optimizer: int
    rates: list[float]

    name = "hold-rate"
    fix = "make the schedule valid for every step of the run"

    @classmethod
    def propose(cls, case: Case) -> Iterator[Remedy]:
        if case.fault.symptom == "learning rate" and case.history.rates:
            yield cls(case.fault.optimizer or 0, case.history.rates)

    @property
    def change(self) -> str:
        return (
            f"uses the last positive learning rate, {max(self.rates):.3g}, whenever the schedule gives an invalid one"
        )

    def before_step(self, layout: Layout) -> None:
        for optimizer in layout.optimizers[self.optimizer : self.optimizer + 1]:
            for group, rate in zip(optimizer.param_groups, self.rates):
                if isinstance(group["lr"], complex) or not 0 <= group["lr"] < math.inf:
                    group["lr"] = rate
