"""The hooks of Lightning's fit loop, as the engine's events."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_nanguard.engine.retraining import Retrained
from lightning_nanguard.integration.dispatch import Handlers
from lightning_nanguard.integration.namespaces import is_users
from lightning_nanguard.integration.session import Session
from lightning_nanguard.integration.user_hooks import UserHooks

Proceed = Callable[..., Any]

_BETWEEN_STEPS = (
    "on_train_batch_start",
    "on_train_batch_end",
    "on_train_epoch_start",
    "on_train_epoch_end",
    "on_validation_start",
    "on_validation_epoch_start",
    "on_validation_epoch_end",
    "on_validation_end",
)
_INSIDE_A_STEP = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
_PROBED_VALIDATION_STEPS = 2  # the first of each validation


class TrainingHooks:
    """Each method stands in front of one of Lightning's calls. Callbacks are called first, then module and strategy."""

    def __init__(self, trainer: Any, session: Session) -> None:
        self._session = session
        self._engine = session.engine
        self._module = trainer.lightning_module
        self._user_hooks = UserHooks(trainer, session)
        self._ends_epoch = False  # the module has asked for that, from `on_train_batch_start`
        self._validation_steps = 0
        self._retrained: Retrained | None = None

    def handlers(self) -> Handlers:
        hooks = self._user_hooks
        overridden = [name for name in _INSIDE_A_STEP if is_users(getattr(self._module, name))]
        return Handlers(
            callbacks={name: partial(hooks.of_callbacks, name) for name in _BETWEEN_STEPS}
            | {
                "on_train_batch_start": self._begin_batch,
                "on_before_backward": self._before_backward,
                "on_after_backward": self._after_backward,
                "on_before_optimizer_step": self._before_clipping,
                "on_train_batch_end": self._end_step,
                "on_validation_start": self._begin_validation,
                "on_validation_end": self._end_validation,
                "on_train_epoch_end": self._end_epoch,
            },
            module={name: partial(hooks.of_module, name) for name in _BETWEEN_STEPS}
            | {name: partial(self._inside_step, name) for name in overridden}
            | ({"optimizer_step": self._optimizer_step} if is_users(self._module.optimizer_step) else {})
            | {
                "on_train_batch_start": self._ask_module_to_start,
                "on_train_batch_end": self._end_modules_batch,
                "on_train_epoch_end": partial(self._last_of_the_hooks, "on_train_epoch_end"),
            },
            strategy={
                "on_train_batch_start": self._begin_step,
                "training_step": self._training_step,
                "backward": self._backward,
                "validation_step": self._validation_step,
            },
        )

    def _begin_batch(self, proceed: Proceed, *args: Any) -> Any:
        self._engine.begin_batch()
        return self._user_hooks.of_callbacks("on_train_batch_start", proceed, *args)

    def _ask_module_to_start(self, proceed: Proceed, *args: Any) -> Any:
        result = self._user_hooks.of_module("on_train_batch_start", proceed, *args)
        self._ends_epoch = isinstance(result, int) and result == -1
        return result

    def _begin_step(self, proceed: Proceed, batch: Any, batch_idx: int) -> Any:
        result = proceed(batch, batch_idx)
        if not self._ends_epoch:
            self._engine.begin_step(self._session.loop.position(batch_idx))
        return result

    def _training_step(self, proceed: Proceed, *args: Any) -> Any:
        step = self._engine.step
        return step.forward(partial(proceed, *args), args) if step else proceed(*args)

    def _before_backward(self, proceed: Proceed, loss: Any) -> Any:
        if step := self._engine.step:
            step.before_backward(loss)
        return self._inside_step("on_before_backward", proceed, loss)

    def _after_backward(self, proceed: Proceed) -> Any:
        if self._engine.step:
            self._session.fit.observer.on_after_backward()
        return self._inside_step("on_after_backward", proceed)

    def _before_clipping(self, proceed: Proceed, optimizer: Any) -> Any:
        if step := self._engine.step:
            step.before_clipping(optimizer)
        return self._inside_step("on_before_optimizer_step", proceed, optimizer)

    def _inside_step(self, name: str, proceed: Proceed, *args: Any) -> Any:
        try:
            return proceed(*args)
        except Exception as error:
            if not self._engine.survives(name, partial(proceed, *args), error):
                raise
            return None

    def _optimizer_step(self, proceed: Proceed, epoch: int, batch_idx: int, optimizer: Any, *rest: Any) -> Any:
        try:
            return proceed(epoch, batch_idx, optimizer, *rest)
        except Exception as error:
            if not (self._engine.step and self._engine.step.survives_optimizer_hook(optimizer, error)):
                raise
            return None

    def _backward(self, proceed: Proceed, *args: Any) -> Any:
        try:
            return proceed(*args)
        except Exception as error:
            protection = self._engine.protection
            if not (self._engine.step and protection and protection.exceptions.survives_backward(error)):
                raise
            return None

    def _end_step(self, proceed: Proceed, *args: Any) -> Any:
        self._retrained = self._engine.end_step()
        return self._user_hooks.of_callbacks("on_train_batch_end", proceed, *self._as_trained(*args))

    def _end_modules_batch(self, proceed: Proceed, *args: Any) -> Any:
        args = self._as_trained(*args)
        self._retrained = None
        return self._last_of_the_hooks("on_train_batch_end", proceed, *args)

    def _as_trained(self, outputs: Any, batch: Any, *rest: Any) -> tuple[Any, ...]:
        retrained = self._retrained
        return (retrained.outputs, retrained.batch, *rest) if retrained else (outputs, batch, *rest)

    def _last_of_the_hooks(self, name: str, proceed: Proceed, *args: Any) -> Any:
        result = self._user_hooks.of_module(name, proceed, *args)
        self._engine.end_hooks()
        return result

    def _end_epoch(self, proceed: Any) -> Any:
        """The callbacks that monitor values are called in a second round, after the module."""
        if not proceed.keywords.get("monitoring_callbacks"):
            self._engine.end_epoch()
        return self._user_hooks.of_callbacks("on_train_epoch_end", proceed)

    def _begin_validation(self, proceed: Proceed) -> Any:
        self._validation_steps = 0
        self._session.begin_validation()
        return self._user_hooks.of_callbacks("on_validation_start", proceed)

    def _validation_step(self, proceed: Proceed, *args: Any) -> Any:
        self._validation_steps += 1
        self._session.fit.progress.beat()
        if self._validation_steps > _PROBED_VALIDATION_STEPS:
            return proceed(*args)
        return self._user_hooks.of_module("validation_step", proceed, *args)

    def _end_validation(self, proceed: Proceed) -> Any:
        self._session.end_validation()
        return self._user_hooks.of_callbacks("on_validation_end", proceed)
