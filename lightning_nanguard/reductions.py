"""Many tensors to a few numbers, on the device and in few kernels. No temporary is larger than a few megabytes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard import tensors
from lightning_nanguard.compat import pytorch as compat

_SMALL = 4096  # entries. On the CPU it is faster to join such tensors than to reduce each.
_JOINED = 2**19  # entries joined at once
_CPU = torch.device("cpu")

_grad, _data, _is_cpu = attrgetter("grad"), attrgetter("data"), attrgetter("is_cpu")


class Reducer:
    """It remembers how it grouped the last tensors, and groups again only for others.

    It keeps none of them alive but `usual`, a list that never changes and that it knows at a glance.
    """

    def __init__(self, device: torch.device = _CPU, usual: Sequence[Tensor] = ()) -> None:
        self._device, self._usual, self._usual_ids = device, usual, list(map(id, usual))
        self._ids: list[int] | None = None
        self._joined: list[tuple[Callable[..., Tensor], Callable[..., Any]]] = []  # how to join, and which
        self._fused: list[list[int]] = []
        self._odd: list[int] = []

    def probes(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Numbers of which one is non-finite if any entry is. One can also overflow, so confirm before acting."""
        with torch.no_grad():
            return self._parts(values, values, exact=False)

    def gradient_norms(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Numbers whose 2-norm is that of all the gradients."""
        grads = list(map(_grad, parameters))
        if any(map(is_, grads, repeat(None))):
            parameters = [parameter for parameter, grad in zip(parameters, grads) if grad is not None]
            grads = [grad for grad in grads if grad is not None]
        return self._parts(parameters, grads, exact=True)

    def _parts(self, owners: Sequence[Tensor], values: Sequence[Tensor], exact: bool) -> list[Tensor]:
        ids = self._usual_ids if owners is self._usual else list(map(id, owners))
        if ids is self._ids or ids == self._ids:
            try:
                return self._reduce(values, exact)
            except (RuntimeError, IndexError):  # a tensor has changed its shape, dtype or layout
                pass
        self._ids = ids
        self._group(values)
        return self._reduce(values, exact)

    def _group(self, values: Sequence[Tensor]) -> None:
        kinds: dict[Any, list[int]] = defaultdict(list)
        self._joined, self._odd = [], []
        for index, tensor in enumerate(values):
            if tensors.is_ordinary(tensor):
                kinds[tensor.device, tensor.dtype, tensor.shape].append(index)
            elif tensor.is_floating_point() or tensor.is_complex():
                self._odd.append(index)
        fused: dict[Any, list[int]] = defaultdict(list)
        for (device, dtype, shape), indices in kinds.items():
            if device != _CPU or shape.numel() > _SMALL or len(indices) < 8:
                fused[device, dtype] += indices
            else:
                size = _JOINED // shape.numel()
                chunks = (indices[start : start + size] for start in range(0, len(indices), size))
                self._joined += [(torch.cat if shape else torch.stack, _picker(chunk)) for chunk in chunks]
        self._fused = list(fused.values())

    def _reduce(self, values: Sequence[Tensor], exact: bool) -> list[Tensor]:
        parts: list[Tensor] = []
        for join, pick in self._joined:
            parts += self._norms([join(pick(values))], exact)
        for indices in self._fused:
            parts += self._norms([values[index] for index in indices], exact)
        if self._odd:
            odd = [values[index] for index in self._odd]
            # An 8-bit float is widened for its check, and only one such copy may live at a time.
            for chunk in [[t for t in odd if t.dtype.itemsize > 1], *([t] for t in odd if t.dtype.itemsize == 1)]:
                for group in _by_kind(chunk).values():
                    parts += self._norms([tensor for _, tensor in group], exact)
        return parts

    def _norms(self, group: list[Tensor], exact: bool) -> Sequence[Tensor]:
        first = group[0]
        wide = tensors.wide(first.dtype)
        if first.is_cpu and not exact:
            parts: Sequence[Tensor] = [tensor.sum(dtype=wide) for tensor in group]  # twice as fast as the norm
        else:
            parts = compat.norms(group, wide)
        if len(parts) > 16 or first.dtype == torch.float64 or first.device != self._device:
            return [torch.linalg.vector_norm(torch.stack(list(parts))).to(self._device, torch.float32)]
        return parts


class Fixed:
    """Checks of one list of tensors, or of their gradients. For a few small ones, Python's overhead is all the cost."""

    def __init__(self, values: list[Tensor], device: torch.device) -> None:
        self._values, self._reducer, self._gradients = values, Reducer(device, values), Reducer(device, values)
        self._few = 0 < len(values) <= 16 and all(_is_small_float32(value, device) for value in values)

    def probes(self) -> Sequence[Tensor]:
        if self._few and all(map(_is_cpu, self._values)):
            return compat.norms(list(map(_data, self._values)), None)
        return self._reducer.probes(self._values) if self._values else ()

    def gradient_norms(self) -> Sequence[Tensor]:
        if self._few and all(map(_is_cpu, self._values)):
            try:
                return compat.norms(list(map(_grad, self._values)), None)
            except (TypeError, RuntimeError):  # a gradient is missing or sparse
                self._few = False
        return self._gradients.gradient_norms(self._values)


def _picker(indices: list[int]) -> Callable[..., Any]:
    return itemgetter(*indices) if len(indices) > 1 else itemgetter(slice(indices[0], indices[0] + 1))


def _is_small_float32(tensor: Tensor, device: torch.device) -> bool:
    ordinary = tensors.is_ordinary(tensor) and tensor.device == device == _CPU
    return ordinary and tensor.dtype is torch.float32 and tensor.numel() <= _JOINED


def probe(values: Iterable[Tensor], device: torch.device = _CPU) -> Tensor:
    """One number that is non-finite if any entry is, or if their sum overflows."""
    return torch.stack(Reducer(device).probes(list(values)) or [torch.zeros((), device=device)]).sum()


def gradient_norm(parameters: Sequence[Tensor], device: torch.device) -> Tensor | None:
    parts = Reducer(device).gradient_norms(parameters)
    return torch.stack(parts).detach().norm() if parts else None


def non_finite(named: Mapping[str, Tensor]) -> list[str]:
    """The names of those that hold a NaN or an infinity."""
    if math.isfinite(probe(named.values()).item()):  # host read
        return []
    return [name for name, tensor in named.items() if not tensors.is_finite(tensor)]


@torch.no_grad()
def each_norm(values: Sequence[Tensor], device: torch.device = _CPU) -> Tensor:
    """The 2-norm of each tensor, as one float32 vector on `device`."""
    result = torch.zeros(len(values), device=device)
    for (_, dtype), group in _by_kind(values).items():
        norms = torch.stack(list(compat.norms([tensor for _, tensor in group], tensors.wide(dtype))))
        result[torch.tensor([index for index, _ in group]).to(device, non_blocking=True)] = norms.to(result)
    return result


def _by_kind(values: Iterable[Tensor]) -> dict[Any, list[tuple[int, Tensor]]]:
    groups: dict[Any, list[tuple[int, Tensor]]] = defaultdict(list)
    for index, tensor in enumerate(values):
        entries = tensor if tensors.is_ordinary(tensor) else tensors.floats(tensor)
        if entries is not None:
            groups[entries.device, entries.dtype].append((index, entries))
    return groups
