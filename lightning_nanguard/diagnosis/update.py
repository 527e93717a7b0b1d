"""Faults of the update: clipping, the optimizer's arithmetic and the learning rate."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from lightning_nanguard.core.diagnosis import Diagnosis, Origin, Trigger
from lightning_nanguard.core.enums import Cause, Phase, Provocation, Trait, TriggerKind, UpdateTerm
from lightning_nanguard.diagnosis import advice, causes, experiments, runaway, schedules, sentences, update_state
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.evidence import Evidence, Explanation
from lightning_nanguard.diagnosis.replay.terms import FailedIn, ReplayOverrides, ReplayResult
from lightning_nanguard.diagnosis.tracing.dataflow import Source
from lightning_nanguard.diagnosis.tracing.provenance import Provenance, source_line
from lightning_nanguard.diagnosis.trials import Trials
from lightning_nanguard.diagnosis.update_terms import BadElement, FailedTerm, failed_term
from lightning_nanguard.records import Experiment
from lightning_nanguard.utils import norms

_NOT_REPLAYED = ReplayResult(obstacle="there is no batch or snapshot to replay the update from")


class _Reproduction(NamedTuple):
    """`trials` is None unless the update has failed again. `start` is the state that it failed from."""

    trials: Trials | None
    result: ReplayResult
    start: int = 0


def explain_rate(context: DiagnosisContext, diagnosis: Diagnosis) -> Diagnosis:
    fault = context.fault
    schedule = schedules.schedule_of(context)
    text = f"The learning rate of {fault.names[0]} of {type(context.optimizer).__name__} is {fault.value}"
    if schedule:
        text += f", set by {schedule.description}"
    if context.history.last_rates:
        text += f". The last positive rate was {max(context.history.last_rates):.3g}"
    diagnosis = replace(
        diagnosis, term=UpdateTerm.LEARNING_RATE, origin=Origin(source=schedule.source if schedule else None)
    )
    fix = schedules.ADVICE if schedule else "check the code that sets the learning rate"
    return Explanation(Cause.OPTIMIZER_STATE, f"{text}.", fix).applied_to(diagnosis)


def explain_update(context: DiagnosisContext, diagnosis: Diagnosis) -> Diagnosis:
    optimizer, element = _first_bad_element(context)
    term = failed_term(element) if element else None
    notes = {"optimizer": optimizer} | ({"first bad element": str(element)} if element else {})
    diagnosis = replace(diagnosis, term=term.term if term else None).with_notes(notes)
    fault = context.fault
    failure = f"raised {fault.raised.summary.rstrip('.')}" if fault.raised else f"of {fault.names[0]} was not"
    headline = f"The gradients were finite, and {optimizer}'s update {failure}."
    trials, result, start = _reproduce(context) if context.last_good or fault.raised else _without_snapshot(context)
    diagnosis = replace(diagnosis, failing_start=start)
    if fault.raised and (result.provenance is None or fault.raised.provocation is Provocation.NUMERICAL):
        return _refused(diagnosis, headline, trials, result)
    if trials is None or result.provenance is None:
        gap = result.obstacle or "the replayed update was finite"
        explanation = _without_replay(context, headline, term)
        return explanation.applied_to(replace(diagnosis, incomplete=gap if result.obstacle or not term else None))

    found, offence = trials.followed_back(result.provenance)
    evidence = Evidence(context.fault, context.history, found, result.half, result.drew, offence)
    if stale := causes.stale_gradient(evidence):
        return stale.applied_to(_located(context, diagnosis, found, trials))
    if result.half:
        evidence = replace(evidence, in_float32=trials.is_finite("the same in float32", dtype=torch.float32))
    if term is None or term.term is UpdateTerm.STATE_OVERFLOW:
        evidence = experiments.with_fixes(trials, experiments.for_trigger(trials, evidence))
    if result.failed_in is FailedIn.CLIPPING:
        headline = "The gradients were finite after backward, and not after clipping and on_before_optimizer_step."
    if term and term.term is UpdateTerm.STATE_OVERFLOW and not found.mechanism.is_overflow:
        diagnosis = replace(diagnosis, term=None)
    return _from_replay(evidence, headline, term).applied_to(_located(context, diagnosis, found, trials))


def _first_bad_element(context: DiagnosisContext) -> tuple[str, BadElement | None]:
    """With the class name of the optimizer that holds it, which is the one that stepped if several do."""
    stepped = context.optimizer
    weight = context.model.weights.get(context.fault.tensor_name or "")
    for optimizer in (stepped, *context.model.optimizers.main):
        if weight is not None and (element := BadElement.of(optimizer, weight)):
            return type(optimizer).__name__, element
    return type(stepped).__name__, None


def _reproduce(context: DiagnosisContext) -> _Reproduction:
    """From the first of the known states on which the update fails again."""
    result = _NOT_REPLAYED
    failing = []
    for position, (start, overrides) in enumerate(update_state.starting_points(context) if context.records else ()):
        trials = Trials(context, context.records[-1], overrides)
        result = trials.run(trace=True)
        was_traced = result.provenance and result.failed_in in (FailedIn.CLIPPING, FailedIn.UPDATE)
        if result.failed_in and (was_traced or result.raised_at):
            trials.experiments.append(_failed_again(start, result.failed_in))
            return _Reproduction(trials, result, position)
        if result.failed_in:
            failing.append(position)
    return _Reproduction(None, replace(result, provenance=None), min(failing, default=0))


def _without_snapshot(context: DiagnosisContext) -> _Reproduction:
    """Zeros stand in for the damaged weights. That proves nothing, unless a stale gradient does the same damage."""
    if context.records and norms.non_finite(context.model.idle_gradients()):
        weights = {name: update_state.mended(weight, None) for name, weight in context.model.parameters.items()}
        trials = Trials(context, context.records[-1], ReplayOverrides(weights=weights, update=True))
        result = trials.run(trace=True)
        if result.failed_in and result.provenance and result.provenance.culprit.source is Source.GRADIENT:
            trials.experiments.append(_failed_again("the present weights, mended", result.failed_in))
            return _Reproduction(trials, result)
    return _Reproduction(None, _NOT_REPLAYED)


def _refused(diagnosis: Diagnosis, headline: str, trials: Trials | None, result: ReplayResult) -> Diagnosis:
    """For an exception that no non-finite value can be traced to."""
    raised = diagnosis.fault.raised
    line = result.raised_at and result.raised_at.line
    diagnosis = replace(
        diagnosis,
        origin=Origin(source=source_line(line) if line else None),
        experiments=tuple(trials.experiments) if trials else (),
        incomplete=None if trials else result.obstacle or "the replayed update did not raise again",
    )
    if raised and raised.provocation is Provocation.NUMERICAL:
        text = f"{headline} All its values were finite, and a matrix decomposition failed on them."
        fix = "give the optimizer a larger epsilon or damping, or have it decompose in float64"
    else:
        text = f"{headline} It was working on non-finite values."
        fix = "clip the gradients, and keep the optimizer's state in float32"
    return Explanation(Cause.OPTIMIZER_STATE, text, fix).applied_to(diagnosis)


def _failed_again(start: str, failed_in: FailedIn) -> Experiment:
    return Experiment(f"the same batch from {start}", f"fails in {failed_in.value}", False)


def _located(context: DiagnosisContext, diagnosis: Diagnosis, found: Provenance, trials: Trials) -> Diagnosis:
    origin = found.origin(context.model)
    # The tracer takes every op outside backward for one of the forward pass.
    path = tuple(
        replace(hop, phase=Phase.OPTIMIZER.value) if hop.phase == Phase.FORWARD.value else hop for hop in origin.path
    )
    return replace(
        diagnosis,
        place=found.place if found.culprit.source is Source.GRADIENT else diagnosis.place,
        origin=replace(origin, path=path, module_class=None),
        experiments=tuple(trials.experiments),
    )


def _from_replay(evidence: Evidence, headline: str, term: FailedTerm | None) -> Explanation:
    cause = Cause.OPTIMIZER_STATE
    if evidence.in_float32 and not (term and term.term is UpdateTerm.CENTERED_VARIANCE):
        cause = Cause.PRECISION_OVERFLOW if evidence.provenance.mechanism.is_overflow else Cause.PRECISION_UNDERFLOW
    if term and term.term is not UpdateTerm.STATE_OVERFLOW:
        return Explanation(cause, f"{headline} {term.text}", term.advice, _setting(term))
    text = f"{headline} {sentences.birth(evidence.provenance)}"
    gradient = _trait_of_gradient(evidence)
    if gradient is not None:
        text += f" That comes from a gradient that is {'0' if gradient is Trait.ZERO else gradient.value}."
    return Explanation(cause, text, _advice(evidence, gradient), evidence.trigger, sentences.source(evidence.offence))


def _trait_of_gradient(evidence: Evidence) -> Trait | None:
    """If the value that the optimizer could not take was in the gradient already."""
    links = evidence.offence.lineage.links if evidence.offence else ()
    link = next((link for link in links if link.operation.node), None)
    if link is None or 1e-4 < abs(link.result) < 1e2:
        return None
    return Trait.ZERO if not link.result else Trait.HUGE if abs(link.result) > 1 else Trait.TINY


def _advice(evidence: Evidence, gradient: Trait | None) -> str:
    wider = "keep the parameters and the optimizer's state in float32" if evidence.in_float32 else None
    if gradient is Trait.HUGE:
        return advice.joined([advice.for_trigger(evidence), "clip the gradients", wider])
    if wider:
        return wider
    if gradient is None:
        return advice.for_op(evidence)
    options = "give the optimizer an epsilon, or set by hand what this line works out from the gradient"
    return advice.joined([options, advice.for_trigger(evidence)])


def _without_replay(context: DiagnosisContext, headline: str, term: FailedTerm | None) -> Explanation:
    growth = context.history.divergence
    if growth and growth.is_steep and growth.onset < context.fault.step - 1:
        return runaway.divergence(growth, context.fault)
    if term:
        return Explanation(Cause.OPTIMIZER_STATE, f"{headline} {term.text}", term.advice, _setting(term))
    return Explanation(
        Cause.UNKNOWN,
        f"{headline} Its state shows no failing term, and no replay reproduced it. Code that edits `.data` would look "
        "the same.",
        "check any code that writes to this parameter outside the optimizer",
    )


def _setting(term: FailedTerm) -> Trigger | None:
    if term.setting is None:
        return None
    name, value = term.setting
    return Trigger(TriggerKind.SETTING, name, f"{name} is {value}")
