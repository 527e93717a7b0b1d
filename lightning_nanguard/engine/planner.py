"""Decides what to do about a diagnosed fault of training: drop, skip, roll back, repair or stop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Action, HealLevel, OnNaN, Phase, StopReason, Symptom
from lightning_nanguard.engine.dropping import BadBatches
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.engine.remedy_trials import RemedyTrials
from lightning_nanguard.engine.sample_keeper import SampleKeeper
from lightning_nanguard.recovery.policy import Decision
from lightning_nanguard.recovery.remedies.base import Remedy, RemedyContext


@dataclass(frozen=True)
class Plan:
    """The same on all ranks.

    Attributes:
        skipped: Batches whose update will never happen.
        remedies: To be adopted once the decision is carried out.
        withdrawn: The remedy that this fault has shown not to help.
        better: What a higher `heal` would do instead of stopping.
    """

    decision: Decision
    skipped: int = 0
    remedies: Sequence[Remedy] = ()
    withdrawn: Remedy | None = None
    better: Remedy | None = None


class Planner:
    """Weighs the policy's counters, the bad samples and the remedies that pass their trials."""

    def __init__(self, fit: Fit, guard: GuardParts, samples: SampleKeeper) -> None:
        self._fit = fit
        self._guard = guard
        self._samples = samples

    def plan(self, context: RemedyContext, trials: RemedyTrials, bad: BadBatches) -> Plan:
        """Lists the bad samples, unless a remedy shows that they are not bad after all. A collective."""
        guard = self._guard
        diagnosis = context.diagnosis
        fault = diagnosis.fault
        remedies, withdrawn = self._remedies(context, trials, bad)
        if any(remedy.trains_again for remedy in remedies):
            return Plan(Decision(Action.SKIP), remedies=remedies, withdrawn=withdrawn)
        if _any_lasts(remedies):
            bad = BadBatches()
        self._samples.add(bad.diagnoses)

        skipped = (bad.omitted if bad.rest else guard.steps.length) + fault.steps_lost_before
        decision = self._decide(diagnosis, skipped, remedies, bad)
        if decision.action is Action.SKIP and not remedies and self._is_stuck(trials):
            decision = Decision.stop(StopReason.EVERY_STEP_FAILS)
        if decision.action is not Action.STOP or fault.is_failed_check or guard.is_passive:
            return Plan(decision, skipped, remedies, withdrawn)
        better = self._fit.attempt("choosing a remedy", partial(guard.remedies.beyond_level, context, trials.passes))
        return Plan(decision, guard.steps.length + fault.steps_lost_before, withdrawn=withdrawn, better=better)

    def _remedies(
        self, context: RemedyContext, trials: RemedyTrials, bad: BadBatches
    ) -> tuple[list[Remedy], Remedy | None]:
        """Those to adopt, and the one that is withdrawn."""
        manager = self._guard.remedies
        diagnosis = context.diagnosis
        if self._guard.settings.on_nan is not OnNaN.RECOVER or diagnosis.fault.is_failed_check:
            return [], None
        needs_cure = _will_recur(diagnosis) and not self._dropping_will_do(diagnosis, bad)
        chosen = self._fit.attempt("choosing a remedy", partial(manager.choose, context, needs_cure, trials.passes))
        return chosen or [], manager.review(diagnosis.signature, self._fit.observer.step, self._fit.model)

    def _dropping_will_do(self, diagnosis: Diagnosis, bad: BadBatches) -> bool:
        """It will not for long if it takes a large share of one batch."""
        blame = diagnosis.blame
        if blame and len(blame.culprits) > 1 and blame.share > self._guard.settings.max_lost_share:
            return False
        return bool(bad.rest) and not bad.are_too_many

    def _is_stuck(self, trials: RemedyTrials) -> bool:
        """Every remedy has had its chance, and to go on would only use up `max_lost_share`."""
        guard = self._guard
        return guard.settings.heal is HealLevel.ALL and guard.policy.may_be_stuck and trials.healthy_batch_fails()

    def _decide(self, diagnosis: Diagnosis, skipped: int, remedies: list[Remedy], bad: BadBatches) -> Decision:
        policy = self._guard.policy
        fault = diagnosis.fault
        if fault.is_failed_check and not self._samples.may_drop(fault):
            return Decision.stop(StopReason.CHECK_FAILED)
        if bad.are_too_many:
            return Decision.stop(StopReason.TOO_MANY_BAD_SAMPLES)
        if bad.rest and not skipped:
            return Decision(Action.DROP)
        if _any_lasts(remedies):
            policy.start_afresh()
            is_damaged = fault.needs_rollback or diagnosis.phase is Phase.STATE  # a remedy only prevents more of that
            fault = replace(fault, streak=None, needs_rollback=is_damaged)
            skipped = 0
        steps_per_update = max(1, self._fit.loop.settings.accumulate_grad_batches)
        is_diverging = diagnosis.history.onset is not None
        decision = policy.choose(fault, self._fit.observer.step, skipped, steps_per_update, is_diverging)
        if bad.rest and decision.action is Action.SKIP:
            return Decision(Action.DROP)
        return Decision.stop(StopReason.ASKED_TO) if self._guard.settings.on_nan is OnNaN.STOP else decision


def _will_recur(diagnosis: Diagnosis) -> bool:
    """It has done so already, or it comes from a schedule, which does not mend itself."""
    fault = diagnosis.fault
    return diagnosis.repeat_of is not None or fault.steps_lost_before > 0 or fault.symptom is Symptom.LEARNING_RATE


def _any_lasts(remedies: list[Remedy]) -> bool:
    return any(not remedy.acts_once for remedy in remedies)
