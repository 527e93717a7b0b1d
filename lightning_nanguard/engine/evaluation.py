"""Watches the steps of validation, test and prediction, and runs a bad one again without its guilty samples."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from lightning_nanguard.core import batches
from lightning_nanguard.core.blame import Dropping
from lightning_nanguard.core.enums import Action, Provocation, Split
from lightning_nanguard.core.evaluation import EvaluationStep, Result, edited_in_place
from lightning_nanguard.core.loop import EvaluationLoop
from lightning_nanguard.core.outcome import LeftAlone
from lightning_nanguard.core.state.history import Moment
from lightning_nanguard.core.state.places import MODEL, Change, Found, Role
from lightning_nanguard.core.state.saved import SavedState, can_copy_cheaply
from lightning_nanguard.core.state.tracker import SMALL, StateTracker
from lightning_nanguard.core.state.undo import slots_to_undo
from lightning_nanguard.core.steps import Raised, StepRecord
from lightning_nanguard.core.topology import Topology
from lightning_nanguard.detection.allowlist import matches
from lightning_nanguard.engine.evaluation_faults import EvaluationFaults, Examined, SuspectStep
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.spoiled_metrics import SpoiledMetrics
from lightning_nanguard.engine.step_buffer import StepBuffer
from lightning_nanguard.engine.step_exceptions import NEVER_PROVOKED
from lightning_nanguard.utils import tensors, torch_compat
from lightning_nanguard.utils.errors import brief
from lightning_nanguard.utils.rng import RNGState

_MAX_SUSPECTS = 8
_SMALL_ITEM = 256  # elements. A larger tensor in a container is a collected output, and no sum.


@dataclass(frozen=True)
class Evaluated:
    """What the hooks at the end of a batch are to get.

    Attributes:
        batch: None if it is the one that they would get anyway.
        is_omitted: The user's own are not to be called.
    """

    output: Any
    batch: Any = None
    is_omitted: bool = False


@dataclass
class _Pass:
    """One run through the loaders.

    Attributes:
        record: Of the latest step, unless it has been examined.
        reference: The last healthy step of that step's loader.
        suspects: Steps that have left a non-finite value in an attribute, from which a monitored value may yet come.
        hook_error: That of a hook at the end, which the bad batches have provoked.
        fatal: The class of an exception that the model raises whatever the data.
    """

    loop: EvaluationLoop
    step: EvaluationStep
    topology: Callable[[], Topology]
    record: StepRecord | None = None
    reference: StepRecord | None = None
    batches: int = 0
    omitted: int = 0
    suspects: deque[tuple[StepRecord, list[Result]]] = field(default_factory=lambda: deque(maxlen=_MAX_SUSPECTS))
    fatal: type | None = None
    first: StepRecord | None = None
    hook_error: Exception | None = None
    metrics: SpoiledMetrics = field(default_factory=SpoiledMetrics)

    @cached_property
    def tracker(self) -> StateTracker:
        """Its own, from the first step on, so that the fit's sees an evaluation as one change."""
        return StateTracker(self.topology)

    def suspect(self, record: StepRecord) -> SuspectStep:
        return SuspectStep(record, self.tracker, self.reference)


