"""Follows the healthy run: its trend and its stages. It tells the monitors, and shares what they find."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.health import Health, Observation, Spike, SyncedFlags
from lightning_nanguard.core.loop import TrainingLoop
from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.core.steps import StageChange, StepPosition
from lightning_nanguard.core.trend import Trend
from lightning_nanguard.detection.stages import InputChanges, ModelChanges
from lightning_nanguard.monitors.base import Monitor
from lightning_nanguard.reporting.progress import Progress
from lightning_nanguard.utils.errors import ErrorLog, brief

_TURNS = 4  # updates of one optimizer in a batch that get statistics of their own

_T = TypeVar("_T")


class Observer:
    """It changes nothing in the run, and a monitor that fails costs one warning.

    Attributes:
        step: The latest one.
        stage: The latest change, from the check after it on.
        latest: The running step's last update so far.
    """

    def __init__(self, loop: TrainingLoop, trend: Trend, progress: Progress, errors: ErrorLog) -> None:
        self.step = loop.position().step
        self.stage: StageChange | None = None
        self.latest: Observation | None = None
        self._loop = loop
        self._trend = trend
        self._progress = progress
        self._listeners: dict[Callable[..., Any], list[Any]] = defaultdict(list)  # bound methods, by `Monitor`'s
        self._errors = errors
        self._model_changes = ModelChanges()
        self._input_changes = InputChanges()
        self._announced: list[str] = []  # changes that the other ranks have yet to hear of
        self._turns: dict[int, int] = {}  # the updates in this batch, by optimizer
        self._has_seen_batch = False

    @property
    def stage_is_pending(self) -> bool:
        return bool(self._announced)

    def add(self, monitor: Monitor) -> None:
        for name, method in inspect.getmembers(Monitor, inspect.isfunction):
            if method is Monitor.on_new_model or getattr(type(monitor), name) is not method:
                self._listeners[method].append(getattr(monitor, name))
        for companion in monitor.companions:
            self.add(companion)

    def announce_stage(self, changes: list[str]) -> None:
        self._announced += changes

    def on_new_model(self, model: ModelIndex, previous: ModelIndex | None, step: int) -> None:
        """`previous` is None until a step has run."""
        if previous:
            self._announced += self._model_changes.between(previous, model, step)
        self._tell(Monitor.on_new_model, model, previous is None or self.stage_is_pending)

    def on_batch(self, position: StepPosition, batch: Any, fields: Mapping[str, Tensor]) -> None:
        self._announced += self._input_changes.in_batch(fields, position.epoch, lambda: self._loop.is_last_batch)
        is_first = not self._has_seen_batch
        self._has_seen_batch = True
        self._turns.clear()
        self.latest = None
        self._tell(Monitor.on_step_start, position.step, is_first or self.stage_is_pending)
        self._tell(Monitor.on_batch, batch)

    def on_after_backward(self) -> None:
        self._tell(Monitor.on_after_backward)

    def on_health(self, health: Health) -> None:
        """Any check's result, before a fault is looked for."""
        if SyncedFlags.NEW_STAGE in health.flags:
            stage = self.stage = StageChange(
                self.step, "; ".join(dict.fromkeys(self._announced)) or "a change on another rank"
            )
            self._announced = []
            self._trend.reset()
            self._progress.losses.begin_stage()
            self._tell(Monitor.on_new_stage, stage)

    def on_check(self, observation: Observation) -> tuple[Observation, Spike | None]:
        """The first check of an update. Gives it back with its place in the trend."""
        index = observation.optimizer_index
        turn = self._turns.get(index, 0)
        self._turns[index] = turn + 1
        series = _TURNS * index + min(turn, _TURNS - 1)
        health = observation.health
        is_high = observation.is_usable and self._trend.observe(observation.step, series, health.loss, health.grad_norm)
        observed = self.latest = observation.in_trend(series, is_high)
        self._progress.add(observed)
        spike = next(filter(None, self._tell(Monitor.on_check, observed)), None)
        if spike:
            self._trend.end_episode()
        return observed, spike

    def on_update_start(self, observation: Observation) -> None:
        self._tell(Monitor.on_update_start, observation)

    def on_update_end(self) -> None:
        self._tell(Monitor.on_update_end)

    def on_step_end(self) -> None:
        self._tell(Monitor.on_step_end)

    def on_fault(self, fault: Fault) -> None:
        self._tell(Monitor.on_fault, fault)

    def on_epoch_end(self) -> None:
        self._tell(Monitor.on_epoch_end)

    def close(self) -> None:
        self._tell(Monitor.close)

    def _tell(self, method: Callable[..., _T], *args: Any) -> list[_T]:
        answers = []
        for listener in self._listeners[method]:
            try:
                answers.append(listener(*args))
            except Exception as error:
                name = listener.__self__.name
                self._errors.warn(name, f"the {name} monitor failed ({brief(error)}). Training goes on.")
        return answers
