"""The updates that a GradScaler skips: routine probing, or a collapse that no lower scale will cure."""

from __future__ import annotations

from dataclasses import dataclass

from lightning_nanguard.steps import Reading, Step

FLOOR = 2.0**-6  # a healthy run with large gradients may settle a little below 1, but not this far
_UNFINISHED = 8  # skips in a row that count as a fault if the fit ends on them


@dataclass
class Streak:
    first: Step  # without its batch
    scale: float  # at the first skip
    length: int  # in updates
    batches: int
    reading: Reading  # of the latest skip
    told: bool = False  # it has been made an incident

    @property
    def collapsed(self) -> bool:
        return (self.reading.scale or 0.0) <= FLOOR


class Overflows:
    def __init__(self) -> None:
        self._streaks: dict[int, Streak] = {}
        self._warmed_up: set[int] = set()

    def observe(self, reading: Reading, first: Step, now: int) -> Streak | None:
        """The streak of this reading's optimizer, which goes on only while its updates are skipped."""
        key = id(reading.optimizer)
        if not reading.overflow:
            self._warmed_up.add(key)
            self._streaks.pop(key, None)
            return None
        start = Step(first.index, first.epoch, first.batch_idx, first.global_step)
        streak = self._streaks.setdefault(key, Streak(start, reading.scale or 0.0, 0, 0, reading))
        streak.length, streak.batches, streak.reading = streak.length + 1, now - streak.first.index + 1, reading
        return streak

    def unfinished(self) -> Streak | None:
        streaks = (streak for key, streak in self._streaks.items() if key in self._warmed_up)
        return next((streak for streak in streaks if streak.length >= _UNFINISHED), None)

    def clear(self) -> None:
        self._streaks.clear()
