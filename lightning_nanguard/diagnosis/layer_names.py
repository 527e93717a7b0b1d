"""Which tensor of an edited model is which of the saved one, though layers have been added or taken out."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lightning_nanguard.core.model_index import ModelIndex

Shapes = Mapping[str, tuple[int, ...] | None]  # None for a lazy layer's
_Layers = dict[str, tuple[Any, ...]]
_NUMBER = re.compile(r"\b\d+\b")


def shapes_of(model: ModelIndex) -> Shapes:
    """A buffer's own shape may grow with the run."""
    parameters = {name: tuple(model.shapes[name]) if name in model.shapes else None for name in model.parameters}
    return parameters | dict.fromkeys(model.buffer_owners)


def matched(then: Shapes, now: Shapes) -> dict[str, str]:
    """The present name of each earlier tensor that has one."""
    layers = _renumbered(_layers(then), _layers(now))
    taken = set(layers.values())
    names = {}
    for name, shape in then.items():
        layer, dot, key = name.rpartition(".")
        target = layers.get(layer, layer) + dot + key
        is_free = layer in layers or layer not in taken
        if is_free and target in now and (None in (shape, now[target]) or shape == now[target]):
            names[name] = target
    return names


def _renumbered(old: _Layers, new: _Layers) -> dict[str, str]:
    """A layer that is put into a `Sequential`, or taken out, gives those after it other names but keeps their order."""
    if old.items() <= new.items() or new.items() <= old.items():
        return {}
    fewer, more = sorted((old, new), key=len)
    remaining = iter(more.items())
    pairs = [(name, next((other for other, its in remaining if its == form), None)) for name, form in fewer.items()]
    found = {name: other for name, other in pairs if other is not None}
    if len(found) < len(fewer):
        return {}
    return found if fewer is old else {other: name for name, other in found.items()}


def _layers(shapes: Shapes) -> _Layers:
    """In the order of their numbers, each with all else that tells it from its neighbours."""
    held: dict[str, list[Any]] = defaultdict(list)
    for name in sorted(shapes, key=lambda name: _NUMBER.sub(lambda number: number[0].zfill(9), name)):
        layer, _, key = name.rpartition(".")
        if shapes[name] is not None:
            held[layer].append((key, shapes[name]))
    return {layer: (_NUMBER.sub("", layer), *entries) for layer, entries in held.items()}
