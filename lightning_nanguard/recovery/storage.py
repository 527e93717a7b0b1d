"""Where a snapshot's tensors are kept: in host memory that is allocated once, or on disk."""

from __future__ import annotations

import os
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.records import FORMAT_VERSION
from lightning_nanguard.recovery import transfers
from lightning_nanguard.recovery.host_memory import SlabPlan, free_memory
from lightning_nanguard.utils import torch_compat
from lightning_nanguard.utils.tensors import size_in_bytes

_USABLE = 0.8  # of the free memory; data loaders and the page cache need the rest


def fits_in_memory(more_bytes: int, local_ranks: int) -> bool:
    free = free_memory() if more_bytes > 0 else None
    return free is None or more_bytes * local_ranks <= _USABLE * free


class MemoryStore:
    """Host memory that is reused for as long as the tensors keep their shapes. For those of a GPU it is pinned."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._slabs: list[Tensor] = []
        self._layout: list[Any] = []
        self._queued_on: list[torch.device] = []
        self.bytes_held = 0

    def bytes_for(self, values: Mapping[str, Tensor]) -> int:
        """What it would hold with these values in it."""
        if _layout_of(values) == self._layout:
            return self.bytes_held
        pinned = _pinned(values)
        unpinned = sum(size_in_bytes(value) for name, value in values.items() if name not in pinned)
        return unpinned + sum(self._slab_plan(pinned).slabs)

    @torch.no_grad()
    def write(self, values: Mapping[str, Tensor]) -> None:
        layout = _layout_of(values)
        if layout != self._layout:
            self._allocate(values)
            self._layout = layout
        groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for name, value in values.items():
            if value.layout is torch.strided:
                targets, sources = groups[value.device]
                targets.append(self._tensors[name])
                sources.append(value)
            else:
                self._tensors[name] = value.detach().to("cpu", copy=True)
        for targets, sources in groups.values():
            torch_compat.foreach_copy(targets, sources)
        self._queued_on = list(filter(transfers.can_queue, groups))

    def read(self, wait: bool = True) -> Mapping[str, Tensor]:
        """Without `wait`, the caller knows that the copies have arrived."""
        for device in self._queued_on if wait else ():
            torch.get_device_module(device).synchronize(device)
        return self._tensors

    def discard(self) -> None:
        self._tensors = {}
        self._slabs = []
        self._layout = []
        self.bytes_held = 0

    def _slab_plan(self, pinned: Mapping[str, Tensor]) -> SlabPlan:
        return SlabPlan.of(list(map(size_in_bytes, pinned.values())), list(map(len, self._slabs)))

    def _allocate(self, values: Mapping[str, Tensor]) -> None:
        size = self.bytes_for(values)
        pinned = _pinned(values)
        reusable = {entry[0] for entry in set(self._layout) & set(_layout_of(values))} - pinned.keys()
        self._tensors = {name: self._tensors[name] for name in reusable}  # what no longer fits is freed first
        self._layout = []
        plan = self._slab_plan(pinned)
        self._slabs += map(transfers.pinned_bytes, plan.slabs[len(self._slabs) :])
        for (name, value), (slab, offset) in zip(pinned.items(), plan.places):
            self._tensors[name] = self._slabs[slab][offset : offset + value.nbytes].view(value.dtype).view(value.shape)
        for name, value in values.items():
            if name not in self._tensors and value.layout is torch.strided:
                self._tensors[name] = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        self.bytes_held = size


class DiskStore:
    """A file, for a snapshot that does not fit in memory."""

    bytes_held = 0

    def __init__(self, path: str) -> None:
        self.path = path

    def write(self, values: Mapping[str, Tensor]) -> None:
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        # A view would be saved with the whole storage behind it.
        whole = {
            name: value.detach() if _owns_storage(value) else value.detach().to("cpu", copy=True)
            for name, value in values.items()
        }
        try:
            torch.save({"version": FORMAT_VERSION, "tensors": whole}, self.path)
        except BaseException:
            self.discard()
            raise

    def read(self, wait: bool = True) -> Mapping[str, Tensor]:
        with zipfile.ZipFile(self.path) as archive:  # torch.load does not verify the checksums
            if archive.testzip() is not None:
                raise OSError(f"{self.path} is damaged")
        return torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)["tensors"]

    def discard(self) -> None:
        with suppress(OSError):
            os.remove(self.path)
            os.rmdir(os.path.dirname(self.path))


Store = MemoryStore | DiskStore


def _layout_of(values: Mapping[str, Tensor]) -> list[Any]:
    return [(name, value.shape, value.dtype, value.layout, value.device) for name, value in values.items()]


def _pinned(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    queued = {name: value for name, value in values.items() if transfers.can_queue(value.device)}
    return {name: value for name, value in queued.items() if value.layout is torch.strided}


def _owns_storage(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided or tensor.untyped_storage().nbytes() <= size_in_bytes(tensor)
