"""The hooks that the loop still hands a bad batch, after the guard has taken it back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_nanguard.core.optimizer_index import parameters_of
from lightning_nanguard.core.state.saved import SavedState
from lightning_nanguard.core.state.undo import slots_to_clean
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.utils import tensors
from lightning_nanguard.utils.patches import MethodPatch
from lightning_nanguard.utils.signals import signals_held


@dataclass(frozen=True)
class Leftovers:
    """The state as a bad step left it, and the slots of it that have been undone since."""

    state: SavedState
    attributes: set[str]
    metrics: set[str]
    step_raised: bool


class Aftermath:
    """Such hooks may read what the step left for them, log it, learn from it, or trip over it.

    So they find it as they would without a guard. When they are done it goes again, with all that they made of it.
    """

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._leftovers: Leftovers | None = None
        self._steps_in_epoch = 0  # that have not been taken back
        self._shown = ExitStack()
        self._is_shown = False

    @property
    def is_shown(self) -> bool:
        return self._is_shown

    @property
    def shows_raised_step(self) -> bool:
        return self._is_shown and self._leftovers is not None and self._leftovers.step_raised

    def note_step(self) -> None:
        self._steps_in_epoch += 1
        self._leftovers = None

    def note_undone(self, leftovers: Leftovers | None, steps: int) -> None:
        self._leftovers = leftovers or self._leftovers
        self._steps_in_epoch -= steps

    def show(self) -> None:
        if self._leftovers is None or self._is_shown:
            return
        fit = self._fit
        clean = fit.tracker.save_for_hooks()
        self._is_shown = True
        slots = self._leftovers.attributes | self._leftovers.metrics
        self._shown.callback(self._clean_up, clean, slots, fit.loop.save_logged())
        for optimizer in fit.model.optimizers.all:
            self._shown.enter_context(MethodPatch(optimizer, "step", partial(_step_if_finite, optimizer)))
        self._leftovers.state.inventory.restore(self._leftovers.attributes)

    def show_if_epoch_is_empty(self) -> None:
        """The hooks of its end may average over the batches, and count on there being one."""
        if self._leftovers and self._steps_in_epoch <= 0:
            self.show()
            self._leftovers.state.restore(self._leftovers.metrics)
        self._steps_in_epoch = 0

    def forget(self) -> None:
        """Without the cleaning up, which would need the device."""
        self._shown.pop_all()

    def hide(self) -> None:
        if self._is_shown:
            self._is_shown = False
            self._shown.close()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """For a checkpoint that one of the hooks saves."""
        was_shown = self._is_shown
        self.hide()
        yield
        if was_shown:
            self.show()

    def _clean_up(self, clean: SavedState, shown: set[str], logged: Any) -> None:
        tracker = self._fit.tracker
        with signals_held():
            clean.restore(shown | slots_to_clean(clean.changes(), tracker.history))
            self._fit.loop.restore_logged(logged)
            tracker.resync()


def _step_if_finite(optimizer: Optimizer, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For an optimizer that a hook steps, such as that of a linear probe."""
    gradients = [parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None]
    if all(map(tensors.is_finite, gradients)):
        return step(*args, **kwargs)
    for gradient in gradients:
        gradient.detach().zero_()
    return None
