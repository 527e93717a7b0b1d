"""A non-finite value as the checks see it, before any replay, and what led up to it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from lightning_nanguard.core.enums import Phase, Provocation, Split, Symptom
from lightning_nanguard.core.steps import Raised, StepPosition
from lightning_nanguard.core.world import World


@dataclass(frozen=True)
class OverflowStreak:
    """Updates that a GradScaler skipped in a row, before that counted as a fault.

    Attributes:
        first_scale: The loss scale at the first of them.
        earlier_steps: How many of their batches came before the present update.
    """

    first_scale: float
    earlier_steps: int = 0


@dataclass(frozen=True, kw_only=True)
class Fault:
    """It holds only plain values, since ranks send it to each other.

    Attributes:
        names: The tensors or the parameter groups that are non-finite. For optimizer state, its parameters.
        description: Those tensors with their counts of bad values, or the size of a spike.
        bad_inputs: Non-finite batch fields that were finite in the last good batch.
        samples_are_to_blame: A replay has shown that.
        nan_attributes: Tensors in plain attributes that held a NaN when the step began.
        corrupted_weights: Weights that the step's own code has made non-finite.
        optimizer: The position of the optimizer whose update it concerns.
        needs_rollback: Undoing the batch is not enough.
        loss_was_finite: This step's loss was seen, and was finite.
        may_be_deliberate: Nothing shows that these values do harm.
        loss_scale: The one that a replay needs.
        closure_evaluation: Above 0 if the optimizer had moved the weights and was evaluating its closure again.
        before_training: It was there before this fit's first step.
        ends_fit: No step follows, so that a rollback could only lose work.
        value: The bad loss or learning rate, as text.
        ranks: All that saw the same.
        notes: Further facts for the report, by name. Nothing is decided from them.
    """

    symptom: Symptom
    phase: Phase
    step: int
    epoch: int
    batch_idx: int | None = None
    split: Split = Split.TRAIN
    names: tuple[str, ...] = ()
    bad_inputs: tuple[str, ...] = ()
    samples_are_to_blame: bool = False
    nan_attributes: tuple[str, ...] = ()
    corrupted_weights: tuple[str, ...] = ()
    optimizer: int | None = None
    needs_rollback: bool = False
    loss_was_finite: bool = False
    may_be_deliberate: bool = False
    loss_scale: float | None = None
    streak: OverflowStreak | None = None
    closure_evaluation: int = 0
    before_training: bool = False
    ends_fit: bool = False
    raised: Raised | None = None
    value: str | None = None
    description: str | None = None
    rank: int = 0
    host: str | None = None
    ranks: tuple[int, ...] = ()
    world_size: int = 1
    notes: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def at(cls, position: StepPosition, symptom: Symptom, phase: Phase, **fields: Any) -> Fault:
        counters: dict[str, Any] = {"step": position.step, "epoch": position.epoch, "batch_idx": position.batch_idx}
        return cls(symptom=symptom, phase=phase, **counters, **fields)

    def seen_here(self, world: World) -> Fault:
        """By this rank alone."""
        return replace(self, rank=world.rank, host=world.host, ranks=(world.rank,), world_size=world.size)

    def seen_by_all(self, world: World) -> Fault:
        """In values that are the same on every rank."""
        return replace(self, host=world.host, ranks=tuple(range(world.size)), world_size=world.size)

    @property
    def tensor_name(self) -> str | None:
        return self.names[0] if self.names and self.symptom is not Symptom.LEARNING_RATE else None

    @property
    def lies_in_data(self) -> bool:
        return bool(self.bad_inputs) or self.samples_are_to_blame

    @property
    def is_failed_check(self) -> bool:
        """Whether someone's own check has refused a finite sample."""
        return self.raised is not None and self.raised.provocation is Provocation.SAMPLE

    @property
    def steps_lost_before(self) -> int:
        return self.streak.earlier_steps if self.streak else 0


@dataclass(frozen=True)
class Divergence:
    """A growth of the loss or the gradient norm that was going on when the fault came.

    Attributes:
        is_steep: It was too large to be chance.
        first_layer: The parameter whose gradient grew first.
        rates: The faulty optimizer's learning rates at the onset.
        rate_rise: The highest of them, as a multiple of what it was ten steps before.
        growth: What grew and by how much, for the report; and so `rate_change`.
    """

    onset: int
    is_steep: bool = False
    first_layer: str | None = None
    rates: tuple[float, ...] = ()
    rate_rise: float = 1.0
    growth: str | None = None
    rate_change: str | None = None


@dataclass(frozen=True)
class History:
    """What the steps before a fault looked like.

    Attributes:
        last_rates: The faulty optimizer's last positive learning rates.
        stage_change: One that came shortly before, for the report.
        first_step: Of this fit. It is above 0 after a resume.
    """

    divergence: Divergence | None = None
    last_rates: tuple[float, ...] = ()
    stage_change: str | None = None
    first_step: int = 0

    @property
    def onset(self) -> int | None:
        return self.divergence.onset if self.divergence else None

    def last_good_step(self, fault: Fault) -> int:
        """The latest step whose starting state is above suspicion. A high loss comes from the update before it."""
        return fault.step if self.divergence is None else self.divergence.onset - 1


@dataclass(frozen=True)
class LastGood:
    """From the snapshot that a rollback would return to, what a diagnosis needs.

    Attributes:
        optimizer_state: Of the faulty optimizer, by parameter name.
    """

    step: int
    weights: Mapping[str, Tensor]
    optimizer_state: Mapping[str, Mapping[str, Any]]
