"""What the page shows of a run: its verdict, its overview, its curves and one incident."""

from __future__ import annotations

import math
import time
from collections import Counter
from dataclasses import asdict
from typing import Any

from lightning_nanguard.core.enums import Action
from lightning_nanguard.core.verdict import is_silent, judge
from lightning_nanguard.dashboard import curves
from lightning_nanguard.dashboard.documents import Document
from lightning_nanguard.dashboard.heatmap import MEASURES
from lightning_nanguard.dashboard.history import Run
from lightning_nanguard.dashboard.reader import Outline
from lightning_nanguard.dashboard.statuses import status_of

_LOADER_LAG = 10.0  # seconds by which TensorBoard may be behind the event files: it reads them every 5
_LISTED = ("step", "onset", "cause", "action", "place", "phase", "restored_step")
_FINDING = ("step", "code", "severity", "place", "message")
_INHERITED = ("source", "path", "experiments", "explanation", "advice", "file", "line", "op", "place")


def verdict(run: Run, written: float | None = None) -> dict[str, Any]:
    """`written` is the time of the run's last event, for one whose status does not say."""
    status = status_of(run, written)
    now = time.time() - _LOADER_LAG
    judged = judge(status, now)
    return {
        "level": judged.level.value,
        "rank": judged.level.rank,
        "title": judged.title,
        "reason": judged.reason,
        "state": status.state and status.state.value,
        "is_silent": is_silent(status, now),
        "is_guarded": status.is_guarded,
        "heard": status.heartbeat.time if status.heartbeat else written,
        "steps": status.steps,
        "causes": Counter(status.causes).most_common(),
        "lost_steps": status.lost_steps,
        "rollbacks": status.rollbacks,
        "bad_samples": status.bad_samples,
        "warnings": len(status.warnings),
        "warning_codes": list(dict.fromkeys(status.warnings)),
        "remedies": list(map(asdict, status.remedies)),
        "stop": status.stop and asdict(status.stop),
        "masked": status.masked and asdict(status.masked),
        "onset": status.runaway and status.runaway.onset,
    }


def listed(outline: Outline) -> dict[str, Any]:
    """A row of the overview of all runs."""
    return {"run": outline.run.name, "has_data": outline.is_ours, **verdict(outline.run, outline.written)}


def overview(run: Run) -> dict[str, Any]:
    originals = _originals(run)
    columns = [document for document in run.of("layers") if document.data["measure"] in MEASURES]
    column_steps = [column.data["step"] for column in columns]
    times = [points[-1].wall_time for points in run.scalars.values()] + [item.time for item in run.documents[-1:]]
    written = max(times, default=None)
    traced = curve_points(run, -math.inf, math.inf)
    return {
        "verdict": verdict(run, written),
        "written": written,
        "curves": traced,
        "scalars": {curve["measure"]: curve["points"] for curve in traced},
        "incidents": [_entry(item, _LISTED) | {"group": originals[item.id].id} for item in run.of("incident")],
        "findings": [_entry(item, _FINDING) for item in run.of("finding")],
        "restarts": list(map(asdict, run.restarts)),
        "samples_revision": next((document.id for document in reversed(run.of("samples"))), None),
        "layers": {
            "measures": [measure for measure in MEASURES if any(item.data["measure"] == measure for item in columns)],
            "last": max(column_steps, default=None),
            "first": min(column_steps, default=None),
            "revision": f"{len(columns)}/{columns[-1].time if columns else 0}",
        },
        "passed_over": {kind: len(run.of(kind)) for kind in ("damaged", "newer")},
    }


def curve_points(run: Run, start: float, end: float) -> list[dict[str, Any]]:
    records = run.of("incident") + run.of("finding")
    landmarks = [record.at for record in sorted(records, key=lambda record: record.data.get("repeat_of") is not None)]
    return [
        {
            "measure": curve.measure,
            "series": curve.series,
            "name": curve.name,
            "points": curves.points(curve, start, end, landmarks),
        }
        for curve in curves.curves_of(run)
    ]


def bad_samples(run: Run) -> list[dict[str, Any]]:
    """In the order of `nanguard samples`."""
    latest = {key: sample for document in run.of("samples") for key, sample in document.data["samples"].items()}
    return sorted(latest.values(), key=lambda sample: (sample["loader"], sample["index"] or 0))


def incident(run: Run, id: str) -> dict[str, Any] | None:
    """The whole record. A repeat borrows what it leaves out from the incident that it repeats, and says what."""
    found = next((document for document in run.of("incident") if document.id == id), None)
    if found is None:
        return None
    original = _originals(run)[id]
    borrowed = {key: original.data.get(key) for key in _INHERITED if not found.data.get(key)}
    return found.data | borrowed | {"borrowed": original is not found, "borrowed_fields": list(borrowed)}


def _entry(document: Document, keys: tuple[str, ...]) -> dict[str, Any]:
    """`x` is the step of its mark: its own or, for a stop, that at which the run ended."""
    x = document.at if document.data.get("action") == Action.STOP.value else document.data["step"]
    return {"id": document.id, "x": x, "at": document.at, **{key: document.data.get(key) for key in keys}}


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
