"""Who the guilty rows of a batch are: their indices and ids, and whether they are bad in themselves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_nanguard.core import batches, datasets
from lightning_nanguard.core.blame import Culprit, Refetch
from lightning_nanguard.core.delivery import BatchPart
from lightning_nanguard.core.sample_fields import all_numbers
from lightning_nanguard.core.samples import SampleView
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.data.reloader import Reloader
from lightning_nanguard.diagnosis.data.variants import Rearranged, Variants, parts_of, reloader_of
from lightning_nanguard.diagnosis.replay.run import replay
from lightning_nanguard.diagnosis.replay.terms import ReplayOverrides
from lightning_nanguard.utils import norms, tensors
from lightning_nanguard.utils.rng import RNGState

_LOADS = 12  # of a sample that comes out differently each time, before it counts as always non-finite
_REPLAYS = 4  # the same, for a finite one that must be run through the step
_FEW = 4  # samples in the batch of such a replay, if the step can do with so few


def identify(
    context: DiagnosisContext,
    record: StepRecord,
    part: BatchPart,
    variants: Variants,
    rows: Sequence[int],
    field: str | None,
) -> list[Culprit]:
    """`field` is the one in which they are non-finite, if they are."""
    ids = _ids(context.sample_id_field, variants, rows)
    reloader = reloader_of(context, record, part)
    if reloader is None:
        return [Culprit(row, id=id, digest=_digest_of_row(variants, row)) for row, id in zip(rows, ids)]
    indices = _indices(reloader, variants, rows)
    good = _companions(context, part, indices)
    verdicts = None
    if field is not None:
        verdicts = reloader.run(lambda: [_stays_non_finite(reloader, index, good, field) for index in indices])
    if verdicts is None:
        company = _company(context, record, reloader, variants.count, good)
        verdicts = [_fails_again(context, record, reloader, index, company) for index in indices]
    if not all(isinstance(index, Integral) for index in indices):  # the data set's keys serve as ids
        return [Culprit(row, id=id or str(index)) for row, index, id in zip(rows, indices, ids)]
    digests = reloader.run(lambda: [datasets.digest(part.loader.dataset, index) for index in indices])
    return [Culprit(*fields) for fields in zip_longest(rows, map(int, indices), ids, verdicts, digests or ())]


def _digest_of_row(variants: Variants, row: int) -> str | None:
    return datasets.digest_of(variants.view.numbers_of(row)) if isinstance(variants, Rearranged) else None


def _companions(context: DiagnosisContext, part: BatchPart, guilty: list[Any]) -> list[Any]:
    """From a healthy batch if there is one. A sample may fail only beside another of its own batch."""
    earlier = parts_of(context.reference) if context.reference else ()
    parts = [*(other for other in earlier if other.loader.dataset is part.loader.dataset), part]
    return [index for each in parts for index in each.indices or () if index not in guilty]


def _ids(field: str | None, variants: Variants, rows: Sequence[int]) -> Sequence[str | int | None]:
    if field is None:
        return [None] * len(rows)
    try:
        if isinstance(variants, Rearranged):
            return variants.view.ids(variants.inside(field) or field, rows)
        return [_id_of_lone_sample(variants.of_rows([row]), field) for row in rows]
    except (KeyError, IndexError, TypeError):
        return [None] * len(rows)


def _id_of_lone_sample(batch: Any, field: str) -> str | int | None:
    view = SampleView.of(batch, 1)
    return view.ids(field, [0])[0] if view else None


def _indices(reloader: Reloader, variants: Variants, rows: Sequence[int]) -> list[Any]:
    """A `collate_fn` of the user's may have sorted the samples, as by their length."""
    in_order = [reloader.indices[row] for row in rows]
    if not isinstance(variants, Rearranged) or reloader.loader.collate is default_collate or variants.count == 1:
        return in_order
    samples = [variants.view.numbers_of(row) for row in rows]
    return reloader.run(partial(_matching_indices, reloader, samples, in_order)) or in_order


