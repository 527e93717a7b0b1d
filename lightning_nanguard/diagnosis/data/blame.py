"""Whether a step has failed because of its data, which samples those are, and how it can run without them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lightning_nanguard.core import batches
from lightning_nanguard.core.bad_fields import usually_non_finite
from lightning_nanguard.core.blame import Blame, Dropping, Verdict
from lightning_nanguard.core.delivery import BatchPart
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.data import culprits
from lightning_nanguard.diagnosis.data.bisector import SampleBisector
from lightning_nanguard.diagnosis.data.variants import (
    Rearranged,
    Recollated,
    Variants,
    parts_of,
    recollated,
    reloader_of,
    variants_of,
)
from lightning_nanguard.diagnosis.replay.run import replay
from lightning_nanguard.diagnosis.replay.terms import ReplayOverrides
from lightning_nanguard.diagnosis.tracing.dataflow import Source
from lightning_nanguard.diagnosis.tracing.provenance import Provenance
from lightning_nanguard.records import Experiment
from lightning_nanguard.utils import norms, tensors, torch_compat

_LISTED = 4  # samples that an experiment names one by one
_OTHER_BATCHES = 3
_OUTLIER = 4  # times the largest value of the other samples


def verdict_on(context: DiagnosisContext, record: StepRecord, provenance: Provenance | None) -> Verdict:
    """A step is examined once. `provenance` is that of its non-finite value."""
    step = record.position
    if step not in context.verdicts:
        context.verdicts[step] = _Examination(context, record, provenance).run()
    return context.verdicts[step]


class _Examination:
    """The replays that settle it for one step."""

    def __init__(self, context: DiagnosisContext, record: StepRecord, provenance: Provenance | None) -> None:
        self._context = context
        self._record = record
        self._provenance = provenance
        in_input = provenance is not None and provenance.culprit.source is Source.INPUT
        self._field = provenance.culprit.op if provenance and in_input else None
        self._samples_are_cleared = False

    def run(self) -> Verdict:
        older_weights_cope = self._older_weights_cope()
        if older_weights_cope and self._context.history.divergence:
            return Verdict()
        verdicts = (self._among_samples(part) for part in parts_of(self._record))
        verdict = next(filter(None, verdicts), None) or self._on_whole_batch()
        if verdict.blame is None or not older_weights_cope:
            return verdict
        return replace(verdict, blame=replace(verdict.blame, older_weights_cope=True))

    def _older_weights_cope(self) -> bool:
        good = self._context.last_good
        if good is None or self._field is not None:
            return False
        return bool(replay(self._context, self._record, ReplayOverrides(weights=good.weights)).finite)

    def _look_sound(self, variants: Variants, rows: list[int]) -> bool:
        context = self._context
        if self._field is not None or context.shards or _stand_out(variants, rows):
            return False
        weights = {name: weight for name, weight in context.model.parameters.items() if tensors.is_ordinary(weight)}
        halved = {name: weight.detach().cpu() / 2 for name, weight in weights.items()}
        changes = [ReplayOverrides(weights=halved)]
        if self._provenance and self._provenance.culprit.dtype in tensors.HALF:
            changes.append(ReplayOverrides(dtype=torch.float32))
        return any(replay(context, self._record, change).finite for change in changes)

    def _among_samples(self, part: BatchPart) -> Verdict | None:
        variants = variants_of(self._context, self._record, part)
        if variants is None:
            return None
        seen = self._surely_bad_rows(variants)
        if len(seen) == variants.count > 1:
            variants, seen = self._before_collating(part) or (variants, seen)
        if seen and (found := self._way_without(variants, seen)):
            return self._guilty(part, variants, seen, *found)
        if variants.count == 1:
            is_guilty = len(parts_of(self._record)) == 1 and self._another_batch_passes()
            return self._guilty(part, variants, [0], Dropping.WHOLE_BATCH, None) if is_guilty else None
        bisector = SampleBisector(variants, self._passes)
        rows = bisector.search(self._hints(variants))
        self._samples_are_cleared |= bisector.clears_the_samples
        if rows and (found := self._way_without(variants, rows)):
            return self._guilty(part, variants, rows, *found)
        return self._guilty(part, variants, seen, None, None) if seen else None

    def _before_collating(self, part: BatchPart) -> tuple[Variants, list[int]] | None:
        """A statistic of the whole batch spreads one sample's NaN to all."""
        reloader = reloader_of(self._context, self._record, part)
        items = recollated(reloader) if reloader else None
        rows = items.non_finite_rows if items else []
        return (items, rows) if items and 0 < len(rows) < items.count else None

    def _on_whole_batch(self) -> Verdict:
        """No samples stand out, as when a reduction is empty only because all of them are."""
        if self._field is None and (self._samples_are_cleared or not self._another_batch_passes()):
            blameless = Experiment("other samples", "fails too, so no sample is to blame", False)
            return Verdict(experiment=blameless if self._samples_are_cleared else None)
        part = parts_of(self._record)[0]
        blame = replace(self._blame(part, len(part.indices or ()) or 1), dropping=Dropping.WHOLE_BATCH)
        return Verdict(blame, Experiment("another batch", "finite", True) if self._field is None else None)

    def _surely_bad_rows(self, variants: Variants) -> list[int]:
        """Those that are non-finite in the guilty field, unless healthy batches are so too."""
        usual = usually_non_finite(self._context.reference)
        if self._field is None or any(culprits.is_same_field(path, self._field) for path in usual):
            return []
        return _non_finite_rows(variants, [self._field])

    def _hints(self, variants: Variants) -> list[list[int]]:
        if self._field is None:
            hints = [_rows_at_origin(self._provenance, variants.count)] if self._provenance else []
        else:
            fields = norms.non_finite(batches.numbers_in(self._record.batch))
            hints = [_non_finite_rows(variants, [self._field]), _non_finite_rows(variants, fields)]
        return [rows for rows in hints if 0 < len(rows) < variants.count]

    def _way_without(self, variants: Variants, rows: list[int]) -> tuple[Dropping, Any] | None:
        """Another size would make compiled code compile again, and does not fit what other ranks gather."""
        if len(rows) == variants.count:
            return Dropping.WHOLE_BATCH, None
        is_compiled = any(map(torch_compat.is_compiled, self._context.model.all_modules))
        smaller = None if is_compiled and self._record.evaluation is None else variants.without(rows)
        if smaller is not None:
            result = replay(self._context, self._record, ReplayOverrides(batch=smaller))
            if result.finite and not result.used_collectives:
                return Dropping.REMOVE, smaller
        as_large = variants.with_copies(rows)
        return (Dropping.REPLACE, as_large) if as_large is not None and self._passes(as_large) else None

    def _guilty(
        self, part: BatchPart, variants: Variants, rows: list[int], dropping: Dropping | None, remainder: Any
    ) -> Verdict:
        found = culprits.identify(self._context, self._record, part, variants, rows, self._field)
        blame = replace(self._blame(part, variants.count), culprits=tuple(found), dropping=dropping)
        blame = replace(blame, looks_sound=self._look_sound(variants, rows))
        if isinstance(variants, Rearranged) and self._field is not None:
            path = variants.inside(self._field)
            blame = replace(blame, position=None if path is None else variants.view.position_in(path, rows[0]))
        experiment = None
        if remainder is not None:
            change = f"without {_described(rows)}" if dropping is Dropping.REMOVE else f"{_described(rows)} replaced"
            experiment = Experiment(change, "finite", True)
        return Verdict(blame, experiment, remainder)

    def _blame(self, part: BatchPart, count: int) -> Blame:
        loader = part.loader
        return Blame(
            step=self._record.position.step,
            batch_idx=self._record.position.batch_idx,
            loader=loader.name,
            rank=loader.rank,
            dataset_size=loader.size if part.indices else None,
            batch_size=count,
        )

    def _another_batch_passes(self) -> bool:
        context = self._context
        others = [other for other in (context.reference, *context.window) if other and other is not self._record]
        return any(self._passes(other.batch) for other in others[:_OTHER_BATCHES] if other.args) or any(
            map(self._passes, self._loaded_batches())
        )

    def _loaded_batches(self) -> Iterator[Any]:
        """Others from the data set, for when no healthy batch has been seen yet."""
        reloader = reloader_of(self._context, self._record, parts_of(self._record)[0])
        size = reloader.loader.size if reloader and self._context.reference is None else None
        for shift in range(1, _OTHER_BATCHES + 1) if reloader and size else ():
            assert reloader and size
            stride = shift * len(reloader.indices)
            indices = [(index + stride) % size for index in reloader.indices if isinstance(index, int)]
            if (batch := reloader.run(partial(reloader.load, indices))) is not None:
                yield batch

    def _passes(self, batch: Any) -> bool | None:
        return replay(self._context, self._record, ReplayOverrides(batch=batch)).finite


