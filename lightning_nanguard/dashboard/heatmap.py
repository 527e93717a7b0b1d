"""Columns of per-layer values, joined into one layers-by-time grid."""

from __future__ import annotations

import base64
import warnings
from typing import Any

import numpy as np

from lightning_nanguard.dashboard.documents import Document

MEASURES = ("headroom", "gradient")
MOST_COLUMNS = 300
LOW_HEADROOM = 2.0  # bits
GRADIENT_JUMP = 100.0  # times the layer's median


def heatmap(documents: list[Document], measure: str, start: float, end: float) -> dict[str, Any]:
    """The grid between two logger steps.

    `values` is base64 of little-endian float32, a row per layer. NaN means not measured. A value that was not finite
    is the measure's worst: minus infinity for headroom, plus infinity for a gradient.
    """
    # A resumed run can pass a step twice; the later column counts.
    latest = {item.data["step"]: item for item in documents if item.data["measure"] == measure}
    columns = sorted(latest.values(), key=lambda item: (item.x, item.data["step"]))
    names = merged_names([column.data["names"] for column in columns])
    grid = _grid(columns, names, -np.inf if measure == "headroom" else np.inf)
    xs = np.array([column.x for column in columns], dtype=np.float64)
    # A column lasts until the next, so the one before `start` is in view.
    low, high = max(0, int(np.searchsorted(xs, start, "left")) - 1), int(np.searchsorted(xs, end, "right"))
    starts = _bins(xs[low:high])
    worst = np.fmin if measure == "headroom" else np.fmax
    shown = worst.reduceat(grid[:, low:high], starts, axis=1) if len(starts) else grid[:, :0]
    first = _first(grid, measure, low, high)
    return {
        "measure": measure,
        "names": names,
        "xs": [columns[low + index].x for index in starts],
        "steps": [columns[low + index].data["step"] for index in starts],
        "pooled": len(starts) < high - low,
        "values": base64.b64encode(shown.astype("<f4").tobytes()).decode(),
        "first": first and {"row": first[0], "x": columns[first[1]].x, "step": columns[first[1]].data["step"]},
    }


def merged_names(lists: list[tuple[str, ...]]) -> list[str]:
    """Every name once, in model order: a layer that appears later goes after the one that precedes it there."""
    following: dict[str | None, str | None] = {None: None}
    for names in dict.fromkeys(lists):
        previous = None
        for name in names:
            if name not in following:
                following[name], following[previous] = following[previous], name
            previous = name
    merged, current = [], following[None]
    while current is not None:
        merged.append(current)
        current = following[current]
    return merged


def _grid(columns: list[Document], names: list[str], not_finite: float) -> np.ndarray:
    row_of = {name: row for row, name in enumerate(names)}
    rows: dict[int, np.ndarray] = {}
    grid = np.full((len(columns), len(names)), np.nan, dtype=np.float32)
    for index, column in enumerate(columns):
        own, values = column.data["names"], column.data["values"]
        if id(own) not in rows:
            rows[id(own)] = np.array([row_of[name] for name in own], dtype=np.intp)
        grid[index, rows[id(own)]] = np.where(np.isfinite(values), values, not_finite)
    return grid.T


def _bins(xs: np.ndarray) -> np.ndarray:
    """The index at which each shown column starts. Columns too close to tell apart are pooled."""
    if len(xs) > MOST_COLUMNS and xs[-1] > xs[0]:
        xs = np.floor((xs - xs[0]) / (xs[-1] - xs[0]) * (MOST_COLUMNS - 1))
    return np.unique(xs, return_index=True)[1]


def _first(grid: np.ndarray, measure: str, low: int, high: int) -> tuple[int, int] | None:
    """The row and column where a layer first crossed the line; of several at once, the one furthest over it."""
    view = grid[:, low:high]
    if not view.size:
        return None
    if measure == "headroom":
        excess = LOW_HEADROOM - view
    else:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", RuntimeWarning)  # a layer with no finite norm has no median
            usual = np.nanmedian(np.where(np.isfinite(grid) & (grid > 0), grid, np.nan), axis=1, keepdims=True)
            excess = view / usual - GRADIENT_JUMP
        # One bad value in a backward pass spoils every layer before it at once, which says nothing of who was first.
        excess[np.isinf(view)] = np.nan
    over = np.flatnonzero((excess > 0).any(axis=0))
    return (int(np.nanargmax(excess[:, over[0]])), low + int(over[0])) if len(over) else None
