"""Batches that differ from a step's own in some samples."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch.utils.data import default_collate

from lightning_nanguard.core import batches
from lightning_nanguard.core.blame import stand_ins
from lightning_nanguard.core.delivery import BatchPart, Loader
from lightning_nanguard.core.enums import Split
from lightning_nanguard.core.samples import SampleView
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.data.reloader import Reloader
from lightning_nanguard.utils import norms
from lightning_nanguard.utils.paths import is_within


class Variants(ABC):
    """Of the samples that one loader gave. Each method gives whole batches, or None where it cannot make one."""

    def __init__(self, count: int) -> None:
        self.count = count

    @abstractmethod
    def of_rows(self, rows: Sequence[int]) -> Any:
        """With these samples, in this order."""

    def with_healthy_samples(self, rows: Sequence[int]) -> Any:
        """With samples of a healthy batch in these rows."""
        return None

    def without(self, rows: Sequence[int]) -> Any:
        others = self._others(rows)
        return self.of_rows(others) if others else None

    def with_copies(self, rows: Sequence[int]) -> Any:
        """With copies of the other samples in these rows."""
        return self.of_rows(stand_ins(self.count, set(rows))) if self._others(rows) else None

    def _others(self, rows: Sequence[int]) -> list[int]:
        return sorted(set(range(self.count)).difference(rows))


class Rearranged(Variants):
    """Made from the step's own batch, in which the samples can be told apart."""

    def __init__(self, batch: Any, path: str, view: SampleView, healthy: SampleView | None) -> None:
        super().__init__(view.count)
        self.view = view
        self.path = path
        self._batch = batch
        self._healthy = healthy

    def of_rows(self, rows: Sequence[int]) -> Any:
        with suppress(ValueError):
            return batches.with_field(self._batch, self.path, self.view.select(rows))
        return None

    def with_healthy_samples(self, rows: Sequence[int]) -> Any:
        healthy = self._healthy
        if healthy is not None:
            with suppress(ValueError):
                part = self.view.replace({row: row % healthy.count for row in rows}, healthy)
                return batches.with_field(self._batch, self.path, part)
        return None

    def inside(self, field: str) -> str | None:
        """The path of a batch field within this loader's part. None if it lies in another's."""
        if not self.path:
            return field
        return field[len(self.path) + 1 :] if is_within(field, self.path) else None


class Recollated(Variants):
    """Made from the data set's items by the loader's own `collate_fn`, which knows a batch that we do not."""

    def __init__(self, reloader: Reloader, items: list[Any]) -> None:
        super().__init__(len(items))
        self._reloader = reloader
        self._items = items

    @property
    def non_finite_rows(self) -> list[int]:
        return [row for row, item in enumerate(self._items) if norms.non_finite(batches.numbers_in(item))]

    def of_rows(self, rows: Sequence[int]) -> Any:
        reloader = self._reloader
        items = [batches.clone(self._items[row]) for row in rows]
        return reloader.run(lambda: batches.clone(reloader.transfer(reloader.collate(items))))


def parts_of(record: StepRecord) -> Sequence[BatchPart]:
    """A step whose batch did not come through the trainer's loaders has one part, without indices."""
    split = record.evaluation.split if record.evaluation else Split.TRAIN
    return record.delivery.parts if record.delivery else [BatchPart(Loader(split.value))]


def reloader_of(context: DiagnosisContext, record: StepRecord, part: BatchPart) -> Reloader | None:
    can_reload = part.indices and part.loader.collate is not None
    return Reloader(context, record, record.delivery, part) if record.delivery and can_reload else None


def variants_of(context: DiagnosisContext, record: StepRecord, part: BatchPart) -> Variants | None:
    """None if there is no way to tell the part's samples apart."""
    reloader = reloader_of(context, record, part)
    view = _view(context, record, part)
    if view and (reloader is None or _holds_for_another_size(view, reloader)):
        reference = context.reference
        alike = [other for other in parts_of(reference) if other.loader.path == part.loader.path] if reference else []
        healthy = _view(context, reference, alike[0]) if reference and alike else None
        return Rearranged(record.batch, part.loader.path, view, healthy)
    return recollated(reloader) if reloader else None


def recollated(reloader: Reloader) -> Recollated | None:
    items = reloader.run(lambda: [batches.clone(reloader.fetch([index])[0]) for index in reloader.indices])
    return Recollated(reloader, items) if items else None


def _view(context: DiagnosisContext, record: StepRecord, part: BatchPart) -> SampleView | None:
    try:
        value = batches.field_at(record.batch, part.loader.path)
    except KeyError:  # a hook has rebuilt the batch
        return None
    if part.indices is not None:
        return SampleView.of(value, len(part.indices))
    return None if _may_be_time_first(context, value) else SampleView.of(value)


def _holds_for_another_size(view: SampleView, reloader: Reloader) -> bool:
    """In what a `collate_fn` of the user's makes, a dimension may be as long as the batch by chance."""
    if reloader.loader.collate is default_collate or view.count == 1:
        return True
    indices = [*reloader.indices, reloader.indices[0]][: 3 if view.count == 2 else 2]
    batch = reloader.run(lambda: batches.field_at(reloader.load(indices), reloader.loader.path))
    if batch is None:
        return True
    other = SampleView.of(batch, len(indices))
    return other is not None and other.dims == view.dims


def _may_be_time_first(context: DiagnosisContext, batch: Any) -> bool:
    """A layer expects that, and the fields agree in their second dimension too."""
    shapes = {tensor.shape[:2] for tensor in batches.tensors_in(batch).values()}
    expects_it = any(getattr(module, "batch_first", True) is False for module in context.model.all_modules)
    return expects_it and len(shapes) == 1 and len(shapes.pop()) == 2
