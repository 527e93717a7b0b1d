"""Everything that a diagnosis may look at."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.core.blame import Verdict
from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.fault import Fault, History, LastGood
from lightning_nanguard.core.loop import TrainingLoop
from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.core.shard_exchange import ShardExchange
from lightning_nanguard.core.state.tracker import StateTracker
from lightning_nanguard.core.steps import HookCall, StepPosition, StepRecord
from lightning_nanguard.utils.signals import HeldSignals


@dataclass(frozen=True)
class Deadline:
    """When replays must end: on `time.monotonic`'s clock, or as soon as a signal waits for its handler."""

    at: float = math.inf
    signals: HeldSignals = field(default_factory=HeldSignals)

    @classmethod
    def after(cls, seconds: float, signals: HeldSignals) -> Deadline:
        return cls(time.monotonic() + seconds, signals)

    @property
    def has_passed(self) -> bool:
        return time.monotonic() > self.at


@dataclass(frozen=True, kw_only=True)
class DiagnosisContext:
    """A fault, the steps that may have made it, and the run that they can be replayed in.

    Attributes:
        reference: A healthy step, whose samples can stand in for suspect ones.
        window: The other steps of the same update.
        verdicts: On the data of the steps that have been examined. Copies of a context share them.
        earlier: The steps before, oldest first. They are kept only where steps carry attributes along.
        allowed: The weights and buffers that are non-finite on purpose.
        weights: Those of the failed step, if the model has since lost them.
        guilty_hook: The hook of the user's after which the weights were first bad.
        unfaithful: Why a replay may differ from the step.
        shards: Of a sharded model, while all ranks are there to give theirs.
        code_is_unchanged: False for a saved incident, where a different failure may be the user's edit.
    """

    loop: TrainingLoop
    tracker: StateTracker
    fault: Fault
    records: tuple[StepRecord, ...]
    history: History = field(default_factory=History)
    deadline: Deadline = field(default_factory=Deadline)
    last_good: LastGood | None = None
    reference: StepRecord | None = None
    window: tuple[StepRecord, ...] = ()
    verdicts: dict[StepPosition, Verdict] = field(default_factory=dict)
    earlier: tuple[StepRecord, ...] = ()
    allowed: Collection[str] = ()
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    guilty_hook: HookCall | None = None
    sample_id_field: str | None = None
    unfaithful: tuple[str, ...] = ()
    shards: ShardExchange | None = None
    code_is_unchanged: bool = True

    @property
    def model(self) -> ModelIndex:
        return self.tracker.model

    @property
    def optimizer(self) -> Optimizer:
        """The one whose update the fault concerns."""
        return self.model.optimizers.main[self.fault.optimizer or 0]

    @property
    def can_replay(self) -> bool:
        return self.loop.capabilities.can_replay or self.shards is not None

    @property
    def good_weights(self) -> Mapping[str, Tensor]:
        return self.last_good.weights if self.last_good else {}

    def narrowed_to(self, diagnosis: Diagnosis) -> DiagnosisContext:
        """With only the step in which a replay has found the fault, if one has."""
        found = tuple(record for record in self.records if record.position.step == diagnosis.replayed_step)
        return replace(self, records=found or self.records)
