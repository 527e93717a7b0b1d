"""States from which a bad update can be run again. The one that it began from is gone, since it wrote over it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.core.optimizer_index import state_of
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.replay.terms import ReplayOverrides
from lightning_nanguard.utils import tensors


def starting_points(context: DiagnosisContext) -> Iterator[tuple[str, ReplayOverrides]]:
    """The last good state; then the present one, for a failure that takes state which has built up since."""
    good = context.last_good
    if good:
        yield f"step {good.step}'s state", _with_groups_as_before(context, good.weights)
    if context.fault.raised or (good and good.step != context.fault.step):
        yield from present_states(context)


def present_states(context: DiagnosisContext) -> Iterator[tuple[str, ReplayOverrides]]:
    """With the update not counted. After an exception also as it stands, since it may not have been counted yet."""
    present = state_of(context.optimizer)
    good = context.last_good.optimizer_state if context.last_good else {}
    parameters = context.model.parameters
    weights = {name: mended(weight, context.good_weights.get(name)) for name, weight in parameters.items()}
    state = {name: present[weight] for name, weight in parameters.items() if isinstance(present.get(weight), dict)}
    before = {name: _as_before(entry, good.get(name, {})) for name, entry in state.items()}
    yield "the present state, mended", replace(_with_groups_as_before(context, weights), optimizer_state=before)
    if context.fault.raised:
        yield "the state at the exception", ReplayOverrides(weights=weights, update=True, optimizer_state=state)


def starting_point(context: DiagnosisContext, position: int) -> ReplayOverrides | None:
    """The one at this position, or else the last. None if there is none."""
    starts = [start for _, start in islice(starting_points(context), position + 1)]
    return starts[-1] if starts else None


def mended(tensor: Tensor, good: Any) -> Tensor:
    """With its non-finite elements taken from the last good value, or else 0."""
    if not tensors.is_dense(tensor) or tensors.is_finite(tensor):
        return tensor.detach()
    fallback = good.to(tensor) if isinstance(good, Tensor) and good.shape == tensor.shape else 0
    return torch.where(tensor.isfinite(), tensor.detach(), fallback)


def _with_groups_as_before(context: DiagnosisContext, weights: Mapping[str, Tensor]) -> ReplayOverrides:
    counted_back = partial(_with_counters_back, _own_counters(context, context.optimizer))
    return ReplayOverrides(weights=weights, update=True, around_update=counted_back)


def _as_before(value: Any, good: Any) -> Any:
    """A whole number that has risen since the last good state is taken for a count of updates."""
    if isinstance(value, dict):
        known = good if isinstance(good, Mapping) else {}
        return {key: _as_before(item, known.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        known_items = good if isinstance(good, list) and len(good) == len(value) else [None] * len(value)
        return list(map(_as_before, value, known_items))
    if _is_whole_number(value) and float(value) > (float(good) if _is_whole_number(good) else 0):
        return value - 1
    return mended(value, good) if isinstance(value, Tensor) else value


def _is_whole_number(value: Any) -> bool:
    is_number = type(value) in (int, float) or (isinstance(value, Tensor) and not value.ndim and not value.is_complex())
    return is_number and float(value).is_integer()


def _own_counters(context: DiagnosisContext, optimizer: Optimizer) -> list[list[str]]:
    """The keys of each parameter group that the optimizer counts up itself."""
    is_own = context.tracker.history.is_optimizers_own
    return [
        [key for key in group if type(group[key]) is int and is_own(group, key)] for group in optimizer.param_groups
    ]


@contextmanager
def _with_counters_back(counters: list[list[str]], optimizer: Optimizer) -> Iterator[None]:
    """In a replay the groups are copies, so nothing need be undone."""
    for group, keys in zip(optimizer.param_groups, counters):
        for key in keys:
            group[key] -= 1
    yield
