"""The one verdict on a run, which the console, the `nanguard` command and the dashboard all give."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from enum import Enum

from lightning_nanguard.core.enums import Cause, RunStatus
from lightning_nanguard.core.sound_drops import SoundDrops
from lightning_nanguard.core.status import Heartbeat, Status
from lightning_nanguard.utils import processes
from lightning_nanguard.utils.text import plural


class Level(Enum):
    """From the worst to the best."""

    NOT_FINITE = "not-finite"
    DIVERGED = "diverged"
    STOPPED = "stopped"
    CRASHED = "crashed"
    SILENT = "silent"
    REGRESSED = "regressed"
    UNHANDLED = "unhandled"
    MASKED = "masked"
    INTERRUPTED = "interrupted"
    WARNED = "warned"
    RECOVERED = "recovered"
    UNGUARDED = "unguarded"
    RUNNING = "running"
    HEALTHY = "healthy"

    @property
    def rank(self) -> int:
        return list(Level).index(self)


@dataclass(frozen=True)
class Verdict:
    """`reason` is a clause, and may hold a user's text."""

    level: Level
    title: str
    reason: str

    def __str__(self) -> str:
        return f"{self.title}: {self.reason}"


def judge(status: Status, now: float) -> Verdict:
    """The worst that is true of a run. `now` is the time up to which the caller would have heard from it."""
    worst, *others = _true_of(status, now)
    ending = next((other for other in others if other.level in (Level.CRASHED, Level.SILENT)), None)
    if ending is None:
        return worst
    return Verdict(worst.level, worst.title, f"{worst.reason}. {ending}")


def is_silent(status: Status, now: float) -> bool:
    """Whether a run that never said it had ended is overdue, or its process is gone."""
    beat = status.heartbeat
    if status.state is not RunStatus.RUNNING or beat is None or now < beat.time:
        return False
    return now > beat.time + beat.patience or processes.has_ended(beat.machine, beat.pid)


def counted_warnings(status: Status) -> str:
    return f"{plural(len(status.warnings), 'warning')} ({', '.join(dict.fromkeys(status.warnings))})"


def _true_of(status: Status, now: float) -> list[Verdict]:
    if status.state is RunStatus.STOPPED:  # the state is restored, so the last losses say nothing about it
        return [Verdict(Level.STOPPED, "Stopped", status.stop.reason if status.stop else "the guard ended the run")]
    verdicts = [*_of_the_loss(status), *_of_the_ending(status, now), *_of_the_records(status)]
    return sorted(verdicts, key=lambda verdict: verdict.level.rank)


def _of_the_loss(status: Status) -> list[Verdict]:
    verdicts = []
    if bad := status.non_finite:
        reason = f"{plural(bad.updates, 'update')} had a non-finite loss, from step {bad.first_step} on"
        verdicts.append(Verdict(Level.NOT_FINITE, "Not finite", f"{reason}, and no guard protects this run"))
    if away := status.runaway:
        reason = f"the loss has grown from {away.first_loss:.3g} to {away.loss:.3g}, since step {away.onset}"
        verdicts.append(Verdict(Level.DIVERGED, "Diverged", reason))
    if status.regressed_at is not None:
        reason = f"the model got worse from step {status.regressed_at} on: older weights did better on the same batches"
        verdicts.append(Verdict(Level.REGRESSED, "Regressed", reason))
    return verdicts


def _of_the_ending(status: Status, now: float) -> list[Verdict]:
    if status.error is not None:
        return [Verdict(Level.CRASHED, "Crashed", status.error)]
    if status.state is RunStatus.INTERRUPTED:
        return [Verdict(Level.INTERRUPTED, "Interrupted", "the fit was cut short from outside")]
    if status.heartbeat and is_silent(status, now):
        return [Verdict(Level.SILENT, "Silent", _silence(status.heartbeat))]
    return []


def _of_the_records(status: Status) -> list[Verdict]:
    is_over = status.state is RunStatus.FINISHED
    warnings = counted_warnings(status)
    if not status.is_guarded:
        reason = "nothing protects this run from NaN" + (f"; its monitors gave {warnings}" if status.warnings else "")
        return [Verdict(Level.UNGUARDED, "No guard", reason)]
    if status.unhandled:
        return [Verdict(Level.UNHANDLED, "Not recovered", f"{plural(status.unhandled, 'incident')} only reported")]
    if status.masked:
        return [Verdict(Level.MASKED, "Fault masked", _masking(status.masked))]
    if status.causes:
        reason = "the run finished, and every incident was handled" if is_over else "every one so far"
        return [Verdict(Level.RECOVERED, "Recovered" if is_over else "Incidents handled", reason)]
    if status.warnings:
        return [Verdict(Level.WARNED, "Finite, with warnings", warnings)]
    if is_over:
        return [Verdict(Level.HEALTHY, "Healthy", "the run finished without an incident or a warning")]
    return [Verdict(Level.RUNNING, "No trouble so far", "the run has not said that it has finished")]


def _masking(drops: SoundDrops) -> str:
    culprit = "a transform" if drops.cause == Cause.BAD_INPUT.value else "the model"
    return (
        f"{culprit}, not the data, looks to be at fault ({drops.cause}): {drops.samples} samples that are not bad in "
        f"themselves were dropped from {drops.batches} batches, in steps {drops.first_step} to {drops.last_step}"
    )


def _silence(beat: Heartbeat) -> str:
    since = f"nothing since {datetime.fromtimestamp(beat.time).astimezone():%Y-%m-%d %H:%M:%S %Z}"
    if processes.has_ended(beat.machine, beat.pid):
        return f"{since}, and its process is gone"
    return f"{since}; it was killed, or it hangs"
