"""Nested batches: tuples, lists, mappings, dataclasses and plain objects, with tensors at the leaves."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

_ATOMS = (str, bytes, int, float, bool, type(None))
_LEAVES = frozenset((Tensor, *_ATOMS))
_CONTAINERS = (list, tuple, Mapping)
_DEEPEST = 8
_LONGEST = 4096  # items. A longer container inside an object is a dataset or a vocabulary that rides along.


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """The (key, child) pairs of a container; None for a leaf."""
    kind = type(value)
    if kind is list or kind is tuple:
        return list(enumerate(value))
    if isinstance(value, (Tensor, *_ATOMS)):
        return None
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value))
    if callable(value) or isinstance(value, nn.Module | Iterator | Enum):
        return None
    return list(vars(value).items()) if hasattr(value, "__dict__") else _slots(value)


def rebuild(value: Any, items: list[tuple[Any, Any]]) -> Any:
    """A container like `value` that holds `items`."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(child for _, child in items)
    if kind is dict:
        return dict(items)
    if isinstance(value, tuple):
        return tuple.__new__(kind, [child for _, child in items])
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return kind(dict(items))
    result = copy.copy(value)
    if isinstance(value, MutableMapping) and not isinstance(value, dict):
        for name, store in vars(value).items():  # a wrapper's shallow copy would write into the original's dict
            if type(store) is dict:
                vars(result)[name] = dict(store)
    for key, child in items:
        if isinstance(value, Mapping | list):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result


def map_tensors(value: Any, function: Callable[[str, Tensor], Any], objects: bool = True) -> Any:
    """A copy of the containers, with `function(dotted path, tensor)` in place of each tensor.

    Without `objects`, anything but tuples, lists and mappings keeps its identity, as a cache that is filled must.
    """

    def visit(value: Any, path: str, depth: int, seen: set[int] | None) -> Any:
        if isinstance(value, Tensor):
            return function(path, value)
        # An object without tensors is a tokenizer or a config that rides along.
        if not (isinstance(value, _CONTAINERS) or (objects and tensors_in(value, depth=depth))):
            return value
        items, seen = _enter(value, depth, seen)
        if items is None:
            return value
        prefix = f"{path}." if path else ""
        mapped = [(k, v if type(v) in _ATOMS else visit(v, f"{prefix}{k}", depth + 1, seen)) for k, v in items]
        return rebuild(value, mapped)

    return visit(value, "", 0, None)


def tensors_in(value: Any, path: str = "", depth: int = 0, seen: set[int] | None = None) -> dict[str, Tensor]:
    """Every tensor, by its dotted path."""
    if isinstance(value, Tensor):
        return {path: value}
    found: dict[str, Tensor] = {}
    prefix = f"{path}." if path else ""
    usual = depth == 0 and type(value) in (list, tuple)  # this runs on every step
    items, seen = (enumerate(value), seen) if usual else _enter(value, depth, seen)
    for key, child in items or ():
        if isinstance(child, Tensor):
            found[f"{prefix}{key}"] = child
        elif type(child) not in _ATOMS:
            found.update(tensors_in(child, f"{prefix}{key}", depth + 1, seen))
    return found


def copy_containers(value: Any) -> Any:
    """New containers around the same tensors. This runs on every step, so the usual ones take a short cut."""
    kind = type(value)
    if kind is tuple or kind is list:
        if _LEAVES.issuperset(map(type, value)):
            return kind(value)
        return kind([item if type(item) in _LEAVES else copy_containers(item) for item in value])
    if kind is dict:
        return {key: item if type(item) in _LEAVES else copy_containers(item) for key, item in value.items()}
    return map_tensors(value, lambda _, tensor: tensor)


def clone(value: Any) -> Any:
    return map_tensors(value, lambda _, tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad))


def field_at(batch: Any, path: str) -> Any:
    """The part of a batch at a dotted path, in which `*` stands for each item of a list. Raises KeyError."""
    if path.startswith("*.") and isinstance(batch, list | tuple):
        return [field_at(item, path[2:]) for item in batch]
    for key, child in children(batch) or ():
        if path == str(key):
            return child
        if path.startswith(f"{key}."):
            return field_at(child, path[len(f"{key}.") :])
    raise KeyError(path)


