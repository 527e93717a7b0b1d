"""The state machine of a fit. The training loop reports its events here, and nothing else moves it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_nanguard.core import batches
from lightning_nanguard.core.health import Health, Observation, Spike, SyncedFlags, Update
from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.core.state.history import Moment
from lightning_nanguard.core.steps import StepPosition
from lightning_nanguard.detection.probes import WriteLog
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.inquiry import Sighting
from lightning_nanguard.engine.optimizer_hooks import OptimizerHooks
from lightning_nanguard.engine.protection import Protection
from lightning_nanguard.engine.regression_handler import RegressionHandler
from lightning_nanguard.engine.regression_watch import RegressionWatch
from lightning_nanguard.engine.retraining import Retrained, Retraining, as_at_the_time
from lightning_nanguard.engine.running_step import RunningStep
from lightning_nanguard.engine.states import Event, State, StateMachine
from lightning_nanguard.engine.update_prefix import PrefixWatch
from lightning_nanguard.utils.signals import plain_interrupt, signals_held


class Engine:
    """Runs the checks of a fit, and the recovery after one that fails. All ranks must report the same events.

    Args:
        protection: None if the trainer has monitors and no guard.

    Attributes:
        step: The one that is running.
    """

    def __init__(self, fit: Fit, protection: Protection | None) -> None:
        self.step: RunningStep | None = None
        self.protection = protection
        self._fit = fit
        self._machine = StateMachine()
        self._prefixes = PrefixWatch(fit.tracker) if protection and not protection.parts.is_passive else None
        self._regressions = None
        if protection:
            handler = RegressionHandler(fit, protection.parts, protection.restorer, protection.handler)
            self._regressions = RegressionWatch(fit, protection.parts, handler)
        self._model: ModelIndex | None = None  # the one that the monitors know. None until the first batch.
        self._hooks: OptimizerHooks | None = None  # for that model. None if the strategy owns the update.
        self._latest: StepPosition | None = None
        self._moment = Moment.BOUNDARY  # of the code that is running, between steps
        self._after_validation = False  # it has run since the last check
        self._sighting: Sighting | None = None
        self._retrained: Retrained | None = None
        self._ranks_have_findings = False

    @property
    def state(self) -> State:
        return self._machine.state

    @property
    def has_begun(self) -> bool:
        return self._model is not None

    def begin_batch(self) -> None:
        """Before the user's hooks at the start of a batch."""
        protection = self.protection
        if not self.has_begun:
            self._fit.loop.reshard()
            self._observe()
            self.flush()
            if protection:
                protection.start()
        elif protection and protection.wants_snapshot_between_steps:
            self.flush()
            protection.take_postponed_snapshot()
        elif self._after_validation:
            self.flush()
        elif self._moment is Moment.BOUNDARY:
            self._observe()
            if protection:
                protection.probe(None)
        self._moment = Moment.BATCH_HOOKS

    def begin_step(self, position: StepPosition) -> None:
        """After those hooks."""
        self._observe(position.step, thorough=self.protection is not None and self.protection.plan_step())
        self._machine.move(Event.BEGIN_STEP)
        self._latest = position
        self._fit.observer.step = position.step
        if self.protection:
            self.protection.begin_step(position)
        self.step = RunningStep(position, self._fit, self._machine, self, self.protection, self._hooks)

    def end_step(self) -> Retrained | None:
        """Before the user's hooks at the end of a batch. Gives what they are to see, if it was trained on again."""
        if self.step is None:
            return None
        self._close_step()
        is_logging_step = self._add_to_curves()
        was_taken_back = self._recover()
        self._share_findings()
        if self._regressions and not was_taken_back:
            self._regressions.after_step()
        if self.protection:
            self._write_checkpoints(self.protection)
            if is_logging_step:
                self.protection.parts.ledger.on_logging_step()
            if was_taken_back:
                self.protection.parts.aftermath.show()
        self._fit.progress.beat(self._fit.observer.step + 1)
        self._fit.reporter.send_queued()
        retrained = self._retrained
        self._retrained = None
        return retrained

    def end_hooks(self) -> None:
        """The user's hooks at the end of a batch or an epoch have run."""
        if self.protection:
            self.protection.parts.aftermath.hide()

    def flush(self) -> None:
        """Check everything, and recover if need be, before something relies on the state. A collective."""
        if not self.has_begun or self.state is not State.IDLE:
            return
        self._machine.move(Event.FLUSH)
        if self.protection:
            self.protection.leave_validation()
        if self._after_validation:
            self._fit.loop.reshard()
        self._observe()
        self.check(None)
        self._after_validation = False
        self._recover()
        self._share_findings()
        if self.protection:
            self.protection.evaluator.faults.stop_if_due()

    def begin_validation(self) -> None:
        if not self.has_begun or self.state is not State.IDLE:
            return
        self.flush()
        if self.protection:  # a save does not wait for the end of a long validation
            self._write_checkpoints(self.protection)
        self._moment = Moment.BOUNDARY
        self._machine.move(Event.BEGIN_EVAL)
        if self.protection:
            self.protection.begin_validation()

    def end_validation(self) -> None:
        """The check waits until the module and the other callbacks have put back what they swapped or cast."""
        if self.state is State.EVALUATING:
            self._machine.move(Event.END_EVAL)
            self._after_validation = True

    def end_epoch(self) -> None:
        """Before the user's hooks."""
        if not self.has_begun:
            return
        if self.step:  # it drew from `dataloader_iter` itself, and found it at its end
            self._close_step()
            self._recover()
        self.flush()
        self._moment = Moment.BOUNDARY
        self._fit.observer.on_epoch_end()
        self._fit.reporter.send_queued()
        if self.protection:
            self.protection.parts.saves.write_deferred()
            self.protection.parts.aftermath.show_if_epoch_is_empty()

    def end_fit(self) -> None:
        self.flush()
        protection = self.protection
        if protection and self._latest:
            if fault := protection.parts.detector.at_end_of_fit(
                protection.covering(Health(), WriteLog(), self._latest)
            ):
                self.fail(Sighting(fault))
                self._recover()
            protection.parts.saves.write_deferred()
            protection.handler.stop_if_nothing_was_learned()
        if self._regressions:
            self._regressions.at_end_of_fit()
        self._fit.progress.finish()

    def interrupt(self) -> None:
        """An exception ends the fit, perhaps on this rank alone."""
        self._stop()
        if self.protection and self.has_begun:
            self.protection.interrupt(self._sighting)

    def close(self, alone: bool) -> None:
        """`alone` says that the other ranks may be gone."""
        fit = self._fit
        self._stop()
        fit.observer.close()
        if self.protection:
            self.protection.close()
        fit.findings.share(fit.observer.step, alone)
        if self.protection:
            self.protection.parts.ledger.log_counts()
        fit.progress.close(self._latest.step + 1 if self._latest else fit.observer.step)
        fit.reporter.flush()

    def survives(self, name: str, hook: partial[Any], error: Exception) -> bool:
        """Whether the running step may go on after one of its hooks has raised."""
        if self.step is None or self.protection is None:
            return False
        return self.protection.hook_exceptions.survives_in_step(name, hook, error, self._machine.is_faulted)

    def save_checkpoint(self, write: Callable[[], None]) -> None:
        """Call `write` now or, if the state is bad and cannot be mended at this point, after the recovery."""
        protection = self.protection
        if protection is None or not self.has_begun or self.state is State.RECOVERING:
            write()
        elif self.state is State.STOPPED:
            protection.save_unless_damaged(write)
        elif self.state is State.IDLE:
            with protection.parts.aftermath.hidden():
                self.flush()
                write()
        elif protection.parts.is_passive or self._fit.loop.capabilities.is_sharded:
            write()
        elif self._machine.is_faulted or protection.restorer.is_damaged():
            protection.parts.saves.defer(write)
        else:
            write()

    def check(self, update: Update | None) -> Health:
        """One host read, and one collective."""
        fit = self._fit
        protection = self.protection
        if fit.findings.has_unshared:
            fit.checker.raise_flag(SyncedFlags.NEW_FINDINGS)
        is_full = self.step is None
        if protection:
            protection.before_check()
            is_full |= protection.wants_full_check or fit.observer.stage_is_pending
        health, writes = fit.checker.check(update, is_full, self._after_validation)
        self._ranks_have_findings |= SyncedFlags.NEW_FINDINGS in health.flags
        fit.observer.on_health(health)
        if protection:
            protection.note_flags(health.flags)
        if protection and not self._machine.is_faulted and protection.parts.detector.has_work(health):
            check = protection.covering(health, writes, self._latest or fit.loop.position())
            check = replace(check, after_validation=self._after_validation, before_training=self._latest is None)
            if sighting := protection.find_fault(check):
                self.fail(sighting)
        return health

    def observe(self, observation: Observation) -> tuple[Observation, Spike | None]:
        """The first check of an update. Gives it back with its place in the trend, and a spike that rejects it."""
        observation, spike = self._fit.observer.on_check(observation)
        if self._regressions and not spike:
            spike = self._regressions.on_check(observation)
        return observation, spike

    def fail(self, sighting: Sighting) -> None:
        self._sighting = sighting
        self._machine.move(Event.FAULT)

    def _observe(self, next_step: int | None = None, thorough: bool = False) -> None:
        fit = self._fit
        if next_step is None:
            next_step = fit.loop.position().step
        fit.tracker.observe(self._moment, next_step, thorough)
        if fit.model is self._model:
            return
        previous = self._model if self._latest else None
        self._model = fit.model
        self._hooks = OptimizerHooks(fit.model, self._prefixes) if fit.loop.capabilities.sees_gradients else None
        fit.scanner.allowlist.learn(fit.model)
        fit.observer.on_new_model(fit.model, previous, next_step)
        if self.protection:
            self.protection.parts.remedies.attach(fit.model)
            fit.tracker.resync()

    def _close_step(self) -> None:
        assert self.step is not None
        self.step.remove_hooks()
        self._fit.tracker.observe(Moment.STEP, self._fit.observer.step + 1)
        self.step.finish()
        if self._sighting and self.step.let_bad_update_through:
            self._sighting = replace(self._sighting, fault=replace(self._sighting.fault, needs_rollback=True))
        self.step = None
        self._fit.checker.forget_step_start()
        self._machine.move(Event.END_STEP)
        if self.protection and self._sighting:
            self.protection.end_faulted_step()
        elif self.protection:
            self.protection.end_healthy_step()

    def _recover(self) -> bool:
        """Handle the fault that a check has found, if any. Says whether the latest batch stays taken back."""
        may_retry = True
        while self._sighting and self.protection:
            sighting = self._sighting
            self._sighting = None
            with signals_held(plain_interrupt()) as signals:
                self._machine.move(Event.RECOVER)
                again = self.protection.handler.handle(sighting, may_retry, signals)
                self._machine.move(Event.RESUME)
            if not again:
                return True
            may_retry = False
            self._train_again(again, self.protection)
        return False

    def _train_again(self, retraining: Retraining, protection: Protection) -> None:
        loop = self._fit.loop
        with as_at_the_time(retraining, self._fit, protection.parts.history):
            for record in retraining.steps:
                assert record.rng is not None and record.args is not None
                record.rng.restore(loop.device)
                self.begin_step(record.position)
                args = batches.clone(record.args)
                outputs = loop.train_again(args, record.position, update=record is retraining.steps[-1])
                self._retrained = Retrained(outputs, args[0])
                self._close_step()
                if self._sighting:
                    break
        self._latest = retraining.failed[-1].position
        self._fit.observer.step = self._latest.step

    def _add_to_curves(self) -> bool:
        latest = self._fit.observer.latest
        return latest is not None and self._fit.curves.add(latest.health, latest.is_high)

    def _share_findings(self) -> None:
        if self._ranks_have_findings or (self._fit.world.size == 1 and self._fit.findings.has_unshared):
            self._ranks_have_findings = False
            self._fit.findings.share(self._fit.observer.step)

    def _write_checkpoints(self, protection: Protection) -> None:
        saves = protection.parts.saves
        if saves.has_deferred:
            self.flush()
            saves.write_deferred()
        if saves.is_due and not protection.parts.steps.length:
            saves.restart_clock()
            self.flush()
            if not saves.serve_request() and self._fit.trend.onset is None:
                saves.write_last_good()

    def _stop(self) -> None:
        self._machine.move(Event.STOP)
        if self.step:
            self.step.remove_hooks()
            self.step = None
