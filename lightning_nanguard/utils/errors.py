"""Errors in the guard's own work, which must not end the run."""

from __future__ import annotations

import logging
import traceback
import warnings
from types import FrameType

_log = logging.getLogger("lightning_nanguard.errors")


class ContainedErrorWarning(UserWarning):
    """Something that training can do without has failed."""


class ErrorLog:
    """Turns such errors into warnings, one for each topic."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic in self._topics:
            return
        self._topics.add(topic)
        try:
            warnings.warn(f"NaNGuard: {message}", ContainedErrorWarning, stacklevel=2)
        except Warning as raised:  # a filter that turns warnings into errors must not end the run
            _log.warning("%s", raised)

    def suppress_and_warn(self, task: str) -> _Containment:
        return _Containment(self, task)


class _Containment:
    """A block whose exception becomes a warning."""

    def __init__(self, log: ErrorLog, task: str) -> None:
        self._log = log
        self._task = task

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._log.warn(self._task, f"{self._task} failed ({brief(error)}). Training goes on.")
        return True


def ended_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """The calls that it has ended, outermost first, with their lines.

    The frame that has caught it is left out. Reading that one's variables would tie it to the error in a cycle.
    """
    return list(traceback.walk_tb(error.__traceback__))[1:]


def release_frames(error: BaseException) -> None:
    """Drop the variables of the calls that it has ended, such as a step's activations."""
    traceback.clear_frames(error.__traceback__)
    for frame, _ in ended_frames(error):
        frame.f_locals  # noqa: B018  before Python 3.11.8, a copy that `locals()` has made goes only when it is read


def brief(error: BaseException) -> str:
    """The exception's class and the first line of its message."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return f"{type(error).__name__}: {lines[0][:200]}"
