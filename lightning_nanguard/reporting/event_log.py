"""The dashboard's documents and the Text tab's reports, on their way into the event files."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from lightning_nanguard.core.loop import Loggers
from lightning_nanguard.formats import events
from lightning_nanguard.reporting import text
from lightning_nanguard.utils.errors import ErrorLog

_POINTS_PER_TAG = 10  # what TensorBoard's Python loader keeps


class EventLog:
    """Spreads one fit's documents over tags so that TensorBoard, which samples within a tag, keeps them all."""

    def __init__(self, loggers: Loggers, errors: ErrorLog) -> None:
        self._loggers = loggers
        self._errors = errors
        self._fit = uuid.uuid4().hex[:6]  # keeps the documents of a resumed run apart from the earlier ones
        self._written: Counter[str] = Counter()

    @property
    def is_on(self) -> bool:
        """Whether this rank has a TensorBoard logger."""
        with self._logging():
            return bool(self._loggers.tensorboard_writers())
        return False

    def add(self, group: str, kind: str, data: Mapping[str, Any]) -> None:
        """One more document of a group."""
        number = self._written[group]
        self._written[group] += 1
        self._write(f"{self._fit}/{group}/{number // _POINTS_PER_TAG}", kind, data, number)

    def replace(self, name: str, kind: str, data: Mapping[str, Any]) -> None:
        """A document that makes the earlier ones of its name obsolete."""
        self._write(f"{self._fit}/{name}", kind, data, 0)

    def status(self, data: Mapping[str, Any]) -> None:
        self._write(events.STATUS_TAG, "status", data, self._loggers.step)

    def add_report(self, title: str, report: str) -> None:
        with self._logging():
            for writer in self._loggers.tensorboard_writers():
                writer.add_text(f"nanguard/{title}", text.fenced(report), self._loggers.step)

    def flush(self) -> None:
        with self._logging():
            for writer in self._loggers.tensorboard_writers():
                writer.flush()

    def _write(self, tag: str, kind: str, data: Mapping[str, Any], point: int) -> None:
        with self._logging():
            for writer in self._loggers.tensorboard_writers():
                self._loggers.add_summary(writer, events.summary(tag, kind, {**data, "fit": self._fit}), point)

    def _logging(self) -> AbstractContextManager[None]:
        return self._errors.suppress_and_warn("logging to TensorBoardLogger")
