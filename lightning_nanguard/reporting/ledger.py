"""The guard's account of a run: its incidents, its counts, and why it was stopped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.outcome import Outcome, RemedyNote
from lightning_nanguard.core.sound_drops import SoundDrops
from lightning_nanguard.core.status import RemedyText, Stop
from lightning_nanguard.core.tally import Tally
from lightning_nanguard.records import Incident, NaNGuardError, keep_capped
from lightning_nanguard.reporting import incidents
from lightning_nanguard.reporting.reporter import Reporter
from lightning_nanguard.reporting.stop_text import RunTotals, stop_message, why_stopped

_COUNTS_EVERY = 10  # logging steps


class Ledger:
    """Turns diagnoses and outcomes into records, and keeps the one count of lost steps.

    Args:
        records: The guard's list of incidents, which is filled in place.
        remedies: Gives those in force.
    """

    def __init__(
        self,
        reporter: Reporter,
        records: list[Incident],
        tally: Tally,
        remedies: Callable[[], list[RemedyNote]],
        max_lost_share: float,
    ) -> None:
        self.tally = tally
        self.stop: Stop | None = None
        self._reporter = reporter
        self.records = records
        self.remedies = remedies
        self._max_lost_share = max_lost_share
        self._logging_steps = 0

    def add(self, diagnosis: Diagnosis, outcome: Outcome, steps: int) -> Incident:
        """`steps` is the number that the run has begun."""
        totals = self._totals(steps, self.tally.lost_steps + outcome.lost_steps, outcome)
        incident = incidents.concluded(diagnosis, outcome, totals)
        self.tally.add(incident, outcome.skipped)
        self._count_drops(diagnosis, outcome)
        keep_capped(self.records, incident)
        return incident

    def announce(self, incident: Incident, steps: int) -> None:
        self._reporter.fill_folder(incident)
        self._reporter.incident(incident, steps - 1)
        self.log_counts()
        self._reporter.send_queued()
        if incident.repeat_of is None:
            self._reporter.flush()

    def stop_error(self, fault: Fault, outcome: Outcome, steps: int, checkpoint: str | None) -> NaNGuardError:
        """For a run that ends on its latest incident."""
        last = self.records[-1]
        originals = (each for each in reversed(self.records) if each.repeat_of is None and each.step == last.repeat_of)
        totals = self._totals(steps, self.tally.lost_steps, outcome)
        assert outcome.stop_reason is not None
        self.stop = Stop(why_stopped(outcome.stop_reason, fault, totals), checkpoint)
        if better := outcome.better:
            remedy = RemedyText(better.name, better.change, better.fix)
            self.stop = replace(self.stop, heal=better.level.argument, remedy=remedy)
        return NaNGuardError(stop_message(fault, outcome, totals, checkpoint, next(originals, last)), last)

    def on_logging_step(self) -> None:
        """The counts are logged whenever they change, so a logging step only has to extend their lines."""
        self._logging_steps += 1
        if self._logging_steps % _COUNTS_EVERY == 1:
            self.log_counts()

    def log_counts(self) -> None:
        tally = self.tally
        counts = {"incidents": tally.causes.total(), "skipped_steps": tally.skipped_steps, "rollbacks": tally.rollbacks}
        if tally.causes:
            counts |= {"lost_steps": tally.lost_steps, "remedies": len(self.remedies())}
            counts |= {"dropped_samples": tally.dropped_samples} if tally.dropped_samples else {}
            counts |= {f"cause/{cause}": count for cause, count in tally.causes.items()}
        self._reporter.queue_scalars(counts)

    def _count_drops(self, diagnosis: Diagnosis, outcome: Outcome) -> None:
        cause = diagnosis.cause.value
        self.tally.dropped_samples += outcome.dropped
        if any(not remedy.acts_once for remedy in outcome.remedies):
            self.tally.sound_drops.pop(cause, None)
        elif outcome.dropped and diagnosis.blame and (samples := diagnosis.blame.sound_culprits):
            self.tally.add_sound_drops(SoundDrops(cause, diagnosis.step, diagnosis.step, samples))

    def _totals(self, steps: int, lost_steps: int, outcome: Outcome) -> RunTotals:
        sound_samples = sum(drops.samples for drops in self.tally.sound_drops.values())
        return RunTotals(steps, lost_steps, self._max_lost_share, outcome.bad_samples, sound_samples)
