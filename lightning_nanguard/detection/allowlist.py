"""Which tensors are non-finite on purpose."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from lightning_nanguard.core.enums import Tolerance
from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.utils import norms, tensors, wrappers
from lightning_nanguard.utils.paths import is_within


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern names this value, or a module or container that it lies in."""
    return any(
        is_within(name, pattern) or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        for pattern in patterns
    )


class NonFiniteAllowlist:
    """The names that the user has allowed, and those that the model has shown to be masks, bounds or placeholders.

    Args:
        patterns: The user's `allow_non_finite`.
        learned: What an earlier part of the run has found.
        finite_before_load: Buffers in which a NaN can only have come from a checkpoint.

    Attributes:
        revision: Rises whenever `tolerance` changes an answer.
    """

    def __init__(
        self,
        patterns: Collection[str] = (),
        learned: Mapping[str, Tolerance] | None = None,
        finite_before_load: Collection[str] = (),
    ) -> None:
        self.patterns = list(patterns)
        self.learned = dict(learned or {})
        self.revision = 0
        self._finite_before_load = finite_before_load
        self._seen: set[str] = set()
        self._on_trial: set[str] = set()

    @property
    def has_values_on_trial(self) -> bool:
        return bool(self._on_trial)

    def tolerance(self, name: str) -> Tolerance | None:
        if self.patterns and matches(name, self.patterns):
            return Tolerance.ANYTHING
        return self.learned.get(name)

    def damaged(self, named: Mapping[str, Tensor]) -> list[str]:
        """Those that hold a value which they may not. It waits for the device."""
        return [name for name in norms.non_finite(named) if not is_tolerated(named[name], self.tolerance(name))]

    def learn(self, model: ModelIndex) -> None:
        """Take what new weights and buffers hold from the start as meant, where a healthy model could hold it."""
        new = {name: tensor for name, tensor in model.weights_and_buffers().items() if name not in self._seen}
        self._seen |= new.keys()
        for name in self.damaged(new):
            has_nan = tensors.has_nan(new[name])
            if name in model.buffer_owners:
                from_checkpoint = has_nan and name in self._finite_before_load
                if not from_checkpoint and not model.is_running_statistic(name):
                    self._allow(name, Tolerance.ANYTHING if has_nan else Tolerance.INFINITY)
            elif _has_lost_its_packing(name, model):
                self._allow(name, Tolerance.ANYTHING)
            elif _is_mask(new[name]) or not (new[name].requires_grad or has_nan):
                self._allow(name, Tolerance.INFINITY)  # forbidden CRF transitions, or a mask kept as a parameter

    def accept_built_masks(self, model: ModelIndex, buffers: Mapping[str, Tensor]) -> None:
        """Allow the infinities of buffers that a step has built: caches of masks, and buffers that are new."""
        for name in self.damaged(buffers):
            is_new = name not in self._seen and not tensors.has_nan(buffers[name])
            if not model.is_running_statistic(name) and (is_new or _looks_built(buffers[name])):
                self._allow(name, Tolerance.INFINITY)

    def accept_written_between_steps(self, model: ModelIndex, named: Mapping[str, Tensor]) -> None:
        """Allow a best value that starts again, and pruning to minus infinity until a step shows it to do harm."""
        for name in self.damaged(named):
            if model.is_running_statistic(name):
                continue
            if name in model.buffer_owners and bool(named[name].isinf().all()):
                self._allow(name, Tolerance.INFINITY)
            elif _holds_only_minus_infinity(named[name]):
                self._allow(name, Tolerance.INFINITY)
                self._on_trial.add(name)

    def end_trial(self, harmless: bool) -> None:
        """A step has run on the values that `accept_written_between_steps` let pass."""
        for name in () if harmless else self._on_trial:
            del self.learned[name]
            self.revision += 1
        self._on_trial.clear()

    def _allow(self, name: str, tolerance: Tolerance) -> None:
        self.learned[name] = tolerance
        self.revision += 1


def is_tolerated(tensor: Tensor, tolerance: Tolerance | None) -> bool:
    """For a tensor that is known not to be finite."""
    return tolerance is Tolerance.ANYTHING or (tolerance is Tolerance.INFINITY and not tensors.has_nan(tensor))


def is_mask_or_bound(tensor: Tensor) -> bool:
    """Whether a tensor of which nothing else is known is infinite as masks and best values are."""
    values = tensors.floats(tensor)
    return values is None or _holds_only_minus_infinity(values) or bool(values.isinf().all())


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


def _has_lost_its_packing(name: str, model: ModelIndex) -> bool:
    """Whether these are a layer's 4-bit codes in a plain tensor of floats, as sharding leaves them."""
    weight = model.weights[name]
    layer = model.modules.get(name.rpartition(".")[0])
    return (
        not weight.requires_grad and not wrappers.has_parts(weight) and layer is not None and wrappers.is_packed(layer)
    )


def _looks_built(tensor: Tensor) -> bool:
    """Whether this is a mask, and not an accumulator of logarithms, which reaches minus infinity too."""
    values = tensors.floats(tensor)
    if values is None or not _is_mask(values):
        return False
    rest = values[values.isfinite()]
    rest_is_constant = len(rest) > 0 and bool((rest == rest[0]).all())
    return rest_is_constant or (values.ndim > 1 and len(rest) <= 0.75 * values.numel())


def _is_mask(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and _holds_only_minus_infinity(tensor)


def _holds_only_minus_infinity(tensor: Tensor) -> bool:
    """Beside finite values."""
    values = tensors.floats(tensor)
    return values is not None and bool((values < math.inf).all())
