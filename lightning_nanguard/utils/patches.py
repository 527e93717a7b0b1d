"""Temporary changes to objects that are not ours."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any

_ABSENT = object()


class Patch:
    """Shadows one attribute on an instance, until `remove` is called or the `with` block ends."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._attributes = vars(owner)
        self._name = name
        self._value = value
        self._previous = _ABSENT
        self.apply()

    def apply(self) -> None:
        """A patch that has been removed can be applied again."""
        self._previous = self._attributes.get(self._name, _ABSENT)
        self._attributes[self._name] = self._value

    def remove(self) -> None:
        """If someone else has patched over this one since, theirs stays."""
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


class MethodPatch(Patch):
    """Makes `owner.name(...)` call `wrapper(original, ...)`.

    The owner can still be pickled and deep-copied, and the copy has the plain method. So has whoever calls the
    wrapped method after `remove`, through a reference that they kept.
    """

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._wrapper = wrapper
        self._link = _Link(owner)
        super().__init__(owner, name, None)

    def apply(self) -> None:
        owner = self._link.owner
        original = getattr(owner, self._name)
        if original != self._link.original:
            self._link = _Link(owner, original)
            self._value = _method_through(self._link, self._name)
        self._link.wrapper = self._wrapper
        super().apply()

    def remove(self) -> None:
        self._link.wrapper = None
        super().remove()


class _Link:
    """What a patched method refers to. cloudpickle follows closures, and must not reach the engine through one."""

    def __init__(self, owner: Any = None, original: Any = _ABSENT) -> None:
        self.owner = owner
        self.original = original
        self.wrapper: Callable[..., Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Link, ()


def _method_through(link: _Link, name: str) -> MethodType:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self is not link.owner:
            return getattr(type(self), name)(self, *args, **kwargs)
        if link.wrapper is None:
            return link.original(*args, **kwargs)
        return link.wrapper(link.original, *args, **kwargs)

    # Lightning and torch read the signature and the attributes of the methods that they call.
    of_class = getattr(type(link.owner), name, link.original)
    functools.update_wrapper(method, of_class)
    vars(method).update(getattr(link.original, "__dict__", {}))
    method.__name__ = name  # pickle stores a bound method as its name
    method.__wrapped__ = of_class  # type: ignore[attr-defined]
    return MethodType(method, link.owner)


class SharedContext:
    """A change to the whole process that several threads may want at once. It lasts until the last one leaves."""

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._users = 0
        self._stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._make())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


class _Switch:
    """Stands in for a function of a module or class, and sends each thread to its own wrapper, if it has one."""

    def __init__(self, owner: Any, name: str) -> None:
        self.wrappers: dict[int, Callable[..., Any]] = {}
        self.installed = SharedContext(lambda: self._installed(owner, name))

    @contextmanager
    def _installed(self, owner: Any, name: str) -> Iterator[None]:
        original = getattr(owner, name)
        own = vars(owner).get(name, _ABSENT)

        @functools.wraps(original)
        def switch(*args: Any, **kwargs: Any) -> Any:
            wrapper = self.wrappers.get(threading.get_ident())
            if wrapper is None:
                return original(*args, **kwargs)
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, switch)
        try:
            yield
        finally:
            if own is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, own)


_switches: dict[tuple[Any, str], _Switch] = {}


@contextmanager
def patch_for_this_thread(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make a module's or class's function call `wrapper(original, ...)`. Other threads still get the original."""
    switch = _switches.setdefault((owner, name), _Switch(owner, name))
    thread = threading.get_ident()
    outer = switch.wrappers.get(thread)
    with switch.installed:
        switch.wrappers[thread] = wrapper
        try:
            yield
        finally:
            if outer is None:
                del switch.wrappers[thread]
            else:
                switch.wrappers[thread] = outer


def do_nothing(*_: Any, **__: Any) -> None:
    """The wrapper that mutes a function."""


def override(group: dict[str, Any], key: str, value: Any, undo: ExitStack) -> None:
    undo.callback(group.__setitem__, key, group[key])
    group[key] = value
