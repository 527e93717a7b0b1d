"""What the page shows of a run: its verdict, its overview and one incident."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from lightning_nanguard.dashboard.documents import Document
from lightning_nanguard.dashboard.heatmap import MEASURES
from lightning_nanguard.dashboard.reader import Run

_LISTED = ("step", "onset", "cause", "action", "place")
_FINDING = ("step", "code", "severity", "place", "message")
_INHERITED = ("source", "path", "experiments", "explanation", "advice", "file", "line", "op", "place")


def verdict(run: Run) -> dict[str, Any]:
    """`level` is stopped, unhandled, recovered, warned, healthy, or unguarded when there is only a monitor's word."""
    incidents = [document.data for document in run.of("incident")]
    status = next((document.data for document in reversed(run.of("status"))), {})
    # The status is written only now and then, and incidents only up to a limit: either can be ahead of the other.
    causes = Counter(status.get("causes", {})) | Counter(incident["cause"] for incident in incidents)
    actions = Counter(incident["action"] for incident in incidents)
    warnings = sum(document.data["severity"] == "warning" for document in run.of("finding"))
    levels = {
        "stopped": status.get("state") == "stopped" or (actions["stop"] and not status),
        "unhandled": actions["report"],
        "recovered": causes,
        "warned": warnings,
        "healthy": status,
    }
    return {
        "level": next((level for level, holds in levels.items() if holds), "unguarded"),
        "state": status.get("state"),
        "steps": max(status["steps"], *(incident["step"] + 1 for incident in incidents), 0) if status else None,
        "causes": causes.most_common(),
        "lost_steps": max(status.get("lost_steps", 0), sum(incident.get("lost_steps") or 0 for incident in incidents)),
        "rollbacks": max(status.get("rollbacks", 0), actions["rollback"]),
        "warnings": warnings,
        "remedies": [
            {key: str(remedy.get(key) or "") for key in ("name", "change", "fix")}
            for remedy in status.get("remedies", ())
        ],
    }


def overview(run: Run) -> dict[str, Any]:
    originals = _originals(run)
    columns = [document for document in run.of("layers") if document.data["measure"] in MEASURES]
    times = [points[-1].wall_time for points in run.scalars.values()] + [item.time for item in run.documents[-1:]]
    return {
        "verdict": verdict(run),
        "written": max(times, default=None),
        "scalars": {
            name: [(point.step, point.value if math.isfinite(point.value) else None) for point in points]
            for name, points in run.scalars.items()
        },
        "incidents": [_entry(item, _LISTED) | {"group": originals[item.id].id} for item in run.of("incident")],
        "findings": [_entry(item, _FINDING) for item in run.of("finding")],
        "layers": {
            "measures": [measure for measure in MEASURES if any(item.data["measure"] == measure for item in columns)],
            "last": max((item.x for item in columns), default=None),
            "first": min((item.x for item in columns), default=None),
            "revision": f"{len(columns)}/{columns[-1].time if columns else 0}",
        },
        "passed_over": {kind: len(run.of(kind)) for kind in ("damaged", "newer")},
    }


def incident(run: Run, id: str) -> dict[str, Any] | None:
    """The whole record. A repeat borrows what it leaves out from the incident that it repeats."""
    found = next((document for document in run.of("incident") if document.id == id), None)
    if found is None:
        return None
    original = _originals(run)[id]
    borrowed = {key: original.data.get(key) for key in _INHERITED if not found.data.get(key)}
    return found.data | borrowed | {"borrowed": original is not found}


def _entry(document: Document, keys: tuple[str, ...]) -> dict[str, Any]:
    return {"id": document.id, "x": document.x, **{key: document.data.get(key) for key in keys}}


def _originals(run: Run) -> dict[str, Document]:
    """For each incident, the one that it repeats, or itself. A resumed run can pass a step twice: take the later."""
    at_step: dict[tuple[int | None, str], Document] = {}
    originals = {}
    for document in run.of("incident"):
        first, cause = document.data.get("repeat_of"), document.data["cause"]
        if first is None:
            at_step[document.data["step"], cause] = document
        originals[document.id] = at_step.get((first, cause), document)
    return originals
