"""The counts of a run. Every message, scalar and status takes its figures from here."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from lightning_nanguard.core.sound_drops import SoundDrops
from lightning_nanguard.records import Incident


@dataclass
class Tally:
    """Totals over the whole run, across resumes.

    Attributes:
        skipped_steps: Batches whose update never happened.
        lost_steps: Those, and the batches whose update a rollback took back.
        dropped_samples: Those taken out of batches that were then trained on.
        sound_drops: By cause. A remedy for a cause ends its entry.
    """

    causes: Counter[str] = field(default_factory=Counter)
    skipped_steps: int = 0
    lost_steps: int = 0
    rollbacks: int = 0
    dropped_samples: int = 0
    sound_drops: dict[str, SoundDrops] = field(default_factory=dict)

    @property
    def masked(self) -> SoundDrops | None:
        """The fault that dropping has masked most often, if any."""
        frequent = [drops for drops in self.sound_drops.values() if drops.are_frequent]
        return max(frequent, key=lambda drops: drops.batches, default=None)

    def add(self, incident: Incident, skipped_steps: int) -> None:
        self.causes[incident.cause] += 1
        self.skipped_steps += skipped_steps
        self.lost_steps += incident.lost_steps
        self.rollbacks += incident.restored_step is not None

    def add_sound_drops(self, drops: SoundDrops) -> None:
        earlier = self.sound_drops.get(drops.cause)
        self.sound_drops[drops.cause] = earlier.followed_by(drops) if earlier else drops
