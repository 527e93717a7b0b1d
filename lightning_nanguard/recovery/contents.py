"""What a snapshot holds: the containers of the training state, and beside them the values of its tensors."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.core.optimizer_index import state_of
from lightning_nanguard.core.state.inventory import Inventory
from lightning_nanguard.core.state.nodes import Node
from lightning_nanguard.core.state.places import Found, Place, Role
from lightning_nanguard.core.state.saved import SavedState
from lightning_nanguard.utils import tensors, wrappers

_ATTRIBUTE_ALLOWANCE = 2**20  # elements, beyond twice the model's size. More than that is data, and no state.
_WORTH_COMPARING = 4096  # elements. A smaller constant is cheaper to copy than to compare.
_ROLLED_BACK = (Role.BUFFER, Role.HELD_MODULE, Role.ATTRIBUTE)


def key_of(role: Role, name: str) -> str:
    """Under which a snapshot stores a tensor."""
    return f"{role.name.lower()}/{name}"


class StoredTensor:
    """Stands for a tensor in a snapshot's containers, so that they do not keep one alive that has been replaced."""

    def __init__(self, found: Found[Tensor]) -> None:
        tensor = found.value
        self.place = found.place
        self.key = key_of(found.place.role, found.place.path)
        self._reference = weakref.ref(tensor)
        self._form = _form(tensor)
        can_be_made_anew = type(tensor) is Tensor and tensors.is_dense(tensor) and not tensor.requires_grad
        self._kept_alive = None if can_be_made_anew else tensor

    def target(self) -> Tensor:
        """The tensor itself if it is still as it was, or else a new one to write the values to."""
        tensor = self._reference()
        if tensor is None or (self._kept_alive is None and _form(tensor) != self._form):
            shape, dtype, device = self._form
            return torch.zeros(shape, dtype=dtype, device=device)
        return tensor


@dataclass(frozen=True)
class Part:
    """The containers of the model or of the optimizers, with a `StoredTensor` for each tensor that has a value."""

    containers: Inventory
    stored: list[StoredTensor]

    @classmethod
    def of(cls, inventory: Inventory, saved: Iterable[Found[Tensor]]) -> Part:
        stored = {id(found.value): StoredTensor(found) for found in saved}

        def remembered(node: Node) -> Node:
            if stored.keys().isdisjoint(map(id, node.members)):
                return node
            return node.with_members(lambda member: stored.get(id(member), member))

        return cls(Inventory(list(map(remembered, inventory.nodes))), list(stored.values()))

    def resolved(self) -> tuple[Inventory, dict[str, Found[Tensor]]]:
        """The containers with real tensors in them, and those tensors by their keys."""
        targets = {each.key: Found(each.target(), each.place) for each in self.stored}

        def real(member: Any) -> Any:
            return targets[member.key].value if isinstance(member, StoredTensor) else member

        return self.containers.with_members(real), targets


@dataclass(frozen=True)
class Contents:
    """All of a snapshot but the values of its tensors.

    Attributes:
        model_index: With `shapes`, it tells which parameters have been replaced or resized since.
        arrays: Only the NumPy arrays, with their copies.
        scalers: Each with the keys of its tensors.
        forms: Of the wrapper subclasses, by key. A snapshot stores their parts.
    """

    model_index: ModelIndex
    shapes: Mapping[str, torch.Size]
    model: Part
    optimizers: Part
    arrays: SavedState
    scalers: list[tuple[GradScaler, list[str]]]
    forms: Mapping[str, wrappers.Form]


@dataclass(frozen=True)
class Capture:
    """A snapshot's contents, and the live tensors that are still to be copied.

    Attributes:
        replicated: The keys of those that DDP should keep equal on all ranks.
        maybe_constant: The keys of large ones that no optimizer moves.
    """

    contents: Contents
    values: dict[str, Tensor]
    replicated: list[str]
    maybe_constant: list[str]


