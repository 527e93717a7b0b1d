"""An incident's `evidence`: the facts of a diagnosis that have no field of their own, as text."""

from __future__ import annotations

from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Phase, Split, Symptom
from lightning_nanguard.core.fault import Fault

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


def evidence_of(diagnosis: Diagnosis) -> dict[str, str]:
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
