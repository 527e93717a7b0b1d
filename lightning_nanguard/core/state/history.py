"""When each slot of the training state changes, which tells the run's work from its schedule."""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

from torch.optim import Optimizer

from lightning_nanguard.core.state.places import MODEL, Place, Role

_OFTEN = 32  # steps. What a hook changes twice within these follows the batches; anything rarer is a switch.

GroupCopies = list[tuple[dict[str, Any], dict[str, Any]]]  # each parameter group, with what it held


def copy_groups(optimizers: Iterable[Optimizer]) -> GroupCopies:
    return [(group, dict(group)) for optimizer in optimizers for group in optimizer.param_groups]


class Moment(Enum):
    """The code that has just run."""

    STEP = auto()  # `training_step`, backward and the update
    BATCH_HOOKS = auto()  # the hooks between two batches
    BOUNDARY = auto()  # validation, or the hooks between two epochs


class ChangeHistory:
    """A rollback takes back what follows the batches, such as a count or a pointer, and keeps what was set for good."""

    def __init__(self) -> None:
        self.steps_carry_attributes = False  # some step has changed a plain attribute of the model
        self._per_batch: set[str] = set()
        self._hook_changes: dict[str, int] = {}
        self._slot_boundaries: dict[str, int] = {}
        self._owner_boundaries: dict[str, int] = {}
        self._optimizers_own: set[tuple[int, str]] = set()

    def note(self, places: Iterable[Place], moment: Moment, next_step: int) -> None:
        for slot, owner, role in {(place.slot, place.owner, place.role) for place in places}:
            self.steps_carry_attributes |= moment is Moment.STEP and owner == MODEL and role is Role.ATTRIBUTE
            if moment is Moment.BOUNDARY:
                self._slot_boundaries[slot] = next_step
                self._owner_boundaries[owner] = next_step
            elif moment is Moment.STEP or 0 < next_step - self._hook_changes.get(slot, -math.inf) <= _OFTEN:
                self._per_batch.add(slot)
            else:
                self._hook_changes[slot] = next_step

    def note_optimizer_code(self, before: GroupCopies) -> None:
        """What an optimizer's own code has changed in a parameter group is its state, and no setting."""
        for group, then in before:
            for key, value in group.items():
                if then.get(key) is not value:
                    self._optimizers_own.add((id(group), key))

    def is_optimizers_own(self, group: dict[str, Any], key: str) -> bool:
        return (id(group), key) in self._optimizers_own

    def follows_batches(self, place: Place) -> bool:
        return place.slot in self._per_batch

    def follows_batches_since(self, place: Place, step: int) -> bool:
        """Whether batches drive this slot, and nothing has reset it since `step` began."""
        return self.follows_batches(place) and not self.was_reset_since(place, step)

    def was_reset_since(self, place: Place, step: int) -> bool:
        return self._slot_boundaries.get(place.slot, step) > step

    def was_set_by_hook_since(self, place: Place, step: int) -> bool:
        return self.was_reset_since(place, step) or self._hook_changes.get(place.slot, step) > step

    def owner_changed_at_boundary_since(self, place: Place, step: int) -> bool:
        return self._owner_boundaries.get(place.owner, step) > step
