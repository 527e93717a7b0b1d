"""Decides when a high loss is worth testing with older weights, and what the test has shown."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field, replace
from functools import partial

from lightning_nanguard.core.health import Observation, Spike, UpdateStatus
from lightning_nanguard.core.level import BLOCK, Objective
from lightning_nanguard.core.regression import Comparison
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.diagnosis import older_weights
from lightning_nanguard.diagnosis.replay.measure import is_maximised
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.engine.older_state import OlderState
from lightning_nanguard.engine.regression_handler import Proof, RegressionHandler

_Tiers = tuple[tuple[int, float], ...]  # the updates that a rise has lasted, and the share that must then be lost

_TESTING = "testing older weights"
_LOST = ((32, 0.5), (80, 1 / 3))
_LOST_AFTER_JUMP = ((32, 0.5), (80, 0.15))
_LOST_IN_WARM_RESTART = ((64, 0.8),)
_LOST_AT_END_OF_FIT = ((2 * BLOCK, 0.5),)
_PATIENCE = 160  # updates for which a loss that is still falling is left to recover
_BATCHES = 5  # that must all show a regression
_UPDATES_PER_REPLAY = 800  # A replay of a tiny model takes as long as several steps.
_SAVED_REPLAYS = 6
_RECORD = 1.5  # times the largest rise that a test has cleared. Such a rise is tested whatever the budget.


class _Budget:
    """It counts updates and replays, and no time, so that all ranks and all runs decide alike."""

    def __init__(self) -> None:
        self._replays = float(_SAVED_REPLAYS)
        self._lowest = math.inf
        self._highest_tested = -math.inf

    def earn(self, baseline: float) -> None:
        self._replays = min(_SAVED_REPLAYS, self._replays + BLOCK / _UPDATES_PER_REPLAY)
        self._lowest = min(self._lowest, baseline)

    def allows(self, level: float) -> bool:
        return self._replays > 0 or level - self._lowest > _RECORD * (self._highest_tested - self._lowest)

    def spend(self, replays: int, level: float) -> None:
        self._replays -= replays
        self._highest_tested = max(self._highest_tested, level)


@dataclass
class _Test:
    """One that is going on, over the next few batches.

    Attributes:
        share: Of what was learned, the part that must be lost.
    """

    share: float
    comparisons: list[Comparison] = field(default_factory=list)

    @property
    def typical(self) -> Comparison:
        each = self.comparisons
        older = statistics.median(one.older for one in each)
        guesses = [one.guessing - one.older for one in each if not math.isnan(one.guessing)]
        guessing = older + statistics.median(guesses) if guesses else math.nan
        return Comparison(older + statistics.median(one.gap for one in each), older, guessing)


@dataclass(frozen=True)
class _OpenVerdict:
    """A test has found the older weights better, but not by enough.

    Attributes:
        updates: Of the rise, by then.
        share: That had to be lost.
        harmless: The part of the rise that they would have had too.
    """

    updates: int
    share: float
    at_stake: float
    harmless: float

    def still_holds(self, updates: int, excess: float, share: float) -> bool:
        return 0 <= updates - self.updates < _UPDATES_PER_REPLAY and excess - self.harmless < share * self.at_stake


class RegressionWatch:
    """All ranks see the same losses, and so come to the same collectives."""

    def __init__(self, fit: Fit, guard: GuardParts, handler: RegressionHandler) -> None:
        self._fit = fit
        self._guard = guard
        self._handler = handler
        self._level = fit.trend.level
        self._budget = _Budget()
        self._series: int | None = None  # with `_optimizer`, that of the first update with a loss
        self._optimizer = 0
        self._latest: Observation | None = None  # one that `after_step` has work for
        self._block_is_complete = False
        self._test: _Test | None = None
        self._open_verdict: _OpenVerdict | None = None
        self._recovers_below: float | None = None  # the excess, after a regression that was only reported
        if not guard.is_passive and guard.may_replay:
            self._level.objective = Objective.MINIMISED

    def on_check(self, observation: Observation) -> Spike | None:
        """Gives a spike if a remedy in force leaves this batch out."""
        if observation.is_high and (spike := self._handler.on_spike(observation)):
            return spike
        loss = observation.health.loss
        if self._level.objective is not Objective.MINIMISED or loss is None:
            return None
        if self._series is None:
            self._series = observation.series
            self._optimizer = observation.optimizer_index
            self._handler.note_block(observation.step)
        if observation.series != self._series:
            if observation.optimizer_index != self._optimizer:  # each has a loss of its own, as in a GAN
                self._give_up(Objective.CONTESTED)
        elif observation.status is UpdateStatus.APPLIED and math.isfinite(loss):
            self._block_is_complete = self._level.add(observation.step, loss)
            self._latest = observation
        return None

    def after_step(self) -> None:
        """The step has ended without a fault."""
        if self._latest and (self._block_is_complete or self._test):
            self._look(self._latest)

    def at_end_of_fit(self) -> None:
        """No batch follows, so the last one must do."""
        is_restart = self._handler.rates.is_warm_restart
        if self._latest and not is_restart and (share := self._share_to_lose(_LOST_AT_END_OF_FIT)):
            self._test = self._test or _Test(share)
            self._fit.attempt(_TESTING, partial(self._compare, self._test, self._latest, is_last=True))

    def _look(self, observation: Observation) -> None:
        level = self._level
        if self._block_is_complete:
            self._block_is_complete = False
            self._budget.earn(level.baseline)
            with self._fit.errors.suppress_and_warn(_TESTING):
                self._handler.note_block(observation.step)
            if level.rise is None:
                self._open_verdict = None
                self._test = None
            if self._recovers_below is not None and level.excess < self._recovers_below:
                self._recovers_below = None
            tiers: _Tiers = _LOST_AFTER_JUMP if level.has_jumped else _LOST
            if self._handler.rates.is_warm_restart:
                tiers = _LOST_IN_WARM_RESTART
            may_recover = level.rise is not None and level.rise.updates < _PATIENCE and level.is_recovering
            if self._test is None and not may_recover and (share := self._share_to_lose(tiers)):
                self._test = _Test(share)
        if self._test and level.rise:
            self._fit.attempt(_TESTING, partial(self._compare, self._test, observation, is_last=False))

    def _share_to_lose(self, tiers: _Tiers) -> float | None:
        """None unless a test is due."""
        level = self._level
        rise = level.rise
        if rise is None or not level.is_suspect or self._recovers_below is not None:
            return None
        share = min((share for updates, share in tiers if rise.updates >= updates), default=None)
        verdict = self._open_verdict
        if share is None or (verdict and verdict.still_holds(rise.updates, level.excess, share)):
            return None
        is_follow_up = verdict is not None and share < verdict.share
        return share if is_follow_up or self._budget.allows(rise.level) else None

    def _compare(self, test: _Test, observation: Observation, is_last: bool) -> None:
        level = self._level
        record = self._guard.steps.previous
        if level.rise is None or record is None or record.position.step != observation.step:
            return
        self._test = None  # unless all goes well
        world = self._fit.world
        if not world.on_all_ranks(self._may_replay(record)):
            return self._give_up(Objective.CONTESTED if self._is_contested() else Objective.UNTESTED)
        older = OlderState.before(level.calm_at, self._fit, self._guard.snapshots)
        if older is None or not older.weights:
            return self._accept(observation)
        comparison = self._on_this_batch(older, record, observation)
        self._budget.spend(1 if math.isnan(comparison.guessing) else 2, level.rise.level)
        if math.isnan(comparison.older):
            return self._give_up(Objective.UNTESTED)
        test.comparisons.append(replace(comparison, older=min(comparison.older, 1e38)))
        typical = test.typical
        at_stake = typical.at_stake(level.progress)
        gaps = [each.gap for each in test.comparisons]
        was_telling = len(gaps) > 1 or comparison.now > level.baseline + level.excess / 2
        is_hopeless = max(gaps) < 0.1 * level.excess or (len(gaps) > 1 and max(gaps) < test.share * at_stake / 2)
        if len(gaps) < _BATCHES and not is_last and not (was_telling and is_hopeless):
            self._test = test
            return None
        self._fit.reporter.queue_scalars({"regression/lost_share": max(0.0, typical.gap / at_stake)})
        if typical.gap >= test.share * at_stake and min(gaps) > 0:
            return self._confirm(Proof(older, record, typical, len(gaps), at_stake), observation, is_last)
        if typical.gap < 0.2 * level.excess:
            return self._accept(observation)
        # The older weights are somewhat better. They stay, in case this is a slow decline.
        harmless = max(0.0, level.excess - typical.gap)
        self._open_verdict = _OpenVerdict(level.rise.updates, test.share, at_stake, harmless)
        return None

    def _on_this_batch(self, older: OlderState, record: StepRecord, observation: Observation) -> Comparison:
        """The mean over the ranks, in the units of a whole update."""
        losses = observation.health.local.losses
        window = len({step for step, _ in losses})
        own = next((float(loss) for step, loss in losses if step == record.position.step), math.nan)
        comparison = Comparison(own, math.nan, math.nan)
        with self._fit.errors.suppress_and_warn(_TESTING):
            context = self._handler.context(record)
            comparison = older_weights.compare(context, record, older.weights, own, 0.1 * self._level.excess / window)
        of_ranks = [vars(each).values() for each in self._fit.world.all_gather_object(comparison)]
        now, then, guessing = (window * sum(values) / len(values) for values in zip(*of_ranks))
        return Comparison(now, math.nan if math.isnan(now) else then, guessing)

    def _confirm(self, proof: Proof, observation: Observation, is_last: bool) -> None:
        """Older weights do clearly better. What is left to show is that training did not mean it so."""
        window = len({step for step, _ in observation.health.local.losses})
        climb = None
        with self._fit.errors.suppress_and_warn(_TESTING):
            context = self._handler.context(proof.record)
            climb = older_weights.find_climb(context, proof.record, proof.older.weights, proof.at_stake / window)
        climbs = [each for each in self._fit.world.all_gather_object(climb) if each]
        if not climbs:
            return self._budget.spend(2, proof.comparison.now)
        if 2 * sum(each.is_against_training for each in climbs) < len(climbs):
            self._accept(observation)
            return self._give_up(Objective.CONTESTED)
        self._budget = _Budget()
        self._open_verdict = None
        if not self._handler.handle(proof, min(each.start for each in climbs), may_go_back=not is_last):
            self._recovers_below = min(proof.comparison.gap, proof.at_stake) / 4
        return None

    def _accept(self, observation: Observation) -> None:
        """The objective or the data has changed, and not the model."""
        self._open_verdict = None
        self._fit.trend.accept(observation.step + 1)
        self._fit.progress.losses.accept()

    def _give_up(self, objective: Objective) -> None:
        self._level.objective = objective
        self._level.rise = None
        self._latest = None
        self._test = None

    def _may_replay(self, record: StepRecord) -> bool:
        return not self._is_contested() and not older_weights.acts_on_the_world(record)

    def _is_contested(self) -> bool:
        model = self._fit.model
        losses = self._latest.health.local.losses if self._latest else ()
        has_several_losses = len(losses) > len({step for step, _ in losses}) and len(model.optimizers.main) > 1
        return is_maximised(model) or (model.topology.manual and (has_several_losses or bool(model.optimizers.held)))
