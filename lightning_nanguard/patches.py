"""Temporary changes to objects that are not ours, and to how the process reacts to Ctrl-C."""

from __future__ import annotations

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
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


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> Patch:
    """Have `owner.name(...)` call `wrapper(owner, original, ...)`. A deep copy gets its own; a pickle gets none."""
    shadowing = vars(owner).get(name)

    @functools.wraps(getattr(type(owner), name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, shadowing or MethodType(getattr(type(self), name), self), *args, **kwargs)

    return Patch(owner, name, MethodType(method, owner))


def override(group: dict[str, Any], key: str, value: Any, undo: ExitStack) -> None:
    undo.callback(group.__setitem__, key, group[key])
    group[key] = value


def wrap_closure(args: tuple[Any, ...], kwargs: dict[str, Any], wrapper: Callable[..., Any]) -> Any:
    """What an optimizer's pre-hook returns so that `wrapper(closure, ...)` runs instead. None without a closure."""
    if len(args) > 1 and callable(args[1]):
        return (args[0], functools.partial(wrapper, args[1]), *args[2:]), kwargs
    if kwargs.get("closure") is not None:
        return args, {**kwargs, "closure": functools.partial(wrapper, kwargs["closure"])}
    return None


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
