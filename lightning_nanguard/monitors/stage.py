"""Stage changes: what each did to the loss and the gradients, and whether DDP has kept up."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Collection

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_nanguard.core.enums import FindingCode, Severity
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.health import Observation
from lightning_nanguard.core.model_index import ModelIndex, common_place
from lightning_nanguard.core.steps import StageChange
from lightning_nanguard.monitors.base import Hazard, Monitor, MonitorContext

_COMPARED = 5  # updates on either side of a change

_Levels = tuple[float | None, float | None]  # loss, gradient norm


class Stages(Monitor):
    """A change is reported once a few updates after it have been seen."""

    name = "stage"

    def __init__(self, context: MonitorContext) -> None:
        super().__init__(context)
        self._recent: deque[_Levels] = deque(maxlen=_COMPARED)
        self._before = ""
        self._unreported: StageChange | None = None
        self._wrapper: nn.Module | None = None
        self._wrapped: dict[int, str] = {}  # the parameters that were trainable when it was made

    def on_new_model(self, model: ModelIndex, is_new_stage: bool) -> None:
        super().on_new_model(model, is_new_stage)
        wrapper = model.topology.wrapper
        trainable = {id(parameter): name for name, parameter in model.parameters.items() if name in model.trainable}
        if wrapper is not self._wrapper:
            self._wrapper = wrapper
            self._wrapped = trainable
        elif isinstance(wrapper, DistributedDataParallel) and self.context.world.size > 1:
            self._compare_with_wrapper(wrapper, trainable)

    def on_new_stage(self, stage: StageChange) -> None:
        self._report_change()
        self._unreported = stage
        self._before = _medians(self._recent)
        self._recent.clear()
        memory = self.context.memory
        memory["stage"] = memory.get("stage", 0) + 1
        self.context.log({"stage": memory["stage"]})

    def on_check(self, observation: Observation) -> None:
        if observation.is_usable:
            self._recent.append((observation.health.loss, observation.health.grad_norm))
        if self._unreported and len(self._recent) == _COMPARED:
            self._report_change()

    def on_fault(self, fault: Fault) -> None:
        self._report_change()

    def close(self) -> None:
        self._report_change()

    def _compare_with_wrapper(self, wrapper: DistributedDataParallel, trainable: dict[int, str]) -> None:
        unknown = [name for key, name in trainable.items() if key not in self._wrapped]
        frozen = [name for key, name in self._wrapped.items() if key not in trainable]
        if unknown:
            harm = "never averages its gradients, so the ranks drift apart"
        elif frozen and not wrapper.find_unused_parameters:
            harm = "still waits for its gradients"
        else:
            return
        message = (
            f"The trainable set changed under the old DistributedDataParallel wrapper, which {harm}. Call "
            "start_stage(trainer) after the change."
        )
        self.report(Hazard(FindingCode.STALE_DDP_WRAPPER, Severity.WARNING, common_place(unknown or frozen), message))

    def _report_change(self) -> None:
        if stage := self._unreported:
            self._unreported = None
            message = (
                f"{stage.what[0].upper()}{stage.what[1:]}. Before: {self._before}. After: {_medians(self._recent)}."
            )
            self.context.report(Hazard(FindingCode.STAGE_CHANGE, Severity.INFO, None, message).at(stage.step))


def _medians(updates: Collection[_Levels]) -> str:
    parts = []
    for name, values in zip(("loss", "gradient norm"), zip(*updates)):
        if finite := [value for value in values if value is not None and math.isfinite(value)]:
            parts.append(f"{name} {statistics.median(finite):.3g}")
    return ", ".join(parts) or "no finite update"
