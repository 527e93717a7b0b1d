"""After a check has tripped: exactly what is non-finite, since when, and on which rank."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from lightning_nanguard.core import batches
from lightning_nanguard.core.bad_fields import newly_non_finite
from lightning_nanguard.core.enums import Phase, Symptom
from lightning_nanguard.core.fault import Fault, OverflowStreak
from lightning_nanguard.core.health import MIN_USABLE_SCALE, Health
from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.core.optimizer_index import parameters_of
from lightning_nanguard.core.state.places import MODEL, Role
from lightning_nanguard.core.steps import StepPosition, StepRecord
from lightning_nanguard.core.world import World
from lightning_nanguard.detection.overflows import Streak
from lightning_nanguard.detection.probes import WriteLog, all_finite
from lightning_nanguard.detection.scanner import StateScanner
from lightning_nanguard.utils import norms, tensors

_DESCRIBED = 3  # tensors that a report lists


@dataclass(frozen=True)
class Check:
    """A check's result, and the steps that it covers.

    Attributes:
        records: The steps since the last update, as far as they were kept.
        steps_covered: Their number, kept or not.
        reference: The last step whose update was applied.
        position: The latest step of all or, if `before_training`, the first one to come.
    """

    health: Health
    writes: WriteLog
    records: Sequence[StepRecord]
    steps_covered: int
    reference: StepRecord | None
    position: StepPosition
    after_validation: bool = False
    before_training: bool = False

    def state_before(self) -> dict[str, Tensor]:
        """The buffers and attributes when these steps began, as far as they were copied."""
        state = self.records[0].state if self.records else None
        return state.known_values() if state else {}


def accept_deliberate_values(check: Check, scanner: StateScanner) -> None:
    """Extend the allowlist by the masks and the pruning that have tripped this check."""
    model = scanner.tracker.model
    allowlist = scanner.allowlist
    buffers = model.buffers()
    allowlist.accept_built_masks(model, buffers)
    between_steps = dict(buffers)
    if check.records:
        between_steps = {name: value for name, value in check.state_before().items() if name in buffers}
    if not _updates_did_damage(check) and not _step_did_damage(check):
        between_steps |= model.weights
    allowlist.accept_written_between_steps(model, between_steps)
    if check.records and not check.health.step_is_finite and not new_bad_fields(check.records[-1], check.reference):
        allowlist.end_trial(harmless=False)


def classify(check: Check, scanner: StateScanner) -> Fault | None:
    """This rank's fault, if it has one."""
    model = scanner.tracker.model
    weights = _chosen(model.weights, scanner.allowlist.damaged(model.weights))
    buffers = _chosen(model.buffers(), scanner.allowlist.damaged(model.buffers()))
    fault = (
        _in_update(check, scanner, weights)
        or _written_by_step(check, weights)
        or _between_steps(check, scanner, weights, buffers)
        or in_forward(check)
        or _in_buffers(check, buffers)
        or _in_backward(check, model)
        or _in_extras(check, scanner)
    )
    return fault and _with_circumstances(fault, check, scanner)


def in_forward(check: Check) -> Fault | None:
    """The first step that raised, or whose loss is not finite."""
    values = [(step, loss.item()) for step, loss in check.health.local.losses]
    bad = {step: value for step, value in reversed(values) if not math.isfinite(value)}
    for record in check.records:
        if record.raised:
            return Fault.at(record.position, Symptom.EXCEPTION, Phase.FORWARD, raised=record.raised)
        if record.position.step in bad:
            return Fault.at(record.position, Symptom.LOSS, Phase.FORWARD, value=str(bad[record.position.step]))
    if not bad:
        return None
    return Fault.at(check.position, Symptom.LOSS, Phase.FORWARD, value=str(bad[min(bad)]))


def scaler_collapse(streak: Streak, check: Check, scanner: StateScanner) -> Fault:
    """A streak of overflows that no lower loss scale will end."""
    model = scanner.tracker.model
    fault = Fault.at(
        streak.first,
        Symptom.GRADIENT,
        Phase.BACKWARD,
        names=tuple(_bad_gradients(streak.optimizer, model)),
        optimizer=model.optimizers.position(streak.optimizer),
        loss_scale=min(streak.last_scale, 1.0),
        streak=OverflowStreak(streak.first_scale, streak.steps - check.steps_covered),
        notes={"loss scale": f"fell from {streak.first_scale:g} to {streak.last_scale:g} in {streak.length} updates"},
    )
    return _with_suspects(fault, check, scanner)


