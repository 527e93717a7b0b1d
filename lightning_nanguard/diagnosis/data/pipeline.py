"""Where a batch's non-finite value came from: the stored sample, or a line on its way to the step."""

from __future__ import annotations

import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np
from torch import Tensor

from lightning_nanguard.core import batches
from lightning_nanguard.core.blame import Blame, Refetch
from lightning_nanguard.core.delivery import BatchPart, Delivery
from lightning_nanguard.core.diagnosis import Diagnosis, Origin
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.data.culprits import is_same_field
from lightning_nanguard.diagnosis.data.reloader import Reloader
from lightning_nanguard.diagnosis.data.variants import parts_of
from lightning_nanguard.diagnosis.tracing.provenance import Provenance, describe, source_line
from lightning_nanguard.diagnosis.tracing.sites import Site, Sites
from lightning_nanguard.utils import norms

_MAX_LOADS = 5000  # of a sample whose transforms are random, to see them fail again
_MAX_SECONDS = 5.0
_FEW = 4  # samples that are loaded together


class _Stage(Enum):
    """The code after which a value was first non-finite."""

    DATA_SET = "the data set's __getitem__"
    COLLATE = "collate_fn"
    TRANSFER = "the batch transfer or its hooks"


@dataclass(frozen=True)
class _Birth:
    """A line of the pipeline that made a non-finite value out of finite ones."""

    origin: Origin
    description: str


@dataclass(frozen=True)
class _NumPyError:
    """A floating-point error that NumPy has flagged."""

    kind: str
    site: Site


def origin(context: DiagnosisContext, record: StepRecord, diagnosis: Diagnosis) -> Origin:
    """Without the long search for a transform that fails by chance."""
    if diagnosis.blame is None or diagnosis.blame.is_by_chance:
        return Origin()
    return explain(context, record, diagnosis).origin


def explain(context: DiagnosisContext, record: StepRecord, diagnosis: Diagnosis) -> Diagnosis:
    """For a value that the step was handed. The line that first uses it is not its origin."""
    field = diagnosis.place or ""
    diagnosis = replace(diagnosis, origin=Origin(dtype=diagnosis.origin.dtype, path=diagnosis.origin.path))
    if record.delivery is None:
        return diagnosis
    blame = diagnosis.blame
    part = next((part for part in parts_of(record) if blame and part.loader.name == blame.loader), parts_of(record)[0])
    search = _Search(context, record, record.delivery, part, field)
    birth = search.in_transfer() or search.in_loader(blame)
    if birth and search.stage:
        origin = replace(birth.origin, dtype=diagnosis.origin.dtype, path=diagnosis.origin.path)
        text = f"{_first(blame)} is finite as it is stored, and spoiled in {search.stage.value}. {birth.description}."
        advice = "make this line safe for the values that it meets, or leave such samples out before it"
        return replace(diagnosis.with_sentence(text), origin=origin, advice=advice)
    if search.stage is None and blame and blame.is_by_chance:
        text = "The stored sample is clean: it was finite each time that it was loaded again."
        advice = "look at the random transforms, and at any hook that edits the batch before the step"
        return replace(diagnosis.with_sentence(text), advice=advice)
    if search.stage is _Stage.DATA_SET and not (blame and blame.is_by_chance):
        text = f"{_first(blame)} is stored so: the data set always gives it non-finite, and no op makes that."
        return diagnosis.with_sentence(text)
    if search.stage:
        return diagnosis.with_sentence(f"It first appears in {search.stage.value}.")
    return diagnosis


def _first(blame: Blame | None) -> str:
    return "The first of these samples" if blame and len(blame.culprits) > 1 else "The sample"


