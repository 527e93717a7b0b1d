"""A run's status: as its last fit stored it or, for release 0.1, pieced together from its documents."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from lightning_nanguard.core.status import Heartbeat, Status
from lightning_nanguard.dashboard.history import Run
from lightning_nanguard.records import Finding, Incident

_OLD_PATIENCE = 1800.0  # seconds. Release 0.1 gave signs of life only on logging steps.


def status_of(run: Run, written: float | None) -> Status:
    """`written` is the time of the run's last event."""
    latest = next(reversed(run.of("status")), None)
    if latest and latest.fit:
        return latest.data["status"]

    # Release 0.1 wrote a status only for a guard, and only now and then: it and the records can each be ahead.
    incidents = [_as_incident(document.data) for document in run.of("incident")]
    findings = [_as_finding(document.data) for document in run.of("finding")]
    told = Status.of_records(incidents, findings)
    if latest is None:
        return replace(told, is_guarded=bool(incidents))
    stored: Status = latest.data["status"]
    return replace(
        stored,
        steps=max(stored.steps or 0, *(incident.step + 1 for incident in incidents), 0),
        causes=Counter(stored.causes) | Counter(told.causes),
        lost_steps=max(stored.lost_steps, told.lost_steps),
        rollbacks=max(stored.rollbacks, told.rollbacks),
        unhandled=told.unhandled,
        warnings=told.warnings,
        heartbeat=Heartbeat(max(latest.time, written or 0), _OLD_PATIENCE),
    )


def _as_incident(data: dict[str, Any]) -> Incident:
    """With the fields that a status is made from."""
    counted = {key: data[key] for key in ("step", "cause", "action", "lost_steps", "restored_step") if data.get(key)}
    return Incident(**{"step": 0, "epoch": 0, "symptom": "", "phase": ""} | counted)  # type: ignore[arg-type]


def _as_finding(data: dict[str, Any]) -> Finding:
    given = {key: data[key] for key in ("code", "severity", "step", "message")}
    return Finding(**given, place=data.get("place"))
