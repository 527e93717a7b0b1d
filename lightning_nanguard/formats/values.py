"""Batches and other nests of containers, as values that load with `weights_only=True`.

Decoding imports nothing. It looks classes up among those already imported, and runs no constructor but a table's.
"""

from __future__ import annotations

import sys
import types
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_nanguard.core import arrays, batches, containers
from lightning_nanguard.records import FormatError
from lightning_nanguard.utils import tensors

_PLAIN = (containers.ATOMS - {bytes}) | {torch.dtype, torch.Size}
_COLLECTIONS: dict[str, Any] = {"bytes": bytes, "set": set, "frozenset": frozenset, "deque": deque}
_SPANS: dict[str, Any] = {"range": range, "slice": slice}
_CPU = torch.device("cpu")


def encode(value: Any) -> Any:
    """What cannot be stored becomes None, as does an object that holds nothing that a step computes with."""
    return _Encoder().encode(value)


def unsaved(value: Any) -> list[str]:
    """The dotted paths of the fields that `encode` leaves out, wholly or in part."""
    encoder = _Encoder()
    encoder.encode(value)
    left_out = set(map(id, encoder.left_out))

    def paths(value: Any, path: str, above: tuple[int, ...]) -> list[str]:
        if id(value) in left_out:
            return [path]
        items = None if id(value) in above else containers.children(value)
        below = (*above, id(value))
        return [found for key, child in items or () for found in paths(child, batches.joined(path, key), below)]

    return paths(value, "", ()) if left_out else []


def decode(value: Any, device: torch.device) -> Any:
    return _Decoder(device).decode(value)


class _Encoder:
    """One pass over a value, which notes what it leaves out."""

    def __init__(self) -> None:
        self.left_out: list[Any] = []
        self._above: list[Any] = []

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if kind in _PLAIN or (kind in (list, tuple) and _PLAIN.issuperset(map(type, value))):
            return value
        if kind is bytes:
            return value or {"collection": "bytes", "members": []}  # an empty one is pickled as a call
        if isinstance(value, Enum):
            return {"class": _name(kind), "member": value.name}
        if isinstance(value, type):
            return {"type": _name(value)}
        if isinstance(value, PurePath):
            return {"path": str(value)}
        if kind is torch.device:
            return {"device": str(value)}
        if kind in _SPANS.values():
            return {"span": kind.__name__, "bounds": self.encode([value.start, value.stop, value.step])}
        if kind is weakref.ref:
            return self._reference(value(), is_weak=True) or self._leave_out(value)
        if kind in _COLLECTIONS.values() or isinstance(value, np.generic) or arrays.is_array(value):
            return self._leaf(value)
        return self._container(value)

    def _tensor(self, tensor: Tensor) -> Any:
        plain = tensors.plain(tensor)
        copy = plain.detach().clone()  # a view would drag its base along
        copy = (copy if type(copy) is Tensor else copy.as_subclass(Tensor)).requires_grad_(tensor.requires_grad)
        if plain is tensor or any(holder is vars(tensor) for holder in self._above):
            return copy
        return {"tensor": copy, "subclass": _name(type(tensor)), "attributes": self.encode(vars(tensor))}

    def _leave_out(self, value: Any) -> Any:
        self.left_out.append(value)

    def _reference(self, target: Any, is_weak: bool) -> dict[str, Any] | None:
        """A reference to a container that is being encoded, such as a part's to its owner."""
        depth = next((depth for depth, holder in enumerate(self._above) if holder is target), None)
        return None if depth is None or isinstance(target, tuple) else {"above": depth, "weak": is_weak}

    def _container(self, value: Any) -> Any:
        if any(holder is value for holder in self._above):
            return self._reference(value, is_weak=False) or self._leave_out(value)
        kind: type = type(value)
        is_data = isinstance(value, Mapping | list | tuple) or containers.is_record(value)
        items = containers.children(value) if is_data or batches.holds_arrays(value) else None
        if items is None:
            return self._leave_out(value)
        if not isinstance(value, dict | list | tuple):
            state = containers.attributes(value)
            if state is None:  # a read-only view of a mapping
                kind = dict
            elif _can_be_made(kind):
                items = list(state.items())
            else:
                return self._leave_out(value)
        self._above.append(value)
        encoded: dict[str, Any] = {"class": _name(kind)}
        encoded["items"] = [(self.encode(key), self.encode(item)) for key, item in items]
        self._above.pop()
        if _is_combination(kind):
            encoded["bases"] = [_name(base) for base in kind.__bases__]
        if isinstance(value, dict) and getattr(value, "__dict__", None) is value:
            encoded["keys_are_attributes"] = True
        return encoded

    def _leaf(self, value: Any) -> Any:
        """A leaf of the batch that holds values of its own."""
        before = len(self.left_out)
        if isinstance(value, np.ndarray | np.generic):
            encoded = self._array(np.asarray(value)) | {"scalar": isinstance(value, np.generic)}
        elif arrays.is_array(value):
            encoded = self._table(value)
        else:
            encoded = {"collection": type(value).__name__, "members": self.encode(list(value))}
        if len(self.left_out) > before:
            self._leave_out(value)
        return encoded

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        if array.dtype.hasobject:
            return {"objects": self.encode(array.ravel().tolist()), "shape": array.shape}
        raw = np.frombuffer(array.tobytes(), np.uint8).copy()
        return {
            "bytes": torch.from_numpy(raw),
            "dtype": np.lib.format.dtype_to_descr(array.dtype),
            "shape": array.shape,
        }

    def _table(self, table: Any) -> Any:
        """In terms of the nearest of its classes that can make it again from an array."""
        fields = {}
        if hasattr(table, "iloc"):
            fields["index"] = table.index
        if arrays.is_frame(table):
            fields["labels"] = table.columns
            fields["columns"] = [table.iloc[:, index].reset_index(drop=True) for index in range(table.shape[1])]
        else:
            fields["values"] = np.asarray(table)
            fields["dtype"] = str(table.dtype)
            fields["name"] = getattr(table, "name", None)
            if hasattr(table, "cat"):
                fields["categories"] = (table.cat.categories, table.cat.ordered)
        encoded = self.encode(fields)
        for kind in filter(arrays.is_table_class, type(table).__mro__):
            with suppress(Exception):
                _build_table(kind, **decode(encoded, _CPU))
                return {"table": _name(kind), "fields": encoded}
        return self._leave_out(table)


