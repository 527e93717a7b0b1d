"""Takes work back: the steps since the last update or, where that is not enough, all since a snapshot."""

from __future__ import annotations

from collections.abc import Collection

from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Action, StopReason, Symptom
from lightning_nanguard.core.outcome import Outcome
from lightning_nanguard.core.state.places import Role
from lightning_nanguard.core.state.undo import slots_beside, slots_to_undo
from lightning_nanguard.engine.aftermath import Leftovers
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.recovery.policy import Decision
from lightning_nanguard.recovery.rollback import roll_back
from lightning_nanguard.recovery.snapshots import Snapshot
from lightning_nanguard.utils.signals import signals_held


class Restorer:
    """Whatever it has restored, it checks."""

    def __init__(self, fit: Fit, guard: GuardParts) -> None:
        self._fit = fit
        self._guard = guard

    def is_damaged(self) -> bool:
        """On any rank. A collective."""
        return self._fit.world.on_any_rank(self._fit.scanner.is_damaged())

    def undo_steps(self, corrupted_weights: Collection[str] = ()) -> Leftovers | None:
        """Gives what they had left in plain attributes and in metrics."""
        records = self._guard.steps.records
        self._fit.checker.discard_results()
        if not records or records[0].state is None:
            return None
        before = records[0].state
        with signals_held():
            changes = before.changes()
            slots = slots_to_undo(changes) | slots_beside(changes, corrupted_weights)
            undone = [change.place for change in changes if change.place.slot in slots]
            leftovers = Leftovers(
                state=before.as_it_is_now(),
                attributes={place.slot for place in undone if place.role is Role.ATTRIBUTE},
                metrics={place.slot for place in undone if place.role is Role.METRIC},
                step_raised=records[-1].raised is not None,
            )
            before.restore(slots)
            before.restore_scalers()
            self._fit.loop.restore_logged(records[0].logged)
            self._fit.tracker.resync()
        return leftovers

    def carry_out(self, decision: Decision, diagnosis: Diagnosis) -> Outcome:
        """After `undo_steps`. A collective. The outcome differs from the decision if no snapshot is usable."""
        fault = diagnosis.fault
        self._clear_gradients()
        is_unsound = fault.needs_rollback or (diagnosis.history.onset is not None and not fault.lies_in_data)
        is_unsound |= fault.symptom is Symptom.LEARNING_RATE
        if decision.action in (Action.SKIP, Action.DROP) or (decision.action is Action.STOP and not is_unsound):
            return Outcome(decision.action, decision.stop_reason)
        snapshot = self._roll_back(diagnosis.history.last_good_step(fault), decision.go_further, fault.names)
        if snapshot is not None:
            undone = self._guard.policy.rolled_back(snapshot.progress)
            self._guard.schedule.plan_next()
            self._guard.aftermath.note_undone(None, undone)
            return Outcome(decision.action, decision.stop_reason, undone=undone, restored_step=snapshot.step)
        if fault.needs_rollback or self.is_damaged():
            return Outcome(Action.STOP, StopReason.NO_GOOD_STATE, is_intact=False)
        return Outcome(Action.SKIP if decision.action is Action.ROLLBACK else Action.STOP, decision.stop_reason)

    def clean_up_alone(self) -> None:
        """After an exception that is not ours. A rollback would need the other ranks, which may be gone."""
        if self._fit.loop.capabilities.is_sharded or not self._fit.scanner.is_damaged():
            return
        self.undo_steps()
        if self._fit.world.size == 1 and self._fit.scanner.is_damaged():
            self._roll_back(self._fit.observer.step, go_further=False, damaged=())

    def _roll_back(self, before: int, go_further: bool, damaged: Collection[str]) -> Snapshot | None:
        fit = self._fit
        snapshots = self._guard.snapshots
        for snapshot, values in snapshots.candidates(before, go_further):
            assert snapshot.contents is not None
            roll_back(fit.tracker, snapshot.contents, values, snapshot.step, damaged)
            fit.tracker.resync()
            if not self.is_damaged():
                snapshots.forget_after(snapshot)
                fit.trend.rewind(snapshot.step)
                fit.progress.losses.rewind()
                self._guard.detector.forget_overflows()
                self._guard.steps.earlier.clear()
                return snapshot
        return None

    def _clear_gradients(self) -> None:
        """They become 0, since the user's hooks may count on a gradient where the step has made one."""
        model = self._fit.model
        for name, weight in model.weights.items():
            is_stale = name in model.parameters and name not in model.trainable
            if is_stale or self._fit.loop.capabilities.is_sharded:
                weight.grad = None
            elif weight.grad is not None:
                weight.grad.detach().zero_()
