"""Where a batch came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the command line reads bad samples without torch
    from lightning_nanguard.utils.rng import RNGState


@dataclass(frozen=True)
class Loader:
    """One of the run's data loaders.

    Attributes:
        name: Such as "train" or "val/1".
        path: Where its part lies in a batch that several loaders fill. "" if it fills the whole.
        dataset: With `collate`, None if its samples have no indices.
        rank: The one whose data set this is. None if all ranks are known to have the same.
    """

    name: str
    path: str = ""
    dataset: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    size: int | None = None
    rank: int | None = None


@dataclass(slots=True)
class BatchPart:
    """What one loader gave for a batch.

    Attributes:
        indices: Of its samples, in the order in which they were collated.
        kept_out: How many known bad samples the sampler had chosen beside them.
    """

    loader: Loader
    indices: Sequence[Any] | None = None
    kept_out: int = 0


@dataclass(slots=True)
class Delivery:
    """A batch as its loaders gave it.

    Attributes:
        transfer: Does to such a batch what the loop does before a step: casts it, moves it and calls the user's hooks.
        rng: From before those hooks, if the user has any.
    """

    parts: Sequence[BatchPart]
    batch: Any
    transfer: Callable[[Any], Any]
    rng: RNGState | None = None