class _Decoder:
    """One pass over an encoded value."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._above: list[Any] = []

    def decode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().to(self._device).requires_grad_(value.requires_grad)
        if not isinstance(value, dict):
            return value
        match value:
            case {"tensor": tensor, "subclass": name, "attributes": attributes}:
                return _labelled(self.decode(tensor), _find_class(*name), self.decode(attributes))
            case {"class": name, "items": items}:
                kind = _find_class(*name) or _combination(name, value.get("bases"))
                return self._container(kind, items, value.get("keys_are_attributes", False))
            case {"class": name, "member": member}:
                return _imported_class(*name).__members__[member]
            case {"array": values, "dtype": dtype}:
                return np.array(values, dtype=dtype)[()]
            case {"scalar": is_scalar}:
                array = self._array(value)
                return array[()] if is_scalar else array
            case {"table": name, "fields": fields}:
                return _build_table(_imported_class(*name), **self.decode(fields))
            case {"collection": name, "members": members}:
                return _COLLECTIONS[name](self.decode(members))
            case {"span": name, "bounds": bounds}:
                return _SPANS[name](*self.decode(bounds))
            case {"above": depth, "weak": is_weak}:
                return weakref.ref(self._above[depth]) if is_weak else self._above[depth]
            case {"type": name}:
                return _find_class(*name)
            case {"path": path}:
                return Path(path)
            case {"device": _}:
                return self._device  # where the tensors are now
        raise FormatError(f"the batch holds a value of an unknown kind, with the keys {list(value)}")

    def _array(self, value: Mapping[str, Any]) -> np.ndarray:
        if "objects" in value:
            return np.fromiter(self.decode(value["objects"]), dtype=object).reshape(value["shape"])
        dtype = np.lib.format.descr_to_dtype(value["dtype"])
        raw = bytearray(value["bytes"].cpu().numpy().data)
        return np.frombuffer(raw, dtype).reshape(value["shape"])

    def _container(self, kind: Any, items: list[tuple[Any, Any]], keys_are_attributes: bool) -> Any:
        is_tuple = issubclass(kind, tuple)
        result = None if is_tuple else _empty(kind)
        self._above.append(result)
        items = [(self.decode(key), self.decode(item)) for key, item in items]
        self._above.pop()
        return _build_tuple(kind, items) if is_tuple else _filled(result, items, keys_are_attributes)


def _labelled(tensor: Tensor, kind: Any, attributes: Mapping[str, Any]) -> Tensor:
    """It stays plain if its class has not been imported, since then no code counts on it."""
    if kind is None or not issubclass(kind, Tensor):
        return tensor
    result = tensor.detach().as_subclass(kind)
    vars(result).update(attributes)
    return Tensor.requires_grad_(result, tensor.requires_grad)  # its own method may count on an attribute


def _empty(kind: type) -> Any:
    base: Any = next(base for base in (list, dict, types.SimpleNamespace, object) if issubclass(kind, base))
    return base.__new__(kind)


def _can_be_made(kind: type) -> bool:
    """Whether an instance is no more than its attributes, unlike one of a class written in C."""
    try:
        _empty(kind)
    except TypeError:
        return False
    return True


def _filled(result: Any, items: list[tuple[Any, Any]], keys_are_attributes: bool) -> Any:
    if keys_are_attributes:
        result.__dict__ = result
    for key, item in items:
        if isinstance(result, list):
            list.append(result, item)
        elif isinstance(result, dict):
            result[key] = item
        else:
            containers.set_attribute(result, key, item)
    return result


def _build_tuple(kind: Any, items: list[tuple[Any, Any]]) -> Any:
    values = [item for _, item in items]
    if issubclass(kind, PackedSequence):
        values[1] = values[1].cpu()  # `batch_sizes` never leaves the CPU
    return containers.new_tuple(kind, values)


def _build_table(kind: Any, index: Any = None, **fields: Any) -> Any:
    if not arrays.is_table_class(kind):
        raise FormatError(f"the batch gives {kind.__qualname__} as the class of a table")
    if "columns" in fields:
        table = kind(dict(enumerate(fields["columns"])), index=range(len(index)))
        table.columns = fields["labels"]
    else:
        table = kind(fields["values"]).astype(fields["dtype"])
        if fields["name"] is not None:
            table.name = fields["name"]
    if "categories" in fields:
        categories, is_ordered = fields["categories"]
        table = table.cat.set_categories(categories, ordered=is_ordered)
    if index is not None:
        table.index = index
    return table


def _name(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def _find_class(module: str, name: str) -> Any:
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = vars(kind).get(part) if hasattr(kind, "__dict__") else None
    return kind if isinstance(kind, type) else None


def _imported_class(module: str, name: str) -> Any:
    kind = _find_class(module, name)
    if kind is None:
        raise FormatError(f"the batch holds a {module}.{name}; import that class before the replay")
    return kind


def _is_combination(kind: type) -> bool:
    """Whether the class was made at run time only to combine its bases, so that no import brings it back."""
    if len(kind.__bases__) < 2 or _find_class(*_name(kind)):
        return False
    return not any(callable(member) or not name.startswith("_") for name, member in vars(kind).items())


def _combination(name: list[str], base_names: list[list[str]] | None) -> Any:
    if base_names is None:
        return _imported_class(*name)
    bases = tuple(_imported_class(*base) for base in base_names)
    subclasses: list[type] = type.__subclasses__(bases[0])
    for kind in subclasses:
        if kind.__bases__ == bases and kind.__qualname__ == name[1]:
            return kind
    metaclasses = dict.fromkeys(type(base) for base in bases)
    derived = [
        one for one in metaclasses if not any(other is not one and issubclass(other, one) for other in metaclasses)
    ]
    return types.new_class(name[1], bases, {"metaclass": types.new_class("Combined", tuple(derived))})