def agree(world: World, fault: Fault | None) -> Fault | None:
    """The earliest fault of any rank. Every rank gets the same one."""
    own = fault and replace(fault, rank=world.rank, host=world.host)
    faults = [found for found in world.all_gather_object(own) if found is not None]
    if not faults:
        return None
    first = min(faults, key=_precedence)
    ranks = tuple(found.rank for found in faults if (found.step, found.symptom) == (first.step, first.symptom))
    if first.symptom is Symptom.GRADIENT:  # each rank may have seen only its shards
        names = (name for found in faults if found.rank in ranks for name in found.names)
        first = replace(first, names=tuple(dict.fromkeys(names)))
    return replace(first, ranks=ranks, world_size=world.size)


def new_bad_fields(record: StepRecord, reference: StepRecord | None) -> tuple[str, ...]:
    """The batch's non-finite fields, but for those that the last good batch had too."""
    return newly_non_finite(batches.tensors_in(record.batch), reference)


def _precedence(fault: Fault) -> tuple[Any, ...]:
    """A gradient comes last, since DDP spreads any rank's NaN to the gradients of all."""
    return not fault.needs_rollback, fault.symptom is Symptom.GRADIENT, fault.step, list(Symptom).index(fault.symptom)


def _updates_did_damage(check: Check) -> bool:
    return not all(all_finite(probe.results) for probe in check.writes.updates)


def _step_did_damage(check: Check) -> bool:
    """Given that the weights are damaged."""
    at_start = check.writes.at_step_start
    return bool(check.records) and not check.after_validation and at_start is not None and all_finite(at_start)


def _in_update(check: Check, scanner: StateScanner, weights: dict[str, Tensor]) -> Fault | None:
    model = scanner.tracker.model
    for probe in check.writes.updates:
        own = {model.name(parameter) for parameter in parameters_of(probe.optimizer)}
        damaged = {name: weight for name, weight in weights.items() if name in own}
        if damaged and not all_finite(probe.results):
            fault = _listing(probe.position, Symptom.WEIGHT, Phase.OPTIMIZER, damaged)
            return replace(fault, optimizer=model.optimizers.position(probe.optimizer), needs_rollback=True)
    state = [] if weights else scanner.damaged_optimizer_state()
    if not state:
        return None
    last = check.writes.updates[-1] if check.writes.updates else None
    labelled = {found.place.label: found.value for found in state}
    return replace(
        _listing(last.position if last else check.position, Symptom.OPTIMIZER_STATE, Phase.OPTIMIZER, labelled),
        names=tuple(dict.fromkeys(found.place.parameter or found.place.path for found in state)),
        optimizer=model.optimizers.position(last.optimizer) if last else None,
        needs_rollback=True,
    )


def _written_by_step(check: Check, weights: dict[str, Tensor]) -> Fault | None:
    if not weights or not _step_did_damage(check):
        return None
    fault = in_forward(check) or _listing(check.position, Symptom.WEIGHT, Phase.BACKWARD, weights)
    return replace(fault, corrupted_weights=tuple(weights), needs_rollback=True)


def _between_steps(
    check: Check, scanner: StateScanner, weights: dict[str, Tensor], buffers: dict[str, Tensor]
) -> Fault | None:
    if check.records:
        before = {name: value for name, value in check.state_before().items() if name in buffers}
        buffers = _chosen(buffers, scanner.allowlist.damaged(before))
    if weights:
        return _state_fault(check, Symptom.WEIGHT, weights)
    return _state_fault(check, Symptom.BUFFER, buffers) if buffers else None


def _in_extras(check: Check, scanner: StateScanner) -> Fault | None:
    damaged = scanner.damaged_extras(scanner.tracker.inventory, check.after_validation)
    return _state_fault(check, Symptom.WEIGHT, damaged) if damaged else None


def _state_fault(check: Check, symptom: Symptom, damaged: dict[str, Tensor]) -> Fault:
    """It is dated to the step before the gap or, after validation, to the number of steps done."""
    step = check.position.step
    if check.after_validation:
        step += 1
    elif hook := check.writes.guilty_hook():
        step = hook.position.step
    elif check.records:
        step = max(0, check.records[0].position.step - 1)
    fault = _listing(check.position, symptom, Phase.VALIDATION if check.after_validation else Phase.STATE, damaged)
    return replace(fault, step=step, batch_idx=None, needs_rollback=True, before_training=check.before_training)


