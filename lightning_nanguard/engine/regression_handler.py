"""What the guard does about a regression: find what changed, warn, save the older state and, if it may, go back."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from torch import Tensor

from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Action, Cause, FindingCode, HealLevel, Phase, Severity, Symptom
from lightning_nanguard.core.fault import Divergence, Fault, History
from lightning_nanguard.core.health import Observation, Spike
from lightning_nanguard.core.level import BLOCK, Objective
from lightning_nanguard.core.regression import Comparison, OutlierBatch, Regression
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.detection import onsets
from lightning_nanguard.diagnosis import outliers
from lightning_nanguard.diagnosis.context import Deadline, DiagnosisContext
from lightning_nanguard.engine.fault_handler import FaultHandler
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.engine.older_state import OlderState
from lightning_nanguard.engine.restorer import Restorer
from lightning_nanguard.monitors.base import Hazard
from lightning_nanguard.recovery.policy import Decision
from lightning_nanguard.recovery.remedies.base import Remedy
from lightning_nanguard.recovery.remedies.regression import CapRate, SkipOutliers, remedies_for
from lightning_nanguard.reporting import regression as wording
from lightning_nanguard.utils.signals import HeldSignals, signals_held

_RECENT = 50  # steps before an onset in which a stage or a resume is worth naming
_MAX_RESCUES = 3
_MAX_SKIPPED = 3  # outliers in a row, after which the new level is let through


@dataclass(frozen=True)
class Proof:
    """That older weights do clearly better. `record` is the last of the batches."""

    older: OlderState
    record: StepRecord
    comparison: Comparison
    batches: int
    at_stake: float


@dataclass(frozen=True)
class _Suspect:
    """The batch of a spike, and an ordinary one from before it."""

    record: StepRecord
    reference: StepRecord | None
    gradient_norm: float


class RegressionHandler:
    """While the loss rises it keeps what a report will need, since the test comes tens of steps later."""

    def __init__(self, fit: Fit, guard: GuardParts, restorer: Restorer, faults: FaultHandler) -> None:
        self.rates = onsets.RateLog()
        self._fit = fit
        self._guard = guard
        self._restorer = restorer
        self._faults = faults
        self._report = fit.findings.reporter_for(guard.records.findings)
        self._first_step = fit.loop.position().step
        self._suspect: _Suspect | None = None
        self._sketch: tuple[int, dict[str, Tensor]] | None = None  # of the weights soon after an onset
        self._rescues = 0
        self._skipped: list[int] = []  # the steps of the latest outliers in a row

    def context(self, record: StepRecord) -> DiagnosisContext:
        """For replays of a step that had no fault."""
        fit = self._fit
        last = len(fit.model.optimizers.main) - 1
        return DiagnosisContext(
            loop=fit.loop,
            tracker=fit.tracker,
            fault=Fault.at(record.position, Symptom.REGRESSION, Phase.OPTIMIZER, optimizer=last),
            records=(record,),
            deadline=Deadline.after(self._guard.settings.diagnosis.seconds, HeldSignals()),
            allowed=fit.allowed_non_finite(fit.model),
            sample_id_field=self._guard.settings.sample_id_field,
        )

    def note_block(self, step: int) -> None:
        level = self._fit.trend.level
        self.rates.note(step, self._fit.model, is_calm=level.rise is None)
        if level.rise is None:
            self._sketch = None
            if self._suspect and self._suspect.record.position.step < level.calm_at:
                self._suspect = None
        elif level.is_suspect and (self._sketch is None or self._sketch[0] != level.rise.onset):
            model = self._fit.model
            self._sketch = level.rise.onset, onsets.sketch({name: model.parameters[name] for name in model.trainable})

    def on_spike(self, observation: Observation) -> Spike | None:
        """Keeps the batch. Gives a spike if it is to be left out."""
        norm = observation.health.grad_norm or 0.0
        skipping = [each for each in self._guard.remedies.in_force if isinstance(each, SkipOutliers)]
        limit = skipping[0].gradient_norm if skipping else math.inf
        window = self._guard.steps.length
        in_a_row = self._skipped if self._skipped[-1:] == [observation.step - window] else []
        if norm > limit and len(in_a_row) < _MAX_SKIPPED:
            self._skipped = [*in_a_row, observation.step]
            self._fit.trend.end_episode()
            return Spike(f"The gradient norm is {norm:.3g}, and outliers above {limit:.3g} are left out.", False)
        trend = self._fit.trend
        is_first = trend.episode is not None and trend.episode.length == 1
        is_largest = self._suspect is None or norm > self._suspect.gradient_norm
        if is_first and is_largest and trend.level.objective is Objective.MINIMISED and not trend.level.is_suspect:
            self._suspect = _Suspect(self._highest_of_window(observation), self._guard.steps.reference, norm)
        return None

    def handle(self, proof: Proof, harmless_share: float, may_go_back: bool) -> bool:
        """Says whether the run has gone back. A collective."""
        fit = self._fit
        regression = self._explained(proof, harmless_share)
        explanation = wording.explanation(regression)
        ceilings = CapRate.against(regression, self._guard.remedies.in_force).ceilings
        advice = wording.advice(regression, [ceilings[group.names[0]] for group in regression.groups])
        heals = self._guard.heals is HealLevel.ALL
        way_back = wording.way_back(regression, proof.older.save(fit), could_heal=may_go_back and not heals)
        message = f"{explanation} {advice} {way_back}".strip()
        self._report(
            Hazard(FindingCode.REGRESSION, Severity.WARNING, regression.first_layer, message).at(regression.onset)
        )
        fit.findings.share(regression.step)
        self._suspect = None
        if not (heals and may_go_back) or self._rescues >= _MAX_RESCUES:
            return False
        self._rescues += 1
        with signals_held():
            diagnosis = replace(self._diagnosis(proof, regression), explanation=explanation, advice=advice)
            return self._go_back(proof, diagnosis, remedies_for(regression, self._guard.remedies.in_force))

    def _highest_of_window(self, observation: Observation) -> StepRecord:
        records = {record.position.step: record for record in self._guard.steps.records if record.args}
        losses = [(step, loss) for step, loss in observation.health.local.losses if step in records]
        if len(losses) < 2:
            return self._guard.steps.current
        return records[max(losses, key=lambda each: float(each[1]))[0]]

    def _explained(self, proof: Proof, harmless_share: float) -> Regression:
        fit = self._fit
        rise = fit.trend.level.rise
        assert rise is not None
        step = proof.record.position.step
        onset = max(rise.onset, proof.older.snapshot.step)
        later = self._sketch[1] if self._sketch else onsets.sketch(fit.model.parameters)
        moved = onsets.movements(onsets.sketch(proof.older.weights), later)
        groups = onsets.that_did_it(list(self.rates.groups(fit.model, self._guard.history, onset, step)), moved)
        outlier = None if any(group.was_raised for group in groups) else self._outlier(proof, onset)
        stage = fit.observer.stage
        began_recently = onset - self._first_step <= (_RECENT if self._first_step else BLOCK)
        regression = Regression(
            onset=outlier.step if outlier else onset,
            step=step,
            older_step=proof.older.snapshot.step,
            batches=proof.batches,
            comparison=proof.comparison,
            harmless_share=harmless_share,
            first_layer=max(moved, key=moved.__getitem__, default=None),
            groups=() if outlier else groups,
            outlier=outlier,
            stage=stage if stage and onset - _RECENT <= stage.step <= onset + 1 else None,
            resumed_at=self._first_step if began_recently and self._first_step else None,
            is_from_first_step=began_recently and not self._first_step and not outlier,
        )
        return fit.world.all_gather_object(regression)[0]

    def _outlier(self, proof: Proof, onset: int) -> OutlierBatch | None:
        """The worst over the ranks."""
        world = self._fit.world
        suspect = self._suspect
        found = None
        if suspect and onset - 2 * BLOCK <= suspect.record.position.step <= onset + BLOCK:
            with self._fit.errors.suppress_and_warn("examining an outlier"):
                context = replace(self.context(suspect.record), reference=suspect.reference)
                found = outliers.examine(context, suspect.record, proof.older.weights)
        found = found and replace(found, rank=world.rank if world.size > 1 else None)
        return max(filter(None, world.all_gather_object(found)), key=lambda each: each.gradient_norm, default=None)

    def _diagnosis(self, proof: Proof, regression: Regression) -> Diagnosis:
        fault = Fault.at(proof.record.position, Symptom.REGRESSION, Phase.OPTIMIZER, needs_rollback=True)
        diagnosis = Diagnosis.without_replay(fault, History(Divergence(regression.onset)))
        blame = regression.outlier.blame if regression.outlier else None
        return replace(diagnosis, cause=Cause.DIVERGENCE, place=regression.first_layer, blame=blame)

    def _go_back(self, proof: Proof, diagnosis: Diagnosis, remedies: list[Remedy]) -> bool:
        guard = self._guard
        model = self._fit.model
        guard.snapshots.forget_after(proof.older.snapshot)
        outcome = self._restorer.carry_out(Decision(Action.ROLLBACK), diagnosis)
        if outcome.restored_step is None:
            return False
        guard.policy.start_afresh()
        for remedy in remedies:
            guard.remedies.adopt(remedy, diagnosis.signature, model)
        self._fit.tracker.resync()
        self._faults.report(diagnosis, replace(outcome, remedies=tuple(remedy.note() for remedy in remedies)))
        return True
