"""Incidents that gather on one rank. Skipping and retrying them would hide a bad device."""

from __future__ import annotations

from collections import Counter

from lightning_nanguard.records import Incident

_UNREPRODUCED = 3
_CHANCE = 0.005  # that so many incidents fall on one rank by luck


class Devices:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._all: Counter[int] = Counter()
        self._unreproduced: Counter[int] = Counter()

    def observe(self, incident: Incident) -> str | None:
        """The reason to suspect this incident's device, if there is one."""
        rank = incident.rank
        if rank is None or incident.cause in ("bad-input", "loss-spike"):
            return None
        self._all[rank] += 1
        self._unreproduced[rank] += incident.cause == "not-reproduced" and "unfaithful" not in incident.evidence
        here, total = self._all[rank], self._all.total()
        advice = "Test this device, or move the job off it."
        if self._unreproduced[rank] >= max(_UNREPRODUCED, 0.8 * self._unreproduced.total()):
            return f"{self._unreproduced[rank]} faults here did not reproduce on replay. {advice}"
        if self._ranks > 1 and here >= 0.9 * total and self._ranks ** (1 - min(here, 64)) < _CHANCE:
            return (
                f"{here} of {total} incidents began on this rank. If its data is like the others', suspect it. {advice}"
            )
        return None
