"""The batch field, parameter, buffer or attribute whose finite values provoked an op, as a replay confirms."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.core import batches, containers
from lightning_nanguard.core.blame import Blame
from lightning_nanguard.core.diagnosis import Trigger
from lightning_nanguard.core.enums import Trait, TriggerKind
from lightning_nanguard.core.samples import SampleView
from lightning_nanguard.diagnosis.replay.terms import ReplayResult
from lightning_nanguard.diagnosis.tracing.dataflow import Source
from lightning_nanguard.diagnosis.tracing.definitions import Writers, writers_of
from lightning_nanguard.diagnosis.tracing.lineage import Held, real_values
from lightning_nanguard.diagnosis.tracing.mechanisms import magnitude
from lightning_nanguard.diagnosis.trials import Trials
from lightning_nanguard.records import Experiment
from lightning_nanguard.utils import tensors
from lightning_nanguard.utils.paths import is_within

_KINDS = {
    Source.INPUT: TriggerKind.FIELD,
    Source.WEIGHT: TriggerKind.PARAMETER,
    Source.BUFFER: TriggerKind.BUFFER,
    Source.ATTRIBUTE: TriggerKind.ATTRIBUTE,
    Source.OPTIMIZER: TriggerKind.OPTIMIZER_STATE,
}
_OUTLIER = 20  # times a tensor's usual size
_LARGE = 80  # beside any other values: no normalised data is as large, and its exponential nears float32's limit
_COMMON = 0.2  # of a tensor's elements
_MAX_FIELDS = 6


@dataclass(frozen=True)
class Suspect:
    """A trigger, with what the advice needs to know of it.

    Attributes:
        label: As the user would write it.
        trait: None if only a swap of the field has shown it.
        is_number: It is a Python number, and no tensor.
        is_common: Such values fill a good part of the tensor, so they are no accident.
        is_whole: They fill all of it.
    """

    trigger: Trigger
    label: str
    trait: Trait | None = None
    value: float = 0.0
    is_number: bool = False
    is_common: bool = False
    is_whole: bool = False
    writers: Writers = field(default_factory=Writers)


def from_lineage(trials: Trials, held: Held, fails_again: Callable[[ReplayResult], bool]) -> Suspect | None:
    """None if the values are ordinary ones, or if the same op fails without them."""
    holder = held.holder
    kind = _KINDS.get(holder.source)
    values = real_values(holder.tensor)
    marked = _alike(values, held) if kind else None
    if kind is None or marked is None:
        return None
    label = field_label(trials.record.batch, holder.name) if kind is TriggerKind.FIELD else holder.name
    if kind is not TriggerKind.OPTIMIZER_STATE:
        mended, how = _mended(holder.tensor, marked, held.trait)
        result = trials.run(trace=True, **_override(trials, held, mended))
        if fails_again(result):
            return None
        if result.finite:
            trials.note(f"with {label} {how}", result)
    share = f"{int(marked.sum()):,} of {marked.numel():,} elements"
    where = f" ({position})" if (position := position_of(marked, kind is TriggerKind.FIELD)) else ""
    verb = "is" if values[marked].unique().numel() == 1 else "has values such as"
    if held.trait is Trait.CONSTANT:
        verb = "does not vary: it " + verb
    description = f"{label} {verb} {held.value:.4g}" + (f" in {share}{where}" if marked.numel() > 1 else "")
    in_model = kind not in (TriggerKind.FIELD, TriggerKind.OPTIMIZER_STATE)
    return Suspect(
        Trigger(kind, holder.name, description),
        label,
        held.trait,
        held.value,
        is_common=marked.numel() > 1 and marked.sum().item() > _COMMON * marked.numel(),
        is_whole=bool(marked.all()),
        writers=writers_of(trials.context.model, holder.name) if in_model else Writers(),
    )


def from_swaps(trials: Trials, blame: Blame) -> Suspect | None:
    """The one field that need be taken from other samples for the step to be finite."""
    batch = trials.record.batch
    other = _with_other_samples(trials, blame)
    own = batches.tensors_in(batch)
    swaps = {
        path: tensor
        for path, tensor in batches.tensors_in(other).items()
        if path in own and _differs(own[path], tensor)
    }
    if len(swaps) > _MAX_FIELDS or any(_has_another_shape(own.get(p), t) for p, t in batches.tensors_in(other).items()):
        return None
    curing = [
        path for path, tensor in swaps.items() if trials.run(batch=batches.with_field(batch, path, tensor)).finite
    ]
    if len(curing) != 1 or not curing[0]:  # a batch that is one tensor has no field to name
        return None
    label = field_label(batch, curing[0])
    if len(swaps) > 1:
        trials.experiments.append(Experiment(f"with only {label} replaced", "finite", True))
    scope = "of the samples named" if blame.culprits else "of this batch"
    return Suspect(Trigger(TriggerKind.FIELD, curing[0], f"{label} {scope}"), label)


def field_label(batch: Any, path: str) -> str:
    """Such as `batch["x"][0].mask`."""
    label = "batch" if path else "the batch"
    while path:
        items = containers.children(batch) or ()
        key, child = next(((k, v) for k, v in items if is_within(path, str(k))), (None, None))
        if key is None:
            return f"{label}.{path}"
        if isinstance(key, str):
            label += f'["{key}"]' if isinstance(batch, Mapping) else f".{key}"
        else:
            label += f"[{key}]"
        batch = child
        path = path.removeprefix(str(key)).removeprefix(".")
    return label


def position_of(marked: Tensor, has_samples_first: bool = False) -> str | None:
    """Such as "column 57", where all the marked elements share it."""
    indices = marked.nonzero()
    if not marked.ndim or not len(indices) or (has_samples_first and marked.ndim == 1):
        return None
    shared = [int(column[0]) if (column == column[0]).all() else None for column in indices.T]
    if marked.ndim == 2 and shared[1] is not None and marked.shape[1] > 1 and (has_samples_first or shared[0] is None):
        return f"column {shared[1]}"
    if has_samples_first:
        return None
    if None not in shared:
        return f"at {shared}"
    return None if shared[0] is None or len(marked) == 1 else f"row {shared[0]}"


def _alike(values: Tensor, held: Held) -> Tensor | None:
    """All the elements that are as bad as those which were followed, since the next op may meet the others."""
    sizes = values.abs()
    size = abs(held.value)
    match held.trait:
        case Trait.NEGATIVE:
            return values < 0
        case Trait.CONSTANT:
            return held.mask
        case Trait.TINY:
            return (sizes > 0) & (sizes <= min(max(1e3 * size, 1e-12), 1e-4)) if size < 1e-4 else None
        case Trait.HUGE:
            limit = _LARGE if held.holder.source is Source.WEIGHT else min(_LARGE, _OUTLIER * _usual_size(sizes))
            return sizes.isfinite() & (sizes >= min(limit, size / 4)) if size >= max(limit, 5) else None
    return values == held.value


def _usual_size(sizes: Tensor) -> float:
    usable = sizes[sizes.isfinite() & (sizes > 0)]
    return float(usable.median()) if usable.numel() else 1.0


def _mended(tensor: Tensor, marked: Tensor, trait: Trait) -> tuple[Tensor, str]:
    """With ordinary values in the marked places, and how to say so."""
    usual = _usual_size(real_values(tensor).abs()[~marked])
    marked = marked.to(tensor.device)
    if trait is Trait.CONSTANT:
        ripple = torch.arange(tensor.numel(), device=tensor.device).float().sin().view(tensor.shape)
        ripple = 0.1 * usual * ripple if tensor.is_floating_point() else ripple > 0
        return torch.where(marked, tensor + ripple.to(tensor.dtype), tensor), "made to vary there"
    if trait is Trait.NEGATIVE:
        return torch.where(marked, -tensor, tensor), "made positive"
    if trait is Trait.HUGE and marked.sum() > _COMMON * marked.numel() and tensor.is_floating_point():
        return tensor / magnitude(tensor), "scaled down to at most 1"
    value = {Trait.ZERO: 1e-3 * usual, Trait.HUGE: min(usual, 1.0)}.get(trait, usual)
    if trait is Trait.EXACT:
        value = 0.5 * float(real_values(tensor[marked])[0])
    value = float(f"{value:.1g}") if tensor.is_floating_point() or tensor.is_complex() else max(1, round(value))
    return tensor.masked_fill(marked, value), f"set to {value:g} there"


def _override(trials: Trials, held: Held, mended: Tensor) -> dict[str, Any]:
    name = held.holder.name
    if held.holder.source is Source.INPUT:
        return {"batch": batches.with_field(trials.record.batch, name, mended)}
    if held.holder.source is Source.ATTRIBUTE:
        return {"around_step": partial(_holding, held.holder.tensor, mended)}
    return {"weights": {**trials.base.weights, name: mended}}


@contextmanager
def _holding(tensor: Tensor, values: Tensor) -> Iterator[None]:
    before = tensor.clone()
    tensors.write(tensor.data, values)  # past the version counter, since the run is to see no edit
    try:
        yield
    finally:
        tensors.write(tensor.data, before)


def _with_other_samples(trials: Trials, blame: Blame) -> Any:
    """None if no others fit."""
    view = SampleView.of(trials.record.batch)
    reference = trials.context.reference
    if reference and (view is None or view.count == 1) and blame.share == 1:
        return reference.batch
    if view is None or (blame.culprits and view.count != blame.batch_size):
        return None
    rows: Sequence[int] = blame.rows or range(view.count)
    donor = view if len(rows) < view.count else reference and SampleView.of(reference.batch)
    if donor:
        others = [row for row in range(donor.count) if donor is not view or row not in rows]
        with suppress(ValueError):
            return view.replace({row: others[place % len(others)] for place, row in enumerate(rows)}, donor)
    return None


def _differs(own: Tensor, other: Tensor) -> bool:
    return tensors.is_dense(own) and not tensors.same_values(own, other)


def _has_another_shape(own: Tensor | None, other: Tensor) -> bool:
    """Then one field cannot be swapped alone: an index in another could point outside it."""
    return own is None or own.is_nested or own.shape != other.shape
