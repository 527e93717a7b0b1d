"""The reports that go to W&B and MLflow. Each is a request, so a repeat of a fault is only counted."""

from __future__ import annotations

from lightning_nanguard.core.enums import Action, Severity
from lightning_nanguard.core.loop import Loggers
from lightning_nanguard.records import Finding, Incident
from lightning_nanguard.reporting import console
from lightning_nanguard.reporting.titles import Titles
from lightning_nanguard.utils.errors import ErrorLog

MAX_REPORTS = 100  # of incidents and findings in one fit


class TrackerReports:
    """Sends text only: never a batch, and never weights."""

    def __init__(self, loggers: Loggers, errors: ErrorLog) -> None:
        self._loggers = loggers
        self._errors = errors
        self._titles = Titles()

    def add_record(self, record: Incident | Finding, title: str, report: str) -> None:
        if not _is_news(record) or not self._loggers.report_loggers():
            return
        title = self._titles.unique(title)
        if self._titles.given <= MAX_REPORTS:
            self.add(title, report)
        elif self._titles.given == MAX_REPORTS + 1:
            console.say(f"NaNGuard: the logger has been sent {MAX_REPORTS} reports. The journal gets the rest.")

    def add(self, title: str, report: str) -> None:
        for name, send in self._loggers.report_loggers():
            with self._errors.suppress_and_warn(f"logging to {name}"):
                send(title, report, self._loggers.step)


def _is_news(record: Incident | Finding) -> bool:
    if isinstance(record, Finding):
        return record.severity == Severity.WARNING.value
    return record.repeat_of is None or record.remedy is not None or record.action == Action.STOP.value
