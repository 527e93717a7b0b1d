"""One JSON document of an event file, checked far enough that nothing after this can trip on it."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np

from lightning_nanguard.records import FORMAT_VERSION

_TEXT, _NUMBER, _LIST = (str, NoneType), (int, NoneType), (list, NoneType)
_FIELDS: dict[str, dict[str, tuple[type, ...]]] = {
    "incident": {
        **dict.fromkeys(("cause", "action"), (str,)),
        **dict.fromkeys(("place", "file"), _TEXT),
        **dict.fromkeys(("repeat_of", "onset", "lost_steps"), _NUMBER),
        **dict.fromkeys(("samples", "sample_ids", "source", "path", "experiments"), _LIST),
        "step": (int,),
        "evidence": (dict, NoneType),
    },
    "finding": {"code": (str,), "severity": (str,), "step": (int,), "place": _TEXT, "message": (str,)},
    "status": {
        **dict.fromkeys(("steps", "lost_steps", "rollbacks"), (int,)),
        "state": (str,),
        "causes": (dict,),
        "remedies": (list,),
    },
    "layers": {"measure": (str,), "step": (int,), "names": (list,), "values": (list,)},
}
_ITEMS: dict[str, dict[str, tuple[type, ...]]] = {
    "incident": {"source": (list,), "path": (dict,), "experiments": (dict,)},
    "status": {"causes": (int,), "remedies": (dict,)},
    "layers": {"names": (str,), "values": (int, float, NoneType)},
}


@dataclass(frozen=True)
class Document:
    """`kind` is the stored one, or "damaged" or "newer" with no data. `x` is the logger's step."""

    id: str
    kind: str
    x: int
    time: float
    data: dict[str, Any]


def parse(id: str, x: int, time: float, tensor: np.ndarray) -> Document:
    try:
        data = json.loads(tensor.item())
        if data["version"] > FORMAT_VERSION:
            return Document(id, "newer", x, time, {})
        _check(data)
        return Document(id, data["kind"], x, time, _column(data) if data["kind"] == "layers" else data)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return Document(id, "damaged", x, time, {})


def _check(data: dict[str, Any]) -> None:
    for name, types in _FIELDS[data["kind"]].items():
        if type(data.get(name)) not in types:
            raise TypeError(name)
    for name, types in _ITEMS.get(data["kind"], {}).items():
        items = data.get(name) or ()
        if not set(map(type, items.values() if isinstance(items, dict) else items)).issubset(types):
            raise TypeError(name)


def _column(data: dict[str, Any]) -> dict[str, Any]:
    """A stored null becomes NaN."""
    if len(data["names"]) != len(data["values"]):
        raise ValueError("names and values differ in length")
    with np.errstate(over="ignore"):
        values = np.array(data["values"], dtype=np.float32)
    return {**data, "names": _shared(tuple(data["names"])), "values": values}


@functools.lru_cache(maxsize=64)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """The names are most of a column, and rarely change: keep one copy."""
    return names
