"""The guard's account of a run: its incidents, its counts, and its last words."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from lightning_nanguard.checks.devices import Devices
from lightning_nanguard.records import Incident, NaNGuardError, keep_capped
from lightning_nanguard.recovery.healer import Healer
from lightning_nanguard.recovery.remedies.base import Remedy
from lightning_nanguard.reporting import text

if TYPE_CHECKING:
    from lightning_nanguard.callbacks.guard import NaNGuard
    from lightning_nanguard.watching.listener import Listener

_EVERY = 10  # logging steps
_STATUS_SECONDS = 2.0


class Account:
    def __init__(self, listener: Listener, guard: NaNGuard, healer: Healer) -> None:
        self._listener, self._watch, self._guard, self._healer = listener, listener.watch, guard, healer
        self._counts = listener.memory.setdefault("counts", {"causes": {}, "skipped": 0, "lost": 0, "rollbacks": 0})
        self._devices = Devices(self._watch.ranks.size)
        self._logging_steps, self._status_due = 0, 0.0
        self.state = "running"  # or finished, stopped or interrupted

    def add(self, incident: Incident, skipped: int = 0) -> None:
        counts = self._counts
        counts["causes"] = dict(Counter(counts["causes"]) + Counter([incident.cause]))
        counts["skipped"] += skipped
        counts["lost"] += incident.lost_steps
        counts["rollbacks"] += incident.restored_step is not None
        keep_capped(self._guard._incidents, incident)

    def announce(self, incident: Incident) -> None:
        watch = self._watch
        watch.log_readings(lead_up=True)
        watch.output.incident(incident, watch.now.index)
        if suspicion := self._devices.observe(incident):
            self._listener.find("suspect-device", "warning", f"rank {incident.rank} on {incident.host}", suspicion)
        self.log()
        watch.flush_scalars()
        if incident.repeat_of is None:
            watch.output.flush()
        with watch.output.failures.contained("on_incident"):
            self._guard.on_incident(watch.trainer, incident)

    def log_now_and_then(self) -> None:
        """The counts are logged whenever they change, so a logging step only has to extend their lines."""
        self._logging_steps += 1
        if self._logging_steps % _EVERY == 1:
            self.log()
        elif time.monotonic() >= self._status_due:
            self._log_status()

    def log(self) -> None:
        counts, remedies = self._counts, self._healer.in_force
        causes, lost, rollbacks = counts["causes"], counts["lost"], counts["rollbacks"]
        self._watch.log({"incidents": sum(causes.values()), "skipped_steps": counts["skipped"], "rollbacks": rollbacks})
        if causes:
            self._watch.log({"lost_steps": lost, "remedies": len(remedies)})
            self._watch.log({f"cause/{cause}": count for cause, count in causes.items()})
        self._log_status()

    def _log_status(self) -> None:
        self._status_due, remedies = time.monotonic() + _STATUS_SECONDS, self._healer.in_force
        causes, lost, rollbacks = (self._counts[key] for key in ("causes", "lost", "rollbacks"))
        described = [{"name": remedy.name, "change": remedy.change, "fix": remedy.fix} for remedy in remedies]
        totals = {"steps": self._watch.now.index + 1, "causes": causes, "lost_steps": lost, "rollbacks": rollbacks}
        self._watch.output.status({"state": self.state, **totals, "remedies": described})

    def sum_up(self) -> None:
        counts, output = self._counts, self._watch.output
        self.log()
        if summary := text.summary(counts["causes"], counts["lost"], counts["rollbacks"], self._listener.findings):
            lines = [summary]
            for remedy in self._healer.in_force:
                lines += text.wrapped("Remedy", f"now removed: it {remedy.change}. To make it last, {remedy.fix}.")
            output.say("\n".join(lines + text.wrapped("Details", f"nanguard show {output.folder}")))

    def error(self, incident: Incident, reason: str, way_on: str, better: Remedy | None = None) -> NaNGuardError:
        self.state = "stopped"
        originals = (
            kept for kept in self._guard._incidents if kept.repeat_of is None and kept.step == incident.repeat_of
        )
        lines = [f"NaNGuard stopped the run at step {self._watch.now.index}: {reason}.", way_on]
        if better:
            lines.append(f'NaNGuard(heal="{better.level}") has a remedy for this: it {better.change}.')
        report = text.report(replace(next(originals, incident), done=None))
        return NaNGuardError("\n".join([*map(text.printable, lines), report]), incident)
