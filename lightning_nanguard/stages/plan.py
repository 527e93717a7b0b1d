"""The stages of `ProgressiveResizing`, as the user has written them down."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from lightning_nanguard.utils import arguments

Size = int | tuple[int, ...] | None  # None is the size that the batch comes in

_KEYS = (
    "epoch",
    "step",
    "size",
    "ramp_by",
    "batch_size",
    "lr_factor",
    "schedule",
    "warmup_steps",
    "freeze",
    "unfreeze",
)


class Unit(StrEnum):
    """What the starts of the stages count. A pickle may hold it as plain text, so it is compared with `==`."""

    EPOCH = "epoch"
    STEP = "step"


@dataclass(frozen=True)
class Stage:
    """One entry of `stages`, with what it has inherited from the one before.

    Attributes:
        ramp_by: The size moves to that of the next stage, in steps of this length.
        batch_size: None is the loader's own.
        restarts_schedule: Its schedulers start over, and the earlier ones end where it begins.
    """

    start: int
    size: Size
    freeze: list[str]
    unfreeze: list[str]
    warmup_steps: int
    ramp_by: int | None = None
    batch_size: int | None = None
    lr_factor: float = 1.0
    restarts_schedule: bool = False

    @property
    def changes_optimizers(self) -> bool:
        return bool(self.freeze or self.unfreeze or self.restarts_schedule)

    def rate_factor(self, batches_done: int) -> float:
        """For the update of the batch that follows this many of the stage."""
        return self.lr_factor * min(1.0, (batches_done + 1) / max(1, self.warmup_steps))


@dataclass(frozen=True)
class Ramp:
    """A size on the way between two others, at `progress` from 0 to 1."""

    start: Size
    end: Size
    progress: float
    increment: int

    def length(self, start: int, end: int) -> int:
        """Each length on the way gets an equal share of the time, and `end` is left to the next stage."""
        increments = -(-abs(end - start) // self.increment)
        distance = int(self.progress * increments) * self.increment
        return min(start + distance, end) if start < end else max(start - distance, end)


def parse(entries: Any) -> tuple[Unit, list[Stage]]:
    if not isinstance(entries, Sequence) or not entries or not all(isinstance(entry, Mapping) for entry in entries):
        arguments.refuse("stages", entries, "a list of mappings, such as [{'epoch': 0, 'size': 64}]")
    unit = Unit.STEP if "step" in entries[0] else Unit.EPOCH
    stages = [Stage(-1, None, [], [], 0)]
    for index, entry in enumerate(entries):
        stages.append(_stage(f"stages[{index}]", entry, unit, stages[-1]))
    del stages[0]
    for index, (stage, following) in enumerate(zip(stages, [*stages[1:], None])):
        if stage.ramp_by and (following is None or not _can_ramp(stage.size, following.size)):
            allowed = "followed by a stage with another size, of as many lengths, for `ramp_by` to lead to"
            arguments.refuse(f"stages[{index}]", dict(entries[index]), allowed)
    return unit, stages


def _stage(name: str, entry: Mapping[str, Any], unit: Unit, previous: Stage) -> Stage:
    if unknown := [key for key in entry if key not in _KEYS]:
        arguments.refuse(name, unknown[0], f"a mapping whose keys are among {', '.join(_KEYS)}")
    if unit not in entry or ("epoch" in entry and "step" in entry):
        arguments.refuse(name, dict(entry), "started by `epoch` or by `step`, the same in every stage")
    if "batch_size" in entry and unit == Unit.STEP:
        arguments.refuse(name, dict(entry), "started by `epoch`, since a batch size changes only between epochs")
    lr_factor = entry.get("lr_factor", previous.lr_factor)
    if not 0 < arguments.number(f"{name}.lr_factor", lr_factor, 0) < float("inf"):
        arguments.refuse(f"{name}.lr_factor", lr_factor, "a finite number above 0")
    schedule = arguments.choice(f"{name}.schedule", entry.get("schedule", "continue"), ("continue", "fresh"))

    def optional_whole(key: str, default: int | None) -> int | None:
        return arguments.whole(f"{name}.{key}", entry[key], 1) if key in entry else default

    return Stage(
        start=arguments.whole(f"{name}.{unit}", entry[unit], previous.start + 1),
        size=_size(f"{name}.size", entry.get("size", previous.size)),
        freeze=arguments.names(f"{name}.freeze", entry.get("freeze", ())),
        unfreeze=arguments.names(f"{name}.unfreeze", entry.get("unfreeze", ())),
        warmup_steps=arguments.whole(f"{name}.warmup_steps", entry.get("warmup_steps", 0), 0),
        ramp_by=optional_whole("ramp_by", None),
        batch_size=optional_whole("batch_size", previous.batch_size),
        lr_factor=float(lr_factor),
        restarts_schedule=schedule == "fresh",
    )


def _size(name: str, size: Any) -> Size:
    if isinstance(size, list | tuple) and 1 <= len(size) <= 3:
        return tuple(arguments.whole(name, length, 1) for length in size)
    if size is not None and (type(size) is not int or size < 1):
        arguments.refuse(name, size, "a length of at least 1, a list of 1 to 3 lengths, or None")
    return size


def _can_ramp(start: Size, end: Size) -> bool:
    return start != end and len({len(size) for size in (start, end) if isinstance(size, tuple)}) < 2