def _non_finite_rows(variants: Variants, fields: Sequence[str]) -> list[int]:
    if not isinstance(variants, Rearranged):
        return variants.non_finite_rows if isinstance(variants, Recollated) else []
    paths = [path for path in map(variants.inside, fields) if path is not None]
    return sorted({row for path in paths for row in variants.view.non_finite_rows(path) or ()})


def _stand_out(variants: Variants, rows: list[int]) -> bool:
    """Whether a field of one of these samples is far larger than in the rest of their batch."""
    if not isinstance(variants, Rearranged) or len(rows) == variants.count:
        return False

    def largest(chosen: Iterable[int]) -> dict[str, float]:
        found: dict[str, float] = {}
        for path, tensor in (item for row in chosen for item in variants.view.numbers_of(row).items()):
            found[path] = max(found.get(path, 0.0), *map(abs, tensors.finite_range(tensor) or (0.0,)))
        return found

    others = largest(row for row in range(variants.count) if row not in rows)
    return any(size > _OUTLIER * others.get(path, size) > 0 for path, size in largest(rows).items())


def _rows_at_origin(provenance: Provenance, count: int) -> list[int]:
    """The rows that were non-finite at the origin, if its first dimension runs over the samples."""
    for op in provenance.onwards[:6]:
        if op.shape and op.shape[0] % count == 0 and op.rows:
            return sorted({row * count // op.shape[0] for row in op.rows})
    return []


def _described(rows: list[int]) -> str:
    if len(rows) > _LISTED:
        return f"{len(rows)} samples"
    return f"{'sample' if len(rows) == 1 else 'samples'} {', '.join(map(str, rows))}"
