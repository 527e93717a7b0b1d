"""Failures that must not end the run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Failures:
    """Turns a failure of something that training can do without into one warning."""

    def __init__(self, fallback: Callable[[str], None]) -> None:
        self._fallback = fallback
        self._said: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic in self._said:
            return
        self._said.add(topic)
        try:
            warnings.warn(f"NaNGuard: {message}", stacklevel=2)
        except Warning as raised:  # a filter that turns warnings into errors must not end the run
            self._fallback(str(raised))

    @contextmanager
    def contained(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.warn(what, f"{what} failed ({brief(error)}). Training goes on, and stays protected.")


def brief(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__
