"""From a fault to an incident: locate by replay, explain by rule, and test the explanation by experiment."""

from __future__ import annotations

import platform
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.metadata import version

import torch

from lightning_nanguard import reductions
from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.diagnosis import causes, damage, origin, samples, update
from lightning_nanguard.diagnosis.causes import Evidence
from lightning_nanguard.diagnosis.replay import Change, Outcome, replay
from lightning_nanguard.diagnosis.scene import Scene
from lightning_nanguard.records import Experiment, Incident
from lightning_nanguard.steps import Fault, History, Step


def bare(fault: Fault, history: History) -> Incident:
    """What is known without a replay."""
    return Incident(
        step=fault.step,
        epoch=fault.epoch,
        batch_idx=fault.batch_idx,
        symptom=fault.symptom,
        phase=fault.phase,
        onset=history.onset,
        rank=fault.rank if len(fault.witnesses) < 2 else None,
        host=fault.host if len(fault.witnesses) < 2 else None,
        place=fault.names[0].partition(":")[0] if fault.names and fault.symptom != "learning rate" else None,
        evidence=fault.evidence | history.facts,
    )


def partial(incident: Incident, reason: str) -> Incident:
    return replace(incident, evidence={**incident.evidence, "partial": reason})


def diagnose(scene: Scene, is_known: Callable[[Incident], bool] = lambda _: False) -> Incident:
    """The experiments are left out if `is_known` says of the located incident that it was explained before."""
    fault, incident = scene.fault, bare(scene.fault, scene.history)
    if fault.symptom == "spike":
        return replace(incident, cause="loss-spike", explanation=fault.evidence["spike"])
    if fault.symptom == "learning rate":
        return update.bad_rate(scene, incident)
    if fault.phase in ("state", "validation"):
        return damage.explain(scene, incident)
    if fault.phase == "optimizer":
        return update.bad_update(scene, incident)

    step, outcome = _reproduce(scene)
    if step is None or outcome.event is None:
        return _without_origin(scene, incident, outcome)
    scene.steps = [step]
    found = origin.find(outcome.event, str(outcome.symptom), outcome.names)
    fields = found.fields(scene.layout)
    fields["evidence"] = {**incident.evidence, **fields["evidence"]}
    if not fault.skipped_before:
        fields |= {"step": step.index, "epoch": step.epoch, "batch_idx": step.batch_idx}
    incident = replace(incident, **fields)
    return incident if is_known(incident) else _explain(scene, step, incident, Evidence(scene, found, outcome.half))


def with_samples(scene: Scene, incident: Incident, rows: list[int] | None) -> Incident:
    try:
        ids = samples.ids(scene.steps[-1].batch, scene.id_field, rows) if scene.steps else None
    except (KeyError, IndexError, TypeError):
        ids, incident = None, partial(incident, f"the batch has no list of ids at sample_id_field={scene.id_field!r}")
    return replace(incident, samples=tuple(rows) if rows else None, sample_ids=ids)


def _reproduce(scene: Scene) -> tuple[Step | None, Outcome]:
    """Of an accumulation window, the first batch that fails on its own."""
    failure = None
    for step in scene.steps[:-1]:
        outcome = replay(scene, step)
        failure = failure or outcome.failure
        if outcome.symptom:
            return step, replay(scene, step, trace=True)
    if not scene.steps:
        return None, Outcome(failure="the batch was not kept")
    outcome = replay(scene, scene.steps[-1], trace=True)
    outcome.failure = outcome.failure or (None if outcome.symptom else failure)
    return scene.steps[-1], outcome


