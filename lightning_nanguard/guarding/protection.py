"""The guard during a fit: keep, check, agree. A fault goes on to `Response`."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch

from lightning_nanguard.carry import Carry
from lightning_nanguard.checks.history import Recorder
from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.guarding.account import Account
from lightning_nanguard.guarding.judge import Judge
from lightning_nanguard.guarding.response import Response
from lightning_nanguard.guarding.results import Results
from lightning_nanguard.guarding.saving import Saving
from lightning_nanguard.guarding.survival import Survival
from lightning_nanguard.guarding.window import Window
from lightning_nanguard.layout import Layout, parameters_of
from lightning_nanguard.recovery.healer import Healer
from lightning_nanguard.recovery.ladder import Ladder
from lightning_nanguard.recovery.snapshots import Snapshots, is_small
from lightning_nanguard.steps import Fault, Reading, Step
from lightning_nanguard.watching.listener import Listener

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from lightning_nanguard.callbacks.guard import NaNGuard
    from lightning_nanguard.watching.watch import Watch


class Protection(Listener):
    def __init__(self, watch: Watch, guard: NaNGuard) -> None:
        super().__init__(watch, guard._findings, guard._memory)
        watch.guard, trainer, output = self, watch.trainer, watch.output
        watch.gate.baseline.allowed.update(self.memory.get("allowed", {}))
        self.passive = guard.on_nan == "report" or watch.ranks.loss_only
        self.window, self.recorder = Window(), Recorder()
        self.snapshots = Snapshots(guard.snapshot_depth, watch.ranks, output.folder, output.failures, output.say)
        self.ladder = Ladder(guard.max_lost_share, guard.snapshot_every_n_steps, watch.first_step, _length(trainer))
        self.healer = Healer("none" if self.passive else guard.heal, self.memory.get("remedies", []))
        self.account = Account(self, guard, self.healer)
        self.applied = False  # an update of this batch was

        self._judge, self._results = Judge(watch, self.window, self.passive), Results(watch, self.window)
        self._response = Response(self, guard)
        self._survival = Survival(watch, self.window, self._response.give_up, self.passive)
        self.run_step = self._survival.run
        self._fault: Fault | None = None  # found in this batch, and answered at its end
        self._read = self._clean = self._snapshot_due = self._stage_due = False
        self._next_snapshot, self._interval, self._small = 0, guard.snapshot_every_n_steps, False
        self._update, self._validation = ExitStack(), ExitStack()

        self._saving = Saving(watch, guard.save_every_n_minutes, self.passive)
        self._versions: list[int] = []  # of the weights when a manual step began
        if torch.is_anomaly_enabled():
            output.say(
                "NaNGuard: anomaly detection is on. It slows every step, and raises in backward before the guard has "
                "seen the gradients. Remove detect_anomaly=True: the guard finds the op by replay."
            )
        if watch.ranks.loss_only:
            output.say(
                f"NaNGuard: {type(trainer.strategy).__name__} owns the gradients and the update. A non-finite loss is "
                "reported, and stops the run if it persists. Nothing else is checked, diagnosed or rolled back."
            )

    def new_layout(self, old: Layout | None) -> None:
        self.window.carry = Carry(self.watch.layout)
        self.healer.attach(self.watch.layout)
        if not self.watch.ranks.sharded:
            self._small = is_small(self.watch.layout)

    def started(self) -> None:
        """This snapshot serves until a step has shown that the state works, and lazy modules have their weights."""
        self._stage_due = True
        if self.watch.ranks.sharded:  # shards differ in size, and all ranks must take the same snapshots
            self._small = all(self.watch.ranks.gather(is_small(self.watch.layout)))
        if not self.passive:
            self.snapshots.take(self.watch.layout, self.window.carry, Step(self.watch.first_step, 0, 0, 0), 0, None)

    def step_start(self, step: Step) -> None:
        watch = self.watch
        if self.healer.adopted:
            self.healer.before_step(watch.layout)
        self._read = self.applied = False
        self.window.add(watch.layout, step, watch.fields)
        if self.window.length == 1:
            waited = self.ladder.progress >= self._next_snapshot
            self._snapshot_due = self._stage_due or not self.snapshots.kept or (waited and not watch.trend.episode)
        watch.gate.thorough |= self._snapshot_due
        if time.monotonic() >= self._saving.next:
            watch.gate.flags.save_due = True
        if watch.layout.moves_unseen and not (watch.ranks.sharded or watch.ranks.loss_only):
            watch.gate.step_began()
            self._versions = compat.versions(watch.layout.optimized.values())

    def judge(self, reading: Reading) -> None:
        self._read, self._clean = True, False
        self._saving.due |= reading.flags.save_due
        self._stage_due |= reading.flags.new_stage
        if self._fault is None:
            self._fault = self._judge.fault_in(reading)
            self._clean = self._fault is None and not self._judge.poisoned
        if self._fault is not None:
            self._veto(reading)

    def reject(self, reading: Reading, why: str, roll_back: bool) -> None:
        """Treat a finite update as a fault."""
        self._fault = self._judge.spike(reading, why, roll_back)
        self._veto(reading)

    def checked(self, reading: Reading) -> None:
        watch = self.watch
        assert reading.optimizer is not None
        index = watch.layout.index_of(reading.optimizer) or 0
        self.recorder.note_rates(watch.now.index, index, reading.rates)
        if watch.high and watch.trend.episode:
            self.recorder.note_layers(watch.layout, index, watch.trend.episode.onset)
        # The weights have just given a finite step and are not yet updated: the moment to keep them.
        due = (self._snapshot_due or self._stage_due) and self._clean and self._fault is None and not self.applied
        if due and self._snapshot(self.window.steps[0]) and not reading.overflow:
            self.recorder.note_layers(watch.layout, index, None)
        self.applied |= not (reading.vetoed or reading.overflow)

    def before_update(self, reading: Reading) -> None:
        if self.healer.adopted and reading.optimizer is not None:
            self.healer.around_update(self.watch.layout, reading.optimizer, self._update)

    def after_update(self, reading: Reading) -> None:
        if self.healer.adopted:
            self._update.close()

    def step_end(self, step: Step) -> None:
        watch = self.watch
        self.window.step_ended(step)
        manual = watch.layout.manual
        unread = bool(watch.gate.losses) and (watch.ranks.loss_only or (manual and self._read))
        if self._fault is None and (unread or (manual and step.error and self._survival.everywhere)):
            watch.read(None)
        elif manual and not self._read and self._updated_by_hand():
            watch.read(None)
            self.applied = self._clean
            if self._clean and (self._snapshot_due or self._stage_due) and not self.passive:
                self._snapshot(Step(step.index + 1, step.epoch, step.batch_idx + 1, step.global_step))
        if self._fault is None:
            self._close_window()
        else:
            self._fault.broken |= watch.taps.veto_missed
            self.answer()
            if not self.passive:
                self._results.undo_what_hooks_add()
        if self._saving.deferred:
            self._saving.catch_up()
        if self._saving.due and not self.window.steps:
            self._saving.restart()
            watch.settle()
            if watch.trend.onset is None:
                self._response.save()

    def answer(self) -> None:
        """Respond to the fault that the last read found, if any."""
        retried = False
        while self._fault is not None:
            fault, self._fault = self._fault, None
            retried = self._response.respond(fault, may_retry=not retried)
        if retried:
            self._close_window()

    def validation_start(self) -> None:
        self._results.remember()
        self.healer.around_validation(self.watch.layout, self._validation)

    def validation_end(self) -> None:
        if not self.passive:
            self._results.hide_damage()

    def before_settling(self) -> None:
        self._validation.close()

    def epoch_end(self) -> None:
        self._saving.catch_up()

    def train_end(self) -> None:
        self._fault = self._judge.unfinished_streak()
        self.answer()
        self.account.state = "finished"

    def interrupted(self) -> None:
        """Other callbacks may save a checkpoint now, so it must not be of a poisoned state."""
        if self.account.state == "running":
            self.account.state = "interrupted"
            if not self.passive:
                with self.watch.output.failures.contained("restoring the state after an exception"):
                    self._response.clean_up_alone()

    def logging(self) -> None:
        self.account.log_now_and_then()

    def rolled_back(self) -> None:
        self._judge.overflows.clear()
        self._plan_snapshot()

    def remember(self) -> None:
        self.memory["allowed"] = dict(self.watch.gate.baseline.allowed)
        self.memory["remedies"] = self.healer.state()

    def finish(self) -> None:
        self._saving.remove()
        self._results.remove()
        self.healer.detach()
        self.snapshots.clear()

    def _updated_by_hand(self) -> bool:
        layout, ranks = self.watch.layout, self.watch.ranks
        moved = not layout.optimized or self._versions != compat.versions(layout.optimized.values())
        return moved and not (ranks.sharded or ranks.loss_only)

    def _snapshot(self, first: Step) -> bool:
        """Keep the state from before `first`, unless the run may be diverging."""
        watch = self.watch
        if self._stage_due:
            self.snapshots.clear()
        elif self.snapshots.kept and (watch.high or watch.trend.onset is not None):
            return False
        self._snapshot_due = self._stage_due = False
        self._plan_snapshot()
        kept = self.snapshots.kept
        pin = kept[0].step if kept and self.ladder.in_trouble else watch.trend.drift_since
        self.snapshots.take(watch.layout, self.window.carry, first, self.ladder.progress, pin)
        return True

    def _plan_snapshot(self) -> None:
        self._next_snapshot = self.ladder.progress + (self.ladder.gap if self._small else self._interval)

    def _close_window(self) -> None:
        if self._read:
            if self.applied:
                self.ladder.advance(self.window.length)
            self.window.close(healthy=self.applied)

    def _veto(self, reading: Reading) -> None:
        if reading.optimizer is None:
            return
        if self.passive:
            if not (self.window.weights or self.watch.ranks.sharded):  # the replay comes after the update
                with self.watch.output.failures.contained("copying the weights for a diagnosis"):
                    named = self.watch.layout.parameters
                    self.window.weights = {name: weight.detach().to("cpu", copy=True) for name, weight in named.items()}
            return
        reading.vetoed = True
        for parameter in parameters_of(reading.optimizer):  # clipping and the user's hooks still come
            if parameter.grad is not None:
                parameter.grad.detach().zero_()


def _length(trainer: Trainer) -> int:
    """The batches that the run is planned to have; 0 if that is not known."""
    epochs = trainer.max_epochs or 0
    by_epochs = trainer.num_training_batches * epochs if epochs > 0 else math.inf
    by_steps = trainer.max_steps * trainer.accumulate_grad_batches if trainer.max_steps > 0 else math.inf
    return int(length) if (length := min(by_epochs, by_steps)) < math.inf else 0
