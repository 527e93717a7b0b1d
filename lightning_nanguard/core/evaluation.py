"""Which results of validation, test and prediction must be finite."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.core import batches
from lightning_nanguard.core.enums import Split, Symptom
from lightning_nanguard.core.state.places import Change, Role
from lightning_nanguard.core.state.saved import SavedState
from lightning_nanguard.utils import norms, tensors, torch_compat

_BESIDE_LOSS = {"val", "valid", "validation", "test", "eval", "step", "epoch", "total"}
_SUFFIXES = re.compile(r"(_step|_epoch)?(/dataloader_idx_\d+)?$")  # that the loop adds to a logged name


def logged_name(monitored: str) -> str:
    """The name that a monitored value is logged under."""
    return _SUFFIXES.sub("", monitored)


@functools.lru_cache(maxsize=1024)
def is_loss(name: str) -> bool:
    """Such as "val_loss" or "loss/test", which a step logs in place of returning it. A part of the loss is not."""
    return set(re.findall(r"[a-z0-9]+", name.lower())) - _BESIDE_LOSS == {"loss"}


@dataclass(frozen=True)
class Result:
    """A tensor that a step has returned, logged or kept.

    Attributes:
        symptom: None for one that the module only keeps. That may be NaN on purpose.
        replaces: The values that it has taken the place of.
    """

    symptom: Symptom | None
    name: str
    value: Tensor
    replaces: Sequence[Any] = ()

    @property
    def has_failed(self) -> bool:
        """Minus infinity in a prediction is a mask, and a maximum starts from it."""
        if tensors.is_finite(self.value):
            return False
        before = list(batches.numbers_in(list(self.replaces)).values())
        if tensors.has_nan(self.value):
            return not any(map(tensors.has_nan, before))
        if self.symptom is Symptom.PREDICTION and not (self.value == math.inf).any():
            return False
        return all(map(tensors.is_finite, before))


@dataclass(frozen=True)
class EvaluationStep:
    """What a step is held to.

    Attributes:
        monitored: The logged names that early stopping, checkpoints and schedulers go by.
        feeding: The attributes from which a monitored value is known to be computed later.
        is_allowed: Says of a name that the user has it in `allow_non_finite`.
        afterwards: The user's hooks that make results from the step's output and arguments, if those are at fault.
    """

    split: Split
    monitored: Collection[str] = ()
    feeding: Collection[str] = ()
    is_allowed: Callable[[str], bool] = lambda _: False
    afterwards: Callable[[Any, tuple[Any, ...]], None] | None = None

    def failures(self, output: Any, logged: Mapping[str, Any], changes: Iterable[Change]) -> list[Result]:
        """The most telling one first. If there is none, this takes one host read."""
        results = [*self._returned(output), *self._logged(logged), *self._kept(changes)]
        if not results or math.isfinite(norms.total_norm([result.value for result in results]).item()):
            return []
        failed = [result for result in results if result.has_failed and not self.is_allowed(result.name)]
        order = [*Symptom, None]
        return sorted(failed, key=lambda result: order.index(result.symptom))

    def _returned(self, output: Any) -> Iterator[Result]:
        if self.split is Split.PREDICT:
            for path, value in batches.numbers_in(output).items():
                yield Result(Symptom.PREDICTION, path or "the prediction", value)
            return
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor) and (loss is not output or loss.numel() == 1):
            yield Result(Symptom.LOSS, "the returned loss", loss)

    def _logged(self, logged: Mapping[str, Any]) -> Iterator[Result]:
        for name, value in logged.items():
            if isinstance(value, Tensor | float) and (is_loss(name) or logged_name(name) in self.monitored):
                yield Result(Symptom.LOSS if is_loss(name) else Symptom.MONITORED_VALUE, name, torch.as_tensor(value))

    def _kept(self, changes: Iterable[Change]) -> Iterator[Result]:
        for change in changes:
            place = change.place
            if place.role is Role.METRIC and not place.slot.rpartition(".")[2].startswith("_"):
                symptom: Symptom | None = Symptom.METRIC
            elif place.role in (Role.ATTRIBUTE, Role.BUFFER) and self.split is Split.VALIDATION:
                symptom = Symptom.MONITORED_VALUE if place.slot in self.feeding else None
            else:
                continue
            for value in batches.numbers_in(change.added).values():
                yield Result(symptom, place.slot, value, change.removed)


def edited_in_place(before: SavedState) -> list[Change]:
    """Of the floats that were copied. One from inference mode does not show an edit, so a metric's always counts."""
    copies = before.tensor_copies
    copied = [found for found in before.inventory.tensors if id(found.value) in copies]
    copied = [found for found in copied if found.value.is_floating_point() or found.value.is_complex()]
    versions = torch_compat.versions([found.value for found in copied])
    return [
        Change(found.place, [copies[id(found.value)]], [found.value])
        for found, version in zip(copied, versions)
        if found.place.role is Role.METRIC or version != before.versions[id(found.value)]
    ]
