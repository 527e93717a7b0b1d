"""Before a fault is put down to a divergence, and costs a rollback: are older weights any better?"""

from __future__ import annotations

import math
from dataclasses import replace

from lightning_nanguard.core.enums import Symptom
from lightning_nanguard.core.level import Objective
from lightning_nanguard.core.trend import Signal
from lightning_nanguard.diagnosis.context import Deadline, DiagnosisContext
from lightning_nanguard.diagnosis.replay import measure
from lightning_nanguard.diagnosis.replay.run import replay
from lightning_nanguard.diagnosis.replay.terms import ReplayOverrides
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.engine.older_state import OlderState

_CLEARLY = 0.1  # of the present loss


def with_tested_divergence(context: DiagnosisContext, fit: Fit, guard: GuardParts) -> DiagnosisContext:
    """The context without its divergence, if replays refute that. Where they cannot be run it stands. A collective."""
    fault = context.fault
    can_test = not guard.is_passive and guard.may_replay
    if context.history.divergence is None or not can_test or fault.needs_rollback or fault.symptom is Symptom.SPIKE:
        return context
    older = OlderState.before(context.history.last_good_step(fault), fit, guard.snapshots)
    is_refuted = False
    with fit.errors.suppress_and_warn("testing older weights"):
        deadline = Deadline.after(guard.settings.diagnosis.seconds / 4, context.deadline.signals)
        is_refuted = older is not None and _is_refuted(replace(context, deadline=deadline), older, fit, guard)
    if not fit.world.on_all_ranks(is_refuted):
        return context
    fit.trend.accept(fault.step)
    fit.progress.losses.accept()
    return replace(context, history=replace(context.history, divergence=None))


def _is_refuted(context: DiagnosisContext, older: OlderState, fit: Fit, guard: GuardParts) -> bool:
    previous = guard.steps.previous
    if previous is None or not context.records:
        return False
    if fit.trend.level.objective is not Objective.CONTESTED:
        now = measure.loss_of(context, previous, {})
        then = measure.loss_of(context, previous, older.weights)
        if not math.isfinite(now) or not now - then <= _CLEARLY * abs(now):
            return False
        if fit.trend.rising_signal is Signal.LOSS:
            return True
    # Gradients and activations can run away under a loss that does not, so it is for the failed step to say.
    overrides = ReplayOverrides(weights=older.weights)
    return any(replay(context, record, overrides).finite is False for record in context.records[-1:])
