"""What counts as a new stage of training."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import SWALR

from lightning_nanguard.layout import Layout, common_place

_STEADY = 50  # batches for which a size must hold before a change in mid-epoch counts


@dataclass
class _Size:
    shape: torch.Size
    since: int  # the batch at which it was first seen
    whole_epoch: bool = True  # it has held since an epoch began


class Stages:
    def __init__(self) -> None:
        self._batches, self._shapes = 0, list[torch.Size | None]()
        self._sizes: dict[str, _Size] = {}
        self._recent: deque[tuple[int, set[str]]] = deque(maxlen=8)  # trainable sets, with the step they were left

    def of_layout(self, old: Layout, new: Layout, step: int) -> list[str]:
        changes = []
        before, after = _shapes(old), _shapes(new)
        lazy = {name for name in before if before[name] is None}
        grown = [name for name in after if name not in lazy and before.get(name, ()) != after[name]]
        for verb, names in (("added or resized", grown), ("removed", [name for name in before if name not in after])):
            if names and not lazy.issuperset(names):
                changes.append(f"{verb} {_some(names)}")
        # A set that was left moments ago is a turn of alternating training, as in a GAN.
        if not any(step - left < _STEADY and known == new.trainable for left, known in self._recent):
            for verb, moved in (("froze", old.trainable - new.trainable), ("unfroze", new.trainable - old.trainable)):
                if kept := [name for name in after if name in moved and name in before]:
                    changes.append(f"{verb} {_some(kept)}")
        if old.trainable != new.trainable:
            self._recent.append((step, old.trainable))
        if old.optimizers != new.optimizers:
            changes.append("new optimizer " + ", ".join(type(optimizer).__name__ for optimizer in new.optimizers))
        elif len(old.optimized) != len(new.optimized):
            changes.append(f"the optimizers hold {len(new.optimized)} parameters, not {len(old.optimized)}")
        if old.schedulers != new.schedulers and not any(isinstance(item, SWALR) for item in new.schedulers):
            changes.append("new scheduler " + (", ".join(type(item).__name__ for item in new.schedulers) or "(none)"))
        return changes

    def of_batch(self, fields: dict[str, Tensor], new_epoch: bool, is_last: Callable[[], bool]) -> list[str]:
        """A size is a stage's only if it held for a whole epoch or a long time, which ragged inputs never do."""
        self._batches += 1
        shapes = [None if tensor.is_nested else tensor.shape for tensor in fields.values()]
        if shapes == self._shapes and not new_epoch:
            return []
        changes, self._shapes = [], shapes
        for path, tensor in fields.items():
            if tensor.ndim < 2 or tensor.is_nested or not (tensor.is_floating_point() or tensor.dtype == torch.uint8):
                continue
            shape, size = tensor.shape[1:], self._sizes.get(path)
            if size is None:
                size = self._sizes[path] = _Size(shape, self._batches)
            elif size.shape != shape:
                if not new_epoch and is_last():  # with time first, a short last batch shows in another dimension
                    continue
                held = self._batches - size.since
                if held >= _STEADY or (new_epoch and size.whole_epoch and held >= 4):
                    changes.append(f"input {path or 'batch'} went from {_text(size.shape)} to {_text(shape)}")
                size = self._sizes[path] = _Size(shape, self._batches, whole_epoch=new_epoch)
            size.whole_epoch |= new_epoch
        if len(self._sizes) > 4096:  # paths that hold a sample's id
            self._sizes.clear()
        return changes[:2]


def _shapes(layout: Layout) -> dict[str, tuple[int, ...] | None]:
    lazy = {id(parameter) for parameter in layout.lazy}
    return {
        name: None if id(p) in lazy or nn.parameter.is_lazy(p) else tuple(p.shape) or (1,)
        for name, p in layout.parameters.items()
    }


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{len(names)} parameters, first in {common_place(names)}"


def _text(shape: torch.Size) -> str:
    return "x".join(map(str, shape))
