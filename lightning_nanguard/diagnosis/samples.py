"""Which samples of a batch are to blame: those whose replacement makes the step finite."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning_nanguard import batches, tensors
from lightning_nanguard.diagnosis.origin import Origin
from lightning_nanguard.diagnosis.replay import Change, replay
from lightning_nanguard.diagnosis.scene import Scene
from lightning_nanguard.records import Experiment
from lightning_nanguard.steps import Step

_MOST_REPLAYS = 14


class _Spent(Exception):
    pass


def in_field(batch: Any, path: str) -> list[int] | None:
    """The samples that are non-finite in one field."""
    size, tensor = batches.batch_size(batch), batches.tensors_in(batch).get(path)
    if tensor is None or not tensors.is_dense(tensor):
        return None
    listed = batches.sample_index(batch, path)
    if listed is not None:
        return [listed]
    return batches.bad_rows(tensor) if tensor.ndim and len(tensor) == size else None


def ids(batch: Any, field: str | None, rows: Sequence[int] | None) -> tuple[str | int, ...] | None:
    """Raises KeyError if the batch has no such field."""
    if field is None or not rows:
        return None
    column = batches.field_at(batch, field)
    values = [column[row] for row in rows]
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    return tuple(value if isinstance(value, int | str) else str(value) for value in values)


def search(scene: Scene, step: Step, origin: Origin) -> tuple[list[int] | None, Experiment | None]:
    size = batches.batch_size(step.batch)
    if _time_first(scene, step.batch):
        return None, None
    if not size or size == 1:
        return ([0] if size and origin.phase == "input" else None), None
    hunt = _Hunt(scene, step, size)
    hint = in_field(step.batch, origin.event.op) if origin.phase == "input" else _hint(origin, size)
    with suppress(_Spent):
        hunt.run(hint, certain=origin.phase == "input")
    if hunt.best is not None and hunt.exact and len(hunt.best) < size:
        shown = ", ".join(map(str, hunt.best)) if len(hunt.best) <= 4 else f"{len(hunt.best)}"
        change = f"sample{'s' * (len(hunt.best) > 1)} {shown}" if len(hunt.best) <= 4 else f"{shown} samples"
        return hunt.best, Experiment(f"{change} replaced", "finite", True)
    rows = hint if origin.phase == "input" else None
    if hunt.best is not None:
        return rows, Experiment(f"{len(hunt.best)} of {size} samples replaced", "finite; not narrowed further", True)
    if hunt.tested_all:
        return rows, Experiment("other samples", "fails too, so no sample is to blame", False)
    return rows, None


def _time_first(scene: Scene, batch: Any) -> bool:
    """Whether the first dimension may well be time: a layer expects that, and the fields agree in the second too."""
    shapes = {tensor.shape[:2] for tensor in batches.tensors_in(batch).values()}
    layers = (module for module in scene.layout.all_modules if getattr(module, "batch_first", True) is False)
    return len(shapes) == 1 and len(shapes.pop()) == 2 and any(True for _ in layers)


def _hint(origin: Origin, size: int) -> list[int] | None:
    """The rows that were non-finite at the origin, if its first dimension runs over the samples."""
    for event in origin.chain[origin.chain.index(origin.event) :][:6]:
        if event.shape and event.shape[0] % size == 0 and event.rows:
            rows = sorted({row * size // event.shape[0] for row in event.rows})
            return rows if len(rows) < size else None
    return None


class _Hunt:
    def __init__(self, scene: Scene, step: Step, size: int) -> None:
        self._scene, self._step, self._size = scene, step, size
        self._replays = 0
        self.best: list[int] | None = None  # the smallest set that is known to be enough
        self.exact = self.tested_all = False

    def run(self, hint: list[int] | None, certain: bool) -> None:
        everything, half = list(range(self._size)), self._size // 2
        if hint and self._clean(hint):
            start = hint
            self.exact = certain or len(hint) > 4  # each of them was seen to fail
        elif (result := self._clean(everything)) is not None:
            start, self.tested_all = everything if result else [], True
        else:  # no other batch fits, so one half must stand in for the other
            start = next((rows for rows in (everything[:half], everything[half:]) if self._clean(rows)), [])
        if start and not self.exact:
            self.best, self.exact = sorted(self._narrow(start, [])), True

    def _narrow(self, rows: list[int], also: list[int]) -> list[int]:
        """The least part of `rows` that must be replaced, beside `also`. Replacing all of both is enough."""
        if len(rows) == 1:
            return rows
        left, right = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        if self._clean(left + also):
            return self._narrow(left, also)
        needed = self._narrow(right, also + left)
        return needed if self._clean(needed + also) else self._narrow(left, also + needed) + needed

    def _clean(self, rows: list[int]) -> bool | None:
        """Replacing, unlike removing, keeps shapes and random numbers as they were."""
        batch, donor = self._step.batch, self._scene.donor
        others = [row for row in range(self._size) if row not in rows]
        options = [(donor.batch, list(range(batches.batch_size(donor.batch) or 0)))] if donor and donor.args else []
        for source, usable in [*options, (batch, others)]:
            if not usable:
                continue
            sources = {
                row: usable[(row if source is not batch else index) % len(usable)] for index, row in enumerate(rows)
            }
            try:
                changed = batches.replace_samples(batch, self._size, rows, source, sources)
            except ValueError:
                continue
            self._replays += 1
            if self._replays > _MOST_REPLAYS:
                raise _Spent
            finite = replay(self._scene, self._step, Change(batch=changed)).finite
            if finite and (self.best is None or len(rows) < len(self.best)):
                self.best = sorted(rows)
            return finite
        return None
