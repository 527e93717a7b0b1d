"""Drops of samples that are not bad in themselves. When they are frequent, they mask a fault in the code."""

from __future__ import annotations

from dataclasses import dataclass, replace

_FREQUENT = 10  # batches
_WITHIN = 1000  # steps


@dataclass(frozen=True)
class SoundDrops:
    """A stretch of them with one cause, from `first_step` to `last_step`."""

    cause: str
    first_step: int
    last_step: int
    samples: int
    batches: int = 1

    @property
    def are_frequent(self) -> bool:
        return self.batches >= _FREQUENT

    def followed_by(self, later: SoundDrops) -> SoundDrops:
        """A stretch that has not become frequent in time is forgotten. One that has, stays."""
        if not self.are_frequent and later.last_step - self.first_step >= _WITHIN:
            return later
        return replace(
            self, last_step=later.last_step, samples=self.samples + later.samples, batches=self.batches + later.batches
        )
