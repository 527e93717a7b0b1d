"""Follows a step through scalers and optimizers, so that each update is checked exactly once and can be skipped.

The loop's own hooks miss an optimizer that is stepped directly, and the update that a user's own scaler skips.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanguard.core.health import Observation, Update, UpdateStatus
from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.engine.observer import Observer
from lightning_nanguard.engine.update_prefix import PrefixWatch, UpdatePrefix
from lightning_nanguard.utils import dynamo, torch_compat
from lightning_nanguard.utils.patches import MethodPatch, Patch


class UpdateListener(Protocol):
    """The engine, as these hooks see it."""

    @property
    def skips_updates(self) -> bool: ...

    def record_loss(self, loss: Tensor) -> None: ...

    def before_update(self, update: Update) -> Observation | None:
        """Check the gradients. None if they need no check."""

    def note_early_write(self) -> None: ...

    def begin_update(self, observation: Observation) -> None: ...

    def after_update(self, observation: Observation) -> None: ...

    def survives_update(self, optimizer: Optimizer, error: Exception) -> bool: ...


class _SkipUpdate(BaseException):
    """Leaves `optimizer.step` from inside its closure. It is no Exception, so an optimizer's handlers let it pass."""

    def __init__(self, result: Any) -> None:
        self.result = result


@dataclass(slots=True)
class _Stepping:
    """A call of `step` that has not returned yet.

    Attributes:
        is_in_prefix: That is still being watched.
        evaluations: Of its closure, so far.
        applying: The check of the update that it has begun to apply.
        closure_error: What its closure has raised, which is no fault of the optimizer's.
    """

    optimizer: Optimizer
    prefix: UpdatePrefix | None = None
    is_in_prefix: bool = False
    evaluations: int = 0
    applying: Observation | None = None
    closure_error: Exception | None = None


