"""The faults seen so far, so that one that recurs is diagnosed once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from lightning_nanguard.diagnosis import samples
from lightning_nanguard.diagnosis.diagnose import bare, with_samples
from lightning_nanguard.diagnosis.scene import Scene
from lightning_nanguard.records import Incident
from lightning_nanguard.steps import Fault

_MOST = 256  # distinct faults remembered
_SHARED = ("phase", "cause", "place", "op", "file", "line", "dtype", "advice", "folder")
_SHARED_EVIDENCE = ("class", "node", "module", "term", "unfaithful", "partial", "behind")


@dataclass
class _Sighting:
    first: Incident
    count: int = 0
    last_step: int = 0
    ambiguous: bool = False  # this look has had more than one origin


def signature(incident: Incident) -> tuple[Any, ...]:
    """What two incidents share if they are the same fault."""
    if incident.cause == "divergence":
        return ("divergence",)
    if incident.phase == "optimizer":
        return incident.phase, incident.cause, incident.evidence.get("term")
    place = incident.place if incident.op is None and incident.cause != "not-reproduced" else None
    place = incident.evidence.get("module", incident.place) if incident.op else place
    return (
        incident.phase,
        place,
        incident.op,
        incident.file,
        incident.line,
        incident.dtype,
        incident.cause == "not-reproduced",
    )


class Casebook:
    """Two faults can look alike, so a repeat is located again by one replay: at first always, then ever more rarely."""

    def __init__(self) -> None:
        self._by_look: dict[tuple[Any, ...], _Sighting] = {}
        self._by_signature: dict[tuple[Any, ...], Incident] = {}

    def assumed(self, fault: Fault) -> Incident | None:
        """The incident that this fault is taken to repeat, without a replay."""
        seen = self._by_look.get(_look(fault))
        if seen is None or seen.ambiguous or seen.first.cause == "not-reproduced" or fault.broken:
            return None
        in_a_row = fault.step - seen.last_step <= 1
        due = seen.count & (seen.count - 1) == 0 or (seen.count < 4 and not in_a_row)
        return None if due else seen.first

    def doubt(self) -> None:
        """After a remedy, a fault that looks the same is likely to be another."""
        self._by_look.clear()

    def original(self, incident: Incident) -> Incident | None:
        return self._by_signature.get(signature(incident))

    def add(self, fault: Fault, incident: Incident) -> None:
        first = self._by_signature.get(signature(incident), incident)
        if incident.repeat_of is None and len(self._by_signature) < _MOST:
            first = self._by_signature[signature(incident)] = incident
        if len(self._by_look) >= _MOST:
            self._by_look.clear()
        seen = self._by_look.setdefault(_look(fault), _Sighting(first))
        seen.ambiguous |= signature(seen.first) != signature(first)
        seen.count, seen.last_step = seen.count + 1, fault.step


def repeat(scene: Scene, first: Incident, located: Incident | None) -> Incident:
    """A slim record that points to the first of its kind."""
    incident = located or bare(scene.fault, scene.history)
    evidence = {key: text for key, text in incident.evidence.items() if key in ("ranks", "stage", "evaluation")}
    evidence |= {key: first.evidence[key] for key in _SHARED_EVIDENCE if key in first.evidence}
    if located is None:
        evidence["assumed"] = "it looks like the earlier fault, and was not replayed"
    shared = {name: getattr(first, name) for name in _SHARED}
    slim: dict[str, Any] = {"source": (), "path": (), "experiments": (), "explanation": None}
    incident = replace(incident, repeat_of=first.step, evidence=evidence, **shared | slim)
    if first.phase == "input" and scene.steps:
        return with_samples(scene, incident, samples.in_field(scene.steps[-1].batch, first.place or ""))
    return incident


def _look(fault: Fault) -> tuple[Any, ...]:
    shown = fault.evidence.get("loss") or fault.evidence.get("exception", "")[:40]
    return (
        fault.symptom,
        fault.phase,
        fault.optimizer,
        tuple(fault.names[:4]),
        len(fault.names),
        tuple(fault.inputs),
        shown,
    )