def _explain(scene: Scene, step: Step, incident: Incident, evidence: Evidence) -> Incident:
    tested = [Experiment("the same batch again", "fails the same way", False)]

    def attempt(title: str, change: Change) -> bool | None:
        outcome = replay(scene, step, change)
        tested.append(
            Experiment(title, outcome.failure or ("finite" if outcome.finite else "fails too"), outcome.finite)
        )
        return outcome.finite

    fault, event = scene.fault, evidence.origin.event
    overflows = evidence.mechanism.kind == "overflow"
    if evidence.half and not event.source:
        evidence.fp32 = attempt("in float32", Change(dtype=torch.float32))
        if evidence.fp32 and overflows and torch.float16 in evidence.half:
            evidence.bf16 = attempt("in bfloat16", Change(dtype=torch.bfloat16))
        if event.node and overflows and (fault.scale or 0) > 1:
            evidence.unscaled = attempt("with loss scale 1", Change(scale=1.0))
    if scene.good and not event.source and (overflows or scene.history.onset is not None):
        evidence.last_good = attempt(f"with the weights of step {scene.good.step}", Change(weights=scene.good_weights))
    if causes.divergence(evidence) is None and event.source in (None, "input") and not evidence.unscaled:
        evidence.samples, experiment = samples.search(scene, step, evidence.origin)
        tested += [experiment] if experiment else []

    verdict = causes.judge(evidence)
    incident = replace(with_samples(scene, incident, evidence.samples), experiments=tuple(tested), **asdict(verdict))
    if fault.skipped_before:
        note = f"the scaler skipped every update from step {fault.step} on; the replay is of step {step.index}"
        incident = replace(incident, explanation=f"{verdict.explanation} No loss scale cures it: {note}.")
    return _as_divergence(scene, incident, evidence.origin) if verdict.cause == "divergence" else incident


def _as_divergence(scene: Scene, incident: Incident, found: origin.Origin) -> Incident:
    """The op that finally overflowed is a footnote."""
    facts = {key: text for key, text in incident.evidence.items() if key not in ("class", "library", "behind")}
    facts["overflowed at"] = origin.describe(found.event)
    place = scene.history.first_layer or _most_grown(scene)
    return replace(incident, place=place, op=None, file=None, line=None, source=(), evidence=facts)


def _most_grown(scene: Scene) -> str | None:
    then = {
        name: weight
        for name, weight in (scene.good.weights if scene.good else {}).items()
        if name in scene.layout.weights
    }
    before = reductions.each_norm(list(then.values()))
    after = reductions.each_norm([scene.layout.weights[name] for name in then])
    return list(then)[int((after / (before + 1e-2 * before.max())).nan_to_num().argmax())] if then else None


def _without_origin(scene: Scene, incident: Incident, outcome: Outcome) -> Incident:
    fault = scene.fault
    if outcome.failure:
        if fault.inputs and scene.donor:
            said = (
                f"The batch field {fault.inputs[0]} is non-finite, and was not in the last good batch. No replay has "
                "confirmed that it is the cause."
            )
            incident = replace(incident, phase="input", place=fault.inputs[0], explanation=said)
        return partial(incident, outcome.failure)
    if outcome.symptom:
        tested = (Experiment("the same batch again", "fails the same way", False),)
        return partial(replace(incident, experiments=tested), "the value was made where ops cannot be traced")
    tested = (Experiment("the same batch again", "finite", True),)
    incident = replace(incident, experiments=tested, evidence={**incident.evidence, "device": _versions(scene)})
    if fault.scale_before is not None:
        said = f"No update has been applied since step {fault.step}, and the loss scale has fallen to {fault.scale:g}."
        return replace(
            incident, cause="scaler-collapse", explanation=said, advice="start the scaler again from a usable scale"
        )
    reasons = [*scene.unfaithful, *filter(None, (step.unreplayable for step in scene.steps))]
    if any(map(compat.is_compiled, scene.layout.all_modules)):
        reasons.append("compiled code is replayed eagerly, with other random numbers and roundings")
    if outcome.collectives:
        reasons.append("the step talks to other ranks, and their answers were made up from this rank's values")
    if len(scene.steps) > 1 and fault.symptom == "gradient":
        reasons.append("the batches of the window were replayed one by one, so their sum was not")
    if reasons:
        said = f"The replay was finite, but could not be faithful: {'; '.join(dict.fromkeys(reasons))}."
        evidence = {**incident.evidence, "unfaithful": reasons[0]}
        return replace(incident, cause="not-reproduced", explanation=said, evidence=evidence)
    said = (
        "The same batch, weights and random numbers give a finite step. That leaves a nondeterministic kernel, a "
        "driver, the hardware, or state outside the module that a replay cannot rewind, such as a global generator."
    )
    fix = "if it recurs, run on another device, and try Trainer(deterministic=True)"
    return replace(incident, cause="not-reproduced", explanation=said, advice=fix)


def _versions(scene: Scene) -> str:
    device = scene.layout.device
    parts = [f"{device} ({platform.machine()})", f"torch {torch.__version__}", f"lightning {version('lightning')}"]
    if device.type == "cuda":
        parts[0] = f"{device} ({torch.cuda.get_device_name(device)})"
        parts += [f"CUDA {torch.version.cuda}", f"cuDNN {torch.backends.cudnn.version()}"]
    return ", ".join(parts)
