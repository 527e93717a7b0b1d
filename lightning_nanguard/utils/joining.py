"""On the CPU a reduction costs more to start than to run on a small tensor, so many such tensors are joined first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.utils import tensors

_SMALL = 4096  # elements
_FEWEST = 8  # tensors that are worth joining
_LARGEST_COPY = 2**18  # elements


@dataclass(frozen=True)
class _Group:
    """Tensors that differ at most in their first dimension."""

    pick: Callable[[list[Tensor]], Any]
    join: Callable[[Any], Tensor]


class Joiner:
    """Is given like tensors in the same order step after step, and groups them anew only when they have changed."""

    def __init__(self) -> None:
        self._types: list[type] = []
        self._groups: list[_Group] = []
        self._others: list[int] = []

    def joined(self, values: list[Tensor]) -> list[Tensor]:
        """Fewer tensors with the same elements."""
        if len(values) < _FEWEST:
            return values
        if list(map(type, values)) == self._types:
            with suppress(RuntimeError):  # a tensor has changed its shape, layout or device
                return self._join(values)
        self._group(values)
        return self._join(values)

    def _join(self, values: list[Tensor]) -> list[Tensor]:
        if not self._groups:
            return values
        with torch.set_grad_enabled(False):
            joined = [group.join(_with_memory(group.pick(values))) for group in self._groups]
        return joined + [values[index] for index in self._others]

    def _group(self, values: list[Tensor]) -> None:
        by_form: dict[Any, list[int]] = defaultdict(list)
        for index, tensor in enumerate(values):
            if _can_join(tensor):
                by_form[tensor.dtype, tensor.ndim, tensor.shape[1:]].append(index)
        self._types = list(map(type, values))
        self._groups = []
        others = set(range(len(values)))
        for indices in by_form.values():
            length = _LARGEST_COPY // max(values[index].numel() for index in indices)
            for start in range(0, len(indices) - _FEWEST + 1, length):
                chunk = indices[start : start + length]
                self._groups.append(_Group(itemgetter(*chunk), torch.cat if values[chunk[0]].ndim else torch.stack))
                others.difference_update(chunk)
        self._others = sorted(others)


def _can_join(tensor: Tensor) -> bool:
    """A view into a larger tensor is left out, since its address does not show that the memory has been freed."""
    return tensor.is_cpu and tensors.is_ordinary(tensor) and tensor.numel() <= _SMALL and not tensor.storage_offset()


def _with_memory(values: Sequence[Tensor]) -> Sequence[Tensor]:
    """`torch.cat` would crash on a tensor whose memory has been freed, as offloading does."""
    if not all(map(Tensor.data_ptr, values)):
        raise RuntimeError("a tensor has no memory")
    return values
