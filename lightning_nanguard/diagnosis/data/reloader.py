"""Loading samples of a failed step again, without a trace on the data set, the model or the random numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from lightning_nanguard.core import batches, datasets
from lightning_nanguard.core.delivery import BatchPart, Delivery
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.replay.run import replay
from lightning_nanguard.diagnosis.replay.terms import ReplayOverrides, ReplayResult

_T = TypeVar("_T")


class Reloader:
    """Does in this process what a loader and the loop did for one part of a batch.

    `fetch`, `collate` and `transfer` run the user's code, so they may be called only inside `run` or `trace`.
    """

    def __init__(self, context: DiagnosisContext, record: StepRecord, delivery: Delivery, part: BatchPart) -> None:
        self.indices: Sequence[Any] = part.indices or ()
        self.delivery = delivery
        self.loader = part.loader
        self._context = context
        self._record = StepRecord(record.position, record.state, evaluation=record.evaluation)

    def fetch(self, indices: Sequence[Any]) -> Any:
        return datasets.fetch(self.loader.dataset, indices)

    def collate(self, items: Any) -> Any:
        """A whole batch, in which the parts of any other loaders are the step's own."""
        assert self.loader.collate is not None
        return batches.with_field(batches.clone(self.delivery.batch), self.loader.path, self.loader.collate(items))

    def transfer(self, batch: Any) -> Any:
        return self.delivery.transfer(batch)

    def load(self, indices: Sequence[Any]) -> Any:
        """A copy, since the sandbox takes back what a transform has written into older memory."""
        return batches.clone(self.transfer(self.collate(self.fetch(indices))))

    def run(self, task: Callable[[], _T]) -> _T | None:
        """None if the task raises, or the diagnosis is out of time."""
        results = []
        self._replay(ReplayOverrides(instead=lambda: results.append(task())), trace=False)
        return results[0] if results else None

    def trace(self, task: Callable[[], Mapping[str, Tensor]]) -> ReplayResult:
        """Follow the non-finite values among the tensors that a task gives."""
        given: dict[str, Tensor] = {}
        return self._replay(ReplayOverrides(instead=lambda: given.update(task()), also_checked=given), trace=True)

    def _replay(self, overrides: ReplayOverrides, trace: bool) -> ReplayResult:
        with datasets.shielded(self._context.model.topology, self.loader.dataset, self.loader.collate):
            return replay(self._context, self._record, overrides, trace)
