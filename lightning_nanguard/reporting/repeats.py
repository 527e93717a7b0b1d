"""Which repeats of a fault are worth a line on the console."""

from __future__ import annotations

from collections import Counter

from lightning_nanguard.core.enums import Action
from lightning_nanguard.records import Incident
from lightning_nanguard.reporting import text


class Repeats:
    """Counts those of each fault, which is known by the step of its first incident."""

    def __init__(self) -> None:
        self._counts: Counter[int | None] = Counter()
        self._last_said: dict[int | None, tuple[str, str | None]] = {}  # the action and the remedy

    def add(self, incident: Incident) -> str | None:
        """Gives a line for the 2nd, 10th, 100th, ... time, and whenever the guard did more than its routine."""
        fault = incident.repeat_of
        self._counts[fault] += 1
        count = self._counts[fault] + 1
        done = incident.action, incident.remedy
        is_milestone = count == 2 or str(count).rstrip("0") == "1"
        is_as_before = not incident.lost_steps and self._last_said.get(fault) == done
        if not is_milestone and (is_as_before or incident.action == Action.SKIP.value):
            return None
        self._last_said[fault] = done
        first = f"fault of step {fault} ({incident.cause})"
        return text.printable(
            f"NaNGuard: the {first} has now occurred {count} times (step {incident.step}): {incident.done}"
        )
