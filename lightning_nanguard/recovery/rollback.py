"""Putting a snapshot back in place: the work of the lost batches goes, and what the user has set since stays."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.core.optimizer_index import state_of
from lightning_nanguard.core.state.history import ChangeHistory
from lightning_nanguard.core.state.inventory import Inventory
from lightning_nanguard.core.state.nodes import Items
from lightning_nanguard.core.state.places import MODEL, Change, Found, Place, Role
from lightning_nanguard.core.state.tracker import StateTracker
from lightning_nanguard.core.state.undo import is_callbacks_log, is_spoiled, slots_to_undo
from lightning_nanguard.recovery.contents import Contents, key_of
from lightning_nanguard.recovery.snapshot_values import SnapshotValues
from lightning_nanguard.utils import tensors, torch_compat, wrappers
from lightning_nanguard.utils.paths import is_within
from lightning_nanguard.utils.signals import signals_held


def roll_back(
    tracker: StateTracker, contents: Contents, values: SnapshotValues, step: int, damaged: Collection[str]
) -> None:
    """Return to the state from before `step`. A collective.

    Args:
        damaged: The paths of the tensors that the fault was found in.
    """
    with signals_held():
        _ModelRollback(tracker, contents, values, step).run(damaged)
        model = tracker.model
        targets = {key_of(Role.WEIGHT, name): weight for name, weight in model.materialised_weights().items()}
        targets |= _restore_optimizers(model, contents, tracker.history)
        targets = wrappers.named_parts(targets)
        for key, value in values.stream():
            if key in targets:
                _write_if_it_fits(targets[key], value)
        for scaler, keys in contents.scalers:
            torch_compat.reset_scaler(scaler, [values.local[key] for key in keys])
        if model.topology.partition:
            model.topology.partition.publish_weights()


@dataclass(frozen=True)
class _ModelRollback:
    """Buffers, averages and attributes, of which each rank has its own."""

    tracker: StateTracker
    contents: Contents
    values: SnapshotValues
    step: int

    def run(self, damaged: Collection[str]) -> None:
        containers, _ = self.contents.model.resolved()
        edited = [
            Change(found.place, [saved], [found.value])
            for found, saved in self._with_saved_values(self.tracker.walk())
            if self._values_go_back(found, saved) and not tensors.same_values(found.value, saved.to(found.value.device))
        ]
        replaced = [*containers.changes(), *self.contents.arrays.changes()]
        slots = slots_to_undo(edited + [change for change in replaced if self._change_goes_back(change, damaged)])
        containers.restore(slots)
        self.contents.arrays.restore(slots)
        for found, saved in self._with_saved_values(self.tracker.walk()):
            if found.place.slot in slots or self._values_go_back(found, saved):
                tensors.write(found.value, saved)

    def _with_saved_values(self, now: Inventory) -> list[tuple[Found[Tensor], Tensor]]:
        pairs = [
            (Found(part, found.place), self.values.local.get(key))
            for found in now.tensors
            for key, part in wrappers.named_parts({key_of(found.place.role, found.place.path): found.value}).items()
        ]
        return [(found, saved) for found, saved in pairs if saved is not None and _fits(found.value, saved)]

    def _values_go_back(self, found: Found[Tensor], saved: Tensor) -> bool:
        history = self.tracker.history
        place = found.place
        is_layer_statistic = place.role is Role.BUFFER and place.owner != MODEL
        if is_layer_statistic or history.follows_batches_since(place, self.step):
            return True
        if is_spoiled(Change(place, [saved], [found.value])):
            return True
        if history.was_set_by_hook_since(place, self.step):
            return False
        # If it has changed, that was through `.data`, at a time that is not known. An average over epochs is good work.
        return place.role is Role.BUFFER or not history.owner_changed_at_boundary_since(place, self.step)

    def _change_goes_back(self, change: Change, damaged: Collection[str]) -> bool:
        history = self.tracker.history
        if _holds_any(change.place, damaged):
            return True
        if history.follows_batches_since(change.place, self.step) and not is_callbacks_log(change):
            return True
        return not history.was_reset_since(change.place, self.step) and is_spoiled(change)


def _restore_optimizers(model: ModelIndex, contents: Contents, history: ChangeHistory) -> dict[str, Tensor]:
    """Gives the tensors that are still to get their values, by key."""
    containers, stored = contents.optimizers.resolved()
    for node in containers.nodes:
        if isinstance(node, Items) and isinstance(node.container, dict):
            _follow_parameters(node, contents, model)
    groups = {id(group): (optimizer, group) for optimizer in model.optimizers.all for group in optimizer.param_groups}
    settings = [(optimizer, group, _settings(group, history)) for optimizer, group in groups.values()]
    containers.restore({change.place.slot for change in containers.changes()})
    for optimizer, group, present in settings:
        group.update(_lasting(present, group, model.optimizers.is_scheduled(optimizer)))

    known = contents.model_index.optimizers.all
    for optimizer in model.optimizers.all:
        if optimizer not in known:  # it was built after the snapshot, and goes back to its beginning
            state_of(optimizer).clear()
    rates = {id(present.get("lr")) for _, _, present in settings}
    return {key: found.value for key, found in stored.items() if id(found.value) not in rates}


def _follow_parameters(node: Items, then: Contents, now: ModelIndex) -> None:
    """State that is kept by parameter passes to the one that has taken its place, and is dropped if it cannot fit."""
    entries = []
    for key, member in zip(node.keys, node.members):
        name = then.model_index.names.get(id(key))
        if name is None:
            entries.append((key, member))
        elif name in now.weights and name in then.shapes and now.weights[name].shape == then.shapes[name]:
            entries.append((now.weights[name], member))
    if [id(key) for key, _ in entries] != list(map(id, node.keys)):
        node.keys = [key for key, _ in entries]
        node.members = [member for _, member in entries]
        node.rewind()


def _settings(group: dict[str, Any], history: ChangeHistory) -> dict[str, Any]:
    """The usable numbers of a group that a scheduler or the user sets, and not the optimizer itself."""
    return {
        key: value
        for key, value in group.items()
        if _is_usable(key, value) and not history.is_optimizers_own(group, key)
    }


def _is_usable(key: str, value: Any) -> bool:
    if key == "lr":
        return isinstance(value, Tensor | float | int) and bool(0 <= value < math.inf)
    numbers = value if isinstance(value, tuple) else (value,)
    return all(isinstance(number, float) and math.isfinite(number) for number in numbers)


def _lasting(settings: dict[str, Any], restored: dict[str, Any], is_scheduled: bool) -> dict[str, Any]:
    """Schedules go on. A rate that was raised by hand may be what did the harm, so there the lower one holds."""
    rates = [settings.get("lr"), restored.get("lr")]
    if is_scheduled or not all(isinstance(rate, float | int) for rate in rates):
        return settings
    return settings | {"lr": min(settings["lr"], restored["lr"])}


def _holds_any(place: Place, paths: Collection[str]) -> bool:
    return any(is_within(path, place.slot) for path in paths)


def _fits(target: Tensor, value: Tensor) -> bool:
    return torch_compat.local(target).shape == value.shape and not tensors.has_lost_memory(target)


def _write_if_it_fits(target: Tensor, value: Tensor) -> None:
    if _fits(target, value):
        tensors.write(target, value)