class OptimizerHooks:
    """For the length of each step, it wraps the `step` of each optimizer and two methods of each scaler.

    Attributes:
        unstopped: The rejected updates whose optimizer was not seen to be stopped.
    """

    _listener: UpdateListener

    def __init__(self, model: ModelIndex, prefixes: PrefixWatch | None) -> None:
        self.unstopped: list[Observation] = []
        self._model = model
        self._prefixes = prefixes
        self._latest: Observation | None = None  # of the gradients that are there now
        self._scaled: tuple[Tensor, GradScaler] | None = None  # the latest loss, if a scaler has scaled it
        self._stepping: dict[int, _Stepping] = {}
        self._patches: list[Patch] = []

    def install(self, listener: UpdateListener) -> None:
        self.unstopped = []
        self._listener = listener
        for patch in self._patches:
            patch.apply()
        if not self._patches:
            _keep_out_of_compiled_code(type(listener))
            self._patches = list(self._new_patches())

    def remove(self) -> None:
        for patch in self._patches:
            patch.remove()
        self._latest = None
        self._scaled = None

    def _new_patches(self) -> Iterator[Patch]:
        model = self._model
        for optimizer in model.optimizers.all:
            yield MethodPatch(optimizer, "step", partial(self._step, optimizer))
        if model.topology.partition:
            yield model.topology.partition.updating_through_optimizer()
        for scaler in model.scalers:
            yield MethodPatch(scaler, "scale", partial(self._scale, scaler))
            if name := torch_compat.conditional_step_method(scaler):
                yield MethodPatch(scaler, name, partial(self._step_unless_overflowed, scaler))

    def before_backward(self, loss: Tensor) -> None:
        self._latest = None
        if self._scaled is None or self._scaled[0] is not loss:
            self._scaled = None
            self._listener.record_loss(loss)

    def before_clipping(self, optimizer: Optimizer) -> None:
        """The loop is about to clip these gradients and to apply them."""
        scaler = self._model.topology.scaler
        if scaler in self._model.scalers:
            self._check(optimizer, scaler, scaler_key=optimizer)
        else:
            self._check_unannounced(optimizer)

    def _check(self, optimizer: Optimizer, scaler: GradScaler | None, scaler_key: Any) -> Observation | None:
        if self._latest is None or self._latest.optimizer is not optimizer:
            stepping = self._stepping.get(id(optimizer))
            evaluation = stepping.evaluations if stepping else 0
            latest = self._latest = self._listener.before_update(Update(optimizer, scaler, scaler_key, evaluation))
            if latest and latest.status is UpdateStatus.REJECTED and not latest.health.scaler_skips:
                self.unstopped.append(latest)
        return self._latest

    def _check_unannounced(self, optimizer: Optimizer) -> Observation | None:
        scaler = self._scaled[1] if self._scaled else None
        return self._check(optimizer, scaler, optimizer if torch_compat.unscales_in_step(optimizer) else None)

    def _scale(self, scaler: GradScaler, original: Callable[[Any], Any], outputs: Any) -> Any:
        scaled = original(outputs)
        if isinstance(outputs, Tensor) and outputs.numel() == 1:
            self._listener.record_loss(outputs)
            self._scaled = scaled, scaler
            self._latest = None
        return scaled

    def _step_unless_overflowed(
        self, scaler: GradScaler, original: Callable[..., Any], optimizer: Any, state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The scaler's `found_inf` has come with our host read, so it needs none of its own."""
        main = self._model.optimizers.outer(optimizer)
        observation = main and self._check(main, scaler, scaler_key=optimizer)
        scale = observation.health.scale if observation else None
        if scale is None or not scale.skips_overflow or scale.in_gradients:
            return original(optimizer, state, *args, **kwargs)
        if not scale.overflowed_here:
            return optimizer.step(*args, **kwargs)
        self._latest = None
        return None

    def _step(self, optimizer: Optimizer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        main = self._model.optimizers.outer(optimizer)
        if main is None:  # the loop does not know it, and other ranks may not step it, so it is not checked
            return None if self._listener.skips_updates and not _closure_in(args, kwargs) else original(*args, **kwargs)
        if id(main) in self._stepping:  # a wrapper is stepping the optimizer inside it
            if not _closure_in(args, kwargs):
                self._gradients_are_ready(self._stepping[id(main)], result=None)
            return original(*args, **kwargs)

        stepping = self._stepping[id(main)] = _Stepping(main)
        try:
            return self._run_or_skip(stepping, original, args, kwargs)
        except _SkipUpdate as skip:
            if stepping.prefix:
                stepping.prefix.undo()
            setattr(main, torch_compat.STEP_WAS_CALLED, True)
            self.unstopped = [each for each in self.unstopped if each.optimizer is not main]
            return skip.result
        except Exception as error:
            if stepping.closure_error or not self._listener.survives_update(main, error):
                raise
            closure = _closure_in(args, kwargs)
            return closure() if closure and not stepping.evaluations else None  # the loop counts on its result
        finally:
            del self._stepping[id(main)]
            self._latest = None
            if stepping.applying:
                self._listener.after_update(stepping.applying)

    def _run_or_skip(
        self, stepping: _Stepping, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        closure = _closure_in(args, kwargs)
        if closure is None:
            self._gradients_are_ready(stepping, result=None)
            return step(*args, **kwargs)

        def checked_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            if stepping.is_in_prefix:
                self._end_prefix(stepping)
            try:
                result = closure(*closure_args, **closure_kwargs)
                self._gradients_are_ready(stepping, result)
            except Exception as error:
                stepping.closure_error = error
                raise
            stepping.evaluations += 1
            return result

        stepping.prefix = self._prefixes.begin(stepping.optimizer, step) if self._prefixes else None
        stepping.is_in_prefix = stepping.prefix is not None
        try:
            if "closure" in kwargs:
                return step(*args, **kwargs | {"closure": checked_closure})
            return step(checked_closure, *args[1:], **kwargs)
        finally:
            if stepping.is_in_prefix:
                self._end_prefix(stepping)

    def _end_prefix(self, stepping: _Stepping) -> None:
        stepping.is_in_prefix = False
        if self._prefixes and stepping.prefix and self._prefixes.end(stepping.optimizer, stepping.prefix):
            self._listener.note_early_write()

    def _gradients_are_ready(self, stepping: _Stepping, result: Any) -> None:
        observation = self._check_unannounced(stepping.optimizer)
        if observation is None:
            return
        if observation.status is UpdateStatus.REJECTED:
            raise _SkipUpdate(result)
        is_inside_another = any(other.applying for other in self._stepping.values())
        if observation.status is UpdateStatus.APPLIED and not is_inside_another:
            stepping.applying = observation
            self._listener.begin_update(observation)


@functools.cache
def _keep_out_of_compiled_code(listener: type) -> None:
    """A step under manual optimization reaches the engine only through these."""
    dynamo.pass_through(__package__)
    dynamo.exclude(listener, "record_loss", "before_update", "note_early_write", "begin_update", "after_update")
    dynamo.exclude(listener, "survives_update")
    dynamo.exclude(OptimizerHooks, "before_backward", "before_clipping", "_end_prefix", "_gradients_are_ready")
    dynamo.exclude(PrefixWatch, "begin")
    dynamo.exclude(UpdatePrefix, "undo")
    dynamo.exclude(Observer, "on_after_backward")


def _closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    closure = kwargs.get("closure", args[0] if args else None)
    return closure if callable(closure) else None
