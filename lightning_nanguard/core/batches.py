"""The walk of a batch: nested tuples, lists, mappings and objects, with tensors, arrays and tables as leaves."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanguard.core import arrays
from lightning_nanguard.core.containers import ATOMS, Items, children, rebuild
from lightning_nanguard.utils import tensors

_CONTAINERS = (list, tuple, dict, Mapping)
MAX_DEPTH = 8
MAX_LENGTH = 4096  # items. A longer container inside an object is a dataset or a vocabulary that rides along.
_MAX_ARRAY_BYTES = 2**28  # So is a larger array.


def flatten_with_paths(value: Any, max_depth: int = MAX_DEPTH) -> list[tuple[str, Any]]:
    """Every leaf, with its dotted path."""
    leaves: list[tuple[str, Any]] = []
    _collect(leaves, value, "", _Level(max_depth))
    return leaves


def tensors_in(value: Any, max_depth: int = MAX_DEPTH) -> dict[str, Tensor]:
    """Every tensor, by its dotted path."""
    if max_depth and _is_flat(value):
        return {str(key): tensor for key, tensor in children(value) or ()}
    return {path: leaf for path, leaf in flatten_with_paths(value, max_depth) if isinstance(leaf, Tensor)}


def numbers_in(value: Any) -> dict[str, Tensor]:
    """Every tensor, and CPU copies of the floats outside tensors. Of a frame these are its float columns."""
    found = {path: arrays.as_tensor(leaf, kinds="f") for path, leaf in flatten_with_paths(value)}
    return {path: tensor for path, tensor in found.items() if tensor is not None}


def holds_arrays(value: Any) -> bool:
    """Whether there is a tensor, an array or a table in it."""
    return any(_is_tensor_or_array(leaf) for _, leaf in flatten_with_paths(value))


def map_tensors(value: Any, function: Callable[[Tensor], Any], objects: bool = True) -> Any:
    """A copy of the containers, with `function(tensor)` in place of each tensor.

    Without `objects`, anything but tuples, lists and mappings keeps its identity, as a cache that is filled must.
    """
    return map_fields(value, lambda _, tensor: function(tensor), objects)


def map_fields(value: Any, function: Callable[[str, Tensor], Any], objects: bool = True) -> Any:
    """The same with `function(dotted path, tensor)`."""
    return _map_leaves(value, _is_tensor, function, objects)


def copy_containers(value: Any) -> Any:
    """New containers around the same tensors."""
    if _is_flat(value):
        return type(value)(value)
    return map_fields(value, lambda _, tensor: tensor)


def clone(value: Any) -> Any:
    """A copy with its own tensors, and its own arrays: a step edits those in place through `torch.from_numpy`."""
    return _map_leaves(value, _is_tensor_or_array, lambda _, leaf: _cloned(leaf))


def finite_copy(value: Any) -> Any:
    """A copy with 1 for each NaN, and 1 or -1 for each infinity."""
    return _map_leaves(value, _may_be_non_finite, lambda _, leaf: _made_finite(leaf))


def field_at(batch: Any, path: str) -> Any:
    """The part of a batch at a dotted path, in which `*` stands for each item of a list. Raises KeyError."""
    if not path:
        return batch
    if path.startswith("*.") and isinstance(batch, list | tuple):
        return [field_at(item, path[2:]) for item in batch]
    items = children(batch) or []
    position, rest = _step(items, path)
    return field_at(items[position][1], rest)


def with_field(batch: Any, path: str, value: Any) -> Any:
    """A copy of the containers, with `value` at a dotted path. Raises KeyError."""
    return _put(value, copy_containers(batch), path)


def joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


class _Level:
    """How deep a walk has come. From the first object down it knows the objects met, since they may form cycles."""

    __slots__ = ("remaining", "seen")

    def __init__(self, remaining: int, seen: set[int] | None = None) -> None:
        self.remaining = remaining
        self.seen = seen

    def enter(self, value: Any) -> tuple[Items | None, _Level]:
        """The children to visit, and their level."""
        if not self.remaining or isinstance(value, Tensor) or type(value) in ATOMS:
            return None, self
        if isinstance(value, _CONTAINERS):
            rides_along = self.seen is not None and isinstance(value, list | tuple | dict) and len(value) > MAX_LENGTH
            return None if rides_along else children(value), _Level(self.remaining - 1, self.seen)
        seen = set() if self.seen is None else self.seen
        if id(value) in seen:
            return None, self
        seen.add(id(value))
        return children(value), _Level(self.remaining - 1, seen)


# The walks recurse by name. A nested function that calls itself is a reference cycle, and would keep the tensors in
# its closure on the device until the garbage collector runs.


def _collect(leaves: list[tuple[str, Any]], value: Any, path: str, level: _Level) -> None:
    items, below = level.enter(value)
    if items is None:
        leaves.append((path, value))
    for key, child in items or ():
        _collect(leaves, child, joined(path, key), below)


def _put(value: Any, holder: Any, path: str) -> Any:
    if not path:
        was_labelled = isinstance(holder, Tensor) and tensors.plain(holder) is not holder
        return tensors.labelled_like(value, holder) if was_labelled and type(value) is Tensor else value
    items = children(holder) or []
    position, rest = _step(items, path)
    key, child = items[position]
    items[position] = key, _put(value, child, rest)
    return rebuild(holder, items)


def _map_leaves(
    value: Any, is_wanted: Callable[[Any], bool], function: Callable[[str, Any], Any], objects: bool = True
) -> Any:
    return _LeafMapper(is_wanted, function, objects).visit(value, "", _Level(MAX_DEPTH))


class _LeafMapper:
    """One walk that copies the containers, with `function(dotted path, leaf)` in place of each wanted leaf."""

    def __init__(self, is_wanted: Callable[[Any], bool], function: Callable[[str, Any], Any], objects: bool) -> None:
        self._is_wanted = is_wanted
        self._function = function
        self._objects = objects
        self._kept = ATOMS - {float} if is_wanted(math.nan) else ATOMS
        self._calls = 0

    def visit(self, value: Any, path: str, level: _Level) -> Any:
        if self._is_wanted(value):
            self._calls += 1
            result = self._function(path, value)
            if result is not value and type(result) is type(value) and isinstance(value, Tensor):
                vars(result).update(vars(value) | vars(result))  # an op keeps a tensor's class, and not its attributes
            return result
        is_container = isinstance(value, _CONTAINERS)
        if not is_container and not self._objects:
            return value
        items, below = level.enter(value)
        if items is None:
            return value
        calls_before = self._calls
        mapped = [
            (key, item if type(item) in self._kept else self.visit(item, joined(path, key), below))
            for key, item in items
        ]
        # An object with no such leaf is a tokenizer or a config that rides along.
        return rebuild(value, mapped) if is_container or self._calls > calls_before else value


def _step(items: Items, path: str) -> tuple[int, str]:
    """The position of the child that a path leads into, and the rest of the path. A key may hold dots."""
    names = [str(key) for key, _ in items]
    if path in names:
        return names.index(path), ""
    matches = [name for name in names if path.startswith(f"{name}.")]
    if not matches:
        raise KeyError(path)
    name = max(matches, key=len)
    return names.index(name), path[len(name) + 1 :]


def _is_flat(value: Any) -> bool:
    """Whether it is a plain container of plain tensors, as most batches are. Each step walks its batch twice."""
    kind = type(value)
    return kind in (list, tuple, dict) and set(map(type, value.values() if kind is dict else value)) == {Tensor}


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def _is_tensor_or_array(value: Any) -> bool:
    return isinstance(value, Tensor) or arrays.is_array(value)


def _may_be_non_finite(value: Any) -> bool:
    return _is_tensor_or_array(value) or (isinstance(value, float | np.floating) and not math.isfinite(value))


def _cloned(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return tensors.labelled_like(tensors.plain(leaf).detach().clone(), leaf)
    if isinstance(leaf, np.ndarray):
        return leaf.copy(order="K") if leaf.flags.writeable and leaf.nbytes <= _MAX_ARRAY_BYTES else leaf
    return leaf.copy() if leaf.size * 8 <= _MAX_ARRAY_BYTES else leaf


def _made_finite(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return arrays.finite_copy(leaf)
    if tensors.is_finite(leaf):
        return _cloned(leaf)
    result = tensors.plain(leaf).detach().clone()
    if result.is_sparse:
        result = result.coalesce()
    values = result if tensors.is_dense(result) else result.values()
    values = torch.view_as_real(values) if values.is_complex() else values
    wide = values.float() if values.dtype.itemsize == 1 else values
    values.copy_(wide.nan_to_num(nan=1.0, posinf=1.0, neginf=-1.0))
    return tensors.labelled_like(result, leaf)
