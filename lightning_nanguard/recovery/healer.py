"""The remedies in force: which one to adopt, and when to withdraw it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any

from torch.optim import Optimizer

from lightning_nanguard.layout import Layout
from lightning_nanguard.recovery.remedies import REMEDIES
from lightning_nanguard.recovery.remedies.base import Case, Remedy

LEVELS = ("none", "safe", "all")

_SOON = 100  # steps within which a fault's second return shows that its remedy does not help

Trial = Callable[[Remedy], bool | None]


@dataclass
class _Adopted:
    remedy: Remedy
    fault: str  # the signature of what it is meant to cure
    returned_at: int | None = None
    undo: ExitStack = field(default_factory=ExitStack)


class Healer:
    def __init__(self, level: str, saved: list[dict[str, Any]]) -> None:
        self._level = LEVELS.index(level)
        kinds = {kind.name: kind for kind in REMEDIES if LEVELS.index(kind.level) <= self._level}
        self.adopted = [_Adopted(kinds[s["name"]](**s["settings"]), s["fault"]) for s in saved if s["name"] in kinds]
        self._withdrawn: list[Remedy] = []
        self._layout: Layout | None = None

    @property
    def in_force(self) -> list[Remedy]:
        return [adopted.remedy for adopted in self.adopted]

    def state(self) -> list[dict[str, Any]]:
        return [{"name": a.remedy.name, "settings": asdict(a.remedy), "fault": a.fault} for a in self.adopted]

    def choose(self, case: Case, recurred: bool, trial: Trial) -> list[Remedy]:
        """The one-off remedies that fit, and the first lasting one that survives its trial.

        A remedy that changes the mathematics waits until the fault has come twice.
        """
        level = self._level if recurred else min(self._level, 1)
        once = [remedy for remedy in self._candidates(case, level) if remedy.once]
        lasting = self._first(case, level, trial)
        return [*once, lasting] if lasting else once

    def beyond_level(self, case: Case, trial: Trial) -> Remedy | None:
        """What a higher `heal` would have done."""
        return self._first(case, 2, trial) if self._level < 2 else None

    def adopt(self, remedy: Remedy, fault: str) -> None:
        assert self._layout is not None
        for adopted in [adopted for adopted in self.adopted if remedy.replaces(adopted.remedy)]:
            self._remove(adopted)
        adopted = _Adopted(remedy, fault)
        remedy.attach(self._layout, adopted.undo)
        if not remedy.once:
            self.adopted.append(adopted)

    def review(self, fault: str, step: int) -> Remedy | None:
        """Note that a fault has come again. Gives the remedy that was withdrawn for it, if any."""
        for adopted in self.adopted:
            if adopted.fault == fault:
                previous, adopted.returned_at = adopted.returned_at, step
                if previous is not None and step - previous <= _SOON:
                    self._remove(adopted)
                    self._withdrawn.append(adopted.remedy)
                    return adopted.remedy
        return None

    def attach(self, layout: Layout) -> None:
        self.detach()
        self._layout = layout
        for adopted in self.adopted:
            adopted.remedy.attach(layout, adopted.undo)

    def detach(self) -> None:
        for adopted in reversed(self.adopted):
            adopted.undo.close()

    def before_step(self, layout: Layout) -> None:
        for adopted in self.adopted:
            adopted.remedy.before_step(layout)

    def around_update(self, layout: Layout, optimizer: Optimizer, undo: ExitStack) -> None:
        for adopted in self.adopted:
            adopted.remedy.around_update(layout, optimizer, undo)

    def around_validation(self, layout: Layout, undo: ExitStack) -> None:
        for adopted in self.adopted:
            adopted.remedy.around_validation(layout, undo)

    def _first(self, case: Case, level: int, trial: Trial) -> Remedy | None:
        lasting = (remedy for remedy in self._candidates(case, level) if not remedy.once)
        return next((remedy for remedy in lasting if not remedy.tried_by_replay or trial(remedy) is not False), None)

    def _candidates(self, case: Case, level: int) -> Iterator[Remedy]:
        for kind in REMEDIES:
            if LEVELS.index(kind.level) <= level:
                yield from (new for new in kind.propose(case) if new not in self.in_force + self._withdrawn)

    def _remove(self, adopted: _Adopted) -> None:
        """The others come off and go on again, since two may wrap the same method."""
        assert self._layout is not None
        self.detach()
        self.adopted.remove(adopted)
        self.attach(self._layout)
