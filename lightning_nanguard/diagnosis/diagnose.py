"""From a fault to its diagnosis: locate by replay, explain by rule, and test the explanation by experiment."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lightning_nanguard.core.blame import Verdict
from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Cause, Phase, Provocation, Symptom
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.diagnosis import (
    causes,
    damage,
    earlier,
    experiments,
    fidelity,
    outliers,
    refusals,
    runaway,
    update,
)
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.data import blame, pipeline
from lightning_nanguard.diagnosis.evidence import Evidence, Explanation
from lightning_nanguard.diagnosis.replay.run import replay
from lightning_nanguard.diagnosis.replay.terms import ReplayResult
from lightning_nanguard.diagnosis.tracing import offence as offences
from lightning_nanguard.diagnosis.tracing.dataflow import Source
from lightning_nanguard.diagnosis.tracing.provenance import Provenance
from lightning_nanguard.diagnosis.trials import Trials


def diagnose(context: DiagnosisContext, is_known: Callable[[Diagnosis], bool] = lambda _: False) -> Diagnosis:
    """The experiments are left out if `is_known` says of the located fault that it was explained before."""
    fault = context.fault
    diagnosis = Diagnosis.without_replay(fault, context.history)
    if fault.symptom is Symptom.SPIKE:
        return outliers.explain_spike(context, diagnosis)
    if fault.symptom is Symptom.LEARNING_RATE:
        return update.explain_rate(context, diagnosis)
    if fault.phase.is_between_steps:
        return damage.explain(context, diagnosis)
    if fault.phase is Phase.OPTIMIZER:
        return update.explain_update(context, diagnosis)
    return _explain_step(context, diagnosis, is_known)


def _explain_step(context: DiagnosisContext, diagnosis: Diagnosis, is_known: Callable[[Diagnosis], bool]) -> Diagnosis:
    if context.records and (error := context.records[-1].raised) and error.provocation is not Provocation.NON_FINITE:
        diagnosis = refusals.explain(context, context.records[-1], diagnosis)
        return diagnosis if is_known(diagnosis) else refusals.followed_back(context, context.records[-1], diagnosis)
    record, result = _reproduce(context)
    if record is None or result.obstacle:
        return _not_replayed(context, diagnosis, result.obstacle)
    if result.failed_in is None:
        return fidelity.not_reproduced(context, record, diagnosis, result)
    diagnosis = replace(diagnosis, experiments=(fidelity.as_experiment(context.fault, result),))
    if context.code_is_unchanged and fidelity.difference(context.fault, result):
        return replace(diagnosis, incomplete="the step depends on something that a replay cannot rewind")
    if result.provenance is None:
        return replace(diagnosis, incomplete="the value was made where ops cannot be traced")

    found, _ = offences.followed_back(result.provenance)
    diagnosis = _located(context, diagnosis, record, found)
    may_be_data = found.culprit.source in (None, Source.INPUT)
    verdict = blame.verdict_on(context, record, found) if may_be_data else Verdict()
    diagnosis = replace(diagnosis, blame=verdict.blame)
    if diagnosis.phase is Phase.INPUT:  # the line that spoiled a sample tells one such fault from another
        diagnosis = replace(diagnosis, origin=pipeline.origin(context, record, diagnosis))
    growth = context.history.divergence
    if is_known(diagnosis) and not (growth and growth.is_steep and found.culprit.source is None):
        return diagnosis
    return _tested(Trials(context, record), diagnosis, result, verdict)


def _tested(trials: Trials, diagnosis: Diagnosis, result: ReplayResult, verdict: Verdict) -> Diagnosis:
    assert result.provenance is not None
    context = trials.context
    found, offence = trials.followed_back(result.provenance)
    diagnosis = _located(context, diagnosis, trials.record, found)
    evidence = Evidence(context.fault, context.history, found, result.half, result.drew, offence)
    evidence = experiments.with_earlier_weights(trials, experiments.in_other_precisions(trials, evidence))
    has_run_away = runaway.explain(evidence) is not None
    if has_run_away or evidence.unscaled:
        verdict = Verdict()
    else:
        trials.experiments += filter(None, [verdict.experiment])
        evidence = replace(evidence, samples=verdict.blame.rows if verdict.blame and _blames_a_few(diagnosis) else ())
        evidence = experiments.with_fixes(trials, experiments.for_trigger(trials, evidence, verdict.blame))
    diagnosis = replace(diagnosis, blame=verdict.blame, experiments=(*diagnosis.experiments, *trials.experiments))
    diagnosis = _concluded(context, diagnosis, causes.explain(evidence))
    if has_run_away:
        return runaway.located(context, diagnosis, evidence)
    if earlier.may_explain(found):
        return earlier.explain(context, trials.record, diagnosis, found)
    return pipeline.explain(context, trials.record, diagnosis) if diagnosis.phase is Phase.INPUT else diagnosis


def _blames_a_few(diagnosis: Diagnosis) -> bool:
    """Where most samples fail, it is no advice to leave them out."""
    blame = diagnosis.blame
    return blame is not None and diagnosis.blames_data and (len(blame.culprits) == 1 or blame.share <= 0.25)


def _reproduce(context: DiagnosisContext) -> tuple[StepRecord | None, ReplayResult]:
    """Of an accumulation window, the first batch that fails on its own."""
    if not context.records:
        return None, ReplayResult(obstacle="the batch was not kept")
    *earlier, last = context.records
    obstacle = None
    for record in earlier:
        result = replay(context, record)
        obstacle = obstacle or result.obstacle
        if result.failed_in:
            return record, replay(context, record, trace=True)
    result = replay(context, last, trace=True)
    return last, replace(result, obstacle=obstacle) if result.finite and obstacle else result


def _located(context: DiagnosisContext, diagnosis: Diagnosis, record: StepRecord, found: Provenance) -> Diagnosis:
    position = record.position
    diagnosis = replace(
        diagnosis,
        phase=found.culprit.phase,
        place=found.place,
        origin=found.origin(context.model),
        replayed_step=position.step,
    )
    if context.fault.steps_lost_before:
        return diagnosis
    return replace(diagnosis, step=position.step, epoch=position.epoch, batch_idx=position.batch_idx)


def _concluded(context: DiagnosisContext, diagnosis: Diagnosis, found: Explanation) -> Diagnosis:
    fault = context.fault
    if fault.steps_lost_before:
        skips = f"the scaler skipped every update from step {fault.step} on"
        note = f"No loss scale cures it: {skips}; the replay is of step {diagnosis.replayed_step}."
        found = replace(found, text=f"{found.text} {note}")
    diagnosis = found.applied_to(diagnosis)
    if found.cause is Cause.UNKNOWN:
        return replace(diagnosis, incomplete=diagnosis.incomplete or "no rule explains what the replays showed")
    return diagnosis


def _not_replayed(context: DiagnosisContext, diagnosis: Diagnosis, obstacle: str | None) -> Diagnosis:
    diagnosis = replace(diagnosis, incomplete=obstacle)
    if not context.fault.bad_inputs or not context.reference:
        return diagnosis
    field = context.fault.bad_inputs[0]
    text = (
        f"The batch field {field} is non-finite, and was not in the last good batch. No replay has confirmed that it "
        "is the cause."
    )
    return replace(diagnosis, phase=Phase.INPUT, place=field, explanation=text)
