"""The public record of a fault, and the message of a stop. Both are rendered last, and nothing reads them back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Action, Phase, Split, StopReason, Symptom
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.outcome import Outcome
from lightning_nanguard.records import Incident
from lightning_nanguard.reporting import data_text, text

_REPEATED_EVIDENCE = (
    "ranks",
    "loss",
    "stage",
    "evaluation",
    "class",
    "node",
    "module",
    "term",
    "unfaithful",
    "partial",
    "behind",
    "field",
    "loader",
    "position",
)
_T = TypeVar("_T")
_SUGGESTED = 3  # names in the hint at `allow_non_finite`


@dataclass(frozen=True)
class RunTotals:
    """The figures that a stop's message gives. They include the incident that stops the run."""

    steps: int
    lost_steps: int
    max_lost_share: float
    bad_samples: int = 0
    sound_samples: int = 0  # those of them that are not bad in themselves


def to_incident(diagnosis: Diagnosis) -> Incident:
    """Without what was done about it."""
    origin = diagnosis.origin
    culprits = diagnosis.blame.culprits if diagnosis.blame else ()
    return Incident(
        step=diagnosis.step,
        epoch=diagnosis.epoch,
        batch_idx=diagnosis.batch_idx,
        symptom=diagnosis.fault.symptom.value,
        phase=diagnosis.fault.split.phase_of(diagnosis.phase).value,
        cause=diagnosis.cause.value,
        onset=diagnosis.history.onset,
        rank=diagnosis.rank,
        host=diagnosis.host,
        place=diagnosis.place,
        op=origin.op,
        file=origin.source.file if origin.source else None,
        line=origin.source.line if origin.source else None,
        source=origin.source.context if origin.source else (),
        dtype=origin.dtype,
        trigger=(diagnosis.trigger and diagnosis.trigger.name) or None,
        samples=_if_all_known(culprit.row for culprit in culprits),
        sample_indices=_if_all_known(culprit.index for culprit in culprits),
        sample_ids=_if_all_known(culprit.id for culprit in culprits),
        explanation=diagnosis.explanation,
        advice=diagnosis.advice,
        repeat_of=diagnosis.repeat_of,
        folder=diagnosis.folder,
        path=origin.path,
        experiments=diagnosis.experiments,
        evidence=_evidence(diagnosis),
    )


def concluded(diagnosis: Diagnosis, outcome: Outcome, totals: RunTotals) -> Incident:
    """With what was done."""
    remedy = outcome.remedies[-1] if outcome.remedies else None
    return replace(
        to_incident(diagnosis),
        action=(Action.REPAIR if remedy else outcome.action).value,
        done="; ".join(_deeds(diagnosis.fault, outcome, totals)) or "nothing was changed",
        advice=diagnosis.advice or (remedy.fix if remedy else None),
        remedy=remedy.name if remedy else None,
        lost_steps=outcome.lost_steps,
        restored_step=outcome.restored_step,
    )


def stop_message(
    fault: Fault, outcome: Outcome, totals: RunTotals, checkpoint: str | None, first_of_its_kind: Incident
) -> str:
    assert outcome.stop_reason is not None
    when = f"at step {totals.steps - 1}" if totals.steps and not fault.before_training else "before its first step"
    lines = [
        f"NaNGuard stopped the run {when}: {why_stopped(outcome.stop_reason, fault, totals)}.",
        _way_on(checkpoint, outcome.is_intact),
    ]
    if better := outcome.better:
        on_nan = 'on_nan="recover", ' if outcome.stop_reason is StopReason.ASKED_TO else ""
        lines.append(f'NaNGuard({on_nan}heal="{better.level.argument}") has a remedy for this: it {better.change}.')
    if fault.may_be_deliberate:
        names = ", ".join(f'"{name}"' for name in fault.names[:_SUGGESTED])
        more = ", ..." if len(fault.names) > _SUGGESTED else ""
        lines.append(f"If these values are non-finite on purpose, pass NaNGuard(allow_non_finite=[{names}{more}]).")
    return "\n".join([*map(text.printable, lines), text.report(replace(first_of_its_kind, done=None))])


def _if_all_known(values: Iterable[_T | None]) -> tuple[_T, ...] | None:
    listed = list(values)
    known = tuple(value for value in listed if value is not None)
    return known if known and len(known) == len(listed) else None


def _deeds(fault: Fault, outcome: Outcome, totals: RunTotals) -> list[str]:
    deeds = []
    if deed := data_text.deed(fault, outcome):
        deeds.append(deed)
    elif outcome.restored_step is not None:
        lost = text.plural(outcome.lost_steps, "step")
        deeds.append(f"rolled back to before step {outcome.restored_step}, which lost {lost}")
    elif outcome.skipped and outcome.is_intact and outcome.partly_applied:
        deeds.append("skipped the rest of the step; its earlier updates were finite, and stay")
    elif outcome.skipped and outcome.is_intact:
        what = "the step" if outcome.skipped == 1 else f"{outcome.skipped} steps"
        deeds.append(f"skipped {what}; weights, buffers and metrics are as before")
    if outcome.withdrawn:
        deeds.append(f"withdrew the remedy {outcome.withdrawn.name}, which did not help")
    for remedy in outcome.remedies:
        deeds.append(remedy.change if remedy.acts_once else f"from now on the guard {remedy.change}")
    if outcome.stop_reason:
        deeds.append(f"stopped the run: {why_stopped(outcome.stop_reason, fault, totals)}")
    return deeds


