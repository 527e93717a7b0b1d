"""Which rank keeps which tensor of a snapshot, where several hold the same."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_nanguard.core.world import World
from lightning_nanguard.recovery.snapshot_values import Share
from lightning_nanguard.utils import norms, tensors

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Marks = dict[str, tuple[Share, float]]  # the shape and dtype of each tensor, and a number that follows from its values


class ShareAgreement:
    """A tensor is shared out only if every rank has it, with the same values.

    DDP promises that for few things: an optimizer may keep the state of some parameters on each rank, or a slice of
    each, and ranks may average their weights only now and then.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._unequal: set[str] = set()

    def marks(self, values: Mapping[str, Tensor]) -> Marks:
        """This rank's side of it. It waits for the device."""
        offered = {
            key: value
            for key, value in values.items()
            if key not in self._unequal and tensors.is_dense(value) and value.numel() > 1
        }
        numbers = dict(zip(offered, norms.each_norm(list(offered.values()), self._world.device).tolist()))
        if without_norm := [key for key, norm in numbers.items() if not 0 < norm < math.inf]:
            sums = torch.stack([checksum(offered[key], self._world.device) for key in without_norm])
            numbers.update(zip(without_norm, sums.tolist()))
        return {key: (Share(0, value.shape, value.dtype), numbers[key]) for key, value in offered.items()}

    def agree(self, marks: Marks | None) -> dict[str, Share] | None:
        """The same on every rank; None if one has no marks. A collective."""
        digests = self._world.all_gather_object(None if marks is None else _digest(marks))
        if marks is None or None in digests:
            return None
        if len(set(digests)) > 1:
            by_rank = self._world.all_gather_object(marks)
            marks = {key: mark for key, mark in marks.items() if all(each.get(key) == mark for each in by_rank)}
            self._unequal.update(key for each in by_rank for key in each if key not in marks)
        shares = {}
        loads = [0] * self._world.size
        for key, (share, _) in sorted(marks.items(), key=lambda item: (-item[1][0].size_in_bytes, item[0])):
            rank = loads.index(min(loads))
            loads[rank] += share.size_in_bytes
            shares[key] = Share(rank, share.shape, share.dtype)
        return shares


def checksum(value: Tensor, device: torch.device) -> Tensor:
    """The wrapping sum of the tensor's bits, as a scalar on `device`."""
    bits = value.detach().contiguous().view(-1).view(torch.uint8)
    width = next(width for width in (8, 4, 2, 1) if not (len(bits) % width or bits.storage_offset() % width))
    return bits.view(_INTEGERS[width]).sum(dtype=_INTEGERS[width]).to(device, torch.int64, non_blocking=value.is_cpu)


def _digest(marks: Marks) -> bytes:
    return hashlib.sha256(repr(sorted(marks.items())).encode()).digest()
