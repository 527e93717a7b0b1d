"""From a chain of events to the one that is to blame."""

from __future__ import annotations

import linecache
import os
import re
from dataclasses import dataclass
from typing import Any

from lightning_nanguard import tensors
from lightning_nanguard.diagnosis.sites import Line, Site
from lightning_nanguard.diagnosis.trace import Event
from lightning_nanguard.layout import Layout
from lightning_nanguard.records import Hop

_LONGEST_PATH = 8
_LINEAR = ("Addmm", "Mm", "Bmm", "Convolution", "Linear", "Mv", "Baddbmm")
_PHASES = {"input": "input", "gradient": "optimizer", "weight": "state", "buffer": "state", "carried": "state"}


@dataclass(frozen=True)
class Origin:
    event: Event
    chain: list[Event]
    names: list[str]  # of the tensors that showed the symptom

    @property
    def behind(self) -> Event | None:
        """The harmless non-finite value that `event` made harmful."""
        return self.chain[0] if self.chain[0] is not self.event else None

    @property
    def phase(self) -> str:
        return _PHASES.get(self.event.source or "", "backward" if self.event.node else "forward")

    @property
    def op(self) -> str | None:
        if self.event.source:
            return None
        return node_op(self.event.node) if self.event.node else self.event.op

    @property
    def site(self) -> Site:
        """For a value that was there before the step, the line that first used it."""
        return next((event.site for event in self.chain[self.chain.index(self.event) :] if not event.source), Site())

    @property
    def place(self) -> str | None:
        if self.event.source and self.event.source != "outside":
            return self.event.op or None
        return self.site.module or (self.names[0] if self.event.node and self.names else None)

    def fields(self, layout: Layout) -> dict[str, Any]:
        """The fields of an incident that say where."""
        site, evidence = self.site, {}
        if site.module and site.module == self.place:
            evidence["class"] = type(layout.modules[site.module]).__name__
        plain_layer = site.library and f"torch{os.sep}nn{os.sep}" in site.library[0]
        if site.library and not self.event.source and not plain_layer:
            evidence["library"] = f"{short(site.library)}: {linecache.getline(*site.library).strip()}"
        if self.event.operands:
            evidence["operands"] = self.event.operands
        if self.event.node:
            evidence |= {"node": self.event.node, "module": site.module or ""}
        if self.behind:
            evidence["behind"] = describe(self.behind)
        return {
            "phase": self.phase,
            "place": self.place,
            "op": self.op,
            "dtype": tensors.dtype_name(self.event.dtype),
            "path": self._path(),
            "evidence": evidence,
            **line_fields(site.user),
        }

    def _path(self) -> tuple[Hop, ...]:
        """The root, the origin, the symptom, and each change of line or from inf to NaN in between."""
        last = self.chain[-1]
        pairs = zip(self.chain, self.chain[1:])
        turns = [b for a, b in pairs if b is self.event or (a.site, a.nan) != (b.site, b.nan) or b is last]
        events = [self.chain[0], *turns]
        if len(events) > _LONGEST_PATH:
            start = max(1, min(events.index(self.event), len(events) - _LONGEST_PATH + 1))
            events = [events[0], *events[start : start + _LONGEST_PATH - 2], last]
        return tuple(map(_hop, events))


def find(event: Event, symptom: str, names: list[str]) -> Origin:
    chain = event.chain()
    root = culprit = chain[0]
    first_nan = next((step for step in chain if step.nan), None)
    in_backward = next((step for step in chain if step.node), None)
    overflowed = root.mechanism is not None and root.mechanism.kind == "overflow"
    if root.source in ("weight", "gradient") and not root.deliberate:
        pass
    elif symptom == "gradient" and in_backward:
        # The loss did not mind what came before. A layer's own non-finite input is still that input's fault.
        culprit = root if root.source == "input" and str(in_backward.node).startswith(_LINEAR) else in_backward
    elif first_nan and first_nan.mechanism and not overflowed:
        masked_row = first_nan.mechanism.kind == "empty" and "softmax" in first_nan.op
        culprit = first_nan if root.deliberate or masked_row else root
    return Origin(culprit, chain, names)


def node_op(node: str) -> str:
    """`SqrtBackward0` is "sqrt". A custom Function keeps its name."""
    name = re.sub(r"Backward\d*$", "", node)
    if not node[-1].isdigit():
        return name
    return {"ToCopy": "cast"}.get(name) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def describe(event: Event) -> str:
    values = f"{event.count} {'NaN' if event.nan else 'inf'}"
    if event.source:
        return f"{values} in {event.op or 'the batch'}"
    where = f" at {short(event.site.user)}" if event.site.user else ""
    if event.deliberate:
        return f"a mask of {values} from {event.op}{where}"
    return f"{event.op}{where} {event.mechanism.detail if event.mechanism else ''}".strip()


def line_fields(line: Line | None) -> dict[str, Any]:
    if line is None:
        return {}
    file, number = line
    around = ((n, linecache.getline(file, n)) for n in range(max(1, number - 3), number + 3))
    return {"file": file, "line": number, "source": tuple((n, text.rstrip()[:300]) for n, text in around if text)}


def short(line: Line) -> str:
    _, installed, inside = line[0].rpartition("-packages" + os.sep)
    return f"{inside if installed else os.path.basename(line[0])}:{line[1]}"


def _hop(event: Event) -> Hop:
    size = 1
    for length in event.shape:
        size *= length
    file, line = event.site.user or (None, None)
    phase = _PHASES.get(event.source or "", "backward" if event.node else "forward")
    op = f"{event.op} in {event.node}" if event.node else event.op or "the batch"
    value, dtype = "nan" if event.nan else "inf", tensors.dtype_name(event.dtype)
    return Hop(op, phase, value, event.count, size, dtype, event.magnitude, event.site.module or None, file, line)
