"""A non-finite value that an earlier step left in an attribute, such as a statistic, a queue or a replay memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.core import batches
from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Cause, MechanismKind, Phase
from lightning_nanguard.core.state.places import Change, Role
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.diagnosis import advice, experiments, sentences
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.evidence import Evidence, Explanation
from lightning_nanguard.diagnosis.replay.run import replay
from lightning_nanguard.diagnosis.replay.terms import FailedIn, ReplayOverrides
from lightning_nanguard.diagnosis.tracing.dataflow import Source
from lightning_nanguard.diagnosis.tracing.definitions import writers_of
from lightning_nanguard.diagnosis.tracing.provenance import Provenance, short, source_line
from lightning_nanguard.diagnosis.trials import Trials
from lightning_nanguard.records import Experiment
from lightning_nanguard.utils import norms
from lightning_nanguard.utils.paths import is_within

_HELD = (Source.ATTRIBUTE, Source.BUFFER)


@dataclass(frozen=True)
class Spoiling:
    """The step before which a slot was last finite."""

    record: StepRecord
    slot: str

    def written(self) -> dict[str, Tensor]:
        """In a replay of the step: what it has put into the slot."""
        assert self.record.state is not None
        changes: Iterable[Change] = self.record.state.changes()
        added = [value for change in changes if change.place.slot == self.slot for value in change.added]
        return {f"{self.slot}.{index}": numbers for index, numbers in enumerate(_numbers(added))}


def may_explain(provenance: Provenance) -> bool:
    """A value that is kept in NumPy or as a Python number enters the step as a constant."""
    culprit = provenance.culprit
    is_constant = culprit.source is None and provenance.mechanism.kind is MechanismKind.CONSTANT and culprit.nan
    return is_constant or culprit.source in (*_HELD, Source.OUTSIDE)


def explain(context: DiagnosisContext, record: StepRecord, diagnosis: Diagnosis, used: Provenance) -> Diagnosis:
    """With the line that made the value, if its step is still kept; else with the line that writes the attribute."""
    path = used.culprit.op if used.culprit.source in _HELD else None
    spoiling = spoiling_step(context, path)
    if spoiling and path is None:  # nothing yet ties that slot to this failure
        if not replay(context, replace(record, state=spoiling.record.state)).finite:
            return diagnosis
        change = f"with the attributes from before step {spoiling.record.position.step}"
        diagnosis = replace(
            diagnosis,
            phase=Phase.STATE,
            cause=Cause.CORRUPT_STATE,
            place=spoiling.slot,
            explanation=f"{spoiling.slot} held a non-finite value before the step began, and that reaches the result.",
            experiments=(*diagnosis.experiments, Experiment(change, "finite", True)),
        )
        path = spoiling.slot
    if path is None:
        return diagnosis
    if used.site.line:
        diagnosis = diagnosis.with_notes({"used at": short(used.site.line)})
    return (spoiling and _replayed(context, diagnosis, spoiling)) or _from_source(context, diagnosis, path, spoiling)


def spoiling_step(context: DiagnosisContext, path: str | None) -> Spoiling | None:
    for record in reversed(context.earlier):
        for change in record.state.changes() if record.state else ():
            slot = change.place.slot
            is_suspect = change.place.role is Role.ATTRIBUTE if path is None else is_within(path, slot)
            if is_suspect and _non_finite(change.added) and not _non_finite(change.removed):
                return Spoiling(record, slot)
    return None


def _replayed(context: DiagnosisContext, diagnosis: Diagnosis, spoiling: Spoiling) -> Diagnosis | None:
    """The step runs on the present weights, which is enough wherever its batch or the attributes were at fault."""
    step = spoiling.record.position.step
    trials = Trials(context, spoiling.record, ReplayOverrides(checked_last=spoiling.written))
    result = trials.run(trace=True)
    if result.failed_in is not FailedIn.STATE or result.provenance is None:
        return None
    trials.experiments.append(Experiment(f"step {step} again", f"spoils {spoiling.slot} again", False))
    found, offence = trials.followed_back(result.provenance)
    evidence = Evidence(context.fault, context.history, found, drew=result.drew, offence=offence)
    evidence = experiments.with_fixes(trials, experiments.for_trigger(trials, evidence))
    origin = replace(found.origin(context.model), module_class=None)
    if found.culprit.source:
        holder = f"the batch field {found.culprit.op}" if found.culprit.source is Source.INPUT else found.culprit.op
        cause = f"it came from {holder}, where it did not harm that step's loss."
        fix = f"clean {holder} before it is stored in {spoiling.slot}"
    else:
        cause = sentences.lowered(sentences.birth(found))
        fix = advice.for_op(evidence)
    text = f"{diagnosis.explanation} Step {step} put it there: {cause}"
    diagnosis = replace(diagnosis, origin=origin, experiments=(*diagnosis.experiments, *trials.experiments))
    return Explanation(Cause.CORRUPT_STATE, text, fix, evidence.trigger, sentences.source(offence)).applied_to(
        diagnosis
    )


def _from_source(context: DiagnosisContext, diagnosis: Diagnosis, path: str, spoiling: Spoiling | None) -> Diagnosis:
    writers = writers_of(context.model, path)
    line = writers.later or writers.at_start
    text = diagnosis.explanation
    if spoiling:
        text = f"{text} It was last finite before step {spoiling.record.position.step}."
    if line is None:
        return replace(diagnosis, explanation=text)
    return replace(
        diagnosis,
        origin=replace(diagnosis.origin, source=source_line(line), op=None, library=None),
        explanation=f"{text} The line shown is the one that writes it; no replay has seen the value made.",
        advice=f"check what this line stores in {path}, and keep non-finite values out of it",
    )


def _non_finite(values: list[Any]) -> bool:
    return bool(norms.non_finite({str(index): numbers for index, numbers in enumerate(_numbers(values))}))


def _numbers(values: list[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, float):
            yield torch.tensor(value)
        else:
            yield from batches.numbers_in(list(value) if isinstance(value, deque) else value).values()
