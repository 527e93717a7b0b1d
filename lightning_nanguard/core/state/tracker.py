"""Keeps the inventory of the training state up to date, at a cost that follows what changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.core.state.history import ChangeHistory, Moment
from lightning_nanguard.core.state.inventory import Fingerprint, Inventory
from lightning_nanguard.core.state.nodes import Node
from lightning_nanguard.core.state.places import EACH_SLOT, MODEL, Change, Found, Role
from lightning_nanguard.core.state.saved import SavedState, can_copy_cheaply
from lightning_nanguard.core.state.walker import Walker
from lightning_nanguard.core.topology import Topology
from lightning_nanguard.utils import tensors, torch_compat

SMALL = 2**16  # elements. A larger tensor is copied before a step only once a step has been seen to edit it.

_LARGEST_AT_FIRST = 2**24  # elements, of the tensors that are copied before the first step, when nothing is known


class StateTracker:
    """Finds the training state, notices each change of it, and saves it before a step.

    Most containers never change, and one pass over their members shows that. The few busy ones are walked again.
    torch's own layers, which hold most of the containers, are compared before each step and not again after it.

    Attributes:
        inventory: The state as of the last `observe`.
        model: Its structure. The object is replaced when that changes.
        other_tensors: Those of the inventory that are no statistics of torch's own layers.
    """

    def __init__(self, topology: Callable[[], Topology]) -> None:
        self.history = ChangeHistory()
        self._topology = topology
        self._busy_ids: set[int] = set()
        self._edited_by_steps: set[str] = set()
        self._steps_seen = 0
        current = topology()
        self._walk_all(current)
        self.model = ModelIndex(current, self.inventory)

    def observe(self, moment: Moment, next_step: int, thorough: bool = False) -> list[Change]:
        """Note what the code of `moment` has changed, and give the changes to containers.

        `thorough` also enters the long containers that are busy.
        """
        topology = self._topology()
        restructured = not topology.same_as(self.model.topology)
        if edited := self._edited_in_place():
            self.history.note([found.place for found in edited], moment, next_step)
            self._edited_by_steps.update(found.place.path for found in edited if moment is Moment.STEP)
        self._steps_seen += moment is Moment.STEP

        is_quiet = self._own_fingerprint.matches() and (moment is Moment.STEP or self._layer_fingerprint.matches())
        quiet_changed = [] if is_quiet else self._walker.quiet.changed_nodes()
        busy_changed = self._busy.changed_nodes()
        changes = []
        if quiet_changed or busy_changed:
            changes = self._note_changes(quiet_changed, busy_changed, moment, next_step)
            restructured |= any(map(_changes_structure, changes))
        enters_busy = (thorough and self._busy.nodes) or (busy_changed and moment is Moment.BOUNDARY)
        if enters_busy or quiet_changed or restructured:
            self._walk_all(topology)
        elif busy_changed:
            self._publish(self._walker.revisit_busy())
        # Inside a step, `toggle_optimizer` and FSDP change the parameters for a moment.
        if restructured or (moment is not Moment.STEP and not self.model.is_current(self.inventory)):
            self.model = ModelIndex(topology, self.inventory)
        return changes

    def resync(self) -> None:
        """Take the state as it is, after the guard itself has changed it."""
        self._walk_all(self._topology())

    def save(self, with_large: bool = True) -> SavedState:
        """The state as of the last `observe`, before a step runs on it. Only an undo needs the large tensors."""
        copied = self._statistics + [found.value for found in self.other_tensors if self._needs_copy(found)]
        if not with_large:
            copied = [tensor for tensor in copied if tensor.numel() <= SMALL]
        return SavedState.capture(self.inventory, copied, SMALL, self.model.scalers, self.model.lazy_norms)

    def save_for_hooks(self) -> SavedState:
        """The whole state as it is now, before hooks are handed a bad batch."""
        inventory = self.walk()
        wanted = [each for each in inventory.tensors if self._needs_copy(each) or self._is_routine_for_hooks(each)]
        return SavedState.capture(inventory, [each.value for each in wanted], SMALL)

    def walk(self, *more_roots: Any) -> Inventory:
        """The whole state as it is now, which leaves the tracker as it was."""
        walker = Walker(self._topology())
        walker.walk_model()
        walker.walk_roots(more_roots)
        return walker.inventory

    def walk_optimizers(self) -> Inventory:
        walker = Walker(self.model.topology, passed_over={id(found.value) for found in self.inventory.tensors})
        walker.walk_optimizers(self.model.optimizers.all, self.model.weights)
        return walker.inventory

    def _note_changes(self, quiet: list[Node], busy: list[Node], moment: Moment, next_step: int) -> list[Change]:
        changes = {node: list(node.changes()) for node in quiet + busy}
        flat = [change for listed in changes.values() for change in listed]
        self.history.note([change.place for change in flat], moment, next_step)
        if moment is not Moment.BOUNDARY:
            self._busy_ids.update(node.identity for node in quiet if changes[node])
        return flat

    def _walk_all(self, topology: Topology) -> None:
        self._walker = Walker(topology, self._busy_ids)
        self._walker.walk_model()
        nodes = self._walker.quiet.nodes
        self._own_fingerprint = Fingerprint([node for node in nodes if node.place.owner != EACH_SLOT])
        self._layer_fingerprint = Fingerprint([node for node in nodes if node.place.owner == EACH_SLOT])
        self._statistics = [found.value for found in self._walker.quiet.tensors if _is_statistic(found)]
        self._quiet_others = [found for found in self._walker.quiet.tensors if not _is_statistic(found)]
        self._busy_ids.intersection_update(node.identity for node in self._walker.busy.nodes)
        self._publish(self._walker.busy)

    def _publish(self, busy: Inventory) -> None:
        self._busy = busy
        self.inventory = self._walker.quiet + busy
        self._watched = [found.value for found in self.inventory.tensors]
        self._versions = torch_compat.versions(self._watched)
        self.other_tensors = busy.tensors + self._quiet_others

    def _edited_in_place(self) -> list[Found[Tensor]]:
        before = self._versions
        self._versions = torch_compat.versions(self._watched)
        if before == self._versions:
            return []
        return [found for found, then, now in zip(self.inventory.tensors, before, self._versions) if then != now]

    def _is_routine_for_hooks(self, found: Found[Tensor]) -> bool:
        """Such as the weights of an average, which no step touches."""
        return tensors.is_dense(found.value) and found.value.is_leaf and self.history.follows_batches(found.place)

    def _needs_copy(self, found: Found[Tensor]) -> bool:
        if not can_copy_cheaply(found.value):
            return False
        size = found.value.numel()
        if size <= SMALL or found.place.role is Role.METRIC or found.place.path in self._edited_by_steps:
            return True
        return not self._steps_seen and size <= _LARGEST_AT_FIRST and found.place.role is Role.BUFFER


def _is_statistic(found: Found[Tensor]) -> bool:
    """A small buffer of one of torch's own layers. It stays what it is, so it is copied without another look."""
    place = found.place
    is_of_layer = place.role is Role.BUFFER and place.owner != MODEL
    return is_of_layer and can_copy_cheaply(found.value) and found.value.numel() <= SMALL


def _changes_structure(change: Change) -> bool:
    """Whether a parameter or a submodule was replaced, or a buffer registered or deleted."""
    if change.place.role is Role.WEIGHT:
        return True
    return change.place.role is Role.BUFFER and not (change.removed and change.added)