def sample_index(batch: Any, path: str) -> int | None:
    """The sample that a path leads into, where the batch holds a list with an item per sample."""
    size, parts = batch_size(batch), path.split(".")
    for depth in range(1, len(parts)):
        holder = field_at(batch, ".".join(parts[:depth])) if parts[depth].isdigit() else None
        if _lists_samples(holder, size) and len(holder) == size:  # type: ignore[arg-type]
            return int(parts[depth])
    return None


def batch_size(batch: Any) -> int | None:
    """The most common length of the batch's fields."""
    counts = Counter(_lengths(batch, 0, None))
    return counts.most_common(1)[0][0] if counts else None


def replace_samples(batch: Any, size: int, rows: Collection[int], donor: Any, sources: Mapping[int, int]) -> Any:
    """`batch` with each sample in `rows` replaced by the donor's sample `sources[row]`.

    Raises ValueError if the donor's samples have another shape.
    """

    def replace(value: Any, other: Any, depth: int, seen: set[int] | None) -> Any:
        if isinstance(value, PackedSequence):
            raise ValueError("a packed sequence has no rows")
        if isinstance(value, Tensor):
            if not value.ndim or len(value) != size:
                return value
            if (
                not isinstance(other, Tensor)
                or other.shape[1:] != value.shape[1:]
                or len(other) <= max(sources.values())
            ):
                raise ValueError("the shapes differ")
            result = value.detach().clone()
            result[list(rows)] = other.detach()[[sources[row] for row in rows]]
            return result.requires_grad_(value.requires_grad)
        items, seen = _enter(value, depth, seen)
        if items is None:
            return value
        others = dict(children(other) or ())
        if depth and len(items) == size and _lists_samples(value, size):
            if any(sources[row] not in others for row in rows):
                raise ValueError("the lengths differ")
            return rebuild(value, [(key, others[sources[key]] if key in rows else child) for key, child in items])
        return rebuild(value, [(key, replace(child, others.get(key), depth + 1, seen)) for key, child in items])

    return replace(batch, donor, 0, None)


def bad_rows(tensor: Tensor) -> list[int]:
    bad = ~torch.isfinite(tensor)
    return bad.reshape(len(bad), -1).any(dim=1).nonzero().flatten().tolist()


def _enter(value: Any, depth: int, seen: set[int] | None) -> tuple[list[tuple[Any, Any]] | None, set[int] | None]:
    """The children to visit. From the first object down, `seen` holds the objects met, since they may form cycles."""
    if depth >= _DEEPEST:
        return None, seen
    if isinstance(value, _CONTAINERS):
        return (None if seen is not None and len(value) > _LONGEST else children(value)), seen
    seen = set() if seen is None else seen
    known = id(value) in seen
    seen.add(id(value))
    return (None if known else children(value)), seen


def _lists_samples(value: Any, size: int | None = None) -> bool:
    """Whether this is a list with an item per sample, as a custom `collate_fn` makes, and not a group of fields."""
    if type(value) not in (list, tuple) or not value:
        return False
    if not all(isinstance(item, Tensor) for item in value):
        return len({type(item) for item in value}) == 1 and not isinstance(value[0], list | tuple)
    lengths = {len(item) if item.ndim else None for item in value}
    if size is not None:
        return lengths != {size}
    return len(lengths) > 1 or (len(value) > 3 and len({item.ndim for item in value}) == 1)


def _lengths(value: Any, depth: int, seen: set[int] | None) -> Iterator[int]:
    if isinstance(value, Tensor):
        yield from value.shape[:1]
    elif not isinstance(value, PackedSequence):
        items, seen = _enter(value, depth, seen)
        if items and depth and _lists_samples(value):
            yield len(value)
        else:
            for _, child in items or ():
                yield from _lengths(child, depth + 1, seen)


def _slots(value: Any) -> list[tuple[Any, Any]] | None:
    names = getattr(type(value), "__dataclass_fields__", None)
    return [(name, getattr(value, name)) for name in names] if names else None
