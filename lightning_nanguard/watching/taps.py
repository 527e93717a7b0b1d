"""Follows a batch through scalers and optimizers, so that each update is checked exactly once and can be vetoed.

Lightning's hooks miss an optimizer that is stepped directly, and the update that a user's own scaler skips.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_nanguard.compat import lightning, pytorch
from lightning_nanguard.layout import Layout, parameters_of
from lightning_nanguard.patches import Patch, wrap_closure
from lightning_nanguard.steps import Reading

Check = Callable[[Optimizer, GradScaler | None, Any], Reading | None]


class Taps:
    def __init__(
        self,
        add_loss: Callable[[Tensor], None],
        check: Check,
        before_update: Callable[[Reading], None],
        after_update: Callable[[Reading], None],
    ) -> None:
        self._add_loss, self._check = add_loss, check
        self._before_update, self._after_update = before_update, after_update
        self.layout: Layout | None = None  # set while a step is running
        self.armed = False  # from the start of a batch, since `optimizer.step(closure)` begins before the step does
        self.evaluation = 0  # of the closure, within one optimizer step
        self.tells_updates = True  # someone acts around this step's update
        self.needs_hooks = False  # Lightning's, for this step's loss and for the moment before clipping
        self._in_closure = False  # the optimizer's own hook will check the gradients when its closure returns
        self.veto_missed = False  # a vetoed optimizer ran without its hooks
        self._reading: Reading | None = None  # of the gradients that are there now
        self._updating: Reading | None = None
        self._scaled: tuple[Tensor, GradScaler] | None = None
        self._patches: list[Patch] = []
        # A hook on the optimizer itself would come too late for one that is swapped in at the start of a batch.
        self._handles = [
            register_optimizer_step_pre_hook(self._pre_step),
            register_optimizer_step_post_hook(self._post_step),
        ]

    def open(self, layout: Layout) -> None:
        self.layout, self.veto_missed = layout, False
        self.needs_hooks = bool(layout.scalers) or not (layout.plain and self._in_closure)
        for scaler in layout.scalers:
            self._patches.append(Patch(scaler, "scale", self._scaling(scaler)))
            if name := pytorch.step_decider(scaler):
                self._patches.append(Patch(scaler, name, self._deciding(scaler, getattr(scaler, name))))

    def close(self) -> None:
        if self._updating:
            self._end_update()
        while self._patches:
            self._patches.pop().remove()
        self.layout = self._reading = self._scaled = None
        self.armed, self.needs_hooks, self.evaluation = False, False, 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a replay in the middle of a step."""
        before = self.armed, self.needs_hooks, self.layout
        self.armed, self.needs_hooks, self.layout = False, False, None
        try:
            yield
        finally:
            self.armed, self.needs_hooks, self.layout = before

    def remove(self) -> None:
        self.close()
        for handle in self._handles:
            handle.remove()

    def before_backward(self, loss: Tensor) -> None:
        self._reading = None
        if self._scaled is None or self._scaled[0] is not loss:
            self._scaled = None
            self._add_loss(loss)

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        assert self.layout is not None
        scaler = getattr(self.layout.trainer.precision_plugin, "scaler", None) if self.layout.scalers else None
        if scaler in self.layout.scalers:
            self._checked(optimizer, scaler, optimizer)
        else:
            self._checked_directly(optimizer)

    def _checked(self, optimizer: Optimizer, scaler: GradScaler | None, asked: Any) -> Reading | None:
        if self._reading is None or self._reading.optimizer is not optimizer:
            if self._updating:
                self._end_update()
            self._reading = self._check(optimizer, scaler, asked)
            self.veto_missed |= bool(self._reading and self._reading.vetoed and not self._reading.overflow)
        return self._reading

    def _checked_directly(self, optimizer: Optimizer) -> Reading | None:
        scaler = self._scaled[1] if self._scaled else None
        return self._checked(optimizer, scaler, optimizer if pytorch.unscales_in_step(optimizer) else None)

    def _scaling(self, scaler: GradScaler) -> Callable[[Any], Any]:
        scale = scaler.scale

        def tap(outputs: Any) -> Any:
            scaled = scale(outputs)
            if self.armed and isinstance(outputs, Tensor) and outputs.numel() == 1:
                self._add_loss(outputs)
                self._scaled, self._reading = (scaled, scaler), None
            return scaled

        return tap

    def _deciding(self, scaler: GradScaler, original: Callable[..., Any]) -> Callable[..., Any]:
        """The scaler's verdict has come with our read, so it needs none of its own."""

        def decide(optimizer: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
            known = self.layout.outer(lightning.raw(optimizer)) if self.armed and self.layout else None
            reading = None if known is None else self._checked(known, scaler, optimizer)
            if reading is None or not reading.protected or reading.scaled:
                return original(optimizer, state, *args, **kwargs)
            if not reading.overflow_here:
                return optimizer.step(*args, **kwargs)
            self._reading = None
            return None

        return decide

    def _pre_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.armed:
            return None
        calls = 0

        def evaluate(closure: Callable[..., Any], /, *inner_args: Any, **inner_kwargs: Any) -> Any:
            nonlocal calls
            self.evaluation, self._in_closure, calls = calls, True, calls + 1
            try:
                result = closure(*inner_args, **inner_kwargs)
                self._gradients_ready(optimizer)
            finally:
                self.evaluation, self._in_closure = 0, False
            return result

        if not (wrapped := wrap_closure(args, kwargs, evaluate)):
            self._gradients_ready(optimizer)
        return wrapped

    def _gradients_ready(self, optimizer: Optimizer) -> None:
        if self.layout is None:
            return
        reading, known = self._reading, self.layout.outer(optimizer)
        if known is not None and (reading is None or reading.optimizer is not known):
            reading = self._checked_directly(known)
        if reading is None or reading.optimizer is None:
            return
        if reading.vetoed:
            if optimizer is known and self.layout.wraps(optimizer):  # it may need gradients, and they are 0 by now
                return
            self.veto_missed = False  # every optimizer of torch passes over a parameter without a gradient
            for parameter in parameters_of(reading.optimizer):
                parameter.grad = None
        elif self.tells_updates and self._updating is None and not self.evaluation and not reading.overflow:
            self._updating = reading
            self._before_update(reading)

    def _post_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._reading is not None and self._reading.optimizer is optimizer:
            self._reading = None
            if self._updating:
                self._end_update()

    def _end_update(self) -> None:
        reading, self._updating = self._updating, None
        assert reading is not None
        self._after_update(reading)
