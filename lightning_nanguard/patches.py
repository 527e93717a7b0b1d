"""Temporary changes to objects that are not ours, and to how the process reacts to Ctrl-C."""

from __future__ import annotations

import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


class Patch:
    """Shadows one attribute on an instance, until `remove` is called or the `with` block ends."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._attributes, self._name, self._value = vars(owner), name, value
        self._previous = self._attributes.get(name, _ABSENT)
        self._attributes[name] = value

    def remove(self) -> None:
        if self._attributes.get(self._name, _ABSENT) is not self._value:
            return
        if self._previous is _ABSENT:
            del self._attributes[self._name]
        else:
            self._attributes[self._name] = self._previous

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until the block ends, so that they never find a half-restored model."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    handlers = {number: handler for number, handler in handlers.items() if handler is not None}
    for number in handlers:
        signal.signal(number, lambda number, _: received.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in received:
            signal.raise_signal(pending)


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
