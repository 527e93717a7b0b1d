"""Exceptions in a step: whether its values provoked one, as replays with other values show."""

from __future__ import annotations

import itertools
import traceback
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.core import batches
from lightning_nanguard.core.bad_fields import newly_non_finite
from lightning_nanguard.core.enums import Provocation
from lightning_nanguard.core.steps import Raised, StepRecord
from lightning_nanguard.diagnosis import update_state
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.data.blame import verdict_on
from lightning_nanguard.diagnosis.observers import LastOps, finite_ops, made_finite
from lightning_nanguard.diagnosis.replay.run import replay
from lightning_nanguard.diagnosis.replay.terms import FailedIn, ReplayOverrides, ReplayResult
from lightning_nanguard.utils import norms, tensors

_STAND_INS = (1.0, 0.0)  # for a non-finite value. A check that refuses one of them is likely to take the other.
_LINEAR_ALGEBRA = (torch.linalg.LinAlgError, np.linalg.LinAlgError)


def provocation_of(context: DiagnosisContext, record: StepRecord, error: Exception) -> Provocation | None:
    """None if other values do not cure the exception. `record.raised` describes it."""
    watch = LastOps()
    result = replay(context, record, ReplayOverrides(observer=watch))
    if result.obstacle:
        return provocation_without_replay(context, record, error)
    if result.failed_in is None:
        return Provocation.NON_FINITE if _torch_raised_beside_nan(error) else None
    if result.failed_in is not FailedIn.EXCEPTION:  # a replay ends at a bad loss or gradient, before their checks
        return Provocation.NON_FINITE
    has_non_finite = watch.saw_non_finite or norms.non_finite(batches.numbers_in(record.batch))
    if has_non_finite and _finite_values_cure(context, record, ReplayOverrides()):
        return Provocation.NON_FINITE
    if isinstance(error, _LINEAR_ALGEBRA) or watch.failed_decomposition:
        return Provocation.NUMERICAL
    if watch.looked_at_values and _ends_without_it(replay(context, record, ReplayOverrides(dtype=torch.float64))):
        return Provocation.NUMERICAL
    blame = verdict_on(context, record, None).blame
    if blame is None or not blame.culprits:
        return None
    is_numerical = isinstance(error, ArithmeticError) or _innermost_frame_holds_nan(error)
    return Provocation.NUMERICAL if is_numerical else Provocation.SAMPLE


def provocation_in_update(context: DiagnosisContext, error: Exception) -> Provocation | None:
    """For an exception in an optimizer that has left its state and the weights finite."""
    record = context.records[-1]
    for _, start in update_state.present_states(context):
        watch = LastOps()
        failed_in = replay(context, record, replace(start, observer=watch)).failed_in
        if failed_in is None:
            continue
        if failed_in is not FailedIn.EXCEPTION:
            return Provocation.NON_FINITE
        if watch.saw_non_finite and _finite_values_cure(context, record, start):
            return Provocation.NON_FINITE
        return Provocation.NUMERICAL if isinstance(error, _LINEAR_ALGEBRA) or watch.failed_decomposition else None
    return None


def update_is_local(context: DiagnosisContext) -> bool:
    """Finite values take the update past its exception, to whatever collectives follow."""
    _, start = next(update_state.present_states(context))
    result = replay(context, context.records[-1], replace(start, observer=finite_ops(1.0)))
    return bool(result.finite) and not result.used_collectives


def _finite_values_cure(context: DiagnosisContext, record: StepRecord, start: ReplayOverrides) -> bool:
    """An infinity inside the step may be a mask, without which a check fails or a loop never ends."""
    for keeps_infinities, value in itertools.product((True, False), _STAND_INS):
        batch = batches.finite_copy(batches.map_tensors(record.batch, partial(made_finite, value)))
        overrides = replace(start, batch=batch, observer=finite_ops(value, keeps_infinities))
        if _ends_without_it(replay(context, record, overrides)):
            return True
    return False


def provocation_without_replay(context: DiagnosisContext, record: StepRecord, error: Exception) -> Provocation | None:
    """A batch that is newly non-finite is evidence enough."""
    has_new_nan = newly_non_finite(batches.numbers_in(record.batch), context.reference)
    return Provocation.NON_FINITE if has_new_nan or _torch_raised_beside_nan(error) else None


def raises_anyway(context: DiagnosisContext, record: StepRecord, hook: partial[Any], error: Exception) -> bool:
    """Whether a hook raises the same when nothing that it is handed is non-finite."""
    raised = []

    def finite(argument: Any) -> Any:
        is_data = not isinstance(argument, Optimizer) and not context.model.topology.is_framework_object(argument)
        return batches.finite_copy(argument) if is_data else argument

    def with_finite_values() -> None:
        try:
            hook.func(*map(finite, hook.args), **hook.keywords)
        except Exception as again:
            raised.append(Raised.of(again))

    replay(context, record, ReplayOverrides(instead=with_finite_values, observer=finite_ops(1.0)))
    return raised == [Raised.of(error)]


def _ends_without_it(result: ReplayResult) -> bool:
    return result.obstacle is None and result.failed_in is not FailedIn.EXCEPTION


def _torch_raised_beside_nan(error: Exception) -> bool:
    frame = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
    return frame.f_globals.get("__name__", "").startswith("torch.") and _innermost_frame_holds_nan(error)


def _innermost_frame_holds_nan(error: Exception) -> bool:
    frame = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
    held = [value for value in frame.f_locals.values() if isinstance(value, Tensor | np.ndarray | float | list | tuple)]
    return any(map(tensors.has_nan, batches.numbers_in(held).values()))