class _Search:
    """Runs the pipeline again under the tracer, until the field is non-finite again.

    Attributes:
        stage: Where that was, if it has happened.
    """

    def __init__(
        self, context: DiagnosisContext, record: StepRecord, delivery: Delivery, part: BatchPart, field: str
    ) -> None:
        self.stage: _Stage | None = None
        self._context = context
        self._reloader = Reloader(context, record, delivery, part)
        self._field = field
        self._errors: list[_NumPyError] = []

    def in_transfer(self) -> _Birth | None:
        """With the step's own batch and random numbers."""
        delivery = self._reloader.delivery
        if self._bad_fields(delivery.batch):
            return None

        def transfer() -> dict[str, Tensor]:
            if delivery.rng:
                delivery.rng.restore(self._context.loop.device)
            bad = self._bad_fields(self._reloader.transfer(batches.clone(delivery.batch)))
            self.stage = _Stage.TRANSFER if bad else None
            return bad

        return self._traced(transfer)

    def in_loader(self, blame: Blame | None) -> _Birth | None:
        reloader = self._reloader
        if not reloader.indices or reloader.loader.collate is None:
            return None
        culprits = [culprit for culprit in blame.culprits if culprit.index is not None] if blame else []
        is_certain = any(culprit.refetch is Refetch.ALWAYS_FAILS for culprit in culprits)
        guilty = [each.index for each in culprits if not is_certain or each.refetch is Refetch.ALWAYS_FAILS]
        guilty = guilty[: 1 if is_certain else _FEW]  # two that always fail may each have their own reason
        good = [index for index in reloader.indices if index not in {culprit.index for culprit in culprits}][:1]

        def load() -> dict[str, Tensor]:
            if guilty and good:
                self._load(good)
            harmless = {error.site for error in self._errors}
            end = time.monotonic() + _MAX_SECONDS
            bad = self._load(reloader.indices) if not is_certain else {}
            for _ in range(_MAX_LOADS if guilty else 0):
                if bad or time.monotonic() > end:
                    break
                bad = self._load(guilty + good)
            self._errors[:] = [error for error in self._errors if error.site not in harmless]
            return bad

        return self._traced(load)

    def _load(self, indices: Any) -> dict[str, Tensor]:
        self._errors.clear()
        items = self._reloader.fetch(indices)
        stages = {_Stage.DATA_SET: bool(norms.non_finite(batches.numbers_in(items)))}
        batch = self._reloader.collate(items)
        stages[_Stage.COLLATE] = bool(self._bad_fields(batch))
        bad = self._bad_fields(self._reloader.transfer(batch))
        stages[_Stage.DATA_SET] &= stages[_Stage.COLLATE]
        self.stage = next((stage for stage, is_bad in stages.items() if is_bad), _Stage.TRANSFER) if bad else None
        return bad

    def _bad_fields(self, batch: Any) -> dict[str, Tensor]:
        numbers = {
            path: tensor for path, tensor in batches.numbers_in(batch).items() if is_same_field(path, self._field)
        }
        return {path: numbers[path] for path in norms.non_finite(numbers)}

    def _traced(self, task: Callable[[], dict[str, Tensor]]) -> _Birth | None:
        def watched() -> dict[str, Tensor]:
            with self._noting_numpy_errors():
                return task()

        provenance = self._reloader.trace(watched).provenance
        if self.stage is None:
            return None
        if provenance and _is_made_by_an_op(provenance):
            return _Birth(provenance.origin(self._context.model), describe(provenance.culprit))
        error = next((error for error in self._errors if error.site.user), None)
        if error is None or error.site.user is None:
            return None
        return _Birth(Origin(source=source_line(error.site.user)), f"NumPy reports there: {error.kind}")

    @contextmanager
    def _noting_numpy_errors(self) -> Iterator[None]:
        sites = Sites(self._context.model, outermost=sys._getframe())

        def note(kind: str, _: int) -> None:
            self._errors.append(_NumPyError(kind, sites.of_frames(traceback.walk_stack(sys._getframe()))))

        with np.errstate(divide="call", invalid="call", over="call", call=note):
            yield


def _is_made_by_an_op(provenance: Provenance) -> bool:
    """And not merely brought in: from a file, from NumPy or from a stored tensor."""
    root = provenance.chain[0]
    return root.source is None and root.op != "tensor"
