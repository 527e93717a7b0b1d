"""Where a snapshot's tensors are kept: in host memory that is allocated once, or on disk."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from lightning_nanguard.records import FORMAT_VERSION

_USABLE = 0.8  # of the free memory; data loaders and the page cache need the rest


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def free_memory() -> int | None:
    """The bytes that this host can still give, within a container's limit if there is one."""
    amounts = []
    with suppress(OSError, StopIteration), open("/proc/meminfo") as lines:
        amounts.append(next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable")))
    with suppress(OSError, ValueError, KeyError), open("/sys/fs/cgroup/memory.max") as limit:
        with open("/sys/fs/cgroup/memory.stat") as lines:
            used = {key: int(value) for key, value in map(str.split, lines)}
        amounts.append(int(limit.read()) - used["anon"] - used["shmem"])
    return min(amounts, default=None)


def fits_in_memory(more_bytes: int, local_ranks: int) -> bool:
    free = free_memory() if more_bytes > 0 else None
    return free is None or more_bytes * local_ranks <= _USABLE * free


class MemoryStore:
    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}

    @property
    def bytes_held(self) -> int:
        return sum(map(size_of, self._tensors.values()))

    @torch.no_grad()
    def write(self, values: Mapping[str, Tensor]) -> None:
        old, self._tensors = self._tensors, {}
        for name, value in values.items():
            target = old.pop(name, None)
            if value.layout != torch.strided:
                target = value.detach().to("cpu", copy=True)
            elif target is None or target.shape != value.shape or target.dtype != value.dtype or target.is_sparse:
                del target  # before its replacement is allocated
                target = torch.empty(value.shape, dtype=value.dtype, device="cpu", pin_memory=value.is_cuda)
            self._tensors[name] = target
        dense = [name for name, value in values.items() if value.layout == torch.strided]
        for name in dense:
            self._tensors[name].copy_(values[name], non_blocking=values[name].is_cuda)
        self._devices = {value.device for value in values.values() if value.is_cuda}

    def read(self) -> Mapping[str, Tensor]:
        for device in self._devices:  # the copies were only queued
            torch.cuda.synchronize(device)
        return self._tensors

    def discard(self) -> None:
        self._tensors = {}


class DiskStore:
    bytes_held = 0

    def __init__(self, path: str) -> None:
        self.path = path

    def write(self, values: Mapping[str, Tensor]) -> None:
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        # A view would be saved with the whole storage behind it.
        whole = {name: value if _owns_storage(value) else value.clone() for name, value in values.items()}
        try:
            torch.save({"version": FORMAT_VERSION, "tensors": whole}, self.path)
        except BaseException:
            self.discard()
            raise

    def read(self) -> Mapping[str, Tensor]:
        with zipfile.ZipFile(self.path) as archive:  # torch.load does not verify the checksums
            if archive.testzip() is not None:
                raise OSError(f"{self.path} is damaged")
        return torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)["tensors"]

    def discard(self) -> None:
        with suppress(OSError):
            os.remove(self.path)
            os.rmdir(os.path.dirname(self.path))


def _owns_storage(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided or tensor.untyped_storage().nbytes() <= size_of(tensor)
