"""Keeps the run's list of bad samples, in memory and in its folder."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lightning_nanguard.core.bad_samples import KnownSample
from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import HealLevel
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.formats import samples_file


class SampleKeeper:
    """All ranks give it the same diagnoses."""

    def __init__(self, fit: Fit, guard: GuardParts) -> None:
        self.known = guard.records.memory.bad_samples
        self._fit = fit
        self._guard = guard
        self._has_written = False

    def may_drop(self, fault: Fault) -> bool:
        """Whether the user's settings allow it. A sample that someone's own check refuses is theirs to decide on."""
        return self._guard.heals >= (HealLevel.ALL if fault.is_failed_check else HealLevel.SAFE)

    def add(self, diagnoses: Iterable[Diagnosis], may_keep_out: bool = True) -> None:
        changed = []
        for diagnosis in diagnoses:
            blame = diagnosis.blame
            if blame is None or blame.looks_sound or not diagnosis.blames_data:
                continue
            changed += self.known.add(
                blame, diagnosis.cause, blame.step, may_keep_out and self.may_drop(diagnosis.fault)
            )
        self._write(changed)

    def readmit(self, cured: Diagnosis) -> None:
        """A remedy has made the model cope with the samples that this fault was put down to."""
        if cured.blame:
            self._write(self.known.readmit(cured.blame.loader, cured.cause))

    def _write(self, changed: list[KnownSample]) -> None:
        if changed:
            self.write(changed)

    def write(self, changed: Sequence[KnownSample] = ()) -> None:
        if self.known and self._fit.world.rank == 0:
            news = changed if self._has_written else list(self.known)  # a resumed run may have a new folder
            self._fit.reporter.bad_samples(news)
            with self._fit.reporter.writing():
                samples_file.append(self._fit.reporter.folder, news)
                self._has_written = True
