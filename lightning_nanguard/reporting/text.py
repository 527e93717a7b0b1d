"""Incidents and findings as plain text."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterable, Mapping

from lightning_nanguard.records import Finding, Incident
from lightning_nanguard.utils.text import plural as plural
from lightning_nanguard.utils.text import printable as printable

_WIDTH = 116
_SYMPTOMS = {"exception": "exception", "spike": "loss spike", "regression": "regression"}
_EVALUATIONS = ("validation", "test", "predict")
_LABEL_WIDTH = 9
_VALUES = {"nan": "NaN", "inf": "infinite", "-inf": "infinite"}
_BEFORE_TESTS = {
    "library": "Library",
    "backward": "Backward",
    "behind": "Masked",
    "source": "Source",
    "trigger": "Trigger",
    "stage": "Stage",
}
_AFTER_TESTS = {"device": "Device", "partial": "Incomplete"}
_SHOWN_EVIDENCE = _BEFORE_TESTS | _AFTER_TESTS


def fenced(text: str) -> str:
    """Markdown that shows `text` as it is."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"


def headline(incident: Incident) -> str:
    value = _VALUES.get(incident.evidence.get(incident.symptom, ""), "non-finite")
    symptom = _SYMPTOMS.get(incident.symptom, f"{value} {incident.symptom}")
    where = [f"epoch {incident.epoch}"]
    if incident.batch_idx is not None:
        loop = f"{incident.phase} " if incident.phase in _EVALUATIONS else ""
        where.append(f"{loop}batch {incident.batch_idx}")
    if "ranks" in incident.evidence and incident.rank is not None:
        where.append(f"rank {incident.rank} on {incident.host}")
    return printable(f"NaNGuard: {symptom} at step {incident.step} ({', '.join(where)}): {incident.cause}")


def report(incident: Incident) -> str:
    lines = [headline(incident), *_location(incident)]
    if incident.explanation:
        lines += wrapped("", incident.explanation)
    lines += _rows(incident, _BEFORE_TESTS)
    if incident.samples:
        lines += wrapped("Sample" if len(incident.samples) == 1 else "Samples", _samples(incident))
    width = max((len(experiment.change) for experiment in incident.experiments), default=0)
    for index, experiment in enumerate(incident.experiments):
        lines.append(_row("" if index else "Tested", f"{experiment.change:{width}}    {experiment.result}"))
    lines += _rows(incident, _AFTER_TESTS)
    for label, text in (("Action", incident.done), ("Fix", incident.advice), ("Saved", incident.folder)):
        if text:
            lines += wrapped(label, text)
    lines += wrapped("More", f"nanguard explain {incident.cause}")
    return "\n".join(lines)


def full_report(incident: Incident) -> str:
    """The report, followed by the path and the evidence that it leaves out."""
    lines = [report(incident)]
    for index, hop in enumerate(incident.path):
        site = f" at {os.path.basename(hop.file)}:{hop.line}" if hop.file else ""
        site += f" in {hop.place}" if hop.place else ""
        what = f"{hop.op} ({hop.phase}, {hop.dtype}){site}: {hop.count} of {hop.size} {hop.value}"
        lines.append(_row("" if index else "Path", what))
    rest = [f"{key}: {text}" for key, text in incident.evidence.items() if key not in (*_SHOWN_EVIDENCE, "position")]
    for index, text in enumerate(rest):
        lines += wrapped(" " if index else "Facts", text)
    return "\n".join(lines)


def finding_text(finding: Finding) -> str:
    place = f" in {finding.place}" if finding.place else ""
    title = printable(f"NaNGuard {finding.severity} at step {finding.step}: {finding.code}{place}")
    return "\n".join([title, *wrapped("", finding.message)])


def file_and_line(incident: Incident) -> str | None:
    if not incident.file:
        return None
    inside = incident.file.startswith(os.getcwd() + os.sep)
    return f"{os.path.relpath(incident.file) if inside else incident.file}:{incident.line}"


def listed(items: Iterable[object], most: int = 8) -> str:
    texts = list(map(str, items))
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def _samples(incident: Incident) -> str:
    rows = incident.samples or ()
    is_one = len(rows) == 1
    names = []
    if incident.sample_indices:
        loader = incident.evidence.get("loader", "train")
        of_loader = "" if loader == "train" else f" of {loader}"
        names.append(f"data-set {'index' if is_one else 'indices'} {listed(incident.sample_indices)}{of_loader}")
    if incident.sample_ids:
        names.append(f"{'id' if is_one else 'ids'} {listed(incident.sample_ids)}")
    in_batch = f"{'position' if is_one else 'positions'} {listed(rows)} in the batch"
    text = f"{'; '.join(names)} ({in_batch})" if names else in_batch
    position = incident.evidence.get("position")
    return f"{text}; the values lie in {position}{'' if is_one else ' of the first'}" if position else text


def _rows(incident: Incident, labels: Mapping[str, str]) -> list[str]:
    shown = [(label, incident.evidence[key]) for key, label in labels.items() if key in incident.evidence]
    return [line for label, text in shown for line in wrapped(label, text)]


def _row(label: str, text: str) -> str:
    return printable(f"  {label:{_LABEL_WIDTH - 1}} {text}")


def _location(incident: Incident) -> list[str]:
    kind = f" ({incident.evidence['class']})" if "class" in incident.evidence else ""
    relation = "in"
    if incident.phase == "input" or "field" in incident.evidence:
        relation = "from batch field"
    elif incident.phase == "backward" and not incident.evidence.get("module"):
        relation = "first non-finite gradient:"
    place = f"{relation} {incident.place}{kind}" if incident.place else ""
    if not incident.file:
        return [printable(f"  {place}")] if place else []
    code = [printable(f"      {text.strip()}") for number, text in incident.source if number == incident.line]
    return [printable("  " + ", ".join(filter(None, [file_and_line(incident), place]))), *code]


def wrapped(label: str, text: str) -> list[str]:
    first = _row(label, "") if label else "  "
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.TextWrapper(_WIDTH, first, " " * len(first), **options).wrap(printable(text))  # type: ignore[arg-type]
