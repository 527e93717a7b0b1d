"""One level of a batch: what a container holds, and how to make another like it."""

from __future__ import annotations

import copy
import types
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard.core import arrays

ATOMS = frozenset((str, bytes, int, float, bool, complex, type(None)))

Items = list[tuple[Any, Any]]

_CODE = (type, types.FunctionType, types.MethodType, types.ModuleType, partial, nn.Module)
_LEAVES = (Tensor, torch.Size, str, int, float, Enum, PurePath, Iterator, *_CODE)


def children(value: Any) -> Items | None:
    """The (key, child) pairs of a container; None for a leaf."""
    kind = type(value)
    if kind is dict:
        return list(value.items())
    if kind is list or kind is tuple:
        return list(enumerate(value))
    if kind in ATOMS or isinstance(value, _LEAVES) or arrays.is_array(value):
        return None
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value))
    if isinstance(value, MutableMapping):
        return list(value.items())
    state = attributes(value)
    if state is None:
        return list(value.items()) if isinstance(value, Mapping) else None
    stores = _stores(value, state)
    stored = [item for store in stores.values() for item in store.items()]
    return stored + [item for item in state.items() if item[0] not in stores]


def rebuild(value: Any, items: Items) -> Any:
    """A container like `value` that holds `items`."""
    kind = type(value)
    if kind is dict:
        return dict(items)
    if isinstance(value, list | tuple):
        return _sequence_like(value, [child for _, child in items])
    if isinstance(value, MutableMapping):
        return _mapping_like(value, items)
    state = attributes(value)
    if state is None:
        return kind(dict(items))
    return _object_like(value, state, dict(items))


def attributes(value: Any) -> dict[str, Any] | None:
    """An object's `__dict__` and the slots that are set; None if it can have neither."""
    kind: type = type(value)
    slots = _slots(kind)
    if not kind.__dictoffset__ and not slots:
        return None
    state = dict(vars(value)) if kind.__dictoffset__ else {}
    for name, slot in slots.items():
        with suppress(AttributeError):
            state[name] = slot.__get__(value)
    return state


def set_attribute(instance: Any, name: str, value: Any) -> None:
    """Set it without the class's own code, which may refuse or redirect the write."""
    kind: type = type(instance)
    if name in _slots(kind):
        _slots(kind)[name].__set__(instance, value)
    else:
        vars(instance)[name] = value


def is_record(value: Any) -> bool:
    """Whether the object's class declares fields, so that it is data even if it holds no tensor."""
    return hasattr(type(value), "__dataclass_fields__") or hasattr(type(value), "__attrs_attrs__")


def new_tuple(kind: Any, values: list[Any]) -> Any:
    try:
        return tuple.__new__(kind, values)
    except TypeError:  # a tuple type written in C, such as the result of `torch.max`
        return kind(values)


@lru_cache(maxsize=256)
def _slots(kind: type) -> dict[str, Any]:
    members = [item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def _stores(value: Any, state: Mapping[str, Any]) -> dict[str, Mapping[Any, Any]]:
    """The mappings in which an object keeps the fields that it serves as its own."""
    if not hasattr(type(value), "__getattr__") and not hasattr(type(value), "keys"):
        return {}
    is_wrapper = len(state) == 1 or isinstance(value, Mapping)
    stores = {
        name: store
        for name, store in state.items()
        if isinstance(store, Mapping) and (is_wrapper or name.startswith("_"))
    }
    keys = [*state, *(key for store in stores.values() for key in store.keys())]  # noqa: SIM118  some iterate over rows
    return stores if len(set(keys)) == len(keys) else {}


def _sequence_like(value: Any, values: list[Any]) -> Any:
    if type(value) is list:
        return values
    if type(value) is tuple:
        return tuple(values)
    if isinstance(value, list):
        result = copy.copy(value)
        result[:] = values
        return result
    result = new_tuple(type(value), values)
    for name, item in (attributes(value) or {}).items():
        set_attribute(result, name, item)
    return result


def _mapping_like(value: Any, items: Items) -> Any:
    try:
        return _filled(_shallow_copy(value), items)
    except RuntimeError:  # it is locked against writes, and only its own `copy` leaves the lock behind
        return _filled(value.copy(), items)


def _filled(mapping: Any, items: Items) -> Any:
    for key, child in items:
        mapping[key] = child
    return mapping


def _object_like(value: Any, state: dict[str, Any], fields: dict[Any, Any]) -> Any:
    result = _bare_copy(value)
    stores = _stores(value, state)
    for name, store in stores.items():
        stored = [(key, fields.pop(key, child)) for key, child in store.items()]
        set_attribute(result, name, rebuild(store, stored))
    for name, child in fields.items():
        set_attribute(result, name, child)
    # Stores may point back at their owner, and only its own `__copy__` can point them at the new one.
    return copy.copy(result) if stores and hasattr(type(value), "__copy__") else result


def _bare_copy(value: Any) -> Any:
    """`copy.copy` recurses without end on an object whose `__getattr__` reads one of its attributes."""
    try:
        result = object.__new__(type(value))
    except TypeError:  # a part of it is written in C
        return copy.copy(value)
    for name, item in (attributes(value) or {}).items():
        set_attribute(result, name, item)
    return result


def _shallow_copy(mapping: Any) -> Any:
    """A mapping that can be written to without changing this one."""
    if isinstance(mapping, dict):
        result = copy.copy(mapping)
        if getattr(mapping, "__dict__", None) is mapping:
            result.__dict__ = result
        return result
    result = copy.copy(mapping) if hasattr(type(mapping), "__copy__") else _bare_copy(mapping)
    originals = attributes(mapping) or {}
    for name, store in (attributes(result) or {}).items():
        if isinstance(store, MutableMapping) and store is originals.get(name):
            set_attribute(result, name, _shallow_copy(store))
    return result
