"""The samples that are to blame for a step's failure."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from lightning_nanguard.records import Experiment


class Refetch(Enum):
    """What became of a sample when it was loaded again."""

    ALWAYS_FAILS = auto()  # so it is bad in itself
    CAN_PASS = auto()  # so chance had a part: a random transform, the step's own draws, or the other samples
    NOT_POSSIBLE = auto()


class Dropping(Enum):
    """How a step was shown to run without its bad samples."""

    REMOVE = auto()
    REPLACE = auto()  # by copies of the others, where the batch must keep its size
    WHOLE_BATCH = auto()


@dataclass(frozen=True)
class Culprit:
    """One sample. `row` is its position in the batch, and `index` that in the data set.

    Attributes:
        digest: Of its contents, by which it is known again.
    """

    row: int
    index: int | None = None
    id: str | int | None = None
    refetch: Refetch = Refetch.NOT_POSSIBLE
    digest: str | None = None


@dataclass(frozen=True, kw_only=True)
class Blame:
    """The samples of one batch without which its step is finite. It holds plain values, for other ranks.

    Attributes:
        rank: As in `Loader`; and so `dataset_size`.
        culprits: Empty if the batch is to blame as a whole.
        dropping: None if no way was found.
        position: Where in the first of them the non-finite values lie.
        older_weights_cope: So the model has changed for the worse, and these samples are only the first to show it.
        looks_sound: No sample is an outlier, and smaller weights or float32 cope with them.
    """

    step: int
    batch_idx: int
    loader: str
    rank: int | None = None
    dataset_size: int | None = None
    batch_size: int
    culprits: tuple[Culprit, ...] = ()
    dropping: Dropping | None = None
    position: str | None = None
    older_weights_cope: bool = False
    looks_sound: bool = False

    @property
    def rows(self) -> tuple[int, ...]:
        return tuple(culprit.row for culprit in self.culprits)

    @property
    def share(self) -> float:
        """Of its batch."""
        return len(self.culprits) / self.batch_size if self.culprits else 1.0

    @property
    def is_by_chance(self) -> bool:
        return {culprit.refetch for culprit in self.culprits} == {Refetch.CAN_PASS}

    @property
    def sound_culprits(self) -> int:
        """How many were shown not to be bad in themselves."""
        return sum(self.looks_sound or culprit.refetch is Refetch.CAN_PASS for culprit in self.culprits)


@dataclass(frozen=True)
class Verdict:
    """What the examination of one step's data has found. It stays on its rank.

    Attributes:
        remainder: A batch without the culprits, on which the step passes.
    """

    blame: Blame | None = None
    experiment: Experiment | None = None
    remainder: Any = None


def stand_ins(count: int, bad: Collection[int]) -> list[int]:
    """For each row of a batch, the good row that fills it.

    A few bad rows get their neighbours, since a sampler may have put like samples side by side.
    """
    good = [row for row in range(count) if row not in bad]
    if 4 * len(bad) > count:
        return [good[row % len(good)] if row in bad else row for row in range(count)]
    return [_neighbour(row, good) if row in bad else row for row in range(count)]


def _neighbour(row: int, good: list[int]) -> int:
    return min(good, key=lambda other: (other // 2 != row // 2, abs(other - row)))
