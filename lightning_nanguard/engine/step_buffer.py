"""The steps since the last update, each with what it takes to undo it and to run it again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from lightning_nanguard.core import batches
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.engine.recent_steps import RecentSteps
from lightning_nanguard.utils import tensors, torch_compat
from lightning_nanguard.utils.errors import brief
from lightning_nanguard.utils.rng import RNGState

MAX_STEPS = 64
MAX_BYTES = 2**25  # of the batches and the copied state of a window's earlier steps, which may be on the device

_FOR_BAD_DATA = 32  # times as much of both is kept once bad samples have been met, to train on the rest of a window
_PROBATION = 3  # first steps, whose batches are copied until it is known whether the step edits them
_RNG_SAMPLED_EVERY = 32  # steps. So it is learned whether steps draw from Python's or NumPy's generator.


class StepBuffer:
    """Under gradient accumulation it does not grow with the window.

    When it is full, it looks whether the window is finite so far. If so, those batches are innocent and can go. If
    not, it holds the guilty one, and needs no later ones.

    Attributes:
        records: The first keeps its state in any case, since a skip returns to that.
        length: The number of steps, kept or not.
        earlier: The steps before these, if `carries_state` says that steps leave values in the model's attributes.
        previous: The last step before these.
        reference: The last step whose update was applied.
    """

    def __init__(self, is_finite_so_far: Callable[[], bool], carries_state: Callable[[], bool] = bool) -> None:
        self.earlier = RecentSteps()
        self._carries_state = carries_state
        self.records: list[StepRecord] = []
        self.length = 0
        self.previous: StepRecord | None = None
        self.reference: StepRecord | None = None
        self._is_finite_so_far = is_finite_so_far
        self._suspects: list[StepRecord] = []
        self._guilty_among = 0  # the number of first suspects that are known to hold the bad step
        self._bytes_held = 0
        self._room = 1
        self._steps_seen = 0
        self._step_edits_batch = False
        self._step_uses_other_generators = False
        self._fields: list[Tensor] = []
        self._versions: list[int] = []

    @property
    def current(self) -> StepRecord:
        return self.records[-1]

    @property
    def suspects(self) -> tuple[StepRecord, ...]:
        """The steps that have not been shown to be finite."""
        return tuple(self._suspects)

    @property
    def needs_all_generators(self) -> bool:
        """Whether the running step is to keep the state of Python's and NumPy's beside that of torch's."""
        is_sampled = self._steps_seen <= _RNG_SAMPLED_EVERY or self._steps_seen % _RNG_SAMPLED_EVERY == 0
        return self._step_uses_other_generators or is_sampled

    def make_room(self) -> None:
        """Before another step's state is copied."""
        if self._guilty_among:
            del self._suspects[self._guilty_among :]
        elif len(self._suspects) < MAX_STEPS * self._room and self._bytes_held <= MAX_BYTES * self._room:
            return
        elif self._is_finite_so_far():
            self.records[0].args = None
            self._suspects = []
            self._bytes_held = 0
        else:
            self._guilty_among = len(self._suspects)
        first = self.records[0]
        self.records = [first, *(record for record in self._suspects if record is not first)]

    def append(self, record: StepRecord) -> None:
        self.records.append(record)
        self._suspects.append(record)
        self.length += 1
        self._steps_seen += 1

    def keep_batch(self, args: tuple[Any, ...], fields: Mapping[str, Tensor], rng: RNGState) -> None:
        record = self.current
        record.rng = rng
        self._fields = list(fields.values())
        self._versions = torch_compat.versions(self._fields)
        if args and isinstance(args[0], Iterator):
            record.unreplayable = "a step that takes `dataloader_iter` cannot be replayed"
            return
        try:
            copy = batches.clone if self._copies_batches else batches.copy_containers
            record.args = (*map(copy, args[:1]), *args[1:])
        except Exception as error:
            record.unreplayable = f"the batch could not be copied ({brief(error)})"

    def end_step(self) -> None:
        if torch_compat.versions(self._fields) != self._versions:
            if not self._copies_batches:
                self.current.unreplayable = "the step edited its batch in place"
            self._step_edits_batch = True
        rng = self.current.rng
        if rng and not rng.is_torch_only and not self._step_uses_other_generators:
            self._step_uses_other_generators = rng.others_have_moved()
        self._bytes_held += sum(map(tensors.size_in_bytes, self._fields))
        self._bytes_held += self.current.state.size_in_bytes if self.current.state else 0
        self._fields = []
        self._versions = []

    def expect_faults(self) -> None:
        """After the first fault, nothing that a replay may need is left out to save time."""
        self._step_uses_other_generators = True

    def keep_whole_windows(self) -> None:
        self._room = _FOR_BAD_DATA

    def close(self, applied: bool) -> None:
        if self.records:
            self.previous = self.current
            if self._carries_state():
                self.earlier.add(self.records, self._bytes_held)
            if applied:
                self.reference = StepRecord(
                    self.current.position, args=self.current.args, delivery=self.current.delivery
                )
        self.records = []
        self._suspects = []
        self._guilty_among = 0
        self._bytes_held = 0
        self.length = 0

    @property
    def _copies_batches(self) -> bool:
        return self._step_edits_batch or self._steps_seen <= _PROBATION