def capture(model: ModelIndex, before: SavedState, optimizer_state: Inventory) -> Capture:
    """The weights and the optimizers as they are, and all else as in `before`, which precedes the running step."""
    weights = {key_of(Role.WEIGHT, name): weight for name, weight in model.materialised_weights().items()}
    own = _worth_keeping(before.inventory, room=2 * sum(map(Tensor.numel, weights.values())) + _ATTRIBUTE_ALLOWANCE)
    values = weights | {
        key_of(found.place.role, found.place.path): before.tensor_copies.get(id(found.value), found.value)
        for found in (*own, *optimizer_state.tensors)
    }
    scalers = []
    for index, scaler in enumerate(model.scalers):
        copies = dict(before.scaler_copies).get(scaler, [])
        named = {f"scaler/{index}/{position}": copy for position, copy in enumerate(copies)}
        values |= named
        scalers.append((scaler, list(named)))
    nodes = [node for node in before.inventory.nodes if node.place.role in _ROLLED_BACK]
    contents = Contents(
        model_index=model,
        shapes={name: weight.shape for name, weight in model.materialised_weights().items()},
        model=Part.of(Inventory(nodes), own),
        optimizers=Part.of(optimizer_state, optimizer_state.tensors),
        arrays=SavedState(Inventory(arrays=before.inventory.arrays), {}, before.array_copies, [], []),
        scalers=scalers,
        forms={key: form for key, tensor in values.items() if (form := wrappers.Form.of(tensor))},
    )
    values = wrappers.named_parts(values)
    unmoved = [key_of(Role.WEIGHT, name) for name in model.parameters if name not in model.trainable]
    unmoved += [each.key for each in contents.model.stored]
    constant = [key for key in _with_parts(unmoved, values) if _is_worth_comparing(values[key])]
    return Capture(contents, values, _with_parts(_replicated(model, optimizer_state), values), constant)


def saved_optimizer_state(contents: Contents, optimizer: Optimizer) -> dict[str, dict[str, Any]]:
    """By parameter name. Tensors appear as `StoredTensor`."""
    remembered: Mapping[int, Any] = {node.identity: node for node in contents.optimizers.containers.nodes}
    state = _as_remembered(state_of(optimizer), remembered) if id(state_of(optimizer)) in remembered else {}
    return {contents.model_index.name(key): entry for key, entry in state.items() if isinstance(entry, dict)}


def _as_remembered(value: Any, nodes: Mapping[int, Any]) -> Any:
    node = nodes.get(id(value)) if isinstance(value, dict | list) else None
    if node is None:
        return value
    members = [_as_remembered(member, nodes) for member in node.members]
    return dict(zip(node.keys, members)) if isinstance(value, dict) else members


def _worth_keeping(inventory: Inventory, room: int) -> list[Found[Tensor]]:
    """Buffers and held modules always; of the other tensors, the smallest that fit into `room` elements."""
    usable = [found for found in inventory.tensors if not nn.parameter.is_lazy(found.value)]
    kept = [found for found in usable if found.place.role in (Role.BUFFER, Role.HELD_MODULE)]
    attributes = [found for found in usable if found.place.role is Role.ATTRIBUTE and tensors.is_dense(found.value)]
    for found in sorted(attributes, key=lambda found: found.value.numel()):
        room -= found.value.numel()
        if room >= 0:
            kept.append(found)
    return list({found.place.path: found for found in kept}.values())


def _replicated(model: ModelIndex, optimizer_state: Inventory) -> list[str]:
    """The weights, and the state that a main optimizer keeps for each in the usual way."""
    unsynced = model.unsynced()
    entries = [
        entry
        for optimizer in model.optimizers.main
        for parameter, entry in optimizer.state.items()
        if isinstance(entry, dict) and id(parameter) in model.names and model.name(parameter) not in unsynced
    ]
    moments = {id(value) for entry in entries for value in entry.values()}
    places: list[Place] = [found.place for found in optimizer_state.tensors if id(found.value) in moments]
    weights = [key_of(Role.WEIGHT, name) for name in model.materialised_weights() if name not in unsynced]
    return weights + [key_of(place.role, place.path) for place in places]


def _with_parts(keys: Iterable[str], values: Mapping[str, Tensor]) -> list[str]:
    """The keys of the values that these tensors consist of."""
    wholes = set(keys)
    return [key for key in values if key in wholes or wrappers.name_of_whole(key) in wholes]


def _is_worth_comparing(tensor: Tensor) -> bool:
    return tensors.is_dense(tensor) and tensor.is_contiguous() and tensor.numel() >= _WORTH_COMPARING


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device
