"""The training state at one moment, cheap enough to keep before every step."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.amp import GradScaler

from lightning_nanguard.core.state.inventory import Inventory
from lightning_nanguard.core.state.places import Change, Found
from lightning_nanguard.utils import rng, tensors, torch_compat


@dataclass(slots=True)
class SavedState:
    """What the containers held, with copies of the tensors and arrays that a step may edit in place.

    Weights and optimizer state are not copied: a skipped update never touches them, and snapshots have them.

    Attributes:
        tensor_copies: By the id of the live tensor, as `array_copies` is by that of the array.
        lazy_norms: The normalisation layers that had no statistics yet.
    """

    inventory: Inventory
    tensor_copies: dict[int, Tensor]
    array_copies: dict[int, np.ndarray]
    generator_states: list[Any]
    scaler_copies: list[tuple[GradScaler, list[Tensor]]]
    lazy_norms: Collection[Any] = ()
    versions: dict[int, int] = field(default_factory=dict)

    @classmethod
    def capture(
        cls,
        inventory: Inventory,
        copied: Collection[Tensor] = (),
        max_array_size: int = 0,
        scalers: Collection[GradScaler] = (),
        lazy_norms: Collection[Any] = (),
    ) -> SavedState:
        arrays = [found.value for found in inventory.arrays if _can_copy(found.value, max_array_size)]
        return cls(
            inventory,
            dict(zip(map(id, copied), tensors.copies(list(copied)))),
            {id(array): array.copy() for array in arrays},
            [rng.generator_state(generator) for generator in inventory.generators],
            [(scaler, tensors.copies(torch_compat.scaler_tensors(scaler))) for scaler in scalers],
            lazy_norms,
            dict(zip(map(id, copied), torch_compat.versions(copied))),
        )

    @property
    def size_in_bytes(self) -> int:
        return sum(map(tensors.size_in_bytes, self.tensor_copies.values()))

    def values(self) -> dict[str, Tensor]:
        """The tensors as they were, by path. One that was not copied is given as it is now."""
        found = self.inventory.tensors
        return {each.place.path: self.tensor_copies.get(id(each.value), each.value) for each in found}

    def known_values(self) -> dict[str, Tensor]:
        """The same without those that were not copied."""
        return {found.place.path: copy for found, copy in self._copied_tensors()}

    def changes(self) -> list[Change]:
        """All that is different now. It waits for the device."""
        edited: list[Found[Any]] = [found for found, copy in self._copied_tensors() if self._is_edited(found, copy)]
        edited += [found for found, copy in self._copied_arrays() if found.value.tobytes() != copy.tobytes()]
        copies = self.tensor_copies | self.array_copies
        in_place = [Change(found.place, [copies[id(found.value)]], [found.value]) for found in edited]
        return [*self.inventory.changes(), *in_place]

    def restore(self, slots: Container[str]) -> None:
        """Put these slots back."""
        self.inventory.restore(slots)
        self._revive_expired(slots)
        self._write_copies(slots)
        for module in self.lazy_norms:
            if not nn.parameter.is_lazy(module.running_var):
                module.reset_running_stats()

    def rewind(self) -> None:
        """Put everything back, the random number generators too."""
        for node in self.inventory.changed_nodes():
            node.rewind()
        found: list[Found[Any]] = [*self.inventory.tensors, *self.inventory.arrays]
        self._write_copies({each.place.slot for each in found})
        for generator, state in zip(self.inventory.generators, self.generator_states):
            rng.set_generator_state(generator, state)

    def as_it_is_now(self) -> SavedState:
        """All that `rewind` would overwrite."""
        inventory = replace(self.inventory, nodes=[node.as_it_is_now() for node in self.inventory.nodes])
        largest = max((copy.size for copy in self.array_copies.values()), default=0)
        return SavedState.capture(inventory, [found.value for found, _ in self._copied_tensors()], largest)

    def restore_scalers(self) -> None:
        for scaler, copies in self.scaler_copies:
            torch_compat.reset_scaler(scaler, copies)

    def _is_edited(self, found: Found[Tensor], copy: Tensor) -> bool:
        """A NaN that is written over a placeholder NaN leaves the values as they were."""
        was_written = torch_compat.versions([found.value]) != [self.versions[id(found.value)]]
        return not tensors.same_values(found.value, copy) or (was_written and tensors.has_nan(copy))

    def _revive_expired(self, slots: Container[str]) -> None:
        """An earlier output of a CUDA graph has lost its memory to the step, and goes on with that of its copy."""
        for found in self.inventory.tensors:
            copy = self.tensor_copies.get(id(found.value))
            if copy is not None and found.place.slot in slots and tensors.has_expired(found.value):
                found.value.data = copy.clone()

    def _write_copies(self, slots: Container[str]) -> None:
        for found, copy in self._copied_tensors():
            if found.place.slot in slots:
                if found.value.shape != copy.shape:  # quantization observers resize their buffers
                    found.value.resize_(copy.shape)
                tensors.write(found.value, copy)
        for array, array_copy in self._copied_arrays():
            if array.place.slot in slots and array.value.shape == array_copy.shape:
                array.value[...] = array_copy

    def _copied_tensors(self) -> Iterator[tuple[Found[Tensor], Tensor]]:
        for found in self.inventory.tensors:
            if id(found.value) in self.tensor_copies and tensors.is_dense(found.value):
                yield found, self.tensor_copies[id(found.value)]

    def _copied_arrays(self) -> Iterator[tuple[Found[np.ndarray], np.ndarray]]:
        for found in self.inventory.arrays:
            if id(found.value) in self.array_copies:
                yield found, self.array_copies[id(found.value)]


def can_copy_cheaply(tensor: Tensor) -> bool:
    """Whether this is a plain tensor that a step may edit in place, and no weight."""
    return not isinstance(tensor, nn.Parameter) and not tensor.requires_grad and tensors.is_dense(tensor)


def _can_copy(array: np.ndarray, max_size: int) -> bool:
    return array.size <= max_size and array.flags.writeable and not array.dtype.hasobject
