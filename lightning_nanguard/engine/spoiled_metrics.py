"""Metric states that a bad batch of an evaluation has made non-finite, and that the guard may not mend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from lightning_nanguard.core.enums import Symptom
from lightning_nanguard.core.evaluation import Result
from lightning_nanguard.core.state.inventory import Inventory
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.utils import tensors


class SpoiledMetrics:
    """A sum that is NaN cannot show the next bad batch. A replay from its last finite value can, and alters nothing."""

    def __init__(self) -> None:
        self._last_finite: dict[str, Tensor] = {}  # by path

    def note(self, record: StepRecord, failures: Sequence[Result]) -> None:
        """Of a step whose results stay as they are. A list of results hides nothing, and is passed over."""
        before = record.state.known_values() if record.state else {}
        spoiled = {each.name for each in failures if each.symptom is Symptom.METRIC}
        self._last_finite = {path: before[path] for path in spoiled & before.keys()} | self._last_finite

    def results(self, inventory: Inventory) -> list[Result]:
        """Those that are still non-finite, as they are not once the user has reset the metric."""
        spoiled = [found for found in inventory.tensors if found.place.path in self._last_finite]
        return [
            Result(Symptom.METRIC, found.place.path, found.value)
            for found in spoiled
            if not tensors.is_finite(found.value)
        ]

    def as_if_sound(self, record: StepRecord) -> StepRecord:
        """For replays: the same step, begun with the last finite values in place of the spoiled ones."""
        state = record.state
        if state is None or not self._last_finite:
            return record
        copies = dict(state.tensor_copies)
        for found in state.inventory.tensors:
            finite = self._last_finite.get(found.place.path)
            spoiled = copies.get(id(found.value))
            if finite is not None and spoiled is not None and not tensors.is_finite(spoiled):
                copies[id(found.value)] = finite
        return replace(record, state=replace(state, tensor_copies=copies))

    def __bool__(self) -> bool:
        return bool(self._last_finite)
