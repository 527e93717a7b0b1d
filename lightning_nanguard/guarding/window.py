"""The steps since the last verdict, each with what it takes to undo it and to run it again."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from lightning_nanguard import batches, tensors
from lightning_nanguard.carry import Carry
from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.failures import brief
from lightning_nanguard.layout import Layout
from lightning_nanguard.steps import RandomState, Step

_LONGEST = 64  # batches of one accumulation window that are kept
_MOST_BYTES = 2**29  # of those batches together, which may be on the device
_PROBATION = 3  # first steps, whose batches are copied until it is known whether the step edits them


class Window:
    carry: Carry

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.length = 0  # in batches, kept or not
        self.previous: Step | None = None  # the last step before these
        self.healthy: Step | None = None  # the last one whose update was applied
        self.weights: dict[str, Tensor] = {}  # from before a bad update that was only reported
        self._seen = 0
        self._edits_batch = False
        self._fields: list[Tensor] = []
        self._versions: list[int] = []

    def add(self, layout: Layout, step: Step, fields: dict[str, Tensor]) -> None:
        self._seen += 1
        self._copied = self._edits_batch or self._seen <= _PROBATION
        self._fields = list(fields.values())
        self._versions = compat.versions(self._fields)
        try:
            if not fields and isinstance(step.batch, Iterator):
                step.args, step.unreplayable = None, "a step that takes `dataloader_iter` cannot be replayed"
            else:
                step.args = batches.clone(step.args) if self._copied else batches.copy_containers(step.args)
        except Exception as error:
            step.args, step.unreplayable = None, f"the batch could not be copied ({brief(error)})"
        step.random, step.kept = RandomState.take(layout.device), self.carry.keep()
        if len(self.steps) == _LONGEST:
            self.steps[0].unreplayable = f"only {_LONGEST} batches of the accumulation window were kept"
            del self.steps[1]
        if self.steps:
            self._make_room()
        self.steps.append(step)
        self.length += 1

    def step_ended(self, step: Step) -> None:
        if compat.versions(self._fields) != self._versions:
            self._edits_batch = True
            step.unreplayable = step.unreplayable if self._copied else "the step edited its batch in place"
        self._fields = []

    def close(self, healthy: bool) -> None:
        if self.steps:
            self.previous = self.steps[-1]
            self.healthy = self.previous if healthy else self.healthy
        self.steps, self.length, self.weights = [], 0, {}

    def _make_room(self) -> None:
        size = sum(tensor.nbytes for tensor in self._fields if tensors.is_dense(tensor))
        for step in self.steps[: max(0, len(self.steps) - _MOST_BYTES // max(size, 1))]:
            step.args, step.unreplayable = None, "the batches of the accumulation window were too large to keep"
