"""What an optimizer does before it evaluates its closure, and so before the gradients can be checked."""

from __future__ import annotations

from contextlib import ExitStack

from torch.optim import Optimizer

from lightning_nanguard.core.state.history import copy_groups
from lightning_nanguard.core.state.saved import SavedState
from lightning_nanguard.core.state.tracker import StateTracker
from lightning_nanguard.utils import torch_compat
from lightning_nanguard.utils.copy_on_write import CopyOnWrite

_PROBATION = 3  # updates in a row in which an optimizer has done nothing there, after which it is trusted


class UpdatePrefix:
    """One such stretch. Some optimizers count their steps in it, and some move the weights."""

    def __init__(self, tracker: StateTracker) -> None:
        self._state = SavedState.capture(tracker.walk_optimizers())
        self._writes = CopyOnWrite()
        self._watching = ExitStack()
        self._watching.callback(tracker.history.note_optimizer_code, copy_groups(tracker.model.optimizers.all))
        self._watching.enter_context(self._writes)

    def end(self) -> bool:
        """Says whether the optimizer has changed anything."""
        self._watching.close()
        return self._writes.has_written or any(self._state.inventory.changes())

    def undo(self) -> None:
        self._writes.restore()
        self._state.restore({change.place.slot for change in self._state.inventory.changes()})


class PrefixWatch:
    """Watches an optimizer's prefix for as long as it may do something in it."""

    def __init__(self, tracker: StateTracker) -> None:
        self._tracker = tracker
        self._quiet_updates: dict[int, int] = {}

    def begin(self, optimizer: Optimizer, step: object) -> UpdatePrefix | None:
        is_trusted = self._quiet_updates.get(id(optimizer), 0) >= _PROBATION
        # Under a dispatch mode, compiled code would stay eager for good.
        if is_trusted or torch_compat.is_compiled_function(step):
            return None
        return UpdatePrefix(self._tracker)

    def end(self, optimizer: Optimizer, prefix: UpdatePrefix) -> bool:
        """Says whether the optimizer has changed anything."""
        has_acted = prefix.end()
        self._quiet_updates[id(optimizer)] = 0 if has_acted else self._quiet_updates.get(id(optimizer), 0) + 1
        return has_acted
