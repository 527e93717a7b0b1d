"""What happens when a later torch or Lightning drops a private name."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from lightning_nanguard.failures import Failures, brief

_P = ParamSpec("_P")
_R = TypeVar("_R")

_failures = Failures(logging.getLogger("lightning_nanguard").warning)


def private(feature: str, fallback: Callable[..., Any] | None = None) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Mark a function that uses private names. If one is gone it warns once, and gives `fallback`'s answer or None."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def attempt(*args: _P.args, **kwargs: _P.kwargs) -> Any:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError) as error:
                _failures.warn(feature, f"this torch or Lightning version does not allow {feature} ({brief(error)}).")
                return fallback(*args, **kwargs) if fallback else None

        return attempt

    return decorate
