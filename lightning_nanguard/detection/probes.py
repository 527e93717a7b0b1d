"""Evidence of who wrote a bad weight: after each writer, numbers that are finite if the weights still are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.core.enums import Tolerance
from lightning_nanguard.core.steps import HookCall, StepPosition
from lightning_nanguard.detection.allowlist import NonFiniteAllowlist
from lightning_nanguard.utils import norms, tensors
from lightning_nanguard.utils.joining import Joiner

_REPEATABLE_CALLS = 16


class Probe:
    """Reduces some tensors, on the device, to scalars that are not all finite if one holds a value that it may not."""

    def __init__(
        self, named: Mapping[str, Tensor], allowlist: NonFiniteAllowlist, device: torch.device, joiner: Joiner | None
    ) -> None:
        self._device = device
        self._joiner = joiner
        self._strict = list(named.values())
        self._masks: list[Tensor] = []
        if allowlist.patterns or allowlist.learned:
            tolerances = [(tensor, allowlist.tolerance(name)) for name, tensor in named.items()]
            self._strict = [tensor for tensor, tolerance in tolerances if tolerance is None]
            self._masks = [tensor for tensor, tolerance in tolerances if tolerance is Tolerance.INFINITY]

    def run(self) -> list[Tensor]:
        checked = self._joiner.joined(self._strict) if self._joiner else self._strict
        if self._masks:
            masks = [values for values in map(tensors.floats, self._masks) if values is not None]
            checked = checked + [mask.amax().clamp(-1, 1) for mask in masks]  # only a NaN gets through that
        return list(norms.partial_norms(checked, self._device)) if checked else []


@dataclass(slots=True)
class UpdateProbe:
    """An optimizer's weights just after its update."""

    optimizer: Optimizer
    position: StepPosition
    results: list[Tensor]


@dataclass(frozen=True)
class HookProbe:
    """All weights and buffers just after a hook of the user's or, without a `call`, after code that is not known."""

    call: HookCall | None
    results: list[Tensor]


@dataclass
class WriteLog:
    """The probes since the last check. They stay on the device, and are looked at only after a check has failed.

    Attributes:
        at_step_start: Of all weights, where a step can write to them unseen.
    """

    updates: list[UpdateProbe] = field(default_factory=list)
    hooks: list[HookProbe] = field(default_factory=list)
    at_step_start: list[Tensor] | None = None

    def results(self) -> list[Tensor]:
        after_hooks = self.hooks[-1].results if self.hooks else []
        return [result for probe in self.updates for result in probe.results] + after_hooks

    def add_hook(self, probe: HookProbe) -> None:
        """A call's arguments hold a batch, so only the latest calls keep them."""
        self.hooks.append(probe)
        if len(self.hooks) > _REPEATABLE_CALLS:
            old = self.hooks[-_REPEATABLE_CALLS - 1]
            self.hooks[-_REPEATABLE_CALLS - 1] = replace(old, call=old.call and replace(old.call, run=None))

    def guilty_hook(self) -> HookCall | None:
        """The one before which the weights and buffers were good for the last time."""
        bad = list(takewhile(lambda probe: not all_finite(probe.results), reversed(self.hooks)))
        return bad[-1].call if bad else None


def all_finite(results: list[Tensor]) -> bool:
    return not results or bool(torch.stack(results).isfinite().all())
