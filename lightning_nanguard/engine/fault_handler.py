"""What the guard does about a fault that all ranks have agreed on: undo, diagnose, decide, restore, report."""

from __future__ import annotations

from dataclasses import replace
from typing import NoReturn

from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Action, FindingCode, OnNaN, Severity, StopReason
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.outcome import Outcome
from lightning_nanguard.detection.classify import new_bad_fields
from lightning_nanguard.detection.devices import DeviceSuspicion
from lightning_nanguard.engine.dropping import Dropper, outcome_of_drop
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.engine.inquiry import Inquiry, Sighting
from lightning_nanguard.engine.planner import Plan, Planner
from lightning_nanguard.engine.remedy_trials import RemedyTrials
from lightning_nanguard.engine.restorer import Restorer
from lightning_nanguard.engine.retraining import Retraining
from lightning_nanguard.engine.sample_keeper import SampleKeeper
from lightning_nanguard.monitors.base import Hazard
from lightning_nanguard.records import Incident
from lightning_nanguard.recovery.policy import Decision
from lightning_nanguard.recovery.remedies.base import Remedy, RemedyContext
from lightning_nanguard.utils.signals import HeldSignals


class FaultHandler:
    """Its methods are collectives, but for `give_up` and the reports. A stop is raised from here."""

    def __init__(
        self, fit: Fit, guard: GuardParts, inquiry: Inquiry, restorer: Restorer, samples: SampleKeeper
    ) -> None:
        self._fit = fit
        self._guard = guard
        self._inquiry = inquiry
        self._restorer = restorer
        self._samples = samples
        self._dropper = Dropper(fit, guard, samples)
        self._planner = Planner(fit, guard, samples)
        self._devices = DeviceSuspicion(fit.world.size)
        self._suspicions: set[str] = set()
        self._report_finding = fit.findings.reporter_for(guard.records.findings)
        self._last_loss: Fault | None = None  # the latest fault of this fit that cost steps

    def handle(self, sighting: Sighting, may_retry: bool, signals: HeldSignals) -> Retraining | None:
        """Gives the steps to train on again, if any."""
        with self._inquiry.sharing_shards(sighting):
            return self._handle(sighting, may_retry, signals)

    def _handle(self, sighting: Sighting, may_retry: bool, signals: HeldSignals) -> Retraining | None:
        guard = self._guard
        records = list(guard.steps.records)
        self._fit.observer.on_fault(sighting.fault)
        self._fit.findings.share(self._step)
        if not guard.is_passive:
            leftovers = self._restorer.undo_steps(sighting.fault.corrupted_weights)
            guard.aftermath.note_undone(leftovers, guard.steps.length)
            if not sighting.fault.needs_rollback and self._restorer.is_damaged():
                sighting = replace(sighting, fault=replace(sighting.fault, needs_rollback=True))

        diagnosis, context = self._inquiry.diagnose(self._inquiry.context(sighting, signals))
        can_train_again = may_retry and self._fit.world.on_all_ranks(self._can_train_again(sighting))
        bad = self._dropper.examine(context, replace(diagnosis, fault=sighting.fault), can_train_again)
        fault = replace(sighting.fault, samples_are_to_blame=bool(bad.diagnoses))
        diagnosis = replace(diagnosis, fault=fault)
        can_retry = can_train_again and not self._fit.model.topology.manual
        trials = RemedyTrials(self._fit, guard, self._inquiry, context, diagnosis, records)
        candidate = RemedyContext(diagnosis, self._fit.model, guard.remedies.in_force, trials.from_weights, can_retry)
        outcome, remedies = self._carry_out(self._planner.plan(candidate, trials, bad), diagnosis)
        guard.steps.close(applied=False)
        guard.steps.expect_faults()
        self._fit.tracker.resync()
        refusal = next((record.error for record in records if record.position.step == fault.step), None)
        self._conclude(diagnosis, replace(outcome, partly_applied=sighting.follows_update), refusal)
        for other in bad.diagnoses[1:]:
            self.report(other, outcome_of_drop(other.blame) if outcome.action is Action.DROP else Outcome(Action.SKIP))
        if outcome.action is Action.DROP:
            return Retraining(records, bad.rest)
        return Retraining(records, trials.steps) if any(remedy.trains_again for remedy in remedies) else None

    def report(self, diagnosis: Diagnosis, outcome: Outcome) -> None:
        """Of a fault that has been dealt with elsewhere."""
        self._announce(self._guard.ledger.add(diagnosis, outcome, self._step + 1))

    def save_and_stop(self, fault: Fault, outcome: Outcome, refusal: Exception | None) -> NoReturn:
        """On the latest incident."""
        self._stop(fault, outcome, self._save_for_stop(), refusal)

    def stop_if_nothing_was_learned(self) -> None:
        """At the end of a fit."""
        if self._last_loss is not None and self._guard.policy.progress == 0:
            self._stop(self._last_loss, Outcome(Action.STOP, StopReason.NOTHING_LEARNED), self._save_for_stop())

    def give_up(self, error: Exception, fault: Fault) -> NoReturn:
        """Report an exception that this rank cannot live through, without waiting for the others."""
        world = self._fit.world
        steps = self._guard.steps
        fault = replace(
            fault,
            rank=world.rank,
            host=world.host,
            bad_inputs=new_bad_fields(steps.current, steps.reference),
            notes={"ranks": f"raised on {world.rank} of {world.size}"} if world.size > 1 else {},
        )
        outcome = Outcome(Action.STOP, StopReason.RANKS_OUT_OF_STEP, is_intact=False)
        if self._guard.settings.on_nan is OnNaN.REPORT:
            outcome = Outcome(Action.REPORT, is_intact=False)
        self._report_alone(Sighting(fault), outcome)
        if outcome.action is Action.REPORT or fault.is_failed_check:
            raise error
        raise self._guard.ledger.stop_error(fault, outcome, self._step + 1, None) from error

    def report_cut_short(self, sighting: Sighting) -> None:
        """A fault whose step an exception has ended, unless that exception has had its own report."""
        was_reported = any(record.raised for record in self._guard.steps.records)
        if sighting.fault.rank == self._fit.world.rank and not was_reported:
            self._report_alone(sighting, Outcome(Action.REPORT, is_intact=False))

    def _report_alone(self, sighting: Sighting, outcome: Outcome) -> None:
        diagnosis = self._guard.diagnoser.diagnose_here(self._inquiry.context(sighting, HeldSignals()))
        incident = self._guard.ledger.add(diagnosis, outcome, self._step + 1)
        self._samples.add([diagnosis])
        self._fit.reporter.incident_of_this_rank(incident)
        self._announce(incident)

    @property
    def _step(self) -> int:
        return self._fit.observer.step

    def _can_train_again(self, sighting: Sighting) -> bool:
        """The steps must all have been kept, and none may have updated an optimizer before it failed."""
        fault = sighting.fault
        steps = self._guard.steps
        are_kept = all(record.args and not record.draws and not record.unreplayable for record in steps.records)
        are_whole = are_kept and 0 < steps.length == len(steps.records)
        ends_in_update = fault.optimizer is not None or self._fit.model.topology.manual
        is_undone = not fault.needs_rollback and not sighting.follows_update
        return are_whole and ends_in_update and is_undone and self._fit.loop.can_train_again()

    def _carry_out(self, plan: Plan, diagnosis: Diagnosis) -> tuple[Outcome, list[Remedy]]:
        """Gives the remedies that were adopted too."""
        guard = self._guard
        decision = plan.decision
        if guard.is_passive:
            if decision.action is not Action.STOP or guard.settings.on_nan is OnNaN.REPORT:
                decision = Decision(Action.REPORT)
            return Outcome(decision.action, decision.stop_reason, is_intact=False), []
        outcome = self._restorer.carry_out(decision, diagnosis)
        if outcome.action is Action.DROP:
            outcome = outcome_of_drop(diagnosis.blame)
        remedies = () if outcome.action is Action.STOP else plan.remedies
        adopted = [remedy for remedy in remedies if self._adopt(remedy, diagnosis)]
        outcome = replace(
            outcome,
            skipped=plan.skipped,
            bad_samples=max(len(self._samples.known), guard.ledger.tally.dropped_samples),
            remedies=tuple(remedy.note() for remedy in adopted),
            withdrawn=plan.withdrawn.note() if plan.withdrawn else None,
            better=plan.better.note() if plan.better else None,
        )
        return outcome, adopted

    def _adopt(self, remedy: Remedy, diagnosis: Diagnosis) -> bool:
        """On all ranks or on none: ranks with other remedies in force would come to other trials."""
        fit = self._fit
        remedies = self._guard.remedies
        is_applied = False
        with fit.errors.suppress_and_warn("applying a remedy"):
            remedies.adopt(remedy, diagnosis.signature, fit.model)
            is_applied = True
        if not fit.world.on_all_ranks(is_applied):
            remedies.withdraw(remedy, fit.model)
            return False
        if not remedy.trains_again:
            self._guard.diagnoser.known.forget_appearances()
        if not remedy.acts_once:
            self._samples.readmit(diagnosis)
        return True

    def _conclude(self, diagnosis: Diagnosis, outcome: Outcome, refusal: Exception | None) -> None:
        incident = self._guard.ledger.add(diagnosis, outcome, self._step + 1)
        if outcome.lost_steps:
            self._last_loss = diagnosis.fault
        checkpoint = self._save_for_stop() if outcome.action is Action.STOP and outcome.is_intact else None
        self._look_at_device(diagnosis)
        self._announce(incident)
        self._fit.findings.share(self._step)
        if outcome.action is Action.STOP:
            self._stop(diagnosis.fault, outcome, checkpoint, refusal)

    def _look_at_device(self, diagnosis: Diagnosis) -> None:
        place = f"rank {diagnosis.rank} on {diagnosis.host}"
        suspicion = None if diagnosis.blames_data else self._devices.observe(diagnosis)
        if suspicion and place not in self._suspicions:
            self._suspicions.add(place)
            self._report_finding(Hazard(FindingCode.SUSPECT_DEVICE, Severity.WARNING, place, suspicion).at(self._step))

    def _announce(self, incident: Incident) -> None:
        self._fit.curves.log_lead_up()
        self._guard.ledger.announce(incident, self._step + 1)
        with self._fit.errors.suppress_and_warn("on_incident"):
            self._guard.records.on_incident(incident)

    def _save_for_stop(self) -> str | None:
        self._guard.records.memory.stopped_with = self._fit.loop.setup.optimizers
        return self._guard.saves.write_last_good()

    def _stop(
        self, fault: Fault, outcome: Outcome, checkpoint: str | None, refusal: Exception | None = None
    ) -> NoReturn:
        """`refusal` is the exception of the failed step, on the rank that had it."""
        if outcome.is_intact:
            # Last of all, since a rank that fails in the loop's own save never reaches the barrier at its end.
            with self._fit.reporter.writing():
                self._guard.saves.write_deferred()
        error = self._guard.ledger.stop_error(fault, outcome, self._step + 1, checkpoint)
        if refusal is None or outcome.stop_reason is not StopReason.CHECK_FAILED:
            raise error
        refusal.add_note(str(error))
        raise refusal
