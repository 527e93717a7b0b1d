"""What the guard makes of a bad batch in validation, test or prediction: diagnose, decide and, at the end, report."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lightning_nanguard.core.blame import Blame, Dropping
from lightning_nanguard.core.delivery import Delivery
from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import (
    Action,
    FindingCode,
    OnNaN,
    Phase,
    Provocation,
    Severity,
    StopReason,
    Symptom,
)
from lightning_nanguard.core.evaluation import Result
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.loop import EvaluationLoop
from lightning_nanguard.core.outcome import LeftAlone, Outcome
from lightning_nanguard.core.state.tracker import StateTracker
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.detection.classify import new_bad_fields
from lightning_nanguard.diagnosis.context import Deadline, DiagnosisContext
from lightning_nanguard.engine.dropping import outcome_of_drop
from lightning_nanguard.engine.fault_handler import FaultHandler
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.engine.inquiry import Inquiry
from lightning_nanguard.engine.sample_keeper import SampleKeeper
from lightning_nanguard.monitors.base import Hazard
from lightning_nanguard.reporting import data_text
from lightning_nanguard.utils import tensors
from lightning_nanguard.utils.errors import brief
from lightning_nanguard.utils.signals import plain_interrupt, signals_held


@dataclass(frozen=True)
class SuspectStep:
    """A step of an evaluation, with what a replay of it needs.

    Attributes:
        tracker: The evaluation's own.
        reference: The last healthy step of the same loader.
    """

    record: StepRecord
    tracker: StateTracker
    reference: StepRecord | None = None


@dataclass(frozen=True)
class Examined:
    """A bad batch. `remainder` is the same without its guilty samples."""

    diagnosis: Diagnosis
    outcome: Outcome
    remainder: Any = None


@dataclass
class _Report:
    """What one rank has met in one evaluation.

    Attributes:
        left_out: Samples, whether they were dropped here or never loaded.
        broke_hook: Leaving them out has made a hook at the end raise.
    """

    faults: list[tuple[Diagnosis, Outcome]] = field(default_factory=list)
    left_out: int = 0
    broke_hook: bool = False


class EvaluationFaults:
    """Only `end` and `stop_if_due` are collectives."""

    def __init__(
        self, fit: Fit, guard: GuardParts, inquiry: Inquiry, handler: FaultHandler, samples: SampleKeeper
    ) -> None:
        self.has_given_up = False  # on this evaluation, whose results are beyond mending
        self._fit = fit
        self._guard = guard
        self._inquiry = inquiry
        self._handler = handler
        self._samples = samples
        self._diagnoser = guard.diagnoser.for_this_rank()
        self._report_finding = fit.findings.reporter_for(guard.records.findings)
        self._loop: EvaluationLoop
        self._report = _Report()
        self._has_left_out = False
        self._hooks_need_all = False
        self._due_stop: tuple[Fault, Outcome] | None = None
        self._refusal: Exception | None = None

    @property
    def survives_exceptions(self) -> bool:
        return self._loop.is_in_fit and not self._guard.is_passive and self._fit.loop.capabilities.can_replay

    def begin(self, loop: EvaluationLoop) -> None:
        self.has_given_up = False
        self._loop = loop
        self._report = _Report()

    def note_delivery(self, delivery: Delivery | None) -> None:
        if delivery:
            self._report.left_out += sum(part.kept_out for part in delivery.parts)

    def provocation_of(self, step: SuspectStep, error: Exception) -> Provocation | None:
        if self._model_is_damaged(step.tracker):
            return Provocation.NON_FINITE
        with self._fit.errors.suppress_and_warn("examining an exception"), self._replaying(step) as context:
            return self._diagnoser.provocation_of(context, error)
        return None

    def examine(self, step: SuspectStep, failures: Sequence[Result]) -> Examined | None:
        """None if the model's state is damaged, which the check after the validation reports and mends."""
        if self._model_is_damaged(step.tracker):
            self.has_given_up = True
            return None
        examined = self._diagnosed(step, failures)
        outcome = examined.outcome
        self._report.faults.append((examined.diagnosis, outcome))
        self._report.left_out += outcome.dropped or outcome.action is Action.DROP
        self.has_given_up = not examined.diagnosis.blames_data or outcome.left_alone is LeftAlone.TOO_MANY
        if outcome.stop_reason is StopReason.CHECK_FAILED:
            self._refusal = self._refusal or step.record.error
        return examined

    def examine_late(self, step: SuspectStep, kept: list[Result], name: str) -> None:
        """A step that has kept non-finite values, now that the monitored value `name` has come out non-finite."""
        failures = [replace(kept[0], symptom=Symptom.MONITORED_VALUE, name=f"{kept[0].name}, and so {name}")]
        examined = self._diagnosed(step, failures)
        outcome = examined.outcome
        if outcome.action is Action.DROP:
            outcome = Outcome(Action.DROP, left_alone=LeftAlone.FOUND_LATE)
        self._report.faults.append((examined.diagnosis, outcome))

    def raises_anyway(self, step: SuspectStep, hook: partial[Any], error: Exception) -> bool:
        """Whether a hook at the end raises the same if what the steps have collected is finite."""
        from_present_state = StepRecord(step.record.position, evaluation=step.record.evaluation)
        with self._replaying(step) as context:
            return self._diagnoser.raises_anyway(context, from_present_state, hook, error)

    def fails_again(self, step: SuspectStep) -> bool:
        with self._fit.errors.suppress_and_warn("examining a metric"), self._replaying(step) as context:
            return self._diagnoser.fails_again(context)
        return False

    def stop_dropping(self, error: Exception) -> bool:
        """A hook at the end has raised. Says whether that may be because this evaluation has dropped samples."""
        if not any(outcome.action is Action.DROP for _, outcome in self._report.faults):
            return False
        self._hooks_need_all = True
        self._report.broke_hook = True
        message = data_text.dropping_breaks_hook(brief(error))
        self._report_finding(Hazard(FindingCode.NON_FINITE_RESULT, Severity.WARNING, None, message).at(self._step))
        return True

    def end(self, bad_results: list[str], lacks_results: bool, alone: bool) -> None:
        """`bad_results` are the monitored values that have come out non-finite."""
        fit = self._fit
        reports = (fit.world.alone() if alone else fit.world).all_gather_object((self._report, lacks_results))
        faults = [fault for report, _ in reports for fault in report.faults]
        self._list_samples(faults, has_helped=not bad_results and not self._report.broke_hook)
        for diagnosis, outcome in sorted(faults, key=lambda fault: fault[1].action is Action.STOP):
            self._handler.report(diagnosis, outcome)
            if outcome.action is Action.STOP:
                self._due_stop = diagnosis.fault, outcome
        if alone:
            return
        reasons = {outcome.left_alone for _, outcome in faults} - {None}
        if reasons == {LeftAlone.FOUND_LATE} or self._report.broke_hook:
            self._loop.stand_in_for(bad_results)
        elif bad_results and not reasons and not self.has_given_up:
            hazard = data_text.unexplained_result(bad_results[0])
            self._report_finding(
                Hazard(FindingCode.NON_FINITE_RESULT, Severity.WARNING, bad_results[0], hazard).at(self._step)
            )
        if any(lacks for _, lacks in reports):
            self._loop.fill_in_missing()
        left_out = sum(report.left_out for report, _ in reports)
        self._has_left_out |= left_out > 0
        if self._has_left_out:
            fit.reporter.queue_scalars({"val_samples_left_out": left_out})
            fit.reporter.send_queued()

    def stop_if_due(self) -> None:
        """When the module has put back whatever it had swapped for the validation."""
        if due := self._due_stop:
            self._due_stop = None
            self._handler.save_and_stop(*due, self._refusal)

    @property
    def _step(self) -> int:
        return self._fit.loop.position().step

    def _list_samples(self, faults: list[tuple[Diagnosis, Outcome]], has_helped: bool) -> None:
        for diagnosis, outcome in faults:
            blame = diagnosis.blame
            if blame and outcome.left_alone is not LeftAlone.FOUND_LATE:
                was_removed = outcome.action is Action.DROP and blame.dropping is Dropping.REMOVE
                self._samples.add([diagnosis], may_keep_out=was_removed and has_helped)

    def _model_is_damaged(self, tracker: StateTracker) -> bool:
        if not self._loop.is_checked_afterwards or self._fit.loop.capabilities.is_sharded:
            return False
        return bool(self._fit.scanner.allowlist.damaged(tracker.model.weights_and_buffers()))

    def _fault(self, step: SuspectStep, failures: Sequence[Result]) -> Fault:
        return Fault.at(
            step.record.position,
            (failures[0].symptom if failures else None) or Symptom.EXCEPTION,
            Phase.FORWARD,
            split=self._loop.split,
            description="; ".join(f"{each.name} ({tensors.census(each.value)})" for each in failures[:3]) or None,
            bad_inputs=new_bad_fields(step.record, step.reference),
            raised=step.record.raised,
        ).seen_here(self._fit.world)

    @contextmanager
    def _replaying(self, step: SuspectStep, failures: Sequence[Result] = ()) -> Iterator[DiagnosisContext]:
        model = step.tracker.model
        if not self._loop.is_checked_afterwards:
            self._fit.scanner.allowlist.learn(model)
        training = self._guard.steps.reference
        with signals_held(plain_interrupt()) as signals:
            yield DiagnosisContext(
                loop=self._fit.loop,
                tracker=step.tracker,
                fault=self._fault(step, failures),
                records=(step.record,),
                deadline=Deadline(signals=signals),
                reference=step.reference,
                window=(training,) if training else (),
                allowed=self._fit.allowed_non_finite(model),
                sample_id_field=self._guard.settings.sample_id_field,
            )

    def _diagnosed(self, step: SuspectStep, failures: Sequence[Result]) -> Examined:
        with self._replaying(step, failures) as context:
            if self._fit.world.size == 1:  # a snapshot is spread over the ranks
                with self._fit.errors.suppress_and_warn("reading a snapshot for a diagnosis"):
                    context = self._inquiry.with_last_good(context, True)
            diagnosis = self._diagnoser.diagnose_here(context)
        verdict = context.verdicts.get(step.record.position)
        return Examined(diagnosis, self._decide(diagnosis, step.record), verdict.remainder if verdict else None)

    def _decide(self, diagnosis: Diagnosis, record: StepRecord) -> Outcome:
        fault = diagnosis.fault
        blame = diagnosis.blame
        if not self._loop.is_in_fit:
            return Outcome(Action.REPORT, left_alone=LeftAlone.NOT_A_FIT)
        may_drop = self._samples.may_drop(fault) and not self._hooks_need_all
        if fault.is_failed_check and not may_drop and self.survives_exceptions:
            return Outcome(Action.STOP, StopReason.CHECK_FAILED)
        if self._guard.settings.on_nan is OnNaN.STOP:
            return Outcome(Action.STOP, StopReason.ASKED_TO)
        if not diagnosis.blames_data and not diagnosis.incomplete:
            return Outcome(Action.REPORT, left_alone=LeftAlone.MODEL_FAILS)
        if not (may_drop and blame and blame.dropping and diagnosis.blames_data) or record.unreplayable:
            return Outcome(Action.REPORT, left_alone=LeftAlone.NOT_ALLOWED)
        if self._is_too_many(blame):
            return Outcome(Action.REPORT, left_alone=LeftAlone.TOO_MANY)
        return outcome_of_drop(blame)

    def _is_too_many(self, blame: Blame) -> bool:
        """Of this rank's samples. A single one is never too many."""
        share = self._guard.settings.max_lost_share
        total = self._loop.batch_count * blame.batch_size
        if blame.dataset_size:  # a sanity check sees a part of it, and the last batch may be short
            total = blame.dataset_size / (self._fit.world.size if blame.rank is None else 1)
        left_out = self._report.left_out + (len(blame.culprits) or blame.batch_size)
        if blame.dataset_size:  # those that are kept out may be yet to come
            left_out = max(left_out, int(self._samples.known.count_with(blame) * total / blame.dataset_size))
        return share < 1 and left_out > max(1, share * total)
