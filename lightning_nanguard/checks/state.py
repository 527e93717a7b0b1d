"""Which weights and buffers are non-finite, and which of those are so on purpose."""

from __future__ import annotations

from torch import Tensor

from lightning_nanguard import reductions, tensors
from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.layout import Layout


class Baseline:
    """The tensors that may hold an infinity ("inf") or anything ("any"), by name."""

    def __init__(self) -> None:
        self.allowed: dict[str, str] = {}
        self._known: set[str] = set()

    def learn(self, layout: Layout) -> None:
        """Take what new tensors hold from the start as meant, where a healthy model could hold it."""
        new = {name: t for name, t in (layout.state()).items() if name not in self._known}
        self._known |= new.keys()
        for name in reductions.non_finite(new):
            tensor = new[name]
            if name in layout.buffer_slots:
                if not compat.is_norm_with_statistics(layout.buffer_slots[name][0]):
                    self.allowed.setdefault(name, "any" if tensors.has_nan(tensor) else "inf")
            elif _is_mask(tensor) or not (tensor.requires_grad or tensors.has_nan(tensor)):
                self.allowed.setdefault(name, "inf")  # forbidden CRF transitions, or a mask kept as a parameter

    def damaged(self, layout: Layout, named: dict[str, Tensor], between_steps: bool = False) -> list[str]:
        bad = reductions.non_finite(named)
        return [name for name in bad if not self._is_meant(layout, name, named[name], between_steps)]

    def _is_meant(self, layout: Layout, name: str, tensor: Tensor, between_steps: bool) -> bool:
        slot = layout.buffer_slots.get(name)
        if name not in self.allowed and slot and not compat.is_norm_with_statistics(slot[0]):
            first_sight = name not in self._known and not tensors.has_nan(tensor)
            reset = between_steps and bool(tensor.isinf().all())  # a best value that starts again
            if first_sight or reset or _is_mask(tensor):
                self.allowed[name] = "inf"
        allowed = self.allowed.get(name)
        return allowed == "any" or (allowed == "inf" and not tensors.has_nan(tensor))


def _is_mask(tensor: Tensor) -> bool:
    """Several entries, of which the non-finite ones are all minus infinity."""
    values = tensors.floats(tensor)
    return values is not None and values.numel() > 1 and bool((values < float("inf")).all())
