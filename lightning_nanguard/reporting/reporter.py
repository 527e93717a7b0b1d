"""Everything that a run tells its user: console, journal, loggers and dashboard. No failure here reaches training."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property

from lightning_nanguard.core.bad_samples import KnownSample
from lightning_nanguard.core.enums import Severity
from lightning_nanguard.core.loop import Loggers
from lightning_nanguard.formats import incident_folder, journal, status_file
from lightning_nanguard.formats.run_folder import RunFolder
from lightning_nanguard.records import MAX_KEPT, Finding, Incident
from lightning_nanguard.reporting import console, text
from lightning_nanguard.reporting.event_log import EventLog
from lightning_nanguard.reporting.repeats import Repeats
from lightning_nanguard.reporting.titles import Titles
from lightning_nanguard.reporting.tracker_reports import TrackerReports
from lightning_nanguard.utils import files
from lightning_nanguard.utils.errors import ErrorLog

MAX_EVENTS = 10_000  # incidents and findings per fit that go to TensorBoard; the journal has the rest


class Reporter:
    """Rank 0 speaks and writes for all, unless a method says otherwise.

    Args:
        earlier: The records from before a resume.
    """

    def __init__(
        self, folder: RunFolder, earlier: Sequence[Incident | Finding], loggers: Loggers, errors: ErrorLog, rank: int
    ) -> None:
        self.run_folder = folder
        self.trackers = TrackerReports(loggers, errors)
        self.events = EventLog(loggers, errors)
        self.records_stored = 0
        self._earlier = earlier
        self._loggers = loggers
        self._errors = errors
        self._rank = rank
        self._queued: dict[str, float] = {}
        self._repeats = Repeats()
        self._titles = Titles()
        self._has_begun = False
        self._has_lost_records = False
        self._has_old_status = False

    @cached_property
    def folder(self) -> str:
        """Ask for it only to write there, or to name it. A journal that is new to a resumed run gets its history."""
        folder = self.run_folder.path
        with suppress(Exception):  # the write that follows fails too, and is reported
            path = files.join(folder, journal.NAME)
            if self._rank == 0 and self._earlier and not files.exists(path):
                journal.append(folder, *self._earlier)
        return folder

    @property
    def writes_files(self) -> bool:
        return self._rank == 0

    @property
    def has_folder(self) -> bool:
        """Whether this run has written to its folder already, or will find its status there."""
        return "folder" in vars(self) or self._has_old_status

    def begin(self, first_step: int | None) -> None:
        """Tell the dashboard of this fit, and of what came before it. An evaluation on its own has no first step."""
        if self._has_begun:
            return
        self._has_begun = True
        self.events.add("fit", "fit", {"first_step": first_step, "carries_all": len(self._earlier) < MAX_KEPT})
        for entry in map(journal.entry, self._earlier if self.events.is_on else ()):
            self.events.add("earlier", entry["kind"], entry | {"carried": True})
        if self._rank == 0 and (first_step or self.run_folder.is_given):
            with suppress(Exception):  # nothing is lost where nothing can be read
                path = files.join(self.run_folder.preferred, status_file.NAME)
                self._has_old_status = files.filesystem(path).exists(path)

    def say(self, message: str) -> None:
        if self._rank == 0:
            console.say(message)

    def writing(self) -> AbstractContextManager[None]:
        return self._errors.suppress_and_warn(f"writing to {text.printable(self.folder)}")

    def incident(self, incident: Incident, current_step: int) -> None:
        with self._errors.suppress_and_warn("a report"):
            if incident.repeat_of is None:
                self.say(text.report(incident))
            elif line := self._repeats.add(incident):
                self.say(line)
            title = f"incident/{incident.step:06d}-{incident.cause}"
            self._store(incident, title, text.full_report(incident), current_step)

    def incident_of_this_rank(self, incident: Incident) -> None:
        """For one that rank 0 will never hear of."""
        if self._rank != 0:
            console.say(text.report(incident))
            with self.writing():
                journal.append(self.folder, incident)

    def fill_folder(self, incident: Incident) -> None:
        """On the rank that has made the incident's folder."""
        if incident.folder and incident.repeat_of is None and self._rank == (incident.rank or 0):
            with self.writing():
                incident_folder.write_report(incident.folder, incident, text.full_report(incident))

    def finding(self, finding: Finding, current_step: int) -> None:
        message = text.finding_text(finding)
        if finding.severity == Severity.WARNING.value:
            self.say(message)
        self._store(finding, f"finding/{finding.step:06d}-{finding.code}", message, current_step)

    def queue_scalars(self, values: Mapping[str, float]) -> None:
        """They go to the loggers together, with `send_queued`."""
        self._queued.update(values)

    def send_queued(self) -> None:
        if self._queued:
            self.scalars(self._queued, self._loggers.step)
            self._queued = {}

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        tagged = {f"nanguard/{name}": float(value) for name, value in values.items()}
        for name, send in self._loggers.scalar_loggers() if tagged else ():
            with self._errors.suppress_and_warn(f"logging to {name}"):
                send(tagged, step)

    def bad_samples(self, samples: Iterable[KnownSample]) -> None:
        """Those that are new or have changed, for the dashboard."""
        if entries := [sample.record.to_dict() | {"key": repr(sample.identity)} for sample in samples]:
            self.begin(None)
            self.events.add("samples", "samples", {"samples": entries})

    def layers(self, measure: str, step: int, values: Mapping[str, float]) -> None:
        """One column of the dashboard's heat map."""
        rounded = [float(f"{value:.4g}") for value in values.values()]
        self.events.add(measure, "layers", {"measure": measure, "step": step, "names": list(values), "values": rounded})

    def flush(self) -> None:
        self.send_queued()
        for name, flush in self._loggers.waiting_loggers():
            with self._errors.suppress_and_warn(f"logging to {name}"):
                flush()
        self.events.flush()

    def _store(self, record: Incident | Finding, title: str, message: str, current_step: int) -> None:
        self.records_stored += 1
        if self._rank != 0:
            return
        with self.writing():
            if journal.append(self.folder, record) and not self._has_lost_records:
                self._has_lost_records = True
                self.say("NaNGuard: the journal is full. From now on it keeps only its first and its latest records.")
        self.trackers.add_record(record, title, message)
        if self._titles.given < MAX_EVENTS:
            self._send_to_tensorboard(record, self._titles.unique(title), message, current_step)

    def _send_to_tensorboard(self, record: Incident | Finding, title: str, message: str, current_step: int) -> None:
        entry = journal.entry(record)
        self.begin(None)
        self.events.add("records", entry["kind"], entry | {"at": current_step})
        self.events.add_report(title, message)
        if self._titles.given == MAX_EVENTS and self.events.is_on:
            self.say(f"NaNGuard: TensorBoard has been sent {MAX_EVENTS:,} records. The journal gets the rest.")
