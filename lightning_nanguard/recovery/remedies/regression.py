"""Remedies for a model that has got worse without a NaN."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

from torch.optim import Optimizer

from lightning_nanguard.core.model_index import ModelIndex, common_place
from lightning_nanguard.core.regression import Group, OutlierBatch, Regression
from lightning_nanguard.recovery.remedies.base import Remedy, RemedyContext
from lightning_nanguard.recovery.remedies.rates import LowerRate
from lightning_nanguard.utils.patches import override

_CUT = 0.3
_DEEPEST_CUT = 0.03  # in one go. If it is not enough, the regression returns and the cap is lowered again.


class _AgainstRegression(Remedy):
    """No non-finite value calls for one of these."""

    @classmethod
    def propose(cls, context: RemedyContext) -> Iterator[Remedy]:
        return iter(())


@dataclass
class CapRate(_AgainstRegression):
    """Limits the rate of some parameter groups. It goes by the parameters' names, so a cap follows them."""

    ceilings: dict[str, float]

    name = "cap-rate"
    sets_rate = True
    fix = "keep the learning rate of those parameters at or below that"

    @classmethod
    def against(cls, regression: Regression, in_force: list[Remedy]) -> CapRate:
        ceilings = next((dict(each.ceilings) for each in in_force if isinstance(each, cls)), {})
        factor = min((each.factor for each in in_force if isinstance(each, LowerRate)), default=1.0)
        for group in regression.groups:
            capped_at = min(ceilings.get(name, math.inf) for name in group.names)
            ceilings |= dict.fromkeys(group.names, _safe_rate(regression, _as_applied(group, factor), capped_at))
        return cls(ceilings)

    @property
    def change(self) -> str:
        rates = dict.fromkeys(self.ceilings.values())
        places = {rate: _places([name for name, own in self.ceilings.items() if own == rate]) for rate in rates}
        return "keeps the learning rate " + ", and ".join(f"at most {rate:.3g} for {places[rate]}" for rate in rates)

    def replaces(self, other: Remedy) -> bool:
        return isinstance(other, CapRate)

    def attach(self, model: ModelIndex, undo: ExitStack) -> None:
        self._by_optimizer = {
            id(optimizer): [
                min((self.ceilings.get(model.name(each), math.inf) for each in group["params"]), default=math.inf)
                for group in optimizer.param_groups
            ]
            for optimizer in model.optimizers.main
        }

    def around_update(self, model: ModelIndex, optimizer: Optimizer, undo: ExitStack) -> None:
        for group, ceiling in zip(optimizer.param_groups, self._by_optimizer.get(id(optimizer), ())):
            if group.get("lr") is not None and group["lr"] > ceiling:
                override(group, "lr", group["lr"] * 0 + ceiling, undo)  # a rate that is a tensor stays one


@dataclass
class SkipOutliers(_AgainstRegression):
    """Leaves out a batch such as the one that did the harm, in whichever epoch and company its samples return."""

    gradient_norm: float

    name = "skip-outliers"
    fix = "repair or remove those samples, or clip the gradients"

    @classmethod
    def against(cls, outlier: OutlierBatch) -> SkipOutliers:
        return cls(min(math.sqrt(outlier.gradient_norm * outlier.usual_norm), 30 * outlier.usual_norm))

    @property
    def change(self) -> str:
        return f"skips a batch that is a spike, if its gradient norm is above {self.gradient_norm:.3g}"

    def replaces(self, other: Remedy) -> bool:
        return isinstance(other, SkipOutliers)


def remedies_for(regression: Regression, in_force: list[Remedy]) -> list[Remedy]:
    if regression.outlier:
        return [SkipOutliers.against(regression.outlier)]
    return [CapRate.against(regression, in_force)] if regression.groups else []


def _as_applied(group: Group, factor: float) -> Group:
    """Its rates are those of the schedule, which `lower-rate` multiplies before the cap sees them."""
    return replace(group, rate=group.rate * factor, earlier_rate=group.earlier_rate and group.earlier_rate * factor)


def _safe_rate(regression: Regression, group: Group, capped_at: float) -> float:
    """One at which the group has trained well or, if it never has, one that would have kept it near its start."""
    rate = min(group.rate, capped_at)
    if group.is_new or regression.is_from_first_step or regression.stage or regression.resumed_at is not None:
        cut = min(_CUT, max(_DEEPEST_CUT, regression.harmless_share))
    else:
        cut = _CUT if capped_at > group.rate else _CUT**2
    return rate * cut if group.is_new else min(rate * cut, group.earlier_rate or math.inf)


def _places(names: list[str]) -> str:
    tops = list(dict.fromkeys(name.partition(".")[0] for name in names))
    if len(tops) == 1:
        return common_place(names) or tops[0]
    return ", ".join(tops[:3]) + (f" and {len(tops) - 3} more" if len(tops) > 3 else "")
