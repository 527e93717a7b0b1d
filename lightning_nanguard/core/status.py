"""How a run stands at one moment: all that its verdict is made from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from lightning_nanguard.core.enums import Action, RunStatus, Severity
from lightning_nanguard.core.sound_drops import SoundDrops
from lightning_nanguard.records import Finding, Incident


@dataclass(frozen=True)
class RemedyText:
    """A remedy's name, what it changes, and the permanent fix."""

    name: str
    change: str
    fix: str


@dataclass(frozen=True)
class Stop:
    """Why the guard ended a run, and the way on.

    Attributes:
        checkpoint: Of the last good state. None if none was written.
        remedy: The one that `NaNGuard(heal=...)` would have applied instead of stopping.
    """

    reason: str
    checkpoint: str | None = None
    heal: str | None = None
    remedy: RemedyText | None = None


@dataclass(frozen=True)
class Runaway:
    """A finite loss that has left its first value far behind, and has not come back."""

    onset: int
    first_loss: float
    loss: float


@dataclass(frozen=True)
class NonFinite:
    """The updates with a non-finite loss in a run that has no guard."""

    first_step: int
    updates: int


@dataclass(frozen=True)
class Heartbeat:
    """The run's latest sign of life.

    Attributes:
        time: In seconds since the epoch.
        patience: The seconds after which the next one is overdue.
        machine: As `utils.processes.this_machine` names it.
    """

    time: float
    patience: float
    machine: str | None = None
    pid: int | None = None


@dataclass(frozen=True, kw_only=True)
class Status:
    """The counts are of the whole run, across resumes.

    Attributes:
        state: None if only the run's records are known.
        unhandled: The incidents that were only reported.
        warnings: The code of each one.
        error: The class and the message of the exception that ended the fit. None after Ctrl-C or a signal.
        regressed_at: The onset of a `regression` warning that no rollback has answered.
        masked: The frequent drops by which the run gets past a fault in its code.
    """

    state: RunStatus | None = None
    steps: int | None = None
    is_guarded: bool = True
    causes: Mapping[str, int] = field(default_factory=dict)
    lost_steps: int = 0
    rollbacks: int = 0
    unhandled: int = 0
    bad_samples: int = 0
    warnings: tuple[str, ...] = ()
    remedies: tuple[RemedyText, ...] = ()
    error: str | None = None
    stop: Stop | None = None
    runaway: Runaway | None = None
    non_finite: NonFinite | None = None
    regressed_at: int | None = None
    masked: SoundDrops | None = None
    heartbeat: Heartbeat | None = None

    @classmethod
    def of_records(cls, incidents: Iterable[Incident], findings: Iterable[Finding]) -> Status:
        """As much as they tell, for a run that has left no status."""
        incidents = list(incidents)
        has_stopped = bool(incidents) and incidents[-1].action == Action.STOP.value
        return cls(
            state=RunStatus.STOPPED if has_stopped else None,
            causes=Counter(incident.cause for incident in incidents),
            lost_steps=sum(incident.lost_steps for incident in incidents),
            rollbacks=sum(incident.restored_step is not None for incident in incidents),
            unhandled=sum(incident.action == Action.REPORT.value for incident in incidents),
            warnings=warning_codes(findings),
        )

    @property
    def incidents(self) -> int:
        return sum(self.causes.values())

    @property
    def has_trouble(self) -> bool:
        """Whether there is something to tell the user that nothing else does, as a traceback tells of a crash."""
        return bool(self.causes or self.warnings or self.runaway or self.non_finite)


def warning_codes(findings: Iterable[Finding]) -> tuple[str, ...]:
    return tuple(finding.code for finding in findings if finding.severity == Severity.WARNING.value)


def standing_regression(findings: Iterable[Finding], incidents: Collection[Incident]) -> int | None:
    """The onset of the first one that no rollback has gone back behind."""
    onsets = [each.step for each in findings if (each.code, each.severity) == ("regression", Severity.WARNING.value)]
    undone = [(each.restored_step, each.step) for each in incidents if each.restored_step is not None] if onsets else []
    return next((onset for onset in onsets if not any(first <= onset <= last for first, last in undone)), None)