def _matching_indices(reloader: Reloader, samples: list[dict[str, Tensor]], guesses: list[Any]) -> list[Any]:
    alone: dict[Any, dict[str, Tensor]] = {}

    def likeness(sample: dict[str, Tensor], index: Any) -> int:
        if index not in alone:
            view = SampleView.of(batches.field_at(reloader.load([index]), reloader.loader.path), 1)
            alone[index] = view.numbers_of(0) if view else {}
        return _equal_elements(sample, alone[index])

    def best(sample: dict[str, Tensor], guess: Any) -> Any:
        if likeness(sample, guess) == sum(map(Tensor.numel, sample.values())):
            return guess
        return max([guess, *reloader.indices], key=partial(likeness, sample))

    return [best(sample, guess) for sample, guess in zip(samples, guesses)]


def _equal_elements(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> int:
    """Of the fields that agree throughout, as far as both reach: one may be padded."""
    count = 0
    for path in first.keys() & second.keys():
        if first[path].ndim == second[path].ndim:
            overlap = tuple(slice(min(lengths)) for lengths in zip(first[path].shape, second[path].shape))
            if tensors.same_values(first[path][overlap], second[path][overlap]):
                count += first[path][overlap].numel()
    return count


def _stays_non_finite(reloader: Reloader, index: Any, good: list[Any], field: str) -> Refetch:
    """It gets a companion, since a transform of the whole batch may need one."""

    def is_bad(numbers: Mapping[str, Tensor]) -> bool:
        return any(is_same_field(path, field) for path in norms.non_finite(numbers))

    previous = None
    for _ in range(_LOADS):
        draws = torch.get_rng_state()
        numbers = batches.numbers_in(reloader.load([index, *good[:1]]))
        if not is_bad(numbers):
            return Refetch.CAN_PASS
        if previous and torch.equal(draws, torch.get_rng_state()) and _are_equal(previous, numbers):
            return Refetch.ALWAYS_FAILS
        previous = numbers
    spoils_good_ones = bool(good) and all(is_bad(batches.numbers_in(reloader.load(good[:2]))) for _ in range(2))
    return Refetch.CAN_PASS if spoils_good_ones else Refetch.ALWAYS_FAILS


def is_same_field(path: str, other: str) -> bool:
    """In a list with an item per sample, a field's path changes with the sample's position."""
    first, second = path.split("."), other.split(".")
    differences = [(a, b) for a, b in zip(first, second) if a != b]
    is_listed = len(first) > 1 and len(differences) == 1 and all(map(str.isdigit, differences[0]))
    return len(first) == len(second) and (not differences or is_listed)


def _company(
    context: DiagnosisContext, record: StepRecord, reloader: Reloader, count: int, good: list[Any]
) -> list[Any] | None:
    """Good samples that make a healthy batch with one more. None if no such batch is found, which proves nothing."""
    if count == 1:
        return []
    for size in sorted({min(count, _FEW), count}) if good else ():
        indices = [good[row % len(good)] for row in range(size)]
        batch = reloader.run(partial(reloader.load, indices))
        if batch is not None and replay(context, record, ReplayOverrides(batch=batch)).finite:
            return indices[1:]
    return None


def _fails_again(
    context: DiagnosisContext, record: StepRecord, reloader: Reloader, index: Any, company: list[Any] | None
) -> Refetch:
    """In other company, and with other random numbers in its transforms and in the step."""
    loads = None if company is None else reloader.run(partial(_distinct_loads, reloader, [index, *company]))
    if not loads:
        return Refetch.NOT_POSSIBLE
    for attempt in range(_REPLAYS):
        draws = partial(_other_draws, context.loop.device, attempt)
        result = replay(context, record, ReplayOverrides(batch=loads[attempt % len(loads)], around_step=draws))
        if result.finite is not False:
            return Refetch.CAN_PASS if result.finite else Refetch.NOT_POSSIBLE
        if len(loads) == 1 and not result.drew:
            break
    return Refetch.ALWAYS_FAILS


def _distinct_loads(reloader: Reloader, indices: list[Any]) -> list[Any]:
    loads = [reloader.load(indices) for _ in range(2)]
    if _are_equal(*map(all_numbers, loads)):
        return loads[:1]
    return loads + [reloader.load(indices) for _ in range(_REPLAYS - 2)]


@contextmanager
def _other_draws(device: torch.device, seed: int) -> Iterator[None]:
    """The sandbox puts the generators back."""
    RNGState.from_seed(seed, device).restore(device)
    yield


def _are_equal(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    dense = [path for path, tensor in first.items() if tensors.is_dense(tensor)]
    return first.keys() == second.keys() and all(tensors.same_values(first[path], second[path]) for path in dense)
