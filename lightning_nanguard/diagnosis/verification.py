"""Whether the user's edit has cured a saved incident."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from lightning_nanguard.core import batches
from lightning_nanguard.core.enums import Cause, Phase, Symptom
from lightning_nanguard.core.new_settings import step_anew
from lightning_nanguard.core.setup import OptimizerSetup, plain, schedulers_of
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.diagnosis import update_state
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.edited_model import EditedModel, are_same
from lightning_nanguard.diagnosis.replay.run import replay
from lightning_nanguard.diagnosis.replay.terms import ReplayResult
from lightning_nanguard.formats.saved_step import SavedStep
from lightning_nanguard.utils import norms
from lightning_nanguard.utils.rng import RNGState

_DRAWS = 8  # other random numbers that a step must pass with, since an edit can shift them
_DEPEND_ON_WEIGHTS = (Cause.OVERFLOW.value, Cause.PRECISION_OVERFLOW.value, Cause.DIVERGENCE.value)


class Answer(Enum):
    """The values of `Incident.verdict`."""

    FIXED = "fixed"
    STILL_FAILS = "still fails"
    CANNOT_TELL = "cannot tell"


@dataclass(frozen=True)
class Verification:
    """An answer, and the clause that says why.

    Attributes:
        is_finite: The step was run and gave no non-finite value, whatever that proves.
        record: The version of the step that failed, if it is not the saved one.
    """

    answer: Answer
    reason: str
    is_finite: bool = False
    record: StepRecord | None = None


@dataclass(frozen=True)
class BatchSource:
    """A way to make the step's batch again with the present code and data.

    Attributes:
        make: Raises `CannotLoad`. Random transforms give another batch each time.
        repeats_draws: Its first batch has the random numbers of the one that failed.
    """

    description: str
    make: Callable[[], Any]
    repeats_draws: bool = False


class CannotLoad(Exception):
    """The message says why the samples of an incident cannot be loaded again."""


class IndicesHaveMoved(CannotLoad):
    """The user has changed the data set, perhaps by taking those very samples out."""


def with_state(context: DiagnosisContext, record: StepRecord) -> StepRecord:
    """An evaluation step is also judged by what it adds to metrics, which takes the state from before it."""
    return replace(record, state=context.tracker.save()) if record.evaluation else record


class Verifier:
    """Runs the saved step, then with the module's own constants, then on the batch as it would be made now."""

    def __init__(
        self, context: DiagnosisContext, saved: SavedStep, model: EditedModel, setups: Sequence[OptimizerSetup]
    ) -> None:
        self._context = context
        self._saved = saved
        self._model = model
        self._setups = setups
        self._in_update = saved.fault.phase is Phase.OPTIMIZER

    def verify(self, sources: Sequence[BatchSource]) -> Verification:
        fault = self._saved.fault
        if fault.symptom is Symptom.LEARNING_RATE:
            return self._schedule()
        if fault.before_training:
            return self._first_values()
        if fault.symptom is Symptom.SPIKE:
            return Verification(Answer.CANNOT_TELL, "a spike is finite, so there is no failure to repeat")
        if fault.phase.is_between_steps:
            return Verification(Answer.CANNOT_TELL, "the damage was done between steps, and a folder holds only a step")
        if not self._context.records or (self._in_update and not self._context.last_good):
            return Verification(Answer.CANNOT_TELL, "the folder has no batch or state to run the step from")
        result = self._step(self._context.records[-1], "the step is finite")
        if result.answer is Answer.STILL_FAILS:
            result = self._with_own_values() or self._on_new_batches(sources) or result
        if result.answer is Answer.STILL_FAILS and (reason := self._why_failure_proves_nothing()):
            return replace(result, answer=Answer.CANNOT_TELL, reason=reason)
        return result

    def _step(self, record: StepRecord, success: str) -> Verification:
        result = self._replay(record)
        if result.obstacle:
            return Verification(Answer.CANNOT_TELL, "; ".join(filter(None, [self._unsaved(), result.obstacle])))
        if result.failed_in:
            return Verification(Answer.STILL_FAILS, f"the step fails in {result.failed_in.value}", record=record)
        for seed in range(_DRAWS if result.drew else 0):
            other = replace(record, rng=RNGState.from_seed(seed, self._context.loop.device))
            if self._replay(other).failed_in:
                return Verification(Answer.STILL_FAILS, "the step fails with other random numbers", record=other)
        if doubt := self._why_success_proves_nothing(record, result):
            return Verification(Answer.CANNOT_TELL, f"{success}, but {doubt}", is_finite=True)
        return Verification(Answer.FIXED, success, is_finite=True)

    def _replay(self, record: StepRecord) -> ReplayResult:
        context = self._context
        start = update_state.starting_point(context, self._saved.failing_start) if self._in_update else None
        return replay(context, with_state(context, record), start)

    def _with_own_values(self) -> Verification | None:
        """A single number, or the tensor that was blamed, is taken for an edit. Another may be a random draw."""
        own = self._model.differences.own_values
        likely = [name for name, value in own.items() if name in self._saved.blamed or self._is_setting(value)]
        for names in (likely, list(own)) if len(likely) < len(own) else (likely,):
            if not names:
                continue
            self._model.swap(names)
            self._context.tracker.resync()
            result = self._step(self._context.records[-1], f"the step is finite with your own {', '.join(names)}")
            if result.answer is Answer.FIXED and names is not likely:
                return replace(result, answer=Answer.CANNOT_TELL, reason=f"{result.reason}, which may differ by chance")
            if result.is_finite:
                return result
            self._model.swap(names)
            self._context.tracker.resync()
        return None

    def _is_setting(self, value: Any) -> bool:
        return self._saved.constants is not None and isinstance(plain(value), float)

    def _on_new_batches(self, sources: Sequence[BatchSource]) -> Verification | None:
        result = None
        for source in sources:
            try:
                result = self._on_batches_of(source)
            except CannotLoad as error:
                answer = Answer.CANNOT_TELL if isinstance(error, IndicesHaveMoved) else Answer.STILL_FAILS
                return Verification(answer, f"the step fails on the saved batch, and {error}")
            if result.answer is not Answer.STILL_FAILS:
                break
        return result

    def _on_batches_of(self, source: BatchSource) -> Verification:
        record = self._context.records[-1]
        loads = [source.make(), source.make()]
        is_random = not are_same(*loads)
        loads = loads + [source.make() for _ in range(_DRAWS - 2)] if is_random else loads[:1]
        for batch in loads:
            again = replace(record, args=(batch, *(record.args or ())[1:]))
            result = self._step(again, f"the step is finite on {source.description}")
            if result.answer is not Answer.FIXED:
                return replace(result, reason=f"{result.reason}, on {source.description}") if result.record else result
        if self._saved.failed_by_chance and not source.repeats_draws:
            doubt = "the samples had failed only by chance, so they may pass without any fix"
            return replace(result, answer=Answer.CANNOT_TELL, reason=f"{result.reason}, but {doubt}")
        return result

    def _schedule(self) -> Verification:
        """The scheduler has stepped once more since the update that failed, unless it steps by epochs."""
        model = self._context.model
        index = self._saved.fault.optimizer or 0
        optimizer = model.optimizers.main[index]
        schedulers = schedulers_of(optimizer, model.topology.schedulers)
        position = self._saved.schedule_position(index)
        for step in (max(0, position - 1), position) if position is not None and len(schedulers) == 1 else ():
            if not step_anew(optimizer, schedulers[0], self._setups[index], step):
                break
            for rate in (plain(group["lr"]) for group in optimizer.param_groups):
                if rate is None or not 0 <= rate < math.inf:
                    return Verification(Answer.STILL_FAILS, f"the schedule gives no valid rate at its step {step}")
            if step == position:
                return Verification(Answer.FIXED, f"the schedule gives a valid rate at its step {step}", is_finite=True)
        return Verification(Answer.CANNOT_TELL, "the rate is set by code that cannot be run outside a fit")

    def _first_values(self) -> Verification:
        names = self._model.renamed(dict.fromkeys(self._saved.fault.names))
        own = self._model.differences.own_values
        if any(name not in own or norms.non_finite(batches.tensors_in([own[name]])) for name in names):
            if self._saved.is_resumed or self._saved.constants is None:
                return Verification(
                    Answer.CANNOT_TELL, "the values may have come from a checkpoint; try `nanguard check`"
                )
            return Verification(Answer.STILL_FAILS, "the module still starts with non-finite values")
        self._model.swap(names)
        return Verification(Answer.FIXED, f"your own {', '.join(names)} is finite", is_finite=True)

    def _why_success_proves_nothing(self, record: StepRecord, result: ReplayResult) -> str | None:
        saved = self._saved
        differences = self._model.differences
        original = saved.original
        device = self._context.loop.device.type
        if original and not any(experiment.finite is False for experiment in original.experiments):
            return "no replay of the unchanged code had failed either"
        if saved.device_type not in (None, device):
            return f"it failed on {saved.device_type}, whose kernels and random numbers are not those of {device}"
        was_empty = original is not None and original.cause == Cause.EMPTY_REDUCTION.value
        if not (result.learns or record.evaluation or (was_empty and result.losses)):
            return "it gave no loss, or no gradient"
        if differences.unverified:
            return f"{differences.unverified[0]} was not stored, and the module's own is not the same"
        if differences.added and differences.removed and original and original.cause in _DEPEND_ON_WEIGHTS:
            return f"{differences.added[0]} is untrained, and the failure depends on the weights"
        if saved.hooks_were_at_fault:
            return "the value was made in a hook after it, which a folder does not hold"
        return self._unsaved() if record.args is self._context.records[-1].args else None

    def _why_failure_proves_nothing(self) -> str | None:
        original = self._saved.original
        fault = self._saved.fault
        if fault.closure_evaluation:
            return "the optimizer had already moved the saved weights to where the step fails"
        if fault.symptom is Symptom.GRADIENT and (fault.loss_scale or 0) > 1:
            return "the scaled gradients still overflow, which is harmless if the scaler now checks this update"
        if not self._in_update and (self._saved.history.divergence or (original and original.onset is not None)):
            return "the saved weights had already diverged; to test a lower rate, resume from last-good.ckpt"
        if original and original.phase == Phase.STATE.value:
            return f"the saved {original.place} was damaged before this step, so it fails whatever you have mended"
        return None

    def _unsaved(self) -> str | None:
        fields = self._saved.unsaved_fields
        return f"the batch's {', '.join(fields)} could not be saved" if fields else None