class Evaluator:
    """Ranks may have different numbers of batches, so each works alone until `end`."""

    def __init__(self, fit: Fit, faults: EvaluationFaults) -> None:
        self.faults = faults
        self._fit = fit
        # By loader, since a healthy batch of one need not fit another.
        self._steps: dict[Hashable, StepBuffer] = defaultdict(lambda: StepBuffer(lambda: True))
        self._collectives: dict[Hashable, int] = {}  # the fewest that a healthy step has issued
        self._feeding: set[str] = set()  # attributes from which a monitored value is computed
        self._harmless: set[str] = set()  # those that are known to be non-finite without spoiling one
        self._pass: _Pass | None = None

    @property
    def is_running(self) -> bool:
        return self._pass is not None

    def begin(self, loop: EvaluationLoop) -> None:
        patterns = self._fit.scanner.allowlist.patterns
        step = EvaluationStep(loop.split, loop.monitored, self._feeding, lambda name: matches(name, patterns))
        self._pass = _Pass(loop, step, self._fit.loop.topology)
        self.faults.begin(loop)

    def run_step(self, step: Callable[[], Any], args: tuple[Any, ...], batch_idx: int, loader: Hashable) -> Evaluated:
        current = self._pass
        assert current is not None
        steps = self._steps[current.loop.split, loader]
        record = self._keep(current, steps, args, batch_idx)
        issued = self._collectives_issued()
        try:
            output = step()
        except Exception as error:
            steps.end_step()
            steps.close(applied=False)
            expected = self._collectives.get(loader, 0 if self._fit.world.size == 1 else math.inf)
            is_in_step = self._collectives_issued() - issued >= expected
            return self._after_exception(current, record, error, is_in_step)
        issued = self._collectives_issued() - issued
        self._collectives[loader] = min(issued, self._collectives.get(loader, issued))
        steps.end_step()
        failures = self._failures(current, record, output)
        steps.close(applied=not failures and not (current.suspects and current.suspects[-1][0] is record))
        return self._mend(current, record, failures, Evaluated(output))

    def check_hooks(self) -> None:
        """The user's hooks at the end of the batch have run, and may have logged or updated metrics."""
        current = self._pass
        record = current.record if current else None
        if current and record and record.evaluation:
            record.evaluation = replace(record.evaluation, afterwards=current.loop.call_batch_hooks)
            self._mend(current, record, self._failures(current, record, None), Evaluated(None))

    def survives_end_hook(self, hook: partial[Any], error: Exception) -> bool:
        """One that computes results from what the steps have collected. Other ranks may be waiting in it."""
        current = self._pass
        if current is None or not (current.first and current.first.state):
            return False
        if self._fit.world.size > 1 or not self.faults.survives_exceptions or isinstance(error, NEVER_PROVOKED):
            return False
        if current.suspects and not self.faults.raises_anyway(SuspectStep(current.first, current.tracker), hook, error):
            current.hook_error = error
        elif current.omitted < current.batches:
            if not self.faults.stop_dropping(error):
                return False
            current.hook_error = error
        before = current.first.state  # the hook has not come as far as clearing what was collected
        before.restore({change.place.slot for change in before.changes() if not change.is_new_attribute})
        return True

    def end(self, alone: bool = False) -> None:
        """The results have been computed, and no callback has acted on them yet. A collective, unless `alone`."""
        current = self._pass
        self._pass = None  # its tracker holds on to all that the module has collected
        if current is None:
            return
        is_read = current.loop.is_checked_afterwards and not alone  # nobody goes by a sanity check's results
        if is_read and current.hook_error:
            current.loop.fill_in_missing()
        bad = [name for name in current.loop.bad_results() if not current.step.is_allowed(name)] if is_read else []
        if (is_read or current.hook_error) and not self.faults.has_given_up:
            self._follow_up_suspects(current, bad)
        self.faults.end(bad, lacks_results=current.omitted > 0, alone=alone)
        for steps in self._steps.values():
            steps.previous = None

    def _follow_up_suspects(self, current: _Pass, bad_results: list[str]) -> None:
        names = {result.name for _, kept in current.suspects for result in kept}
        spoiled = brief(current.hook_error) if current.hook_error else next(iter(bad_results), None)
        if spoiled is None:
            self._harmless |= names
        elif not names:  # so it has not helped to drop what spoiled these
            self._harmless |= self._feeding
            self._feeding.clear()
        else:
            self._feeding |= names
            for record, kept in current.suspects:
                self.faults.examine_late(current.suspect(record), kept, spoiled)

    def _keep(self, current: _Pass, steps: StepBuffer, args: tuple[Any, ...], batch_idx: int) -> StepRecord:
        loop = self._fit.loop
        position = loop.position(batch_idx)
        if current.batches and current.loop.has_batch_hooks:
            current.tracker.observe(Moment.BATCH_HOOKS, position.step)
        current.batches += 1
        current.loop.logged.clear()
        record = current.record = StepRecord(
            position,
            _results_so_far(current.tracker),
            None if current.loop.split is Split.PREDICT else loop.save_logged(current.loop.split),
            delivery=loop.take_delivery(),
            evaluation=current.step,
        )
        current.first = current.first or record
        current.reference = steps.reference
        self.faults.note_delivery(record.delivery)
        steps.append(record)
        fields = {}
        with self._fit.errors.suppress_and_warn("looking into a batch"):
            fields = batches.tensors_in(args[0])
        steps.keep_batch(args, fields, RNGState.capture(loop.device, not steps.needs_all_generators))
        return record

    def _failures(self, current: _Pass, record: StepRecord, output: Any) -> list[Result]:
        assert record.state is not None
        changes = current.tracker.observe(Moment.STEP, record.position.step)
        if self.faults.has_given_up:
            return []
        failures = current.step.failures(output, current.loop.logged, changes + edited_in_place(record.state))
        if failures and failures[0].symptom is not None:
            return failures
        if current.metrics and (hidden := self._hidden_failures(current, record)):
            return hidden
        kept = [result for result in failures if result.name not in self._harmless and not _is_field(result, record)]
        if kept and current.loop.is_in_fit:
            current.suspects.append((record, kept))
        return []

    def _hidden_failures(self, current: _Pass, record: StepRecord) -> list[Result]:
        """The metric states that were spoiled already, if this step would have spoiled one too."""
        spoiled = current.metrics.results(current.tracker.inventory)
        is_bad = spoiled and self.faults.fails_again(current.suspect(current.metrics.as_if_sound(record)))
        return spoiled if is_bad else []

    def _mend(self, current: _Pass, record: StepRecord, failures: list[Result], evaluated: Evaluated) -> Evaluated:
        if not failures:
            return evaluated
        current.record = None
        examined = self.faults.examine(current.suspect(current.metrics.as_if_sound(record)), failures)
        if examined is None or examined.outcome.action is not Action.DROP:
            current.metrics.note(record, failures)
            return evaluated
        return self._without_culprits(current, record, examined)

    def _after_exception(self, current: _Pass, record: StepRecord, error: Exception, is_in_step: bool) -> Evaluated:
        """Raises it again unless this is a fit, and the other ranks do not wait for the rest of the step."""
        current.record = None
        if isinstance(error, NEVER_PROVOKED):
            raise error
        if type(error) is current.fatal:
            return self._omitted(current, record)
        record.raised = Raised.of(error)
        provocation = self.faults.provocation_of(current.suspect(record), error)
        if provocation is None:
            raise error
        record.raised = replace(record.raised, provocation=provocation)
        record.error = error
        examined = self.faults.examine(current.suspect(record), [])
        if not (is_in_step and self.faults.survives_exceptions):
            raise error
        if examined and examined.outcome.action is Action.DROP:
            return self._without_culprits(current, record, examined)
        if provocation is not Provocation.SAMPLE and (
            not examined or examined.outcome.left_alone is LeftAlone.MODEL_FAILS
        ):
            current.fatal = type(error)
        return self._omitted(current, record)

    def _without_culprits(self, current: _Pass, record: StepRecord, examined: Examined) -> Evaluated:
        assert record.args and record.rng and record.evaluation and examined.diagnosis.blame
        if examined.diagnosis.blame.dropping is Dropping.WHOLE_BATCH:
            return self._omitted(current, record)
        self._undo(current, record)
        device = self._fit.loop.device
        after = RNGState.capture(device)
        record.rng.restore(device)
        args = (examined.remainder, *record.args[1:])
        output = current.loop.run_again(args, with_hooks=record.evaluation.afterwards is not None)
        after.restore(device)
        current.tracker.resync()
        return Evaluated(output, examined.remainder)

    def _omitted(self, current: _Pass, record: StepRecord) -> Evaluated:
        self._undo(current, record)
        current.omitted += 1
        return Evaluated(None, is_omitted=True)

    def _undo(self, current: _Pass, record: StepRecord) -> None:
        assert record.state is not None
        changes = record.state.changes()
        record.state.restore(slots_to_undo(changes) | {change.place.slot for change in changes if _is_plain(change)})
        self._fit.loop.restore_logged(record.logged, current.loop.split)
        current.tracker.resync()

    def _collectives_issued(self) -> int:
        return (torch_compat.collectives_issued() or 0) if self._fit.world.size > 1 else 0


def _results_so_far(tracker: StateTracker) -> SavedState:
    """Metrics, and the tensors in which the user's own code may add up results."""
    copied = [found.value for found in tracker.other_tensors if _may_hold_results(found)]
    return SavedState.capture(tracker.inventory, copied, SMALL)


def _may_hold_results(found: Found[Tensor]) -> bool:
    place = found.place
    is_stock_buffer = place.role is Role.BUFFER and place.owner != MODEL
    if is_stock_buffer or place.role is Role.HELD_MODULE or not can_copy_cheaply(found.value):
        return False
    return place.role is Role.METRIC or found.value.numel() <= (SMALL if place.path == place.slot else _SMALL_ITEM)


def _is_field(result: Result, record: StepRecord) -> bool:
    """Such as targets with NaN for a missing label, which a module collects as they are."""
    fields = batches.tensors_in(record.batch).values()
    dense = [each for each in fields if tensors.is_dense(each) and each.numel() == result.value.numel()]
    return any(tensors.same_values(each.flatten().to(result.value), result.value.flatten()) for each in dense)


def _is_plain(change: Change) -> bool:
    """Such as a count of samples, which must not include those that are left out."""
    return change.place.role is Role.ATTRIBUTE and not change.is_new_attribute
