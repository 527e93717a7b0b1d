"""Keeps a NaN that is recovered from away from those who read results: hooks, EarlyStopping and schedulers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_nanguard import reductions, tensors
from lightning_nanguard.carry import LARGE
from lightning_nanguard.checks import exceptions
from lightning_nanguard.compat import lightning as compat
from lightning_nanguard.failures import brief
from lightning_nanguard.guarding.window import Window
from lightning_nanguard.layout import parameters_of
from lightning_nanguard.patches import wrap_method
from lightning_nanguard.records import NaNGuardError

if TYPE_CHECKING:
    from lightning_nanguard.watching.watch import Watch


class Results:
    def __init__(self, watch: Watch, window: Window) -> None:
        self._watch, self._window = watch, window
        self._before_validation: dict[str, Tensor] = {}
        self._in_hooks = ExitStack()

    def undo_what_hooks_add(self) -> None:
        """Callbacks and the module are still to get a bad batch. They may log it, learn from it, or trip over it."""
        layout, stack, kept = self._watch.layout, self._in_hooks, self._window.carry.keep()
        held = [v for callback in layout.user_callbacks() for v in vars(callback).values() if isinstance(v, nn.Module)]
        buffers = [b for module in held for b in module.buffers() if tensors.is_dense(b) and b.numel() <= LARGE]
        copies = tensors.copies(buffers)

        def last(owner: Any, hook: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
            self._tolerating(owner, hook, *args, **kwargs)
            self.remove()
            kept.undo()
            for buffer, copy in zip(buffers, copies):
                if buffer.shape == copy.shape and not tensors.is_finite(buffer):
                    tensors.write(buffer, copy)
            for config in self._watch.trainer.lr_scheduler_configs:  # one would raise if nothing is logged yet
                if config.reduce_on_plateau and config.interval == "step":
                    self._watch.trainer.callback_metrics.setdefault(config.monitor, self._worst(config.monitor))

        stack.callback(register_optimizer_step_pre_hook(_drop_bad_gradients).remove)
        for callback in layout.user_callbacks():
            if callable(getattr(callback, "on_train_batch_end", None)):
                stack.enter_context(wrap_method(callback, "on_train_batch_end", self._tolerating))
        stack.enter_context(wrap_method(layout.module, "on_train_batch_end", last))

    def remove(self) -> None:
        self._in_hooks.close()

    def remember(self) -> None:
        self._before_validation = dict(self._watch.trainer.callback_metrics)

    def hide_damage(self) -> None:
        """A result that is NaN because validation damaged the model gives way to the one before."""
        watch, layout = self._watch, self._watch.layout
        if watch.ranks.sharded or not reductions.non_finite(watch.trainer.callback_metrics):
            return
        if watch.gate.baseline.damaged(layout, layout.state(), between_steps=True):
            compat.replace_bad_results(watch.trainer, lambda name: self._before_validation.get(name, self._worst(name)))

    def _tolerating(self, owner: Any, hook: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        try:
            hook(*args, **kwargs)
        except Exception as error:
            lacks_outputs = self._watch.now.error and isinstance(error, LookupError | TypeError | AttributeError)
            provoked = lacks_outputs or exceptions.complains_of_values(error)
            if not provoked or isinstance(error, NaNGuardError) or self._watch.ranks.size > 1:
                raise
            name = f"{type(owner).__name__}.on_train_batch_end"
            self._watch.output.failures.warn(name, f"{name} raised {brief(error)} on a bad batch. Training goes on.")

    def _worst(self, name: str) -> Tensor:
        """A finite result that improves on nothing."""
        trainer = self._watch.trainer
        readers = [config.scheduler for config in trainer.lr_scheduler_configs if config.monitor == name]
        readers += [callback for callback in trainer.callbacks if getattr(callback, "monitor", None) == name]
        return torch.tensor(-1e30 if any(getattr(reader, "mode", "") == "max" for reader in readers) else 1e30)


def _drop_bad_gradients(optimizer: Optimizer, *_: Any) -> None:
    parameters = parameters_of(optimizer)
    if not all(tensors.is_finite(p.grad) for p in parameters if p.grad is not None):
        for parameter in parameters:
            parameter.grad = None
