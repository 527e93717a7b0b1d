"""A model that has got worse, as replays with older weights have shown. It holds plain values, for other ranks."""

from __future__ import annotations

from dataclasses import dataclass

from lightning_nanguard.core.blame import Blame
from lightning_nanguard.core.steps import StageChange


@dataclass(frozen=True)
class Comparison:
    """The loss of one batch, or a typical one of several.

    Attributes:
        guessing: With all weight matrices at 0. It is NaN if that was not measured, or is not finite.
    """

    now: float
    older: float
    guessing: float

    @property
    def gap(self) -> float:
        return self.now - self.older

    @property
    def older_had_learned(self) -> bool:
        return self.guessing - self.older > 0.05 * abs(self.older)

    def at_stake(self, progress: float) -> float:
        """What the older weights had learned. Unless they beat guessing, it takes a large rise to count.

        Args:
            progress: How far the loss had fallen in this fit.
        """
        if self.older_had_learned:
            return max(self.guessing - self.older, 0.25 * abs(self.older))
        return max(progress, 4 * abs(self.older), 1e-30)


@dataclass(frozen=True)
class Group:
    """A parameter group around the onset.

    Attributes:
        names: Of its trainable parameters.
        rate: Its highest since shortly before the onset.
        earlier_rate: While the loss was calm. None if some of its parameters were not being trained then.
    """

    label: str
    names: tuple[str, ...]
    rate: float
    earlier_rate: float | None

    @property
    def is_new(self) -> bool:
        return self.earlier_rate is None or self.earlier_rate < 1e-3 * self.rate

    @property
    def was_raised(self) -> bool:
        return self.is_new or self.rate >= 1.5 * (self.earlier_rate or 0.0)


@dataclass(frozen=True)
class OutlierBatch:
    """One whose loss or gradient is far above the others' under the older weights too."""

    step: int
    gradient_norm: float
    usual_norm: float
    blame: Blame | None = None
    rank: int | None = None


@dataclass(frozen=True, kw_only=True)
class Regression:
    """What was found, and what changed at the onset.

    Attributes:
        older_step: The older weights are those from before it.
        harmless_share: Of the way from them to the present weights, the part over which the loss stays near theirs.
        groups: Those that did it.
        resumed_at: The fit's first step, if it was resumed shortly before the onset.
    """

    onset: int
    step: int
    older_step: int
    batches: int
    comparison: Comparison
    harmless_share: float
    first_layer: str | None = None
    groups: tuple[Group, ...] = ()
    outlier: OutlierBatch | None = None
    stage: StageChange | None = None
    resumed_at: int | None = None
    is_from_first_step: bool = False
