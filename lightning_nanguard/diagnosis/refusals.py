"""Finite values that some code has refused with an exception: where they came from, and what makes it take them."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor

from lightning_nanguard.core.diagnosis import Diagnosis, Origin
from lightning_nanguard.core.enums import Cause, MechanismKind, Provocation
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.diagnosis import advice, nudges, sentences, triggers
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.data.blame import verdict_on
from lightning_nanguard.diagnosis.observers import LastOps
from lightning_nanguard.diagnosis.replay.run import replay
from lightning_nanguard.diagnosis.replay.terms import FailedIn, ReplayOverrides, ReplayResult
from lightning_nanguard.diagnosis.tracing import offence as offences
from lightning_nanguard.diagnosis.tracing.dataflow import ancestors
from lightning_nanguard.diagnosis.tracing.offence import Offence
from lightning_nanguard.diagnosis.tracing.provenance import source_line
from lightning_nanguard.diagnosis.tracing.sites import Site
from lightning_nanguard.diagnosis.trials import Trials
from lightning_nanguard.diagnosis.triggers import Suspect
from lightning_nanguard.records import Experiment
from lightning_nanguard.utils.patches import patch_for_this_thread

_LINES_TO_RAISE = 8


def explain(context: DiagnosisContext, record: StepRecord, diagnosis: Diagnosis) -> Diagnosis:
    """With the line that raises, and the samples that it takes."""
    assert record.raised is not None
    watch = LastOps()
    result = replay(context, record, ReplayOverrides(observer=watch))
    site = result.raised_at
    if site is None:
        return replace(diagnosis, incomplete=result.obstacle or "the replay did not raise again")
    verdict = verdict_on(context, record, None)
    op = watch.failed_decomposition or watch.refusing_op
    diagnosis = replace(
        diagnosis,
        place=site.module or None,
        origin=Origin(op=op, source=site.user and source_line(site.user), module=site.module),
        blame=verdict.blame,
        experiments=(*diagnosis.experiments, *filter(None, [verdict.experiment])),
    )
    if record.raised.provocation is Provocation.SAMPLE:
        text = f"All values are finite, and this code refuses the samples named: {record.raised.summary}"
        fix = 'have NaNGuard(heal="all") drop the samples that this code refuses'
        return replace(diagnosis, cause=Cause.BAD_INPUT, explanation=text, advice=fix)
    return _as_numerical(context, record, diagnosis, is_decomposition=watch.failed_decomposition is not None)


def _as_numerical(
    context: DiagnosisContext, record: StepRecord, diagnosis: Diagnosis, is_decomposition: bool
) -> Diagnosis:
    assert record.raised is not None
    wide = replay(context, record, ReplayOverrides(dtype=torch.float64))
    experiment = Experiment("in float64", wide.obstacle or ("finite" if wide.finite else "fails too"), wide.finite)
    text = f"All values are finite, and outside what this code can work on: {record.raised.summary}"
    fix = "keep this line's operands inside the range that the exception names"
    if is_decomposition:
        fix = "keep the matrix well conditioned, as with a larger multiple of the identity or a higher noise floor"
    if wide.finite:
        text += " It is rounding that takes them there."
        fix += ", or compute this part in float64"
    return replace(
        diagnosis,
        cause=Cause.DOMAIN_ERROR,
        origin=replace(diagnosis.origin, mechanism=MechanismKind.DOMAIN),
        experiments=(*diagnosis.experiments, experiment),
        explanation=text,
        advice=fix,
    )


def followed_back(context: DiagnosisContext, record: StepRecord, diagnosis: Diagnosis) -> Diagnosis:
    """Adds to the diagnosis of an exception that a replay has raised again."""
    trials = Trials(context, record, ReplayOverrides(around_step=_tensors_unprinted))
    result = trials.run(trace=True)
    if result.raised_at is None or record.raised is None:
        return diagnosis
    offence = _refused(trials, result)
    suspect = _suspect(trials, offence, diagnosis)
    tried = None
    if record.raised.provocation is Provocation.NUMERICAL:
        tried = trials.first_that_cures(nudges.jitters(result.raised_at), None)
    options = [
        advice.for_suspect(suspect) if suspect else None,
        advice.for_refused(offence) if offence and not suspect else None,
        tried.nudge.advice if tried and tried.cures else None,
        diagnosis.advice,
    ]
    source = sentences.source(offence)
    return replace(
        diagnosis.with_notes({"source": source} if source else {}),
        trigger=suspect.trigger if suspect else None,
        experiments=(*diagnosis.experiments, *trials.experiments),
        advice=advice.joined(options),
    )


def _tensors_unprinted() -> AbstractContextManager[None]:
    """A message that shows a tensor would look at its values after the check has."""
    return patch_for_this_thread(Tensor, "__repr__", lambda *_, **__: "a tensor")


def _refused(trials: Trials, result: ReplayResult) -> Offence | None:
    check = result.last_check
    if check is None:
        return None
    found = offences.behind_check(check)
    if check.call is None or (found and found.lineage.lacks_values):
        check = trials.run(trace=True, keep=ancestors([check])).last_check
        found = offences.behind_check(check) if check else None
    is_of_this_line = check is not None and result.raised_at is not None and _are_near(check.site, result.raised_at)
    return found if is_of_this_line else None


def _are_near(check: Site, raised_at: Site) -> bool:
    """Whether the exception follows from that check: it comes from the same call, or from a few lines below."""
    if check.line is None or raised_at.line is None:
        return False
    return check.line[0] == raised_at.line[0] and 0 <= raised_at.line[1] - check.line[1] <= _LINES_TO_RAISE


def _suspect(trials: Trials, offence: Offence | None, diagnosis: Diagnosis) -> Suspect | None:
    held = offence.lineage.held if offence else None
    suspect = triggers.from_lineage(trials, held, lambda again: again.failed_in is FailedIn.EXCEPTION) if held else None
    if suspect is None and diagnosis.blame and diagnosis.blames_data:
        return triggers.from_swaps(trials, diagnosis.blame)
    return suspect
