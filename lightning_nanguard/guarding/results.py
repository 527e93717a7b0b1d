"""Keeps a NaN that is recovered from away from EarlyStopping, ModelCheckpoint and ReduceLROnPlateau."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_nanguard import reductions
from lightning_nanguard.compat import lightning as compat
from lightning_nanguard.guarding.window import Window
from lightning_nanguard.patches import Patch

if TYPE_CHECKING:
    from lightning_nanguard.watching.watch import Watch


class Results:
    def __init__(self, watch: Watch, window: Window) -> None:
        self._watch, self._window = watch, window
        self._before_validation: dict[str, Tensor] = {}
        self._patch: Patch | None = None

    def undo_what_hooks_add(self) -> None:
        """Callbacks and the module are still to be given a bad batch's outputs, and may log them or count them in."""
        module, kept = self._watch.layout.module, self._window.carry.keep()

        def then_undo(*args: Any, **kwargs: Any) -> None:
            self.remove()
            module.on_train_batch_end(*args, **kwargs)
            kept.undo()

        self._patch = Patch(module, "on_train_batch_end", then_undo)

    def remove(self) -> None:
        if self._patch:
            self._patch.remove()

    def remember(self) -> None:
        self._before_validation = dict(self._watch.trainer.callback_metrics)

    def hide_damage(self) -> None:
        """A result that is NaN because validation damaged the model gives way to the one before."""
        watch, layout = self._watch, self._watch.layout
        if watch.ranks.sharded or not reductions.non_finite(watch.trainer.callback_metrics):
            return
        if watch.gate.baseline.damaged(layout, layout.state(), between_steps=True):
            compat.replace_bad_results(watch.trainer, lambda name: self._before_validation.get(name, self._worst(name)))

    def _worst(self, name: str) -> Tensor:
        """A finite result that improves on nothing."""
        trainer = self._watch.trainer
        readers = [config.scheduler for config in trainer.lr_scheduler_configs if config.monitor == name]
        readers += [callback for callback in trainer.callbacks if getattr(callback, "monitor", None) == name]
        return torch.tensor(-1e30 if any(getattr(reader, "mode", "") == "max" for reader in readers) else 1e30)
