"""The public record of a fault. It is rendered last, and nothing reads it back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Action
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.outcome import Outcome
from lightning_nanguard.records import Incident
from lightning_nanguard.reporting import data_text, text
from lightning_nanguard.reporting.evidence import evidence_of
from lightning_nanguard.reporting.stop_text import RunTotals, why_stopped

_T = TypeVar("_T")


def to_incident(diagnosis: Diagnosis) -> Incident:
    """Without what was done about it."""
    origin = diagnosis.origin
    culprits = diagnosis.blame.culprits if diagnosis.blame else ()
    return Incident(
        step=diagnosis.step,
        epoch=diagnosis.epoch,
        batch_idx=diagnosis.batch_idx,
        symptom=diagnosis.fault.symptom.value,
        phase=diagnosis.fault.split.phase_of(diagnosis.phase).value,
        cause=diagnosis.cause.value,
        onset=diagnosis.history.onset,
        rank=diagnosis.rank,
        host=diagnosis.host,
        place=diagnosis.place,
        op=origin.op,
        file=origin.source.file if origin.source else None,
        line=origin.source.line if origin.source else None,
        source=origin.source.context if origin.source else (),
        dtype=origin.dtype,
        trigger=(diagnosis.trigger and diagnosis.trigger.name) or None,
        samples=_if_all_known(culprit.row for culprit in culprits),
        sample_indices=_if_all_known(culprit.index for culprit in culprits),
        sample_ids=_if_all_known(culprit.id for culprit in culprits),
        explanation=diagnosis.explanation,
        advice=diagnosis.advice,
        repeat_of=diagnosis.repeat_of,
        folder=diagnosis.folder,
        path=origin.path,
        experiments=diagnosis.experiments,
        evidence=evidence_of(diagnosis),
    )


def concluded(diagnosis: Diagnosis, outcome: Outcome, totals: RunTotals) -> Incident:
    """With what was done."""
    remedy = outcome.remedies[-1] if outcome.remedies else None
    return replace(
        to_incident(diagnosis),
        action=(Action.REPAIR if remedy else outcome.action).value,
        done="; ".join(_deeds(diagnosis.fault, outcome, totals)) or "nothing was changed",
        advice=diagnosis.advice or (remedy.fix if remedy else None),
        remedy=remedy.name if remedy else None,
        lost_steps=outcome.lost_steps,
        restored_step=outcome.restored_step,
    )


def _if_all_known(values: Iterable[_T | None]) -> tuple[_T, ...] | None:
    listed = list(values)
    known = tuple(value for value in listed if value is not None)
    return known if known and len(known) == len(listed) else None


def _deeds(fault: Fault, outcome: Outcome, totals: RunTotals) -> list[str]:
    deeds = []
    if deed := data_text.deed(fault, outcome):
        deeds.append(deed)
    elif outcome.restored_step is not None:
        lost = text.plural(outcome.lost_steps, "step")
        deeds.append(f"rolled back to before step {outcome.restored_step}, which lost {lost}")
    elif outcome.skipped and outcome.is_intact and outcome.partly_applied:
        deeds.append("skipped the rest of the step; its earlier updates were finite, and stay")
    elif outcome.skipped and outcome.is_intact:
        what = "the step" if outcome.skipped == 1 else f"{outcome.skipped} steps"
        deeds.append(f"skipped {what}; weights, buffers and metrics are as before")
    if outcome.withdrawn:
        deeds.append(f"withdrew the remedy {outcome.withdrawn.name}, which did not help")
    for remedy in outcome.remedies:
        deeds.append(remedy.change if remedy.acts_once else f"from now on the guard {remedy.change}")
    if outcome.stop_reason:
        deeds.append(f"stopped the run: {why_stopped(outcome.stop_reason, fault, totals)}")
    return deeds
