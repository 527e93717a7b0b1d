"""The guard's part of a run's status and of its closing summary."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lightning_nanguard.core.bad_samples import BadSamples
from lightning_nanguard.core.enums import Action
from lightning_nanguard.core.status import RemedyText, Status
from lightning_nanguard.reporting import data_text, text
from lightning_nanguard.reporting.ledger import Ledger


@dataclass(frozen=True)
class Account:
    """A view of what the guard keeps up to date."""

    ledger: Ledger
    samples: BadSamples

    def complete(self, status: Status) -> Status:
        ledger = self.ledger
        return replace(
            status,
            causes=dict(ledger.tally.causes),
            lost_steps=ledger.tally.lost_steps,
            rollbacks=ledger.tally.rollbacks,
            unhandled=sum(incident.action == Action.REPORT.value for incident in ledger.records),
            bad_samples=len(self.samples),
            masked=ledger.tally.masked,
            remedies=tuple(RemedyText(each.name, each.change, each.fix) for each in ledger.remedies()),
            stop=ledger.stop or status.stop,
        )

    def closing_lines(self, folder: str) -> list[str]:
        lines = data_text.summary(self.samples, self.ledger.tally.dropped_samples, folder)
        lines += self._fix_of_masked_fault()
        for remedy in self.ledger.remedies():
            note = f"a temporary fix was active: it {remedy.change}. To make it permanent, {remedy.fix}."
            lines += text.wrapped("Remedy", note)
        return lines

    def _fix_of_masked_fault(self) -> list[str]:
        """Its report is by now far above on the console."""
        masked = self.ledger.tally.masked
        drops = (each for each in reversed(self.ledger.records) if each.action == Action.DROP.value)
        latest = next((each for each in drops if masked and each.cause == masked.cause), None)
        if latest is None or latest.advice is None:
            return []
        site = text.file_and_line(latest)
        return text.wrapped("Fix", f"{site}: {latest.advice}" if site else latest.advice)