def why_stopped(reason: StopReason, fault: Fault, totals: RunTotals) -> str:
    match reason:
        case StopReason.ASKED_TO:
            return "on_nan is 'stop'"
        case StopReason.TOO_MANY_LOST:
            return _too_many_lost(totals) + ("; repair the data, or raise that share" if fault.lies_in_data else "")
        case StopReason.TOO_MANY_BAD_SAMPLES:
            return data_text.too_many(totals.bad_samples, totals.sound_samples, totals.max_lost_share)
        case StopReason.CHECK_FAILED:
            return "a check in the model's own code refuses a sample"
        case StopReason.ROLLBACKS_FAILED:
            return "the fault returned after each of 3 rollbacks"
        case StopReason.EVERY_STEP_FAILS:
            return "every step fails, on a healthy batch too, and neither a rollback nor a remedy helps"
        case StopReason.NO_GOOD_STATE:
            return "there is no good state to return to"
        case StopReason.NOTHING_LEARNED:
            return "every update of this fit was skipped or undone, so the model has learned nothing from it"
        case StopReason.DEVICE_LOST:
            return "the device refuses all work"
        case StopReason.RANKS_OUT_OF_STEP:
            return "one rank raised, and the others wait in a collective of the model's"


def _too_many_lost(totals: RunTotals) -> str:
    lost = f"{totals.lost_steps} of the last {totals.steps} steps were lost"
    limit = f"more than max_lost_share={totals.max_lost_share:g} allows"
    if totals.lost_steps > totals.max_lost_share * totals.steps:
        return f"{lost}, {limit}"
    return f"{lost}, and of the most recent ones {limit}"


def _way_on(checkpoint: str | None, is_intact: bool) -> str:
    if checkpoint and not is_intact:
        return f"The last good state is saved. In a new process, resume with ckpt_path={checkpoint!r}."
    if checkpoint:
        return f"The last good state is restored and saved. Resume with trainer.fit(model, ckpt_path={checkpoint!r})."
    if is_intact:
        return "The model holds the last good state, but it could not be saved: call trainer.save_checkpoint(path)."
    return "No checkpoint was written. Resume from an earlier one; `nanguard check FOLDER` names the newest good one."


def _evidence(diagnosis: Diagnosis) -> dict[str, str]:
    is_evaluations_input = diagnosis.phase is Phase.INPUT and diagnosis.fault.split is not Split.TRAIN
    facts = _fault_facts(diagnosis.fault) | _history_facts(diagnosis) | _origin_facts(diagnosis) | {**diagnosis.notes}
    facts |= {
        "field": diagnosis.place if is_evaluations_input else None,
        "loader": diagnosis.blame.loader if diagnosis.blame else None,
        "position": diagnosis.blame.position if diagnosis.blame else None,
        "term": diagnosis.term and diagnosis.term.value,
        "unfaithful": diagnosis.unfaithful,
        "partial": diagnosis.incomplete,
    }
    if diagnosis.repeat_of is not None:
        facts = {key: fact for key, fact in facts.items() if key in _REPEATED_EVIDENCE}
    if diagnosis.is_assumed:
        facts["assumed"] = "it looks like the earlier fault, and was not replayed"
    return {key: fact for key, fact in facts.items() if fact is not None}


def _fault_facts(fault: Fault) -> dict[str, str | None]:
    facts: dict[str, str | None] = {"spike" if fault.symptom is Symptom.SPIKE else "non-finite": fault.description}
    if fault.value:
        facts[fault.symptom.value] = fault.value
    if fault.raised:
        facts["exception"] = fault.raised.summary
    if fault.closure_evaluation:
        facts["evaluation"] = f"{fault.closure_evaluation + 1} of the optimizer's closure"
    if fault.before_training:
        facts["at start"] = f"of this fit, at step {fault.step}"
    if fault.world_size > 1:
        facts["ranks"] = f"seen on {list(fault.ranks)} of {fault.world_size}"
    return facts | {**fault.notes}


def _history_facts(diagnosis: Diagnosis) -> dict[str, str | None]:
    divergence = diagnosis.history.divergence
    return {
        "stage": diagnosis.history.stage_change,
        "growth": divergence.growth if divergence else None,
        "rate": divergence.rate_change if divergence else None,
    }


def _origin_facts(diagnosis: Diagnosis) -> dict[str, str | None]:
    origin = diagnosis.origin
    return {
        "class": origin.module_class,
        "library": origin.library,
        "backward": origin.backward_line,
        "trigger": diagnosis.trigger.description if diagnosis.trigger else None,
        "operands": origin.operands,
        "node": origin.node,
        "module": (origin.module or "") if origin.node else None,
        "behind": origin.masked_source,
    }