def _in_buffers(check: Check, buffers: dict[str, Tensor]) -> Fault | None:
    if not buffers or not check.records:
        return None
    name = next(iter(buffers))
    guilty = check.records[-1]
    for record, following in zip(check.records, check.records[1:]):
        afterwards = following.state.known_values().get(name) if following.state else None
        if afterwards is not None and not tensors.is_finite(afterwards):
            guilty = record
            break
    return _listing(guilty.position, Symptom.BUFFER, Phase.FORWARD, buffers)


def _in_backward(check: Check, model: ModelIndex) -> Fault | None:
    health = check.health
    if health.optimizer is None:
        return None
    if not health.scaler_skips and (gradients := _bad_gradients(health.optimizer, model)):
        return _listing(check.position, Symptom.GRADIENT, Phase.BACKWARD, gradients)
    if groups := health.local.invalid_rates:
        names = tuple(f"group {index}" for index in groups)
        value = str(health.local.rates[groups[0]])
        return Fault.at(check.position, Symptom.LEARNING_RATE, Phase.OPTIMIZER, names=names, value=value)
    return None


def _with_circumstances(fault: Fault, check: Check, scanner: StateScanner) -> Fault:
    health = check.health
    if fault.optimizer is None:
        fault = replace(fault, optimizer=scanner.tracker.model.optimizers.position(health.optimizer))
    losses = [loss for _, loss in health.local.losses]
    fault = replace(fault, loss_was_finite=bool(losses) and all_finite(losses))
    fault = replace(fault, may_be_deliberate=_may_be_deliberate(fault, health, scanner.tracker.model))
    if scale := health.scale:
        unchecked = fault.symptom is Symptom.GRADIENT and not scale.skips_overflow
        # An overflow that the scaler handles would hide the real fault from a replay.
        replayed = scale.value if unchecked else min(scale.value, 1.0)
        fault = replace(fault, loss_scale=replayed, notes={"loss scale": f"{scale.value:g}"})
        if fault.symptom is Symptom.GRADIENT and scale.value <= MIN_USABLE_SCALE:  # unscaling by it overflows
            fault = replace(fault, streak=OverflowStreak(scale.value))
    fault = _with_suspects(fault, check, scanner)
    if health.update and health.update.evaluation:
        fault = replace(fault, closure_evaluation=health.update.evaluation, needs_rollback=True)
        if fault.phase is Phase.STATE:
            fault = replace(fault, phase=Phase.OPTIMIZER, step=check.position.step)
    return fault


def _may_be_deliberate(fault: Fault, health: Health, model: ModelIndex) -> bool:
    if fault.symptom not in (Symptom.WEIGHT, Symptom.BUFFER) or fault.phase in (Phase.OPTIMIZER, Phase.BACKWARD):
        return False
    if not health.step_is_finite or any(model.is_running_statistic(name) for name in fault.names):
        return False
    return fault.loss_was_finite or model.trainable.isdisjoint(fault.names)


def _with_suspects(fault: Fault, check: Check, scanner: StateScanner) -> Fault:
    """Add what was already non-finite in the batch, and in the model's attributes."""
    if not fault.phase.is_in_model or not check.records:
        return fault
    record = next((record for record in check.records if record.position.step == fault.step), check.records[-1])
    state = check.records[0].state
    before = check.state_before()
    attributes = {
        found.place.path: before[found.place.path]
        for found in (state.inventory.tensors if state else ())
        if found.place.role is Role.ATTRIBUTE and found.place.owner == MODEL and found.place.path in before
    }
    with_nan = [name for name in scanner.allowlist.damaged(attributes) if tensors.has_nan(attributes[name])]
    return replace(fault, bad_inputs=new_bad_fields(record, check.reference), nan_attributes=tuple(with_nan))


def _bad_gradients(optimizer: Any, model: ModelIndex) -> dict[str, Tensor]:
    gradients = model.gradients(optimizer)
    return _chosen(gradients, norms.non_finite(gradients))


def _chosen(named: Mapping[str, Tensor], names: list[str]) -> dict[str, Tensor]:
    return {name: named[name] for name in names}


def _listing(position: StepPosition, symptom: Symptom, phase: Phase, damaged: Mapping[str, Tensor]) -> Fault:
    parts = [f"{name} ({tensors.census(tensor)})" for name, tensor in list(damaged.items())[:_DESCRIBED]]
    if len(damaged) > _DESCRIBED:
        parts.append(f"and {len(damaged) - _DESCRIBED} more")
    return Fault.at(position, symptom, phase, names=tuple(damaged), description="; ".join(parts))
