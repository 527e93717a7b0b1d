"""When snapshots are taken."""

from __future__ import annotations

import math
import time
from enum import Enum, auto
from functools import partial

from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.core.state.saved import SavedState
from lightning_nanguard.core.state.tracker import StateTracker
from lightning_nanguard.core.trend import Trend
from lightning_nanguard.core.world import World
from lightning_nanguard.recovery import contents
from lightning_nanguard.recovery.constants import Fetch
from lightning_nanguard.recovery.policy import RecoveryPolicy
from lightning_nanguard.recovery.snapshots import Snapshots

_SHARE_OF_TIME = 0.01  # that snapshots may take, unless the user has set their interval


class Due(Enum):
    """Why a snapshot is wanted."""

    NO = auto()
    INTERVAL = auto()
    NEW_STAGE = auto()  # the older ones are of another model, and go


class SnapshotSchedule:
    """A snapshot is taken right after a check, when the weights have just given a finite step and are not yet updated.

    If the step has written to them before that check, it is postponed to the gap before the next step.

    Args:
        may_stretch: The interval is the default, and grows as far as the snapshots' cost demands.
    """

    def __init__(
        self,
        snapshots: Snapshots,
        tracker: StateTracker,
        policy: RecoveryPolicy,
        trend: Trend,
        world: World,
        interval: int,
        may_stretch: bool,
    ) -> None:
        self.due = Due.NO
        self.is_postponed = False
        self._snapshots = snapshots
        self._tracker = tracker
        self._policy = policy
        self._trend = trend
        self._interval = interval
        self._world = world
        self._may_stretch = may_stretch
        self._is_cheap = False
        self._next = 0  # the progress at which one is due
        self._counted_from: tuple[int, float] | None = None  # the progress and the time, until the next is stretched

    def start(self, first_step: int, is_cheap: bool) -> None:
        """This one serves until a step has shown that the state works, and lazy modules have their weights."""
        self._is_cheap = is_cheap
        self._take(self._tracker.save(), first_step, pin=None)
        self.due = Due.NEW_STAGE

    def begin_stage(self) -> None:
        self.due = Due.NEW_STAGE

    def begin_window(self) -> None:
        """Before the first of the steps that make one update. A collective when the interval has passed."""
        if self._counted_from and self._policy.progress >= self._next:
            self._stretch(*self._counted_from)
            self._counted_from = None
        if self.due is not Due.NEW_STAGE:
            has_waited = self._policy.progress >= self._next and not self._trend.episode
            self.due = Due.INTERVAL if has_waited or not self._snapshots.kept else Due.NO

    def begin_step(self, before: SavedState, step: int, fetch: Fetch) -> None:
        """The first of a window, with a snapshot due. A collective."""
        if self.due is Due.INTERVAL and self._trend.onset is None:
            self._snapshots.start_early(partial(self._capture, before), step, fetch)

    def take_if_calm(self, before: SavedState, step: int, is_high: bool) -> bool:
        """Keep the state from before `step`, unless the run may be diverging."""
        self.is_postponed = False
        kept = self._snapshots.kept
        if self.due is Due.NEW_STAGE and not self._may_be_declining():
            self._snapshots.clear()
            self._trend.level.start_from(step)
        elif self.due is not Due.NEW_STAGE and kept and (is_high or self._trend.onset is not None):
            return False
        self.due = Due.NO
        self._take(before, step, self._pin())
        self.plan_next()
        return True

    def plan_next(self) -> None:
        """Where they cost next to nothing, the early steps of a run get more of them."""
        progress = self._policy.progress
        self._next = progress + (self._policy.early_interval if self._is_cheap else self._interval)
        self._counted_from = None
        if self._may_stretch and self._longest_interval(progress) > self._interval:
            self._counted_from = progress, time.perf_counter()

    def _may_be_declining(self) -> bool:
        """Then the state from before the onset outlives a new stage, if the model still has its shape."""
        oldest = self._snapshots.kept[0].contents if self._snapshots.kept else None
        is_alike = oldest is not None and oldest.model_index.shapes == self._tracker.model.shapes
        return self._trend.level.is_suspect and self._world.on_all_ranks(is_alike)

    def _pin(self) -> int | None:
        """The last snapshot from before this step stays, however long the loss takes to show what it is doing."""
        kept = self._snapshots.kept
        since = self._trend.drift_since
        if kept and self._policy.in_trouble:
            return kept[0].step
        return max(since, kept[0].step) if kept and since is not None else None

    def _longest_interval(self, progress: int) -> float:
        """A short run of a small model rolls back to the same step however busy the machine is."""
        return progress // 8 if self._is_cheap else math.inf

    def _stretch(self, progress: int, since: float) -> None:
        seconds_per_step = (time.perf_counter() - since) / max(1, self._policy.progress - progress)
        steps = math.ceil(self._snapshots.seconds_lost() / _SHARE_OF_TIME / max(seconds_per_step, 1e-9))
        agreed = min(max(self._world.all_gather_object(steps)), self._longest_interval(progress))
        self._next = max(self._next, progress + int(agreed))

    def _take(self, before: SavedState, step: int, pin: int | None) -> None:
        self._snapshots.take(partial(self._capture, before), step, self._policy.progress, pin)

    def _capture(self, before: SavedState) -> contents.Capture:
        return contents.capture(self._tracker.model, before, self._tracker.walk_optimizers())


def snapshots_are_cheap(model: ModelIndex) -> bool:
    optimized = [name for name in model.shapes if id(model.weights[name]) in model.optimizers.optimized]
    return len(optimized) <= 256 and sum(model.shapes[name].numel() for name in optimized) <= 2**20
