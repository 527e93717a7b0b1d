"""The guard during a fit: keep, check, agree. A fault goes on to `Response`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_nanguard import tensors
from lightning_nanguard.callbacks.listener import Listener
from lightning_nanguard.callbacks.response import Response
from lightning_nanguard.callbacks.survival import Survival
from lightning_nanguard.callbacks.window import Window
from lightning_nanguard.carry import Carry
from lightning_nanguard.checks import inspection
from lightning_nanguard.checks.overflows import Overflows, Streak
from lightning_nanguard.compat import lightning as compat
from lightning_nanguard.layout import Layout, parameters_of
from lightning_nanguard.patches import Patch
from lightning_nanguard.steps import Fault, Reading, Step

if TYPE_CHECKING:
    from lightning_nanguard.callbacks.guard import NaNGuard
    from lightning_nanguard.callbacks.watch import Watch

_SAVE_MINUTES = 30.0


class Protection(Listener):
    def __init__(self, watch: Watch, guard: NaNGuard) -> None:
        super().__init__(watch, guard._findings, guard._memory)
        watch.guard = self
        watch.gate.baseline.allowed.update(self.memory.get("allowed", {}))
        self.window = Window()
        self.passive = guard.on_nan == "report" or watch.ranks.loss_only
        self._response = Response(self, guard)
        self._survival = Survival(watch, self.window, self._response.give_up, self.passive)
        self.run_step = self._survival.run
        self._overflows = Overflows()
        self.fault: Fault | None = None  # found in this batch, and answered at its end
        self.applied = False  # an update of this batch was
        self._read = self._save_due = self._poisoned = self._clean = False
        self._snapshot_due, self._stage_due, self._snapshot_progress = True, False, 0
        self._update, self._validation, self._undo = ExitStack(), ExitStack(), ExitStack()
        self._late_undo: Patch | None = None
        self._results: dict[str, Tensor] = {}

        trainer = watch.trainer
        wanted = guard.save_every_n_minutes or (math.inf if trainer.checkpoint_callbacks else _SAVE_MINUTES)
        self._save_seconds = math.inf if self.passive else 60 * wanted
        self._next_save = time.monotonic() + self._save_seconds
        # A checkpoint of weights only calls no hook of a callback.
        self._undo.enter_context(Patch(trainer, "save_checkpoint", self._checked_first(trainer.save_checkpoint)))
        if watch.ranks.loss_only:
            watch.output.say(
                f"NaNGuard: {type(trainer.strategy).__name__} owns the gradients and the update. A non-finite loss is "
                "reported, and stops the run if it persists. Nothing else is checked, diagnosed or rolled back."
            )

    def new_layout(self, old: Layout | None) -> None:
        self.window.carry = Carry(self.watch.layout)
        self._response.healer.attach(self.watch.layout)

    def step_start(self, step: Step) -> None:
        watch, response = self.watch, self._response
        response.healer.before_step(watch.layout)
        self._read = self.applied = False
        self.window.add(watch.layout, step, watch.fields)
        if self.window.length == 1:
            waited = response.ladder.progress - self._snapshot_progress >= response.ladder.gap
            self._snapshot_due = self._stage_due or not response.snapshots.kept or (waited and not watch.trend.episode)
        watch.gate.thorough |= self._snapshot_due
        if watch.ranks.rank == 0 and time.monotonic() >= self._next_save:  # one clock decides for all ranks
            watch.gate.flags["save_due"] = True

    def judge(self, reading: Reading) -> None:
        self._read, self._clean = True, False
        self._save_due |= reading.save_due
        self._stage_due |= reading.new_stage
        if self.fault is None:
            self.fault = self._fault_in(reading)
            self._clean = self.fault is None and reading.state_ok
        if self.fault is not None and reading.optimizer is not None:
            self._veto(reading)

    def reject(self, reading: Reading, why: str, roll_back: bool) -> None:
        """Treat a finite update as a fault."""
        self.fault = inspection.at(self.watch.now, "spike", "forward")
        self.fault.evidence["spike"], self.fault.broken = why, roll_back
        self.fault.optimizer = self.watch.layout.index_of(reading.optimizer)
        self.fault.host, self.fault.witnesses = self.watch.ranks.host, [0]
        self._veto(reading)

    def checked(self, reading: Reading) -> None:
        watch, response = self.watch, self._response
        assert reading.optimizer is not None
        index = watch.layout.index_of(reading.optimizer) or 0
        response.recorder.note_rates(watch.now.index, index, reading.optimizer)
        if watch.high and watch.trend.episode:
            response.recorder.note_layers(watch.layout, index, watch.trend.episode.onset)
        # The weights have just given a finite step and are not yet updated, which makes this the moment to keep them.
        calm = not watch.high and watch.trend.onset is None
        fresh = reading.new_stage or self._stage_due or not response.snapshots.kept
        if self._clean and self.fault is None and not self.applied and (fresh or (self._snapshot_due and calm)):
            if self._stage_due:
                response.snapshots.clear()
            first = self.window.steps[0]
            progress = self._snapshot_progress = response.ladder.progress
            response.snapshots.take(
                watch.layout, self.window.carry, first.kept, first.index, progress, watch.trend.drift_since
            )
            self._snapshot_due = self._stage_due = False
            if not reading.overflow:
                response.recorder.note_layers(watch.layout, index, None)
        self.applied |= not (reading.vetoed or reading.overflow)

    def before_update(self, reading: Reading) -> None:
        assert reading.optimizer is not None
        self._response.healer.around_update(self.watch.layout, reading.optimizer, self._update)

    def after_update(self, reading: Reading) -> None:
        self._update.close()

    def step_end(self, step: Step) -> None:
        watch = self.watch
        self.window.step_ended(step)
        manual = not watch.layout.module.automatic_optimization
        unread = bool(watch.gate.losses) and (watch.ranks.loss_only or (manual and self._read))
        if self.fault is None and (unread or (manual and step.error and self._survival.everywhere)):
            self.judge(watch.read(None))
        if self.fault is not None:
            self.fault.broken |= watch.taps.veto_missed
            self._respond()
            self._undo_what_hooks_add()
        elif self._read:
            if self.applied:
                self._response.ladder.advance(self.window.length)
            self.window.close(healthy=self.applied)
        if self._save_due and not self.window.steps:
            self._save_due, self._next_save = False, time.monotonic() + self._save_seconds
            watch.settle()
            if watch.trend.onset is None:
                self._response.save()

    def settle(self) -> None:
        watch = self.watch
        self.judge(watch.read(None))
        watch.gate.updates = []
        if self.fault is not None:
            self._respond()

    def before_validation(self) -> None:
        self._results = dict(self.watch.trainer.callback_metrics)
        self._response.healer.around_validation(self.watch.layout, self._validation)

    def validation_ended(self) -> None:
        """Hide results that are NaN because validation damaged the model, which is about to be rolled back."""
        watch, results = self.watch, self.watch.trainer.callback_metrics
        if self.passive or watch.ranks.sharded or not tensors.non_finite(results):
            return
        if watch.gate.baseline.damaged(watch.layout, watch.layout.weights | watch.layout.buffers(), between_steps=True):
            compat.replace_bad_results(watch.trainer, lambda name: self._results.get(name, _worst(watch.trainer, name)))

    def after_validation(self) -> None:
        self._validation.close()

    def training_ended(self) -> None:
        if not self.passive and (streak := self._overflows.unfinished()):
            self.fault = inspection.agree(self.watch.ranks, self._collapse(streak))
            self._respond()
        self._response.state = "finished"

    def interrupted(self) -> None:
        """Other callbacks may save a checkpoint now, so it must not be of a poisoned state."""
        self.watch.taps.close()
        if self._response.state == "running":
            self._response.state = "interrupted"
            if not self.passive and hasattr(self.watch, "layout"):
                with self.watch.output.failures.contained("restoring the state after an exception"):
                    self._response.clean_up_alone()

    def log_counts(self) -> None:
        self._response.log_counts()

    def sum_up(self) -> None:
        self._response.sum_up()

    def rolled_back(self, step: int) -> None:
        self._overflows.clear()
        self._snapshot_progress = self._response.ladder.progress

    def remember(self) -> None:
        self.memory["allowed"] = dict(self.watch.gate.baseline.allowed)
        self.memory["remedies"] = self._response.healer.state()

    def finish(self) -> None:
        self._undo.close()
        if self._late_undo:
            self._late_undo.remove()
        self._response.healer.detach()
        self._response.snapshots.clear()

    def _fault_in(self, reading: Reading) -> Fault | None:
        watch, steps = self.watch, self.window.steps
        fault = None
        if inspection.is_suspect(reading):
            if self._poisoned and not reading.state_ok:  # nothing was restored, so all that follows is the same fault
                return None
            fault = inspection.inspect(watch.gate, reading, steps, watch.now, watch.validated)
            if fault is not None:
                self._add_context(fault)
            fault = inspection.agree(watch.ranks, fault)
            self._poisoned = self.passive and fault is not None
        else:
            self._poisoned = self._poisoned and not reading.state_ok
        if fault is None and reading.protected and steps:
            streak = self._overflows.observe(reading, steps[0])
            if streak and streak.collapsed and not streak.told:
                fault, streak.told = inspection.agree(watch.ranks, self._collapse(streak)), True
                if not self.passive:
                    self._overflows.clear()
        return fault

    def _collapse(self, streak: Streak) -> Fault:
        watch = self.watch
        fault = inspection.at(streak.first, "gradient", "backward")
        fault.names = inspection.bad_gradients(watch.gate, streak.reading)
        fault.optimizer, fault.scale = (
            watch.layout.index_of(streak.reading.optimizer),
            min(streak.reading.scale or 0.0, 1.0),
        )
        fault.skipped_before, fault.scale_before = (streak.length - 1) * max(self.window.length, 1), streak.scale
        fault.evidence["loss scale"] = (
            f"fell from {streak.scale:g} to {streak.reading.scale:g} in {streak.length} skipped updates"
        )
        self._add_context(fault)
        return fault

    def _add_context(self, fault: Fault) -> None:
        window = self.window
        step = next((step for step in window.steps if step.index == fault.step), None)
        if fault.phase in ("forward", "backward") and window.steps:
            usual = inspection.bad_fields(window.healthy)
            fault.inputs = [name for name in inspection.bad_fields(step or window.steps[-1]) if name not in usual]
            fault.carried = inspection.bad_carried(window.steps[0], window.carry)
        if fault.phase == "state" and window.previous is None and window.steps and not self._response.snapshots.kept:
            fault.evidence["at start"] = f"of this fit, at step {self.watch.first_step}"
            fault.step = self.watch.first_step
        if self.watch.taps.evaluation:
            fault.evidence["evaluation"] = f"{self.watch.taps.evaluation + 1} of the optimizer's closure"
            fault.broken = True
            if fault.phase in ("state", "validation"):
                fault.phase, fault.step = "optimizer", self.watch.now.index

    def _veto(self, reading: Reading) -> None:
        if self.passive or reading.optimizer is None:
            return
        reading.vetoed = True
        for parameter in parameters_of(reading.optimizer):  # clipping and the user's hooks still come
            if parameter.grad is not None:
                parameter.grad.detach().zero_()

    def _respond(self) -> None:
        while self.fault is not None:
            fault, self.fault = self.fault, None
            self._response.respond(fault)

    def _undo_what_hooks_add(self) -> None:
        """Callbacks and the module are still to be given this batch's outputs, and may log them or count them in."""
        if self.passive:
            return
        module, kept = self.watch.layout.module, self.window.carry.keep()
        if self._late_undo:  # a retry has failed too
            self._late_undo.remove()

        def then_undo(*args: Any, **kwargs: Any) -> None:
            patch.remove()
            module.on_train_batch_end(*args, **kwargs)
            kept.undo()

        patch = self._late_undo = Patch(module, "on_train_batch_end", then_undo)

    def _checked_first(self, save: Callable[..., None]) -> Callable[..., None]:
        def save_checkpoint(*args: Any, **kwargs: Any) -> None:
            trainer = self.watch.trainer
            if self.watch.validated or not (trainer.validating or trainer.sanity_checking):
                self.watch.settle()
            save(*args, **kwargs)

        return save_checkpoint


def _worst(trainer: Any, name: str) -> Tensor:
    """A finite result that improves on nothing."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs if config.monitor == name]
    watchers = [callback for callback in trainer.callbacks if getattr(callback, "monitor", None) == name]
    return torch.tensor(-1e30 if any(getattr(item, "mode", "") == "max" for item in schedulers + watchers) else 1e30)
