"""What a diagnosis finds. Decisions are made from this; the public `Incident` is rendered from it at the end."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from lightning_nanguard.core.blame import Blame
from lightning_nanguard.core.enums import Cause, MechanismKind, Phase, Split, Trait, TriggerKind, UpdateTerm
from lightning_nanguard.core.fault import Fault, History
from lightning_nanguard.records import Experiment, Hop


@dataclass(frozen=True)
class SourceLine:
    """A line of code, and the numbered lines around it."""

    file: str
    line: int
    context: tuple[tuple[int, str], ...] = ()


@dataclass(frozen=True)
class Origin:
    """Where a value was born.

    Attributes:
        op: None for a value that was there before the step.
        module: The innermost one that was running.
        node: The autograd node, for a value born in backward.
        trait: Of the operand that the op could not take.
        library: The line of a library below the user's, for the report; and so `backward_line` and `operands`.
        masked_source: A harmless non-finite value that this op made harmful, described.
    """

    op: str | None = None
    dtype: str | None = None
    source: SourceLine | None = None
    mechanism: MechanismKind | None = None
    trait: Trait | None = None
    module: str | None = None
    module_class: str | None = None
    node: str | None = None
    library: str | None = None
    backward_line: str | None = None
    operands: str | None = None
    masked_source: str | None = None
    path: tuple[Hop, ...] = ()


@dataclass(frozen=True)
class Trigger:
    """What held the finite value that provoked the op. A batch field is named as `place` would name it."""

    kind: TriggerKind
    name: str
    description: str


@dataclass(frozen=True)
class Signature:
    """What two faults share if they are the same one."""

    phase: Phase | None = None
    cause: Cause | None = None
    term: UpdateTerm | None = None
    place: str | None = None
    op: str | None = None
    dtype: str | None = None
    mechanism: MechanismKind | None = None
    trait: Trait | None = None
    line: tuple[str, int] | None = None
    is_by_chance: bool = False
    split: Split = Split.TRAIN

    def lasting(self) -> Signature:
        """The part that still holds after a resume from another folder, or with an edited file."""
        return replace(self, mechanism=None, trait=None, line=None, is_by_chance=False)


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """A fault, and all that is known of its origin and cause.

    Attributes:
        step: With `epoch` and `batch_idx`, the batch that a replay showed to be the first bad one.
        replayed_step: The one that was replayed. It is later than `step` if a scaler had skipped those between.
        place: A module, a tensor or a batch field.
        failing_start: For a fault of the update, which of the known states it fails from again.
        unfaithful: Why a finite replay proves nothing.
        incomplete: Why the diagnosis stops short.
        repeat_of: The step of the earlier fault that this one repeats.
        is_assumed: It was taken for that repeat without a replay.
        notes: Further facts for the report, by name. Nothing is decided from them.
    """

    fault: Fault
    history: History
    step: int
    epoch: int
    batch_idx: int | None
    phase: Phase
    cause: Cause = Cause.UNKNOWN
    replayed_step: int | None = None
    place: str | None = None
    origin: Origin = Origin()
    trigger: Trigger | None = None
    term: UpdateTerm | None = None
    failing_start: int = 0
    blame: Blame | None = None
    experiments: tuple[Experiment, ...] = ()
    explanation: str | None = None
    advice: str | None = None
    unfaithful: str | None = None
    incomplete: str | None = None
    repeat_of: int | None = None
    is_assumed: bool = False
    rank: int | None = None
    host: str | None = None
    folder: str | None = None
    notes: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def without_replay(cls, fault: Fault, history: History) -> Diagnosis:
        seen_by_one = len(fault.ranks) < 2
        return cls(
            fault=fault,
            history=history,
            step=fault.step,
            epoch=fault.epoch,
            batch_idx=fault.batch_idx,
            phase=fault.phase,
            place=fault.tensor_name,
            rank=fault.rank if seen_by_one else None,
            host=fault.host if seen_by_one else None,
        )

    @property
    def is_located(self) -> bool:
        return self.origin.op is not None or self.origin.source is not None or self.phase is Phase.INPUT

    @property
    def signature(self) -> Signature:
        return replace(self._signature_within_split(), split=self.fault.split)

    @property
    def blames_data(self) -> bool:
        only_names_them = self.cause in (Cause.LOSS_SPIKE, Cause.DIVERGENCE)
        return self.blame is not None and not self.blame.older_weights_cope and not only_names_them

    def _signature_within_split(self) -> Signature:
        origin = self.origin
        line = (origin.source.file, origin.source.line) if origin.source else None
        if self.cause is Cause.DIVERGENCE or (self.cause is Cause.OPTIMIZER_STATE and self.phase.is_in_model):
            return Signature(cause=self.cause)
        if self.phase is Phase.OPTIMIZER:
            mechanism = None if self.term else origin.mechanism  # a term is seen even where no replay fails
            return Signature(self.phase, self.cause, self.term, mechanism=mechanism, line=None if self.term else line)
        if self.phase is Phase.STATE and self.replayed_step is not None:  # its origin is known only while it is recent
            return Signature(self.phase, place=self.place)
        if self.cause is Cause.NOT_REPRODUCED:
            return Signature(self.phase, self.cause)
        if self.phase is Phase.INPUT:
            is_by_chance = self.blame is not None and self.blame.is_by_chance
            line = (
                (origin.source.file, origin.source.line) if origin.source and self.blame and not is_by_chance else None
            )
            return Signature(self.phase, place=self.place, line=line, is_by_chance=is_by_chance)
        place = (origin.module or "") if origin.node else self.place
        return Signature(
            self.phase,
            place=place,
            op=origin.op,
            dtype=origin.dtype,
            mechanism=origin.mechanism,
            trait=origin.trait,
            line=line,
        )

    def with_sentence(self, sentence: str) -> Diagnosis:
        return replace(self, explanation=" ".join(filter(None, [self.explanation, sentence])))

    def with_notes(self, notes: Mapping[str, str]) -> Diagnosis:
        return replace(self, notes={**self.notes, **notes})
