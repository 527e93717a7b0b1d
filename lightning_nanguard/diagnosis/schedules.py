"""Learning rates that are negative or not finite, and the line of the schedule that makes them so."""

from __future__ import annotations

import inspect
import math
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor

from lightning_nanguard.core.diagnosis import SourceLine
from lightning_nanguard.core.setup import schedulers_of
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.tracing.provenance import source_line
from lightning_nanguard.diagnosis.tracing.sites import Code, CodeOwners, Line

ADVICE = (
    "make the schedule valid for every step of the run: hold it at its last value past its planned end, or take that "
    "end from trainer.estimated_stepping_batches"
)


@dataclass(frozen=True)
class Schedule:
    """What sets an optimizer's rate. `source` is None unless the user wrote its formula."""

    description: str
    source: SourceLine | None


def rate_of(group: Mapping[str, object]) -> float | None:
    rate = group.get("lr")
    return float(rate) if isinstance(rate, float | int | Tensor) else None


def negative_rate(context: DiagnosisContext) -> float | None:
    """The lowest rate of the faulty optimizer, now or when a divergence began, if it is below 0."""
    groups = context.optimizer.param_groups if context.model.optimizers.main else []
    rates = [rate for rate in map(rate_of, groups) if rate is not None]
    divergence = context.history.divergence
    lowest = min([*rates, *(divergence.rates if divergence else ())], default=0.0)
    return lowest if lowest < 0 else None


def schedule_of(context: DiagnosisContext) -> Schedule | None:
    scheduler = next(iter(schedulers_of(context.optimizer, context.model.topology.schedulers)), None)
    if scheduler is None:
        return None
    line = _formula(CodeOwners(context.model), scheduler)
    description = f"{type(scheduler).__name__} at its step {getattr(scheduler, 'last_epoch', '?')}"
    return Schedule(description, line and source_line(line))


def _formula(owners: CodeOwners, scheduler: Any) -> Line | None:
    functions = [*getattr(scheduler, "lr_lambdas", ()), getattr(scheduler, "get_lr", None)]
    codes = [getattr(inspect.unwrap(function), "__code__", None) for function in functions if function]
    own = [code for code in codes if code and owners.of(code.co_filename) is Code.USER]
    if not own:
        return None
    return _first_bad_line(owners, scheduler.get_lr) or (own[0].co_filename, own[0].co_firstlineno)


def _first_bad_line(owners: CodeOwners, compute: Callable[[], Any]) -> Line | None:
    """The user's line that first gives a number that is not finite, or else the first that returns a negative one."""
    non_finite: list[Line] = []
    negative: list[Line] = []
    latest: dict[FrameType, int] = {}

    def watch(frame: FrameType, event: str, result: Any) -> Any:
        if owners.of(frame.f_code.co_filename) is not Code.USER:
            return None
        returned = _numbers([result] if event == "return" else [])
        if frame in latest:
            line = frame.f_code.co_filename, latest[frame]
            if not all(map(_is_finite, _numbers(list(frame.f_locals.values())) + returned)):
                non_finite.append(line)
            elif any(number.real < 0 for number in returned):
                negative.append(line)
        latest[frame] = frame.f_lineno
        return watch

    debugger = sys.gettrace()
    sys.settrace(watch)
    try:
        with warnings.catch_warnings(action="ignore"), suppress(Exception):
            compute()
    finally:
        sys.settrace(debugger)
    return next(iter(non_finite or negative), None)


def _numbers(values: list[Any]) -> list[complex]:
    flat = [item for value in values for item in (value[:64] if isinstance(value, list) else [value])]
    flat = [each.item() if isinstance(each, Tensor | np.generic) and not each.ndim else each for each in flat]
    return [each for each in flat if isinstance(each, float | complex)]


def _is_finite(number: complex) -> bool:
    return not isinstance(number, complex) and math.isfinite(number)
