"""Which weights and buffers are non-finite, and which of those are so on purpose."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_nanguard import reductions, tensors
from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.layout import Layout, state_of


class Baseline:
    """The tensors that may hold an infinity ("inf") or anything ("any"), by name."""

    def __init__(self) -> None:
        self.allowed: dict[str, str] = {}
        self.sound: set[str] = set()  # buffers in which a NaN can only have come from a checkpoint
        self._known: set[str] = set()

    def learn(self, layout: Layout) -> None:
        """Take what new tensors hold from the start as meant, where a healthy model could hold it."""
        new = {name: t for name, t in layout.state().items() if name not in self._known}
        self._known |= new.keys()
        for name in reductions.non_finite(new):
            tensor = new[name]
            if name in layout.buffer_slots:
                loaded = name in self.sound and tensors.has_nan(tensor)
                if not (loaded or compat.is_norm_with_statistics(layout.buffer_slots[name][0])):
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
            if first_sight or reset or _is_new_mask(tensor):
                self.allowed[name] = "inf"
        allowed = self.allowed.get(name)
        return allowed == "any" or (allowed == "inf" and not tensors.has_nan(tensor))


def sound_buffers(module: nn.Module) -> set[str]:
    return {compat.plain_name(name) for name, buffer in module.named_buffers() if not tensors.has_nan(buffer)}


def bad_optimizer_state(layout: Layout) -> list[str]:
    bad = reductions.non_finite(layout.optimizer_state())
    if not bad:
        return []
    states = map(state_of, layout.stateful())
    meant = {key for state in states for key in open_bounds(state)}
    return [name for name in bad if name.split(":")[1] not in meant]


def open_bounds(state: Mapping[Any, Any]) -> set[str]:
    """The keys under which an optimizer keeps one infinity for every parameter: a limit that is not yet set.

    A moment that has overflowed is as large as its parameter, or is so for only some.
    """
    entries = [entry for entry in state.values() if isinstance(entry, Mapping) and entry]
    sized = [*state, *(value for entry in entries for value in entry.values())]
    if not entries or not any(isinstance(value, Tensor) and value.numel() > 1 for value in sized):
        return set()
    columns = {key: [entry.get(key) for entry in entries] for key in entries[0]}
    return {
        str(key)
        for key, values in columns.items()
        if all(isinstance(value, Tensor) and value.numel() == 1 and value.isinf() for value in values)
    }


def _is_new_mask(tensor: Tensor) -> bool:
    """One that appears in mid-run must look built: an accumulator of logarithms reaches minus infinity too."""
    values = tensors.floats(tensor)
    if values is None or not _is_mask(values):
        return False
    rest = values[values.isfinite()]
    return (len(rest) > 0 and bool((rest == rest[0]).all())) or (values.ndim > 1 and len(rest) <= 0.75 * values.numel())


def _is_mask(tensor: Tensor) -> bool:
    """Several entries, of which the non-finite ones are all minus infinity."""
    values = tensors.floats(tensor)
    return values is not None and values.numel() > 1 and bool((values < float("inf")).all())
