"""Which tensors of the training state must be finite, and which of those are not."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator

from torch import Tensor

from lightning_nanguard.core.optimizer_index import state_of
from lightning_nanguard.core.state.inventory import Inventory
from lightning_nanguard.core.state.places import Found, Role
from lightning_nanguard.core.state.tracker import StateTracker
from lightning_nanguard.detection.allowlist import NonFiniteAllowlist, is_mask_or_bound, open_bounds
from lightning_nanguard.utils import norms
from lightning_nanguard.utils.paths import is_within


class StateScanner:
    """Beside weights, buffers and optimizer state, it covers what a run hands on: averages, and all it checkpoints.

    Other attributes are the user's own business, and may well hold a NaN, as the last batch's targets can.

    Args:
        checkpointed: Gives the slots that the user's code puts into checkpoints.
    """

    def __init__(
        self, tracker: StateTracker, allowlist: NonFiniteAllowlist, checkpointed: Callable[[], set[str]] = set
    ) -> None:
        self.tracker = tracker
        self.allowlist = allowlist
        self._checkpointed = checkpointed
        self._seen_finite: dict[str, weakref.ref[Tensor]] = {}

    def is_damaged(self) -> bool:
        """Whether anything that must be finite is not, at this very moment. It waits for the device."""
        if self.allowlist.damaged(self.tracker.model.weights_and_buffers()):
            return True
        return bool(self.damaged_extras(self.tracker.walk()) or self.damaged_optimizer_state())

    def extras(self, inventory: Inventory, after_validation: bool = False) -> dict[str, Tensor]:
        """Averages and checkpointed attributes that have been seen finite. Seeing a new one waits for the device.

        A collection shaped like the weights may also be the latest gradients, which a scaler lets overflow. So there
        a tensor that takes another's place counts as new, unless validation has put it there.
        """
        if not inventory.tensors:
            return {}
        checkpointed = self._checkpointed()
        lasting = {
            found.place.path: found.value
            for found in inventory.tensors
            if found.place.role is Role.HELD_MODULE
            or (found.place.role is Role.ATTRIBUTE and _lies_in(found.place.slot, checkpointed))
        }
        mirrors = {found.place.path: found.value for found in self._mirrors(inventory)}
        for name, tensor in mirrors.items():
            replaced = name in self._seen_finite and self._seen_finite[name]() is not tensor
            if replaced and name not in lasting and not after_validation:
                del self._seen_finite[name]
        return self._seen_finite_among(mirrors | lasting)

    def damaged_extras(self, inventory: Inventory, after_validation: bool = False) -> dict[str, Tensor]:
        extras = self.extras(inventory, after_validation)
        bad = {name: extras[name] for name in self.allowlist.damaged(extras) if not is_mask_or_bound(extras[name])}
        if not bad:
            return {}
        # The average of a tensor that may be non-finite may be so too.
        named = self.tracker.model.weights_and_buffers()
        tolerated = {tensor.shape for name, tensor in named.items() if self.allowlist.tolerance(name)}
        return {name: tensor for name, tensor in bad.items() if tensor.shape not in tolerated}

    def optimizer_state(self) -> list[Found[Tensor]]:
        """All that the optimizers keep for a parameter, and what else of theirs has been seen finite."""
        optimizers = self.tracker.model.optimizers.main
        rates = {id(group.get("lr")) for optimizer in optimizers for group in optimizer.param_groups}  # checked apart
        found = [each for each in self.tracker.walk_optimizers().tensors if id(each.value) not in rates]
        others = self._seen_finite_among({each.place.path: each.value for each in found if not each.place.parameter})
        return [
            each
            for each in found
            if each.place.path in others
            or (each.place.parameter and not self.allowlist.tolerance(each.place.parameter))
        ]

    def damaged_optimizer_state(self) -> list[Found[Tensor]]:
        state = {found.place.path: found for found in self.optimizer_state()}
        bad = [state[path] for path in norms.non_finite({path: found.value for path, found in state.items()})]
        if not bad:
            return []
        optimizers = self.tracker.model.optimizers.all
        bounds = {key for optimizer in optimizers for key in open_bounds(state_of(optimizer))}
        return [found for found in bad if found.place.key not in bounds]

    def _seen_finite_among(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        floats = {name: tensor for name, tensor in named.items() if tensor.is_floating_point() or tensor.is_complex()}
        new = {name: tensor for name, tensor in floats.items() if name not in self._seen_finite}
        for name in new.keys() - norms.non_finite(new):
            self._seen_finite[name] = weakref.ref(new[name])
        return {name: tensor for name, tensor in floats.items() if name in self._seen_finite}

    def _mirrors(self, inventory: Inventory) -> Iterator[Found[Tensor]]:
        """The tensors of each slot that holds several, all shaped like the model's, as a hand-written average does."""
        by_slot = defaultdict(list)
        for found in inventory.tensors:
            if found.place.role is Role.ATTRIBUTE and not found.value.is_nested:
                by_slot[found.place.slot].append(found)
        candidates = [slot for slot in by_slot.values() if any(found.value.ndim > 1 for found in slot)]
        if not candidates:
            return
        model = self.tracker.model
        shapes = {*model.shapes.values(), *(found.value.shape for found in _buffers(inventory))}
        for slot in candidates:
            if len(slot) >= min(2, len(model.shapes)) and all(found.value.shape in shapes for found in slot):
                yield from slot


def _buffers(inventory: Inventory) -> Iterator[Found[Tensor]]:
    for found in inventory.tensors:
        if found.place.role is Role.BUFFER and type(found.value) is Tensor:  # a lazy one has no shape
            yield found


def _lies_in(slot: str, slots: set[str]) -> bool:
    return any(is_within(slot, other) for other in slots)
