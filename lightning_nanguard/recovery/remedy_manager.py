"""The remedies in force: which one to adopt, and when to withdraw it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from torch.optim import Optimizer

from lightning_nanguard.core.diagnosis import Signature
from lightning_nanguard.core.enums import HealLevel
from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.formats.callback_state import SavedRemedy
from lightning_nanguard.recovery.remedies import REMEDIES
from lightning_nanguard.recovery.remedies.base import Remedy, RemedyContext, Trial

_SOON = 100  # steps within which a fault's second return shows that its remedy does not help
_COSTLY = (Trial.STEP, Trial.OTHER_DRAWS)

Passes = Callable[[Remedy], bool]  # its trial


@dataclass
class _Adopted:
    """A remedy in force, and the fault that it is meant to cure."""

    remedy: Remedy
    fault: Signature
    returned_at: int | None = None
    undo: ExitStack = field(default_factory=ExitStack)


class RemedyManager:
    """Chooses remedies up to `level`, applies those in force, and takes back one that does not help."""

    def __init__(self, level: HealLevel, saved: Iterable[SavedRemedy] = ()) -> None:
        self._level = level
        kinds = {kind.name: kind for kind in REMEDIES if kind.level <= level}
        self._adopted = [_Adopted(_rebuilt(kinds[each.name], each), each.fault) for each in saved if each.name in kinds]
        self._withdrawn: list[Remedy] = []
        self._misses: Counter[tuple[Signature, Trial]] = Counter()  # faults for which no such trial found a remedy

    @property
    def in_force(self) -> list[Remedy]:
        return [adopted.remedy for adopted in self._adopted]

    def saved(self) -> list[SavedRemedy]:
        return [SavedRemedy(each.remedy.name, asdict(each.remedy), each.fault) for each in self._adopted]

    def choose(self, context: RemedyContext, recurred: bool, passes: Passes) -> list[Remedy]:
        """The one-off remedies that need no trial, and the first of the others that passes.

        A remedy that changes the mathematics waits until the fault has come twice. Trials cost replays, so those that
        have failed are repeated ever more rarely.
        """
        level = self._level if recurred else min(self._level, HealLevel.SAFE)
        candidates = list(self._candidates(context, level))
        routine = [remedy for remedy in candidates if _is_routine(remedy)]
        fault = context.diagnosis.signature
        resting = [trial for trial in _COSTLY if self._misses[fault, trial].bit_count() > 1]
        cure = _first_cure((remedy for remedy in candidates if remedy.trial not in resting), passes)
        if recurred and (cure is None or cure.acts_once):
            self._misses.update((fault, trial) for trial in _COSTLY if cure is None or trial is not cure.trial)
        return [*routine, cure] if cure else routine

    def beyond_level(self, context: RemedyContext, passes: Passes) -> Remedy | None:
        """What a higher `heal` would have done."""
        return _first_cure(self._candidates(context, HealLevel.ALL), passes) if self._level < HealLevel.ALL else None

    def adopt(self, remedy: Remedy, fault: Signature, model: ModelIndex) -> None:
        for adopted in [adopted for adopted in self._adopted if remedy.replaces(adopted.remedy)]:
            self._remove(adopted, model)
        adopted = _Adopted(remedy, fault.lasting())
        remedy.attach(model, adopted.undo)
        if not remedy.acts_once:
            self._adopted.append(adopted)
        elif remedy.trial is Trial.NEXT_STEP:  # if the fault returns, this was not its cause
            self._withdrawn.append(remedy)

    def withdraw(self, remedy: Remedy, model: ModelIndex) -> None:
        """It is not proposed again."""
        for adopted in [adopted for adopted in self._adopted if adopted.remedy is remedy]:
            self._remove(adopted, model)
        self._withdrawn.append(remedy)

    def leave_rate_to_user(self, model: ModelIndex) -> list[Remedy]:
        """Take off the remedies that set the learning rate, and give them."""
        removed = [adopted for adopted in self._adopted if adopted.remedy.sets_rate]
        for adopted in removed:
            self._remove(adopted, model)
        return [adopted.remedy for adopted in removed]

    def review(self, fault: Signature, step: int, model: ModelIndex) -> Remedy | None:
        """Note that a fault has come again. Gives the remedy that was withdrawn for it, if any."""
        for adopted in self._adopted:
            if adopted.fault != fault.lasting():
                continue
            previous = adopted.returned_at
            adopted.returned_at = step
            if previous is not None and step - previous <= _SOON:
                self.withdraw(adopted.remedy, model)
                return adopted.remedy
        return None

    def attach(self, model: ModelIndex) -> None:
        self.detach()
        for adopted in self._adopted:
            adopted.remedy.attach(model, adopted.undo)

    def detach(self) -> None:
        for adopted in reversed(self._adopted):
            adopted.undo.close()

    def after_load(self, model: ModelIndex, optimizer_states: Sequence[Mapping[str, Any]]) -> None:
        for adopted in self._adopted:
            adopted.remedy.after_load(model, optimizer_states)

    def before_step(self, model: ModelIndex) -> None:
        for adopted in self._adopted:
            adopted.remedy.before_step(model)

    def around_update(self, model: ModelIndex, optimizer: Optimizer, undo: ExitStack) -> None:
        for adopted in self._adopted:
            adopted.remedy.around_update(model, optimizer, undo)

    def around_validation(self, model: ModelIndex, undo: ExitStack) -> None:
        for adopted in self._adopted:
            adopted.remedy.around_validation(model, undo)

    def _candidates(self, context: RemedyContext, level: HealLevel) -> Iterator[Remedy]:
        tried = self.in_force + self._withdrawn
        for kind in REMEDIES:
            if kind.level <= level:
                yield from (remedy for remedy in kind.propose(context) if remedy not in tried)

    def _remove(self, adopted: _Adopted, model: ModelIndex) -> None:
        """The others come off and go on again, since two may wrap the same method."""
        self.detach()
        self._adopted.remove(adopted)
        self.attach(model)


def _is_routine(remedy: Remedy) -> bool:
    return remedy.acts_once and remedy.trial is Trial.NONE


def _first_cure(candidates: Iterable[Remedy], passes: Passes) -> Remedy | None:
    cures = (remedy for remedy in candidates if not _is_routine(remedy))
    return next((remedy for remedy in cures if remedy.trial is Trial.NONE or passes(remedy)), None)


def _rebuilt(kind: type[Remedy], saved: SavedRemedy) -> Remedy:
    known = {each.name for each in fields(kind)}
    return kind(**{name: value for name, value in saved.settings.items() if name in known})
