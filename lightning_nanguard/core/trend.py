"""Robust running statistics of the loss and the gradient norm. No non-finite value enters them."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any

from lightning_nanguard.core.level import LossLevel, Objective

_LEVEL = "level"  # its key in a saved state, beside the numbers of the series
_WINDOW = 64  # calm values that make the baseline
_FEWEST = 5
_BLOCK = 8  # values whose median is one point of the slow trend
_BLOCKS = 64
_PLATEAU = 25  # high values without a doubling, after which a modest rise counts as a new level
_PATIENCE = 200  # the same, for a rise of a thousandfold or more


class Signal(Enum):
    """The two values of an update that are followed."""

    LOSS = "loss"
    GRADIENT_NORM = "gradient norm"


class Level(IntEnum):
    """How a value stands to the usual ones."""

    USUAL = 0
    RAISED = 1
    HIGH = 2


class Series:
    """One signal of one optimizer over time.

    Args:
        factor: A value is high if it is this many times the median, and far outside the usual spread.
        growth: The slow trend is growing if it has risen this many times, and is still rising.
    """

    def __init__(self, factor: float, growth: float) -> None:
        self._factor = factor
        self._growth = growth
        self.values: deque[float] = deque(maxlen=_WINDOW)
        self.blocks: deque[tuple[int, float]] = deque(maxlen=_BLOCKS)  # (first step, median)
        self.median = 0.0
        self._raised_above = math.inf
        self._high_above = math.inf
        self.drift_since: int | None = None  # the last step at which the slow trend was near its best
        self.growing = False
        self.growth = 1.0  # how far it has risen since, if it is still rising
        self._block: list[float] = []
        self._block_start = 0
        self.floor = 1e-30  # a change smaller than this is nothing beside the run's other losses or gradients

    def add(self, step: int, value: float) -> Level:
        if value > self._high_above:
            level = Level.HIGH
        else:
            level = Level.RAISED if value > self._raised_above else Level.USUAL
            self.values.append(value)
        if not self._block:
            self._block_start = step
        self._block.append(value)
        if len(self._block) == _BLOCK:
            self.blocks.append((self._block_start, sorted(self._block)[_BLOCK // 2]))
            self._block = []
            self.refresh()
        elif len(self.values) < 2 * _BLOCK:
            self.refresh()
        return level

    def refresh(self) -> None:
        self.drift_since = None
        self.growth = 1.0
        self.growing = False
        if len(self.values) < _FEWEST:
            self.median = self.values[0] if self.values else 0.0  # a run can diverge from its first step
            limit = self.median + 100 * max(abs(self.median), self.floor)
            self._raised_above = self._high_above = limit if self.median else math.inf
            return
        ordered = sorted(self.values)
        self.median = ordered[len(ordered) // 2]
        spread = ordered[len(ordered) * 9 // 10] - self.median
        size = max(abs(self.median), 0.1 * abs(ordered[-1]), self.floor)
        self._raised_above = self.median + max(0.5 * size, spread)
        self._high_above = self.median + max((self._factor - 1) * size, 8 * spread)
        if len(self.blocks) >= 3:
            self._refresh_slow_trend()

    def _refresh_slow_trend(self) -> None:
        starts, levels = zip(*self.blocks)
        best = min(levels)
        unit = max(abs(best), 0.02 * abs(levels[0]), self.floor)  # a loss near 0 is no yardstick
        if levels[-1] > best + 0.5 * unit:
            self.drift_since = next(s for s, level in zip(starts[::-1], levels[::-1]) if level <= best + 0.5 * unit)
            if levels[-1] > levels[-2] > levels[-3]:
                self.growth = 1 + (levels[-1] - best) / unit
                self.growing = self.growth >= self._growth

    def rewind(self, step: int) -> None:
        self.blocks = deque(((start, level) for start, level in self.blocks if start + _BLOCK <= step), maxlen=_BLOCKS)
        self._block = []
        self.refresh()


@dataclass
class Episode:
    """A stretch of high values."""

    onset: int
    signal: Signal  # the one that was high first
    usual: float
    peak: float
    length: int = 0
    ratio: float = 1.0  # of the highest value of either signal to its median
    calm: int = 0  # usual values since the last high one
    doubled: tuple[int, float] = (0, 1.0)  # the length and the ratio when the ratio last doubled

    def note(self, ratio: float) -> None:
        self.ratio = max(self.ratio, ratio)
        if ratio > 2 * self.doubled[1]:
            self.doubled = self.length, ratio


class Trend:
    """Tells a spike, and a divergence with its onset, from the usual noise of the loss and the gradient norm."""

    def __init__(self) -> None:
        self._series: dict[int, tuple[Series, Series]] = {}  # by update within a batch: loss, gradient norm
        self._raised_since: int | None = None
        self._started_by = 0
        self.episode: Episode | None = None
        self.level = LossLevel()  # the guard feeds it, where it can test older weights

    def observe(self, step: int, key: int, loss: float | None, grad_norm: float | None) -> bool:
        """Add one update's values, and say whether either is high."""
        if key not in self._series:
            self._series[key] = _new_pair()
        if len(self._series) > 1:
            self._share_floors()
        losses, norms = self._series[key]
        level = max(
            self._add(step, key, Signal.LOSS, losses, loss),
            self._add(step, key, Signal.GRADIENT_NORM, norms, grad_norm or None),
        )
        if level is Level.USUAL:
            self._raised_since = None
        elif self._raised_since is None:
            self._raised_since = step
        if self.episode:
            self._follow(self.episode, level is Level.HIGH, key)
        return level is Level.HIGH

    def end_episode(self) -> None:
        """The spike's update is not applied, so no divergence starts there."""
        self.episode = None

    @property
    def growth(self) -> Series | None:
        """A series that has risen slowly and far, and is still rising."""
        for losses, norms in self._series.values():
            if losses.growing or norms.growing:
                return losses if losses.growing else norms
        return None

    @property
    def onset(self) -> int | None:
        """The step at which a divergence that is still going on began."""
        episode = self.episode
        growth = self.growth
        slow = growth.drift_since + _BLOCK if growth and growth.drift_since is not None else None
        if episode and (episode.length >= 3 or (episode.ratio >= 1e3 and not episode.calm)):
            # The slow trend knows the step only to within a block.
            return slow if slow is not None and slow < episode.onset - _BLOCK else episode.onset
        return slow

    @property
    def rising_signal(self) -> Signal | None:
        """That of the divergence which is going on."""
        if self.episode:
            return self.episode.signal
        growing = (signal for pair in self._series.values() for signal, series in zip(Signal, pair) if series.growing)
        return next(growing, None)

    @property
    def drift_since(self) -> int | None:
        """The step since which the loss has been above its best. It may or may not turn into a divergence."""
        if self.level.objective is Objective.MINIMISED:
            return None if self.level.is_calm else self.level.calm_at
        return min(
            (loss.drift_since for loss, _ in self._series.values() if loss.drift_since is not None), default=None
        )

    def accept(self, step: int) -> None:
        """Older weights do no better, so the present values are the usual ones from `step` on."""
        self.reset()
        self.level.accept(step)

    def rewind(self, step: int) -> None:
        self.level.start_from(step)
        self.episode = self._raised_since = None
        for pair in self._series.values():
            for series in pair:
                series.rewind(step)

    def reset(self) -> None:
        self._series.clear()
        self.episode = self._raised_since = None

    def state(self) -> list[Any]:
        series: list[Any] = [
            [key, [[list(s.values), list(map(list, s.blocks))] for s in pair]] for key, pair in self._series.items()
        ]
        return [*series, [_LEVEL, self.level.state()]] if self.level.state() else series

    def load(self, state: list[Any]) -> None:
        entries = dict(state)
        self.level.load(entries.pop(_LEVEL, []))
        for key, saved in entries.items():
            self._series[key] = _new_pair()
            for series, (values, blocks) in zip(self._series[key], saved):
                series.values.extend(values)
                series.blocks.extend((step, level) for step, level in blocks)
                series.refresh()

    def _share_floors(self) -> None:
        for same_signal in zip(*self._series.values()):
            floor = max(0.1 * abs(series.median) for series in same_signal)
            for series in same_signal:
                series.floor = floor or series.floor

    def _add(self, step: int, key: int, signal: Signal, series: Series, value: float | None) -> Level:
        if value is None or math.isnan(value):
            return Level.USUAL
        value = max(-1e38, min(value, 1e38))  # the norm of finite gradients can overflow
        level = series.add(step, value)
        if level is Level.HIGH:
            if self.episode is None:
                onset = step if self._raised_since is None else self._raised_since
                self.episode = Episode(onset, signal, series.median, value)
                self._started_by = key
            if signal is self.episode.signal:
                self.episode.peak = max(self.episode.peak, value)
            self.episode.note(value / max(abs(series.median), series.floor))
        return level

    def _follow(self, episode: Episode, high: bool, key: int) -> None:
        if high:
            episode.length += 1
            episode.calm = 0
        elif key == self._started_by:
            episode.calm += 1
        if episode.calm >= 2:
            self.episode = None
        elif episode.length - episode.doubled[0] >= (_PLATEAU if episode.ratio < 1e3 else _PATIENCE):
            self.episode = None
            for series in (series for pair in self._series.values() for series in pair):
                series.values.clear()
                series.refresh()


def _new_pair() -> tuple[Series, Series]:
    return Series(factor=4, growth=10), Series(factor=10, growth=100)
