"""When checkpoints are written: `last-good.ckpt` by the clock, and anyone's only of a state that was checked."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_nanguard.patches import Patch

if TYPE_CHECKING:
    from lightning_nanguard.watching.watch import Watch

_MINUTES = 30.0


class Saving:
    def __init__(self, watch: Watch, minutes: float | None, passive: bool) -> None:
        self._watch, self._passive, trainer = watch, passive, watch.trainer
        minutes = minutes or (math.inf if trainer.checkpoint_callbacks else _MINUTES)
        self._seconds = math.inf if passive else 60 * minutes
        self.deferred: list[Callable[[], None]] = []
        self.restart()
        # A checkpoint of weights only calls no hook of a callback.
        self._patch = Patch(trainer, "save_checkpoint", partial(self._checked_first, trainer.save_checkpoint))

    def restart(self) -> None:
        self.due = False  # on every rank
        self.next = time.monotonic() + self._seconds if self._watch.ranks.rank == 0 else math.inf  # one clock decides

    def catch_up(self) -> None:
        """Write the checkpoints that had to wait for a recovery."""
        while self.deferred:
            self._watch.settle()
            self.deferred.pop(0)()

    def remove(self) -> None:
        self._patch.remove()

    def _checked_first(self, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        watch = self._watch
        if watch.taps.armed and not (self._passive or watch.ranks.sharded):  # no recovery in the middle of a batch
            if any(watch.ranks.gather(bool(watch.gate.baseline.damaged(watch.layout, watch.layout.state())))):
                self.deferred.append(partial(save, *args, **kwargs))
                return
        elif watch.validated or not watch.trainer.validating:  # in validation, weights may be swapped
            watch.settle()
        save(*args, **kwargs)
