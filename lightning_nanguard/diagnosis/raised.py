"""Exceptions in a step: whether its values provoked one, as replays with other values show, and how."""

from __future__ import annotations

import itertools
import math
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.core import batches
from lightning_nanguard.core.bad_fields import newly_non_finite
from lightning_nanguard.core.diagnosis import Diagnosis, Origin
from lightning_nanguard.core.enums import Cause, MechanismKind, Provocation
from lightning_nanguard.core.steps import Raised, StepRecord
from lightning_nanguard.diagnosis import update_state
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.data.blame import verdict_on
from lightning_nanguard.diagnosis.replay.run import replay
from lightning_nanguard.diagnosis.replay.terms import FailedIn, ReplayOverrides, ReplayResult
from lightning_nanguard.diagnosis.tracing.call import Call
from lightning_nanguard.diagnosis.tracing.provenance import source_line
from lightning_nanguard.records import Experiment
from lightning_nanguard.utils import norms, tensors, torch_compat

_STAND_INS = (1.0, 0.0)  # for a non-finite value. A check that refuses one of them is likely to take the other.
_NEARBY = 16  # ops between a look at some values and the exception that follows from it
_LINEAR_ALGEBRA = (torch.linalg.LinAlgError, np.linalg.LinAlgError)


def provocation_of(context: DiagnosisContext, record: StepRecord, error: Exception) -> Provocation | None:
    """None if other values do not cure the exception. `record.raised` describes it."""
    watch = _LastOps()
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
        watch = _LastOps()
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
    result = replay(context, context.records[-1], replace(start, observer=_finite_ops(1.0)))
    return bool(result.finite) and not result.used_collectives


def _finite_values_cure(context: DiagnosisContext, record: StepRecord, start: ReplayOverrides) -> bool:
    """An infinity inside the step may be a mask, without which a check fails or a loop never ends."""
    for keeps_infinities, value in itertools.product((True, False), _STAND_INS):
        batch = batches.finite_copy(batches.map_tensors(record.batch, partial(_made_finite, value)))
        overrides = replace(start, batch=batch, observer=_finite_ops(value, keeps_infinities))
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

    replay(context, record, ReplayOverrides(instead=with_finite_values, observer=_finite_ops(1.0)))
    return raised == [Raised.of(error)]


def explain(context: DiagnosisContext, record: StepRecord, diagnosis: Diagnosis) -> Diagnosis:
    """For an exception that finite values provoke."""
    assert record.raised is not None
    watch = _LastOps()
    result = replay(context, record, ReplayOverrides(observer=watch))
    site = result.raised_at
    if site is None:
        return replace(diagnosis, incomplete=result.obstacle or "the replay did not raise again")
    verdict = verdict_on(context, record, None)
    op = watch.failed_decomposition or watch.refusing_op
    diagnosis = replace(
        diagnosis,
        place=site.module or None,
        origin=Origin(op=op, source=site.user and source_line(site.user), module=site.module),
        blame=verdict.blame,
        experiments=(*diagnosis.experiments, *filter(None, [verdict.experiment])),
    )
    if record.raised.provocation is Provocation.SAMPLE:
        text = f"All values are finite, and this code refuses the samples named: {record.raised.summary}"
        fix = 'mend these samples or leave them out; NaNGuard(heal="all") drops them'
        return replace(diagnosis, cause=Cause.BAD_INPUT, explanation=text, advice=fix)
    return _as_numerical(context, record, diagnosis, is_decomposition=watch.failed_decomposition is not None)


def _as_numerical(
    context: DiagnosisContext, record: StepRecord, diagnosis: Diagnosis, is_decomposition: bool
) -> Diagnosis:
    assert record.raised is not None
    wide = replay(context, record, ReplayOverrides(dtype=torch.float64))
    experiment = Experiment("in float64", wide.obstacle or ("finite" if wide.finite else "fails too"), wide.finite)
    text = f"All values are finite, and outside what this code can work on: {record.raised.summary}"
    fix = "keep this line's operands inside the range that the exception names"
    if is_decomposition:
        fix = "keep the matrix well conditioned, as with a larger multiple of the identity or a higher noise floor"
    if wide.finite:
        text += " It is rounding that takes them there."
        fix += ", or compute this part in float64"
    return replace(
        diagnosis,
        cause=Cause.DOMAIN_ERROR,
        origin=replace(diagnosis.origin, mechanism=MechanismKind.DOMAIN),
        experiments=(*diagnosis.experiments, experiment),
        explanation=text,
        advice=fix,
    )


class _LastOps:
    """Runs each op of a replay, and remembers what the last few before an exception did.

    Attributes:
        refusing_op: One that raised on its operands, and takes others of the same shapes and dtypes.
    """

    def __init__(self) -> None:
        self.saw_non_finite = False
        self.refusing_op: str | None = None
        self._count = 0
        self._last_read = -_NEARBY
        self._decomposition: tuple[int, str] | None = None

    @property
    def looked_at_values(self) -> bool:
        """Rather than at shapes or dtypes."""
        return self.refusing_op is not None or self._count - self._last_read < _NEARBY

    @property
    def failed_decomposition(self) -> str | None:
        if self._decomposition is None or self._count - self._decomposition[0] >= _NEARBY:
            return None
        return self._decomposition[1].removeprefix("linalg_").removesuffix("_ex")

    def __call__(self, call: Call) -> Any:
        self._count += 1
        self.saw_non_finite = self.saw_non_finite or not all(map(tensors.is_finite, call.inputs))
        try:
            result = call.run()
        except Exception:
            self.refusing_op = call.name if _takes_plain_values(call) else None
            raise
        if torch.Tag.data_dependent_output in call.op.tags:
            self._last_read = self._count
        if any(info.any() for info in torch_compat.named_results(call.op, result, "info")):
            self._decomposition = self._count, call.name
        return result


def _takes_plain_values(call: Call) -> bool:
    try:
        call.run(lambda tensor: torch.full_like(tensor, 0.5 if tensor.is_floating_point() else 0))
    except Exception:
        return False
    return True


def _finite_ops(value: float, keeps_infinities: bool = False) -> Callable[[Call], Any]:
    """An observer under which no op leaves a non-finite value, or none leaves a NaN."""
    mended = partial(_made_finite, value, keeps_infinities=keeps_infinities)

    def run(call: Call) -> Any:
        result = call.run()
        if call.op.is_view:
            return result
        for tensor in call.written:
            if not tensors.is_finite(tensor):
                tensor.copy_(mended(tensor))
        return result if call.written else torch_compat.map_tensor_leaves(result, mended)

    return run


def _made_finite(value: float, tensor: Tensor, keeps_infinities: bool = False) -> Tensor:
    if not tensors.is_dense(tensor) or tensors.is_finite(tensor):
        return tensor
    infinity = math.inf if keeps_infinities else value
    return tensor.detach().nan_to_num(value, infinity, -infinity)


def _ends_without_it(result: ReplayResult) -> bool:
    return result.obstacle is None and result.failed_in is not FailedIn.EXCEPTION


def _torch_raised_beside_nan(error: Exception) -> bool:
    frame = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
    return frame.f_globals.get("__name__", "").startswith("torch.") and _innermost_frame_holds_nan(error)


def _innermost_frame_holds_nan(error: Exception) -> bool:
    frame = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
    held = [value for value in frame.f_locals.values() if isinstance(value, Tensor | np.ndarray | float | list | tuple)]
    return any(map(tensors.has_nan, batches.numbers_in(held).values()))
