"""One training step, from the moment its state is kept to the moment its hooks come off."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.core import batches
from lightning_nanguard.core.health import Health, Observation, Spike, SyncedFlags, Update, UpdateStatus
from lightning_nanguard.core.steps import StepPosition
from lightning_nanguard.engine import negative_rate
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.inquiry import Sighting
from lightning_nanguard.engine.optimizer_hooks import OptimizerHooks
from lightning_nanguard.engine.protection import Protection
from lightning_nanguard.engine.states import Event, StateMachine


class Checks(Protocol):
    """The engine, as a step sees it."""

    def check(self, update: Update | None) -> Health: ...

    def observe(self, observation: Observation) -> tuple[Observation, Spike | None]: ...

    def fail(self, sighting: Sighting) -> None: ...


class RunningStep:
    """Collects the step's losses, has each of its updates checked, and says which of them are skipped."""

    def __init__(
        self,
        position: StepPosition,
        fit: Fit,
        machine: StateMachine,
        checks: Checks,
        protection: Protection | None,
        hooks: OptimizerHooks | None,
    ) -> None:
        self._position = position
        self._fit = fit
        self._machine = machine
        self._checks = checks
        self._protection = protection
        self._hooks = hooks
        self._has_batch = False
        self._ran_backward = False
        self._returned_loss: Tensor | None = None
        self._updated: Optimizer | None = None  # one whose new weights have not been probed
        if hooks:
            hooks.install(self)

    @property
    def skips_updates(self) -> bool:
        return self._machine.is_faulted and self._protection is not None and not self._protection.parts.is_passive

    @property
    def let_bad_update_through(self) -> bool:
        """Whether an update that was rejected has run all the same, by a way that the hooks do not see."""
        return self._hooks is not None and any(each.health.loss is not None for each in self._hooks.unstopped)

    def forward(self, step: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        """Run `training_step`. L-BFGS does so once for each evaluation."""
        if not self._has_batch:
            self._has_batch = True
            fields = self._fields_of(args)
            self._fit.observer.on_batch(self._position, args[0] if args else None, fields)
            if self._protection:
                self._protection.keep_batch(args, fields)
        output = self._protection.run_step(step) if self._protection else step()
        loss = output.get("loss") if isinstance(output, Mapping) else output
        self._returned_loss = loss.detach() if isinstance(loss, Tensor) else None
        return output

    def before_backward(self, loss: Tensor) -> None:
        if self._hooks:
            self._hooks.before_backward(loss)
        else:
            self.record_loss(loss)

    def before_clipping(self, optimizer: Optimizer) -> None:
        main = self._fit.model.optimizers.outer(optimizer)
        if self._hooks and main:
            self._hooks.before_clipping(main)

    def record_loss(self, loss: Tensor) -> None:
        self._ran_backward = True
        self._fit.checker.add_loss(self._position.step, loss)

    def note_early_write(self) -> None:
        self._fit.checker.raise_flag(SyncedFlags.WEIGHTS_MOVED)

    def before_update(self, update: Update) -> Observation | None:
        if update.evaluation and update.optimizer.param_groups[0].get("line_search_fn"):
            self._fit.checker.discard_losses()  # a line search may well probe where the loss is infinite
            return None
        health = self._check(update)
        index = self._fit.model.optimizers.position(update.optimizer) or 0
        observation = Observation(health, update.optimizer, self._status(health), self._position.step, index)
        if not update.evaluation:
            observation, spike = self._checks.observe(observation)
            if sighting := self._finite_fault(observation, spike):
                self._checks.fail(sighting)
                observation = replace(observation, status=self._status(health))
        if self._protection:
            self._protection.after_check(observation, self._machine.is_faulted)
        return observation

    def begin_update(self, observation: Observation) -> None:
        self._machine.move(Event.BEGIN_UPDATE)
        self._fit.observer.on_update_start(observation)
        if self._protection:
            self._protection.begin_update(observation)

    def after_update(self, observation: Observation) -> None:
        if self._protection:
            self._protection.end_update()
            self._updated = observation.optimizer
        self._fit.observer.on_update_end()
        self._machine.move(Event.END_UPDATE)

    def survives_update(self, optimizer: Optimizer, error: Exception) -> bool:
        protection = self._protection
        return bool(protection and protection.update_exceptions.survives(optimizer, error, self._machine.is_faulted))

    def survives_optimizer_hook(self, optimizer: Any, error: Exception) -> bool:
        """The loop cannot go on unless the hook has run its closure."""
        main = self._fit.model.optimizers.outer(self._fit.model.topology.unwrap(optimizer))
        return main is not None and self._ran_backward and self.survives_update(main, error)

    def remove_hooks(self) -> None:
        if self._hooks:
            self._hooks.remove()
        self._fit.observer.on_step_end()

    def finish(self) -> None:
        """Check what no update's check has covered."""
        self._hand_over_results()
        protection = self._protection
        if protection is None:
            return
        protection.parts.steps.end_step()
        if not self._machine.is_faulted and protection.step_needs_own_check(self._ran_backward):
            protection.probe(None)
            self._check(None)
            if not self._machine.is_faulted:
                protection.note_own_check()

    def _finite_fault(self, observation: Observation, spike: Spike | None) -> Sighting | None:
        protection = self._protection
        if protection is None or self._machine.is_faulted:
            return None
        if spike:
            return protection.spike_as_fault(spike, observation)
        fault = negative_rate.fault_in(observation, self._position, self._fit, protection.parts)
        return Sighting(fault) if fault else None

    def _check(self, update: Update | None) -> Health:
        self._machine.move(Event.CHECK)
        self._hand_over_results()
        if self._fit.observer.stage_is_pending:
            self._fit.checker.raise_flag(SyncedFlags.NEW_STAGE)
        return self._checks.check(update)

    def _hand_over_results(self) -> None:
        """As late as can be: code that follows an update may clamp it, and a backward may yet bring the loss."""
        if self._updated is not None:
            self._fit.checker.probe_update(self._updated, self._position)
        if self._returned_loss is not None and not self._ran_backward:
            self._fit.checker.add_loss(self._position.step, self._returned_loss)
        self._updated = None
        self._returned_loss = None

    def _status(self, health: Health) -> UpdateStatus:
        if self.skips_updates:
            return UpdateStatus.REJECTED
        return UpdateStatus.SCALER_SKIPPED if health.scaler_skips else UpdateStatus.APPLIED

    def _fields_of(self, args: tuple[Any, ...]) -> dict[str, Tensor]:
        if args and not isinstance(args[0], Iterator):
            with self._fit.errors.suppress_and_warn("looking into a batch"):
                return batches.tensors_in(args[0])
        return {}
