"""Trying a remedy in replays of the step that failed, before it is adopted."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from operator import is_not
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Phase, Symptom
from lightning_nanguard.core.optimizer_index import parameters_of
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.diagnosis import earlier, update_state
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.redraw import redrawn
from lightning_nanguard.diagnosis.replay.run import replay
from lightning_nanguard.diagnosis.replay.terms import ReplayOverrides, ReplayResult
from lightning_nanguard.diagnosis.tracing.call import Call
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.engine.inquiry import Inquiry
from lightning_nanguard.recovery.remedies.base import Remedy, Trial
from lightning_nanguard.recovery.remedies.wider_dtype import Float64Module
from lightning_nanguard.utils import tensors, torch_compat

_RUINOUS = 1e4  # times a healthy batch's gradient norm
_TOLERATED_RISE = 0.5  # of the loss, in one update
_TOLERATED_SPREAD = 0.2  # of the loss, between two values of a remedy's constant

_T = TypeVar("_T")


class RemedyTrials:
    """The trials for one fault. A remedy that leaves the step finite and useless does not pass.

    Args:
        records: The steps of the failed update on this rank.

    Attributes:
        steps: Those steps, with other random numbers once that trial has passed.
    """

    def __init__(
        self,
        fit: Fit,
        guard: GuardParts,
        inquiry: Inquiry,
        context: DiagnosisContext,
        diagnosis: Diagnosis,
        records: list[StepRecord],
    ) -> None:
        self.steps = records
        self._fit = fit
        self._guard = guard
        self._inquiry = inquiry
        self._diagnosis = diagnosis
        self._unbounded = context
        self._has_optimizer_state = False
        self._context = context
        self._rank = context.fault.rank if diagnosis.rank is None else diagnosis.rank

    def passes(self, remedy: Remedy) -> bool:
        """A collective."""
        world = self._fit.world
        if not self._guard.settings.diagnosis.seconds:
            return remedy.trial is Trial.NEXT_STEP
        if remedy.trial is Trial.NEXT_STEP and not self._has_optimizer_state:
            self._fetch_optimizer_state()
        self._context = self._guard.diagnoser.bounded(self._unbounded)
        if remedy.trial is Trial.OTHER_DRAWS:
            return self._find_other_draws()
        passes = False
        with self._fit.errors.suppress_and_warn("trying a remedy"):
            is_sound = self._step_is_sound if remedy.trial is Trial.STEP else self._next_step_is_sound
            passes = world.rank == self._rank and is_sound(remedy)
        return world.on_any_rank(passes)

    def healthy_batch_fails(self) -> bool:
        """Whether the last batch that was trained on fails now too. A collective."""
        context = self._guard.diagnoser.bounded(self._unbounded)
        fails = False
        if self._fit.world.rank == self._rank and self._guard.settings.diagnosis.seconds:
            with self._fit.errors.suppress_and_warn("trying a remedy"):
                if context.reference and context.records:
                    overrides = ReplayOverrides(batch=context.reference.batch)
                    fails = replay(context, context.records[-1], overrides).finite is False
        return self._fit.world.on_any_rank(fails)

    def from_weights(self, function: Callable[[Mapping[str, Tensor]], _T]) -> _T | None:
        """A collective: after a bad update, only the rank that replays has the weights from before it."""
        result = None
        with self._fit.errors.suppress_and_warn("choosing a remedy"):
            if self._fit.world.rank == self._rank and self._context.loop.capabilities.can_replay:
                result = function({**self._context.model.parameters, **self._earlier_weights()})
        return self._fit.world.all_gather_object(result)[self._rank]

    def _fetch_optimizer_state(self) -> None:
        """Of the snapshot that a rollback will return to. A collective."""
        self._has_optimizer_state = True
        context = self._unbounded = replace(self._unbounded, history=self._diagnosis.history, last_good=None)
        if context.loop.capabilities.can_replay:
            is_wanted = self._fit.world.rank == self._rank
            read = partial(self._inquiry.with_last_good, context, is_wanted, with_optimizer=True)
            self._unbounded = self._fit.attempt("reading a snapshot for a diagnosis", read) or context

    def _earlier_weights(self) -> dict[str, Tensor]:
        return dict(self._context.good_weights) if self._context.fault.phase is Phase.OPTIMIZER else {}

    def _find_other_draws(self) -> bool:
        """Each rank for its own steps."""
        steps: list[StepRecord] = []
        with self._fit.errors.suppress_and_warn("trying a remedy"):
            for record in self.steps:
                if (other := redrawn(self._context, record)) is None:
                    break
                steps.append(other)
        world = self._fit.world
        if world.on_all_ranks(len(steps) == len(self.steps)) and world.on_any_rank(any(map(is_not, steps, self.steps))):
            self.steps = steps
        return self.steps is steps

    @cached_property
    def _failing_steps(self) -> tuple[Sequence[StepRecord], ReplayOverrides]:
        """With the state that they are to be run from. Empty if there is none."""
        context = self._context
        if context.fault.phase is Phase.OPTIMIZER:
            if start := update_state.starting_point(context, self._diagnosis.failing_start):
                return context.records[-1:], start
        elif self._diagnosis.phase is not Phase.STATE:
            return context.records, ReplayOverrides()
        elif spoiling := earlier.spoiling_step(context, self._diagnosis.place):  # the failed step only met what it left
            return [spoiling.record], ReplayOverrides(checked_last=spoiling.written)
        return [], ReplayOverrides()

    def _step_is_sound(self, remedy: Remedy) -> bool:
        context = self._context
        records, start = self._failing_steps
        overrides = self._under(remedy, start)
        results = [replay(context, record, overrides) for record in records]
        if not all(result.finite for result in results) or not any(result.learns for result in results):
            return False
        if self._has_lost_gradients(remedy, results):
            return False
        if other := remedy.with_other_constant():
            others = [replay(context, record, self._under(other, start)) for record in records]
            if not all(map(_has_alike_losses, results, others)):
                return False
        return not self._is_ruinous(records[-1], results, replace(overrides, update=False))

    def _has_lost_gradients(self, remedy: Remedy, results: list[ReplayResult]) -> bool:
        """Whether most of the parameters whose gradient was non-finite now have none."""
        fault = self._context.fault
        if not remedy.discards_gradients or fault.symptom is not Symptom.GRADIENT:
            return False
        learning = [name for name in fault.names if any(result.gradient_norms.get(name) for result in results)]
        return 2 * len(learning) < len(fault.names)

    def _is_ruinous(self, record: StepRecord, results: list[ReplayResult], overrides: ReplayOverrides) -> bool:
        context = self._context
        if context.reference is None or context.loop.settings.gradient_clip_val:
            return False
        healthy = replay(context, record, replace(overrides, batch=context.reference.batch))
        usual = _gradient_norm(healthy) if healthy.finite else 0.0
        return usual > 0 and max(map(_gradient_norm, results)) > _RUINOUS * usual

    def _next_step_is_sound(self, remedy: Remedy) -> bool:
        """From the last good state: update on the last applied batch, and take the loss of the one that failed.

        Where that cannot be run, or cannot tell, the remedy gets its chance in the run itself.
        """
        context = self._context
        if context.last_good is None or not context.records:
            return True
        record = context.records[-1]
        before = replay(context, record, ReplayOverrides(weights=context.good_weights))
        if not before.finite or not before.losses:
            return True
        update, updated = self._updated_under(remedy)
        after = replay(context, record, ReplayOverrides(weights=updated)) if update.finite else update
        if after.finite is None:
            return True
        rises = (now - then > _TOLERATED_RISE * abs(then) for then, now in zip(before.losses, after.losses))
        return after.finite and (not any(rises) or self._acts_too_late(remedy, updated))

    def _updated_under(self, remedy: Remedy) -> tuple[ReplayResult, dict[str, Tensor]]:
        """One update from the last good state, on the last applied batch, and the weights that it leaves."""
        context = self._context
        updated = dict(context.good_weights)
        batch = context.reference and context.reference.batch
        start = ReplayOverrides(weights=context.good_weights, batch=batch, update=True)
        return replay(context, context.records[-1], self._under(remedy, start, updated)), updated

    def _acts_too_late(self, remedy: Remedy, updated: Mapping[str, Tensor]) -> bool:
        """Some optimizers, such as ASGD, work out each step size in the update before."""
        if not remedy.sets_rate:
            return False
        update, without = self._updated_under(Remedy())
        return bool(update.finite) and all(tensors.same_values(updated[name], without[name]) for name in updated)

    def _under(
        self, remedy: Remedy, start: ReplayOverrides, updated: dict[str, Tensor] | None = None
    ) -> ReplayOverrides:
        """`updated` receives the weights as the update leaves them."""
        remedies = [*(other for other in self._guard.remedies.in_force if not remedy.replaces(other)), remedy]
        return replace(
            start,
            weights={**start.weights, **remedy.changed_weights({**self._context.model.parameters, **start.weights})},
            observer=_drawing_in_float32 if isinstance(remedy, Float64Module) else None,
            around_step=partial(self._attached, remedy),
            around_update=partial(self._updating, remedies, start, updated),
        )

    @contextmanager
    def _attached(self, remedy: Remedy) -> Iterator[None]:
        with ExitStack() as undo:
            remedy.attach(self._context.model, undo)
            yield

    @contextmanager
    def _updating(
        self, remedies: list[Remedy], start: ReplayOverrides, updated: dict[str, Tensor] | None, optimizer: Optimizer
    ) -> Iterator[None]:
        model = self._context.model
        with start.around_update(optimizer), ExitStack() as undo:
            for remedy in remedies:
                remedy.around_update(model, optimizer, undo)
            yield
        if updated is not None:
            stepped = set(map(id, parameters_of(optimizer)))
            stand_ins = zip(model.parameters, model.module.parameters())
            updated.update(
                {name: each.detach().to("cpu", copy=True) for name, each in stand_ins if id(each) in stepped}
            )


def _has_alike_losses(first: ReplayResult, second: ReplayResult) -> bool:
    pairs = zip(first.losses, second.losses)
    return bool(second.finite) and all(math.isclose(*pair, rel_tol=_TOLERATED_SPREAD) for pair in pairs)


def _gradient_norm(result: ReplayResult) -> float:
    return math.hypot(*result.gradient_norms.values())


def _drawing_in_float32(call: Call) -> Any:
    """A draw in float64 gives other numbers, with which a step that failed by chance would seem to be cured."""
    if torch.Tag.nondeterministic_seeded not in call.op.tags or len(call.inputs) > 1:
        return call.run()
    implied = call.inputs[0].dtype if call.inputs else torch.get_default_dtype()
    if call.kwargs.get("dtype", implied) != torch.float64:
        return call.run()
    if "dtype" in call.kwargs or not call.inputs:
        call = replace(call, kwargs=call.kwargs | {"dtype": torch.float32})
    drawn = call.run(Tensor.float)
    if call.written:
        return call.written[0].copy_(drawn)
    return torch_compat.map_tensor_leaves(drawn, lambda each: each.double() if each.is_floating_point() else each)
