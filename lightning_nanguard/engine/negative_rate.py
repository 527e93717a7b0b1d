"""A schedule that passes through 0 makes no NaN for a long time, and meanwhile undoes what the model has learned."""

from __future__ import annotations

from lightning_nanguard.core.enums import HealLevel, Phase, Symptom
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.health import Observation
from lightning_nanguard.core.steps import StepPosition
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts


def fault_in(observation: Observation, position: StepPosition, fit: Fit, guard: GuardParts) -> Fault | None:
    """Only where the guard may hold the rate: otherwise a fault would stop a run that may well live."""
    if guard.heals is not HealLevel.ALL:
        return None
    rates = observation.health.local.rates
    earlier = guard.history.rates_at(observation.optimizer_index, position.step)
    turned = [group for group, (then, now) in enumerate(zip(earlier, rates)) if now is not None and now < 0 <= then]
    if not turned:
        return None
    return Fault.at(
        position,
        Symptom.LEARNING_RATE,
        Phase.OPTIMIZER,
        names=tuple(f"group {group}" for group in turned),
        value=f"{rates[turned[0]]:.3g}",
        optimizer=observation.optimizer_index,
    ).seen_by_all(fit.world)
