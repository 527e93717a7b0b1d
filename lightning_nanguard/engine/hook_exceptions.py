"""Living through an exception that a non-finite value provokes in one of the user's hooks."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

from lightning_nanguard.core import batches
from lightning_nanguard.core.bad_fields import newly_non_finite
from lightning_nanguard.core.enums import Phase, RunStatus, Symptom
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.engine.inquiry import Inquiry
from lightning_nanguard.reporting import text
from lightning_nanguard.utils.errors import brief


class HookExceptions:
    """A hook counts as provoked if it was handed non-finite values, and does not raise the same without them."""

    def __init__(self, fit: Fit, guard: GuardParts, inquiry: Inquiry) -> None:
        self._fit = fit
        self._guard = guard
        self._inquiry = inquiry
        self._said: set[str] = set()

    def survives_in_step(self, name: str, hook: partial[Any], error: Exception, is_faulted: bool) -> bool:
        """The step's own check follows, and decides what becomes of it."""
        if not self._may_survive or not (is_faulted or not self._fit.checker.accumulated_is_finite()):
            return False
        record = self._guard.steps.current
        if name == "on_before_backward":  # putting buffers back would invalidate the graph that waits for its backward
            record = StepRecord(record.position)
        if not self._is_provoked(hook, error, record):
            self._guard.steps.current.error = error  # so that it is not examined again on its way out of the step
            return False
        if name not in self._said:
            self._said.add(name)
            self._fit.reporter.say(text.printable(f"NaNGuard: {_survived(name, error)}"))
        return True

    def survives_between_steps(self, name: str, hook: partial[Any], error: Exception) -> bool:
        """On one rank alone: the others may be waiting in a collective that the hook has not reached."""
        aftermath = self._guard.aftermath
        if not self._may_survive or self._fit.world.size > 1:
            return False
        if aftermath.shows_raised_step:  # what the hook looks for was never made
            return self.say_survived(name, error)
        if not aftermath.is_shown and not any(map(self._is_bad_batch, hook.args)):
            return False
        with aftermath.hidden():
            is_provoked = self._is_provoked(hook, error, StepRecord(self._fit.loop.position()))
        return is_provoked and self.say_survived(name, error)

    def say_survived(self, name: str, error: Exception) -> Literal[True]:
        """A hook between steps may have had other work, which is now undone."""
        self._fit.errors.warn(name, _survived(name, error))
        return True

    @property
    def _may_survive(self) -> bool:
        return not self._guard.is_passive and self._fit.progress.state is RunStatus.RUNNING

    def _is_bad_batch(self, argument: Any) -> bool:
        """One that has the fields of the last good batch, and a non-finite value where that had none."""
        if self._fit.model.topology.is_framework_object(argument):
            return False
        reference = self._guard.steps.reference
        numbers = batches.numbers_in(argument)
        if reference and batches.numbers_in(reference.batch).keys().isdisjoint(numbers):
            return False
        return bool(newly_non_finite(numbers, reference))

    def _is_provoked(self, hook: partial[Any], error: Exception, record: StepRecord) -> bool:
        fault = Fault.at(record.position, Symptom.EXCEPTION, Phase.FORWARD)
        with self._fit.errors.suppress_and_warn("examining an exception"), self._inquiry.in_mid_step(fault) as context:
            return not self._guard.diagnoser.raises_anyway(context, record, hook, error)
        return False


def _survived(name: str, error: Exception) -> str:
    return f"{name} raised {brief(error)} on a bad batch. Training goes on."
