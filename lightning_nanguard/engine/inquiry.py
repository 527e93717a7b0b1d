"""Gathers from the running fit what a diagnosis needs, and tries remedies on it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Phase, Symptom
from lightning_nanguard.core.fault import Fault, LastGood
from lightning_nanguard.core.shard_exchange import ShardExchange
from lightning_nanguard.core.state.places import Role
from lightning_nanguard.core.steps import HookCall, StepRecord
from lightning_nanguard.diagnosis.context import Deadline, DiagnosisContext
from lightning_nanguard.engine.divergence_test import with_tested_divergence
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.recovery.contents import StoredTensor, key_of, saved_optimizer_state
from lightning_nanguard.utils.signals import HeldSignals, plain_interrupt, signals_held


@dataclass(frozen=True)
class Sighting:
    """A fault, and what only the check that found it could tell.

    Attributes:
        guilty_hook: The hook of the user's after which the weights were first bad.
        weights: A copy, where the bad update is going to run.
        follows_update: An earlier update of the same batch was applied.
    """

    fault: Fault
    guilty_hook: HookCall | None = None
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    follows_update: bool = False


class Inquiry:
    """The link between the step buffer and the snapshots on one side, and the diagnoser on the other."""

    def __init__(self, fit: Fit, guard: GuardParts) -> None:
        self._fit = fit
        self._guard = guard
        self._shards: ShardExchange | None = None

    @contextmanager
    def sharing_shards(self, sighting: Sighting) -> Iterator[None]:
        """Within this block any rank can replay a sharded model. A collective."""
        fit = self._fit
        capabilities = fit.loop.capabilities
        with ExitStack() as stack:
            if capabilities.is_sharded and capabilities.sees_gradients and self._guard.settings.diagnosis.seconds:
                self._shards = stack.enter_context(ShardExchange.open(fit.world, fit.model))
                stack.callback(setattr, self, "_shards", None)
            if self._shards and self._guard.is_passive:
                self._shards.offer(sighting.weights)
            yield

    def context(self, sighting: Sighting, signals: HeldSignals) -> DiagnosisContext:
        fit = self._fit
        fault = sighting.fault
        records = self._records(fault)
        if fault.raised and fault.phase is Phase.OPTIMIZER:  # so that a replay knows it again
            records = tuple(replace(record, raised=fault.raised) for record in records)
        unfaithful = []
        if sighting.follows_update and fault.phase is not Phase.OPTIMIZER and not fault.corrupted_weights:
            unfaithful.append("an earlier update of the same batch had already moved the weights")
        copies = {len(record.state.tensor_copies) for record in self._guard.steps.records if record.state}
        if len(copies) > 1 and fault.step > self._guard.steps.records[0].position.step:
            unfaithful.append("large buffers were replayed as they were at the first batch of the window")
        return DiagnosisContext(
            loop=fit.loop,
            tracker=fit.tracker,
            fault=fault,
            records=records,
            history=self._guard.history.history(fit.trend, fit.observer.stage, fault.step, fault.optimizer or 0),
            deadline=Deadline(signals=signals),
            reference=self._guard.steps.reference,
            window=self._guard.steps.suspects,
            earlier=self._guard.steps.earlier.records,
            allowed=fit.allowed_non_finite(fit.model),
            weights=sighting.weights,
            shards=self._shards,
            guilty_hook=sighting.guilty_hook,
            sample_id_field=self._guard.settings.sample_id_field,
            unfaithful=tuple(unfaithful),
        )

    @contextmanager
    def in_mid_step(self, fault: Fault) -> Iterator[DiagnosisContext]:
        """For replays on this rank alone, which show whether there is a fault at all."""
        with signals_held(plain_interrupt()) as signals:
            yield self.context(Sighting(fault), signals)

    def diagnose(self, context: DiagnosisContext) -> tuple[Diagnosis, DiagnosisContext]:
        """A collective."""
        context = with_tested_divergence(context, self._fit, self._guard)
        return self._guard.diagnoser.diagnose(context, self.with_last_good)

    def _records(self, fault: Fault) -> tuple[StepRecord, ...]:
        steps = self._guard.steps
        if fault.phase.is_between_steps:  # those on either side
            return tuple(record for record in (steps.previous, *steps.records[:1]) if record)
        if fault.symptom is Symptom.GRADIENT and steps.suspects:
            return steps.suspects
        if own := tuple(record for record in steps.records if record.position.step == fault.step):
            return own
        previous = steps.previous
        return (previous,) if previous and (fault.steps_lost_before or previous.position.step == fault.step) else ()

    def with_last_good(
        self, context: DiagnosisContext, wanted_here: bool, with_optimizer: bool = False
    ) -> DiagnosisContext:
        """A collective. For a fault of the update, the optimizer's state comes in any case."""
        fault = context.fault
        model = self._fit.model
        if (
            fault.bad_inputs
            and not fault.needs_rollback
            and not context.history.divergence
            and self._fit.world.size > 1
        ):
            return context  # the ranks would send each other a whole model for nothing
        snapshot, values = next(self._guard.snapshots.candidates(context.history.last_good_step(fault)), (None, None))
        if snapshot is None or snapshot.contents is None or values is None:
            return context
        keys = {name: key_of(Role.WEIGHT, name) for name in model.parameters}
        if fault.phase.is_between_steps:
            keys = {name: keys.get(name, key_of(Role.BUFFER, name)) for name in fault.names}
        state = {}
        wanted = set(keys.values())
        if with_optimizer or fault.phase is Phase.OPTIMIZER:
            wanted.update(key for key in values.keys if key.startswith(key_of(Role.OPTIMIZER, "")))
            state = saved_optimizer_state(snapshot.contents, context.optimizer)
        tensors = values.on_host(wanted, wanted_here or context.shards is not None)
        weights = {name: tensors[key] for name, key in keys.items() if key in tensors}
        last_good = LastGood(snapshot.step, weights, _with_values(state, tensors))
        if context.shards:
            context.shards.offer(weights)
            context.shards.offer_state(last_good.optimizer_state)
        context = replace(context, last_good=last_good)
        if corrupted := {name: weights[name] for name in fault.corrupted_weights if name in weights}:
            reason = f"the step had damaged weights, which were replayed as of step {snapshot.step}"
            return replace(context, weights={**corrupted, **context.weights}, unfaithful=(*context.unfaithful, reason))
        return context


def _with_values(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, dict):
        return {key: _with_values(item, tensors) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_values(item, tensors) for item in value]
    return tensors.get(value.key) if isinstance(value, StoredTensor) else value
