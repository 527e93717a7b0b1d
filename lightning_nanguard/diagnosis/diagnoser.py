"""The diagnosis of a fault across ranks and within its bounds. Whatever goes wrong here costs only the report."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Phase, Provocation, Symptom
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.core.world import World
from lightning_nanguard.diagnosis import dedup, raised
from lightning_nanguard.diagnosis.context import Deadline, DiagnosisContext
from lightning_nanguard.diagnosis.diagnose import diagnose
from lightning_nanguard.diagnosis.replay.run import replay
from lightning_nanguard.diagnosis.replay.terms import FailedIn
from lightning_nanguard.diagnosis.saved_step import saved_step
from lightning_nanguard.formats import incident_folder
from lightning_nanguard.formats.incident_folder import IncidentFolders
from lightning_nanguard.utils.errors import ErrorLog, brief

# Gives the context with the last good snapshot in it, on the ranks that want it. A collective.
WithLastGood = Callable[[DiagnosisContext, bool], DiagnosisContext]


@dataclass(frozen=True)
class DiagnosisSettings:
    """`seconds` bounds each diagnosis and each trial. With 0 no step is ever replayed."""

    seconds: float
    save_data: bool


class Diagnoser:
    """Decides which rank replays, explains a fault that recurs only once, and saves what reproduces it.

    Args:
        writing: Contains a failure to write.
    """

    def __init__(
        self,
        settings: DiagnosisSettings,
        world: World,
        folders: IncidentFolders,
        errors: ErrorLog,
        writing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.known = dedup.IncidentDeduplicator()
        self._settings = settings
        self._world = world
        self._folders = folders
        self._errors = errors
        self._writing = writing

    def diagnose(self, context: DiagnosisContext, with_last_good: WithLastGood) -> tuple[Diagnosis, DiagnosisContext]:
        """The same diagnosis on every rank, and the context in which remedies can be tried. A collective."""
        fault = context.fault
        own = None
        if first := self.known.assumed_original(fault):
            if self._world.rank == fault.rank:
                assumed = replace(Diagnosis.without_replay(fault, context.history), is_assumed=True)
                own = dedup.as_repeat(assumed, first)
        else:
            # Collectives spread a bad value to all ranks, but only the one whose batch made it can reproduce it.
            examines = self._world.rank == fault.rank or (fault.phase.is_in_model and self._world.rank in fault.ranks)
            examines |= context.shards is not None and fault.symptom is Symptom.GRADIENT  # in another rank's shard
            if self._settings.seconds and context.can_replay:
                with self._errors.suppress_and_warn("reading a snapshot for a diagnosis"):
                    context = self._world.together(partial(with_last_good, context, examines))
            if examines:
                own = self.diagnose_alone(context)
        answers = {rank: answer for rank, answer in enumerate(self._world.all_gather_object(own)) if answer}
        best = next((rank for rank, answer in answers.items() if answer.is_located), fault.rank)
        diagnosis = answers[best]
        context = context.narrowed_to(diagnosis)
        if diagnosis.repeat_of is None and self._settings.seconds:
            own = self._saved(context, diagnosis) if self._world.rank == best else diagnosis
            diagnosis = self._world.all_gather_object(own)[best]
            if diagnosis.folder:
                self._folders.claim(diagnosis.folder)
        self.known.add(diagnosis)
        return diagnosis, context

    def for_this_rank(self) -> Diagnoser:
        """One with a memory of its own, for faults that the other ranks do not hear of at once."""
        return Diagnoser(self._settings, self._world, self._folders, self._errors, self._writing)

    def diagnose_here(self, context: DiagnosisContext) -> Diagnosis:
        """All that `diagnose` does, on this rank alone."""
        diagnosis = replace(self.diagnose_alone(context), rank=self._world.rank, host=self._world.host)
        if diagnosis.repeat_of is None and self._settings.seconds:
            diagnosis = self._saved(context, diagnosis)
            if diagnosis.folder:
                self._folders.claim(diagnosis.folder)
        self.known.add(diagnosis)
        return diagnosis

    def diagnose_others(self, context: DiagnosisContext, first: Diagnosis) -> list[Diagnosis]:
        """Of the further bad batches of the same update, on any rank. A collective."""
        own = []
        is_first_here = self._world.rank == first.rank
        for record in context.window:
            if is_first_here and record.position.step <= (first.replayed_step or first.step):
                continue
            alone = replace(context, records=(record,))
            failed_in = replay(self.bounded(alone), record).failed_in
            if failed_in is not None:
                own.append(self.diagnose_alone(replace(alone, fault=_fault_of(record, failed_in, context.fault))))
        others = []
        for diagnosis in (each for found in self._world.all_gather_object(own) for each in found):
            original = self.known.original(diagnosis)
            others.append(dedup.as_repeat(diagnosis, original) if original else diagnosis)
            self.known.add(others[-1])
        return others

    def diagnose_alone(self, context: DiagnosisContext) -> Diagnosis:
        diagnosis = Diagnosis.without_replay(context.fault, context.history)
        if not self._settings.seconds:
            diagnosis = replace(diagnosis, incomplete="diagnosis is turned off")
        else:
            try:
                diagnosis = diagnose(self.bounded(context), lambda located: self.known.original(located) is not None)
            except Exception as error:
                self._errors.warn("diagnosis", f"a diagnosis failed ({brief(error)}). Recovery goes ahead.")
                diagnosis = replace(diagnosis, incomplete=f"the diagnosis raised {brief(error)}")
        field = context.sample_id_field
        if field and diagnosis.blame and any(culprit.id is None for culprit in diagnosis.blame.culprits):
            diagnosis = _with_gap(diagnosis, f"the batch has no list of ids at sample_id_field={field!r}")
        if diagnosis.is_located:
            diagnosis = replace(diagnosis, rank=self._world.rank, host=self._world.host)
        first = self.known.original(diagnosis)
        return dedup.as_repeat(diagnosis, first) if first else diagnosis

    def provocation_of(self, context: DiagnosisContext, error: Exception) -> Provocation | None:
        """Of an exception in the context's one step, or in its update."""
        if context.fault.phase is Phase.OPTIMIZER:
            return raised.provocation_in_update(self.bounded(context), error) if self._may_replay(context) else None
        if not self._may_replay(context):
            return raised.provocation_without_replay(context, context.records[0], error)
        return raised.provocation_of(self.bounded(context), context.records[0], error)

    def update_is_local(self, context: DiagnosisContext) -> bool:
        """Whether a replay shows that the step and its update have no collective of their own."""
        return self._may_replay(context) and raised.update_is_local(self.bounded(context))

    def raises_anyway(
        self, context: DiagnosisContext, record: StepRecord, hook: partial[Any], error: Exception
    ) -> bool:
        """False where no replay may run."""
        return self._may_replay(context) and raised.raises_anyway(self.bounded(context), record, hook, error)

    def fails_again(self, context: DiagnosisContext) -> bool:
        """Of the context's one step. False where no replay may run."""
        return self._may_replay(context) and replay(self.bounded(context), context.records[0]).finite is False

    def bounded(self, context: DiagnosisContext) -> DiagnosisContext:
        """With a deadline that starts now, and without the batches where no step can be replayed."""
        context = replace(context, deadline=Deadline.after(self._settings.seconds, context.deadline.signals))
        if context.can_replay:
            return context
        reason = "this rank does not have the whole model"
        records = tuple(replace(record, args=None, unreplayable=reason) for record in context.records)
        return replace(context, records=records, guilty_hook=None)

    def _may_replay(self, context: DiagnosisContext) -> bool:
        """On this rank alone."""
        return bool(self._settings.seconds) and context.loop.capabilities.can_replay

    def _saved(self, context: DiagnosisContext, diagnosis: Diagnosis) -> Diagnosis:
        if self._folders.is_full:
            return _with_gap(diagnosis, f"it has no folder, as this run has made {incident_folder.MAX_FOLDERS} already")
        with self._writing():
            folder = self._folders.free_path(diagnosis.step)
            saves_data = self._settings.save_data and context.loop.capabilities.can_replay
            if saves_data and not self._folders.write_step(folder, saved_step(context, diagnosis)):
                diagnosis = _with_gap(diagnosis, "its data was not saved, being past the cap on disk use")
            return replace(diagnosis, folder=folder)
        return diagnosis


def _fault_of(record: StepRecord, failed_in: FailedIn, first: Fault) -> Fault:
    """As a check of that step alone would have seen it."""
    symptoms = {FailedIn.EXCEPTION: Symptom.EXCEPTION, FailedIn.LOSS: Symptom.LOSS, FailedIn.BUFFER: Symptom.BUFFER}
    symptom = symptoms.get(failed_in, Symptom.GRADIENT)
    return Fault.at(
        record.position,
        symptom,
        Phase.BACKWARD if symptom is Symptom.GRADIENT else Phase.FORWARD,
        raised=record.raised,
        optimizer=first.optimizer,
        loss_scale=first.loss_scale,
        world_size=first.world_size,
    )


def _with_gap(diagnosis: Diagnosis, gap: str) -> Diagnosis:
    return replace(diagnosis, incomplete="; ".join(filter(None, [diagnosis.incomplete, gap])))
