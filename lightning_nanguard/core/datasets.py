"""Reading a map-style data set beside its loader, without a trace."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import Dataset

from lightning_nanguard.core.sample_fields import all_numbers
from lightning_nanguard.core.state.saved import SavedState
from lightning_nanguard.core.state.walker import Walker
from lightning_nanguard.core.topology import Topology
from lightning_nanguard.utils import tensors
from lightning_nanguard.utils.rng import RNGState

_CPU = torch.device("cpu")


@contextmanager
def shielded(topology: Topology, dataset: Any, *others: Any) -> Iterator[None]:
    """Their generators, caches and counters are put back. Their arrays may be huge, and are not copied."""
    walker = Walker(topology)
    walker.walk_roots([*_with_inner_data_sets(dataset), *others])
    saved = SavedState.capture(walker.inventory)
    rng = RNGState.capture(_CPU)
    try:
        yield
    finally:
        rng.restore(_CPU)
        saved.rewind()


def fetch(dataset: Any, indices: Iterable[Any]) -> Any:
    """The items of a batch, as a loader gets them."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(list(indices))
    return [dataset[index] for index in indices]


def digest(dataset: Any, index: int) -> str:
    """Tells whether an index still gives the same sample. It resets the global generators, so shield it.

    Of a field that comes out differently even then, only whether it is finite counts.
    """
    first, second = (_seeded_item(dataset, index) for _ in range(2))
    for path, tensor in first.items():
        if not (path in second and tensors.is_dense(tensor) and tensors.same_values(tensor, second[path])):
            first[path] = torch.tensor(tensors.is_finite(tensor))
    return digest_of(first)


def digest_of(numbers: Mapping[str, torch.Tensor]) -> str:
    summary = hashlib.sha1(usedforsecurity=False)
    for tensor in filter(tensors.is_dense, numbers.values()):
        packed = tensor.cpu().flatten().clone(memory_format=torch.contiguous_format)
        summary.update(packed.view(torch.uint8).numpy().tobytes())
    return summary.hexdigest()[:16]


@functools.cache
def _seeded_state() -> RNGState:
    return RNGState.from_seed(0, _CPU)


def _seeded_item(dataset: Any, index: int) -> dict[str, torch.Tensor]:
    _seeded_state().restore(_CPU)
    return {path: tensor.clone() for path, tensor in all_numbers(dataset[index]).items()}


def _with_inner_data_sets(dataset: Any, depth: int = 4) -> Iterator[Any]:
    yield dataset
    for value in getattr(dataset, "__dict__", {}).values() if depth else ():
        is_group = isinstance(value, list | tuple) and value and isinstance(value[0], Dataset)
        for item in value if is_group else [value]:
            if isinstance(item, Dataset):
                yield from _with_inner_data_sets(item, depth - 1)
