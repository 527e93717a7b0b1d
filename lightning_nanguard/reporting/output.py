"""Everything that a run tells its user: console, journal, loggers and dashboard. No failure here reaches training."""

from __future__ import annotations

import logging
import uuid
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from lightning_nanguard import files
from lightning_nanguard.compat import lightning as compat
from lightning_nanguard.failures import Failures
from lightning_nanguard.records import Finding, Incident
from lightning_nanguard.reporting import events, journal, text

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

log = logging.getLogger("lightning_nanguard")

MOST_EVENTS = 10_000  # incidents and findings per fit that go to TensorBoard; the journal has the rest
_POINTS_PER_TAG = 10  # what TensorBoard's Python loader keeps


class Output:
    def __init__(self, trainer: Trainer, dirpath: str | None) -> None:
        self._trainer = trainer
        # `log_dir` is a collective: every rank builds this object at the same point.
        self.folder = dirpath or files.join(str(trainer.log_dir or trainer.default_root_dir), "nanguard")
        self.failures = Failures(self.say)
        self._repeats: Counter[int] = Counter()
        self._written: Counter[str] = Counter()
        self._fit = uuid.uuid4().hex[:6]  # keeps the tags of a resumed run apart from the earlier ones

    def say(self, message: str) -> None:
        if self._trainer.is_global_zero:
            self.say_here(message)

    def say_here(self, message: str) -> None:
        """Speak on this rank, whichever it is."""
        with tqdm.external_write_mode():
            log.warning("%s", message)

    def writing(self) -> AbstractContextManager[None]:
        return self.failures.contained(f"writing to {text.printable(self.folder)}")

    def incident(self, incident: Incident, now: int) -> None:
        with self.failures.contained("a report"):
            if incident.repeat_of is None:
                self.say(text.report(incident))
            else:
                self._repeats[incident.repeat_of] += 1
                count = self._repeats[incident.repeat_of] + 1
                if incident.action != "skip" or count == 2 or str(count).rstrip("0") == "1":  # 2, 10, 100, ...
                    self.say(text.repeat_line(incident, count))
            self._store(incident, f"incident/{incident.step:06d}-{incident.cause}", text.full_report(incident), now)

    def finding(self, finding: Finding, now: int) -> None:
        message = text.finding_text(finding)
        if finding.severity == "warning":
            self.say(message)
        self._store(finding, f"finding/{finding.step:06d}-{finding.code}", message, now)

    def scalars(self, values: Mapping[str, float], step: int | None = None) -> None:
        tagged = {f"nanguard/{name}": float(value) for name, value in values.items()}
        for logger in self._trainer.loggers if tagged else ():
            with self.failures.contained(f"logging to {type(logger).__name__}"):
                logger.log_metrics(tagged, step=compat.logger_step(self._trainer) if step is None else step)

    def status(self, status: Mapping[str, Any]) -> None:
        self._event("status", "status", status)

    def layers(self, measure: str, step: int, values: Mapping[str, float]) -> None:
        """One column of the dashboard's heat map."""
        tag = f"{self._fit}/{measure}/{self._written[measure] // _POINTS_PER_TAG}"
        self._written[measure] += 1
        rounded = [float(f"{value:.4g}") for value in values.values()]
        self._event(tag, "layers", {"measure": measure, "step": step, "names": list(values), "values": rounded})

    def flush(self) -> None:
        with self._tensorboard():
            for writer in self._writers():
                writer.flush()

    def _store(self, record: Incident | Finding, title: str, message: str, now: int) -> None:
        if not self._trainer.is_global_zero:
            return
        with self.writing():
            journal.append(self.folder, record)
        self._written["records"] += 1
        if self._written["records"] > MOST_EVENTS:
            return
        self._written[title] += 1
        title += f"-{self._written[title]}" if self._written[title] > 1 else ""
        entry = journal.entry(record)
        self._event(
            f"{self._fit}/{title}", entry["kind"], entry, (now - record.step) // self._trainer.accumulate_grad_batches
        )
        with self._tensorboard():
            for writer in self._writers():
                writer.add_text(f"nanguard/{title}", text.fenced(message), compat.logger_step(self._trainer))

    def _event(self, tag: str, kind: str, data: Mapping[str, Any], steps_ago: int = 0) -> None:
        step = max(0, compat.logger_step(self._trainer) - max(0, steps_ago))
        with self._tensorboard():
            for writer in self._writers():
                compat.add_summary(writer, events.summary(tag, kind, data), step)

    def _tensorboard(self) -> AbstractContextManager[None]:
        return self.failures.contained("logging to TensorBoardLogger")

    def _writers(self) -> list[Any]:
        loggers = self._trainer.loggers if self._trainer.is_global_zero else []
        return [logger.experiment for logger in loggers if compat.is_a(logger, "TensorBoardLogger")]  # type: ignore[attr-defined]
