"""The sentences about bad samples, and about evaluation."""

from __future__ import annotations

from collections.abc import Iterable

from lightning_nanguard.core.bad_samples import KnownSample
from lightning_nanguard.core.enums import Action, Split
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.outcome import LeftAlone, Outcome
from lightning_nanguard.reporting import text

_LISTED = 20  # samples of each loader in a summary
_LEFT_ALONE = {
    LeftAlone.NOT_A_FIT: "left the results as they are, as it always does outside a fit",
    LeftAlone.NOT_ALLOWED: "left the results as they are",
    LeftAlone.MODEL_FAILS: "left the results as they are, because it is the model that fails here and not some samples",
    LeftAlone.TOO_MANY: "left the results as they are, because more samples fail than max_lost_share allows",
    LeftAlone.FOUND_LATE: "gave a result that improves on nothing, and drops such samples from the next validation on",
}


def deed(fault: Fault, outcome: Outcome) -> str | None:
    """What was done about a batch's data. None if it was only skipped."""
    if outcome.left_alone:
        return _LEFT_ALONE[outcome.left_alone]
    if outcome.action is Action.SKIP and not outcome.skipped and not outcome.remedies:
        return "skipped with the rest of its update"
    if outcome.action is not Action.DROP:
        return None
    what = "the sample" if outcome.dropped == 1 else f"{outcome.dropped} samples"
    if fault.split is not Split.TRAIN:
        return f"left {what if outcome.kept else 'the batch'} out of this validation's results"
    if not outcome.kept:
        return "dropped the batch and trained on the rest of its update"
    return f"dropped {what} and trained on the other {outcome.kept}"


def dropping_breaks_hook(summary: str) -> str:
    return (
        f"A hook at the end of the validation raised {summary} after bad samples had been left out. It may count on "
        "getting all of them, so from now on none are left out, and results that they spoil stay non-finite."
    )


def unexplained_result(name: str) -> str:
    return (
        f"The monitored value {name} is not finite, although no batch made a loss or a metric non-finite. Look at the "
        "code that computes it at the end of the validation. Early stopping, checkpoints and schedulers go by it."
    )


def summary(samples: Iterable[KnownSample], dropped: int, folder: str) -> list[str]:
    """Lines for the closing summary."""
    by_loader: dict[str, list[KnownSample]] = {}
    for sample in samples:
        by_loader.setdefault(sample.record.loader, []).append(sample)
    lines = text.wrapped("Dropped", f"{text.plural(dropped, 'sample')}, from batches that then ran") if dropped else []
    for loader, known in by_loader.items():
        kept_out = sum(sample.kept_out_by is not None for sample in known)
        fate = f", {'all' if kept_out == len(known) else kept_out} kept out from then on" if kept_out else ""
        lines += text.wrapped("Samples", f"{len(known)} bad in {loader}{fate}{_names(known)}")
    return lines + (text.wrapped("List", f"nanguard samples {folder}") if by_loader else [])


def _names(samples: list[KnownSample]) -> str:
    if indices := sorted(sample.record.index for sample in samples if sample.record.index is not None):
        return f": {'index' if len(indices) == 1 else 'indices'} {text.listed(indices, _LISTED)}"
    if ids := [sample.record.id for sample in samples if sample.record.id is not None]:
        return f", which gives no data-set indices: {'id' if len(ids) == 1 else 'ids'} {text.listed(ids, _LISTED)}"
    return ", which gives no data-set indices; sample_id_field can name them"
