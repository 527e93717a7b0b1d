"""Lightning comes under two names, `lightning.pytorch` and `pytorch_lightning`, with classes of their own."""

from __future__ import annotations

import functools
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning_utilities.core import rank_zero

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


def _import_beside(name: str) -> ModuleType:
    """Each namespace takes over the logger that both write to. Whichever the user has imported keeps it."""
    logger = rank_zero.log
    module = import_module(name)
    if logger.name != rank_zero.__name__:
        rank_zero.log = logger
    return module


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:
    _new = _import_beside("lightning.pytorch")
    try:
        _old = _import_beside("pytorch_lightning")
    except ImportError:
        Callback = _new.Callback
    else:

        class Callback(_new.Callback, _old.Callback):
            """Both Trainers and both CLIs accept only callbacks of their own namespace."""


def namespace_of(value: object) -> str:
    """That of a trainer or a module."""
    return namespace_of_class(type(value))


def namespace_of_class(kind: type) -> str:
    is_old = any(cls.__module__.startswith("pytorch_lightning.") for cls in getattr(kind, "__mro__", ()))
    return "pytorch_lightning" if is_old else "lightning.pytorch"


def is_a(value: object, *names: str) -> bool:
    """`isinstance` for a Lightning class of either namespace."""
    return not lightning_bases(value).isdisjoint(names)


def lightning_bases(value: object) -> frozenset[str]:
    """The names of Lightning's classes that a value is an instance of."""
    kind: type = type(value)
    return _lightning_bases(kind)


@functools.lru_cache(maxsize=1024)
def _lightning_bases(kind: type) -> frozenset[str]:
    return frozenset(cls.__name__ for cls in kind.__mro__ if _package_of(cls) in _PACKAGES)


def is_ours(code: Any) -> bool:
    return _package_of(code) == "lightning_nanguard"


def is_users(code: Any) -> bool:
    """Whether a function or a class comes from somewhere other than Lightning and this package."""
    return code is not None and _is_users_module(str(getattr(code, "__module__", "")))


@functools.cache
def _is_users_module(name: str) -> bool:
    return name.partition(".")[0] not in (*_PACKAGES, "lightning_nanguard")


def _package_of(code: Any) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]
