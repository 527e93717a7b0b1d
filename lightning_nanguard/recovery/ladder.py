"""Which rung a fault needs: skip, rollback or stop. It looks at the checks' facts alone, never at a diagnosis."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from lightning_nanguard.steps import Fault

_STREAK = 5  # skips in a row after which the weights are suspected
_RETURNS = 3  # rollbacks without progress after which nothing is left
_GRACE = 10  # lost updates that never stop a run


@dataclass(frozen=True)
class Rung:
    action: str  # "skip", "rollback" or "stop"
    reason: str = ""
    older: bool = False  # the trouble has returned, so pass over the newest snapshot


class Ladder:
    def __init__(self, max_lost_share: float, interval: int, start: int, length: int) -> None:
        self._share, self._interval, self._start = max_lost_share, interval, start
        self._length = length  # of the whole run, in batches
        self._horizon = max(1000, 20 * interval)
        self.progress = 0  # batches whose work is in the present weights
        self._lost: deque[tuple[int, int]] = deque()  # (step, batches lost there)
        self._streak = 0  # skips since the last update or rollback
        self._all_inputs = True  # each of them had a bad batch
        self._rollbacks = 0  # since the run last got past its trouble
        self._goal = 0  # the progress at which it has

    @property
    def gap(self) -> int:
        """The interval between snapshots or, early in a run, an eighth of the work so far."""
        return min(self._interval, max(4, (self._start + self.progress) // 8))

    @property
    def in_trouble(self) -> bool:
        """Whether the run has yet to get past the point of its last rollback."""
        return self._rollbacks > 0

    def advance(self, batches: int) -> None:
        self.progress += batches
        self._streak, self._all_inputs = 0, True
        if self.progress >= self._goal:
            self._rollbacks = 0

    def choose(self, fault: Fault, step: int, skipped: int, per_update: int, diverging: bool) -> Rung:
        """`skipped` batches are lost whatever the rung."""
        self._streak += 1 + fault.skipped_before // per_update
        self._all_inputs &= bool(fault.inputs)
        self._lost.append((step, skipped))
        while self._lost[0][0] <= step - self._horizon * per_update:
            self._lost.popleft()
        lost, seen = sum(count for _, count in self._lost), min(step + 1, self._horizon * per_update)
        several = len(self._lost) >= 3 or fault.skipped_before
        # A bad shard says nothing about the model, and costs as much at the start of a run as later.
        span = max(seen, min(self._length, self._horizon * per_update)) if fault.inputs else seen
        if several and lost > max(_GRACE * per_update, self._share * span) and self._share < 1:
            said = f"{lost} of the last {seen} steps were lost, more than max_lost_share={self._share:g} allows"
            return Rung("stop", said + ("; repair the data, or raise that share" if fault.inputs else ""))

        stuck = self._streak >= 2 and (bool(fault.carried) or fault.symptom == "learning rate")
        needed = fault.broken or (diverging and not fault.inputs) or (stuck and fault.symptom == "learning rate")
        if needed and self._rollbacks >= _RETURNS:
            return Rung("stop", f"the fault returned after each of {self._rollbacks} rollbacks")
        if needed or (
            self._rollbacks < 2 and (stuck or (self._streak >= _STREAK and not (self._all_inputs or fault.final)))
        ):
            return Rung("rollback", older=self._rollbacks > 0)
        return Rung("skip")

    def rolled_back(self, progress: int) -> int:
        """Note a return to the snapshot taken at `progress`. Gives the number of batches undone."""
        undone, allowance = self.progress - progress, min(self._interval, 2 * self.gap)
        self._goal = max(self._goal, self.progress + self.gap)
        self.progress, self._rollbacks, self._streak = progress, self._rollbacks + 1, 0
        if self._lost:  # one deep rollback must not use up the budget; lack of progress is caught above
            step, count = self._lost.pop()
            self._lost.append((step, count + min(undone, allowance)))
        return undone

    def start_afresh(self) -> None:
        """A remedy gets its own chance."""
        self._lost.clear()
        self._rollbacks = self._streak = 0
