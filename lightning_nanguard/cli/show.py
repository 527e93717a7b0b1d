"""`nanguard show`: the incidents and findings of a run."""

from __future__ import annotations

import argparse
import json
import posixpath
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

from lightning_nanguard.cli.complaints import complain, complain_of_damage
from lightning_nanguard.cli.paths import existing
from lightning_nanguard.cli.statuses import statuses_at
from lightning_nanguard.core.status import Status
from lightning_nanguard.core.verdict import judge
from lightning_nanguard.formats import journal, status_json
from lightning_nanguard.records import Finding, FormatError, Incident
from lightning_nanguard.reporting import summary, text
from lightning_nanguard.utils import files
from lightning_nanguard.utils.errors import brief

HELP = "print the incidents and findings of a run"

_Records = list[Incident | Finding]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a log folder, a journal or an incident's folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    paths = _journals(existing(args.path))
    runs = dict(_readable(paths))
    statuses = statuses_at(args.path)
    if paths and not runs and not statuses:
        return 2
    if args.json:
        print(json.dumps(_as_json(runs, statuses), indent=2))
    elif runs or statuses:
        print("\n\n".join(_as_text(runs, statuses)))
    else:
        print(text.printable(f"No journal in {args.path}. A run writes one at its first incident or finding."))
    return 0


def _as_json(runs: Mapping[str, _Records], statuses: Mapping[str, Status]) -> dict[str, object]:
    entries = [journal.entry(record) | {"journal": path} for path, records in runs.items() for record in records]
    return {
        "incidents": [entry for entry in entries if entry["kind"] == "incident"],
        "findings": [entry for entry in entries if entry["kind"] == "finding"],
        "runs": [_run_entry(folder, status) for folder, status in statuses.items()],
    }


def _as_text(runs: Mapping[str, _Records], statuses: Mapping[str, Status]) -> Iterator[str]:
    """Each journal with the status beside it, and then the runs that have only a status."""
    others = dict(statuses)
    for path, records in runs.items():
        yield from _describe(path, records, others.pop(posixpath.dirname(path), None))
    for folder, status in others.items():
        yield from _describe(folder, [], status)


def _run_entry(folder: str, status: Status) -> dict[str, object]:
    verdict = judge(status, time.time())
    judged = {"level": verdict.level.value, "title": verdict.title, "reason": verdict.reason}
    return {"folder": folder, **judged, **status_json.encode(status)}


def _journals(path: str) -> list[str]:
    """Those below a folder or, if it has none, the records in its incidents' folders."""
    if not files.filesystem(path).isdir(path):
        return [path]
    found = files.find(path)
    return journal.among(found) or [file for file in found if file.endswith("/incident.json")]


def _readable(paths: list[str]) -> Iterator[tuple[str, _Records]]:
    """A journal that cannot be read is named, and does not hide the others."""
    for path in paths:
        try:
            records, damaged = journal.read(path)
        except (FormatError, OSError) as error:
            complain(str(error) if isinstance(error, FormatError) else f"{path} cannot be read ({brief(error)})")
            continue
        complain_of_damage(damaged, path)
        yield path, records


def _describe(path: str, records: _Records, status: Status | None) -> Iterator[str]:
    """A journal also holds what a resume has left behind, so the counts are the status's if there is one."""
    in_full = ".jsonl" not in path.rpartition("/")[2].lower()
    incidents = [record for record in records if isinstance(record, Incident)]
    repeats: dict[tuple[int | None, str], list[int]] = defaultdict(list)
    for incident in incidents:
        repeats[incident.repeat_of, incident.cause].append(incident.step)

    yield text.printable(path)
    for record in records:
        if isinstance(record, Finding):
            yield text.finding_text(record)
        elif record.repeat_of is None or in_full:
            steps = repeats.pop((record.step, record.cause), [])
            again = f"\n  Again    {text.plural(len(steps), 'time')}, at step {text.listed(steps)}" if steps else ""
            yield (text.full_report if in_full else text.report)(record) + again
        elif record.action not in ("skip", "drop"):
            yield f"{text.headline(record)}\n  Action   {text.printable(record.done)}"
    yield "\n".join(summary.lines(status, time.time())) if status else _counts_of(records)


def _counts_of(records: _Records) -> str:
    """For a run that has left no status."""
    incidents = [record for record in records if isinstance(record, Incident)]
    findings = [record for record in records if isinstance(record, Finding)]
    told = Status.of_records(incidents, findings)
    if told.has_trouble:
        return summary.counts(told)
    return "No incidents." if records else "No record could be read."
