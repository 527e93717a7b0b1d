"""Everything that a diagnosis may look at."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor

from lightning_nanguard.carry import Carry
from lightning_nanguard.layout import Layout
from lightning_nanguard.steps import Fault, History, LastGood, Step


@dataclass
class Scene:
    layout: Layout
    carry: Carry
    fault: Fault
    steps: list[Step]  # one of these made the fault
    deadline: float  # on `time.monotonic`'s clock
    history: History = field(default_factory=History)
    good: LastGood | None = None
    donor: Step | None = None  # a healthy step, whose samples can stand in for suspect ones
    allowed: set[str] = field(default_factory=set)  # weights and buffers that are non-finite on purpose
    weights: dict[str, Tensor] = field(default_factory=dict)  # of the failed step, if the model has since lost them
    id_field: str | None = None
    unfaithful: list[str] = field(default_factory=list)  # why a replay may differ from the step

    @property
    def good_weights(self) -> dict[str, Tensor]:
        return self.good.weights if self.good else {}
