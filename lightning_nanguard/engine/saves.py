"""When checkpoints are written: the guard's own by the clock, and anyone's that has had to wait for a recovery."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable

from lightning_nanguard.core.health import SyncedFlags
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.utils.patches import do_nothing


class Saves:
    """Rank 0's clock decides for all, through a flag on the next check.

    Attributes:
        is_due: All ranks have heard that it is time for `last-good.ckpt`, or that a rank has a request.
        on_request: What all ranks do together once one of them has called `request`.
    """

    def __init__(self, fit: Fit, seconds_between: float | None) -> None:
        self.is_due = False
        self.on_request: Callable[[], None] = do_nothing
        self._fit = fit
        self._is_requested = False
        self._seconds_between = math.inf if seconds_between is None or fit.world.rank else seconds_between
        self._deferred: deque[Callable[[], None]] = deque()
        self.restart_clock()

    @property
    def time_is_up(self) -> bool:
        return self._is_requested or time.monotonic() >= self._next

    @property
    def has_deferred(self) -> bool:
        return bool(self._deferred)

    def restart_clock(self) -> None:
        self.is_due = False
        self._next = time.monotonic() + self._seconds_between

    def request(self) -> None:
        """From a signal handler, so at any moment and on this rank alone."""
        self._is_requested = True
        self._fit.checker.raise_flag(SyncedFlags.SAVE_DUE)

    def serve_request(self) -> bool:
        """Says whether any rank had one. A collective."""
        if not self._fit.world.on_any_rank(self._is_requested):
            return False
        self._is_requested = False
        self.on_request()
        return True

    def defer(self, write: Callable[[], None]) -> None:
        self._deferred.append(write)

    def write_deferred(self) -> None:
        while self._deferred:
            self._deferred.popleft()()

    def write_last_good(self) -> str | None:
        """The file's path, or None if it could not be written. A collective."""
        with self._fit.reporter.writing():
            return self._fit.world.together(lambda: self._fit.loop.save_last_good(self._fit.reporter.folder))
        return None
