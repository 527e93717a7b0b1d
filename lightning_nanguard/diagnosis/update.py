"""Faults of the update: clipping, the optimizer's arithmetic and the learning rate."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard import reductions, tensors
from lightning_nanguard.diagnosis import causes, origin
from lightning_nanguard.diagnosis.causes import Evidence, Verdict
from lightning_nanguard.diagnosis.replay import Change, Outcome, replay
from lightning_nanguard.diagnosis.scene import Scene
from lightning_nanguard.diagnosis.sites import Sites
from lightning_nanguard.layout import state_of
from lightning_nanguard.records import Experiment, Incident

_SECOND_MOMENTS = ("exp_avg_sq", "square_avg", "sum", "exp_inf", "variance")


@dataclass
class _Entry:
    """The first bad entry of a parameter, with the optimizer's state and settings there."""

    weight: Tensor
    state: dict[str, Tensor]
    group: dict[str, Any]
    overflowed: list[str]  # the state tensors that are non-finite anywhere


@dataclass(frozen=True)
class _Term:
    name: str
    explanation: str
    advice: str


def bad_rate(scene: Scene, incident: Incident) -> Incident:
    optimizer = scene.layout.optimizers[scene.fault.optimizer or 0]
    scheduler = next((item for item in scene.layout.schedulers if item.optimizer is optimizer), None)
    said = (
        f"The learning rate of {scene.fault.names[0]} of {type(optimizer).__name__} is "
        f"{incident.evidence['learning rate']}"
    )
    said += (
        f", set by {type(scheduler).__name__} at its step {getattr(scheduler, 'last_epoch', '?')}."
        if scheduler
        else "."
    )
    if scene.history.rates:
        said += f" The last positive rate was {max(scene.history.rates):.3g}."
    fix = "check the schedule's formula past its planned end; trainer.estimated_stepping_batches gives the true length"
    functions = [*getattr(scheduler, "lr_lambdas", ()), getattr(scheduler, "get_lr", None)]
    codes = [getattr(inspect.unwrap(function), "__code__", None) for function in functions if function]
    line = next(
        ((c.co_filename, c.co_firstlineno) for c in codes if c and Sites(scene.layout).is_users(c.co_filename)), None
    )
    evidence = {**incident.evidence, "term": "learning rate"}
    return replace(
        incident, cause="optimizer-state", explanation=said, advice=fix, evidence=evidence, **origin.line_fields(line)
    )


def bad_update(scene: Scene, incident: Incident) -> Incident:
    name = scene.fault.names[0].partition(":")[0]
    weight = scene.layout.weights.get(name)
    holders = [o for o in scene.layout.optimizers if any(p is weight for g in o.param_groups for p in g["params"])]
    stepped = scene.layout.optimizers[scene.fault.optimizer or 0]
    optimizer = stepped if stepped in holders or not holders else holders[0]
    entry = _entry(optimizer, weight) if weight is not None and holders else None
    term = next(filter(None, (rule(entry) for rule in _TERMS)), None) if entry else None
    evidence = {**incident.evidence, "optimizer": type(optimizer).__name__}
    if entry:
        values = [f"{key} {value.item():.4g}" for key, value in entry.state.items()]
        settings = [f"{key} {entry.group[key]}" for key in ("lr", "eps") if key in entry.group]
        evidence["first bad entry"] = ", ".join([f"weight {entry.weight.item():.4g}", *values, *settings])
    incident = replace(incident, place=name, evidence=evidence | ({"term": term.name} if term else {}))

    change = Change(weights=scene.good_weights, update=True)
    outcome = replay(scene, scene.steps[-1], change, trace=True) if scene.steps and scene.good else Outcome(failure="")
    found = origin.find(outcome.event, str(outcome.symptom), outcome.names) if outcome.event else None
    if found:
        incident = _located(scene, incident, found, outcome)
    if found and found.event.source == "gradient":
        verdict = causes.stale_gradient(Evidence(scene, found, set()))
    elif (
        scene.history.steep
        and scene.history.onset is not None
        and scene.history.onset < incident.step - 1
        and not found
    ):
        verdict = causes.diverged(scene)
    else:
        verdict = _verdict(type(optimizer).__name__, name, term, found, outcome)
    assert verdict is not None
    if found and outcome.half and verdict.cause == "optimizer-state":
        fp32 = replay(scene, scene.steps[-1], replace(change, dtype=torch.float32)).finite
        tested = Experiment(
            "the same in float32", {True: "finite", False: "fails too", None: "did not run"}[fp32], fp32
        )
        incident = replace(incident, experiments=(*incident.experiments, tested))
        kind = found.event.mechanism.kind if found.event.mechanism else ""
        if fp32 and not (term and term.name == "centered variance"):
            verdict = replace(verdict, cause="precision-overflow" if kind == "overflow" else "precision-underflow")
    return replace(incident, **asdict(verdict))


def _located(scene: Scene, incident: Incident, found: origin.Origin, outcome: Outcome) -> Incident:
    assert scene.good is not None
    fields = found.fields(scene.layout)
    fields |= {"phase": "optimizer", "evidence": {**incident.evidence, **fields["evidence"]}}
    fields["place"] = fields["place"] if found.event.source == "gradient" else incident.place
    fields["evidence"].pop("class", None)
    fields["path"] = tuple(replace(hop, phase="optimizer") if hop.phase == "forward" else hop for hop in fields["path"])
    where = "in clipping or a gradient hook" if outcome.symptom == "clipping" else f"in the {outcome.symptom}"
    tested = Experiment(f"the same batch from step {scene.good.step}'s state", f"fails {where}", False)
    return replace(incident, experiments=(tested,), **fields)


def _verdict(optimizer: str, name: str, term: _Term | None, found: origin.Origin | None, outcome: Outcome) -> Verdict:
    said = f"The gradients were finite, and {optimizer}'s update of {name} was not."
    traced = f" {origin.describe(found.event)}." if found else ""
    if outcome.symptom == "clipping":
        said = f"The gradients were finite after backward, and not after clipping and on_before_optimizer_step.{traced}"
        return Verdict("optimizer-state", said, "guard this code against a gradient norm of 0 or infinity")
    if term:
        return Verdict("optimizer-state", f"{said} {term.explanation}", term.advice)
    if found:
        return Verdict(
            "optimizer-state", said + traced, "check the optimizer's epsilon and learning rate, and clip the gradients"
        )
    said += (
        " Its state shows no failing term, and no replay reproduced it. Code that edits `.data` would look the same."
    )
    return Verdict("unknown", said, "check any code that writes to this parameter outside the optimizer")


def _entry(optimizer: Optimizer, weight: Tensor) -> _Entry | None:
    state = {key: value for key, value in state_of(optimizer).get(weight, {}).items() if isinstance(value, Tensor)}
    overflowed = reductions.non_finite(state)
    flat = {key: values.flatten() for key, value in state.items() if (values := tensors.floats(value)) is not None}
    values = tensors.floats(weight)
    if values is None:
        return None
    alike = {key: value for key, value in flat.items() if value.numel() == values.numel() and key != "step"}
    marks = [~item.isfinite() for item in (values.flatten(), *alike.values())]
    index = next((int(mark.to(torch.uint8).argmax()) for mark in marks if mark.any()), 0)
    group = next(group for group in optimizer.param_groups if any(p is weight for p in group["params"]))
    return _Entry(values.flatten()[index], {key: value[index] for key, value in alike.items()}, group, overflowed)


def _centered_variance(entry: _Entry) -> _Term | None:
    square, mean = entry.state.get("square_avg"), entry.state.get("grad_avg")
    if square is None or mean is None or not (variance := square.addcmul(mean, mean, value=-1).item()) < 0:
        return None
    how = (
        "underflow, from a tiny gradient"
        if square < torch.finfo(square.dtype).tiny
        else "cancellation, from a steady gradient"
    )
    said = (
        f"It takes the root of square_avg - grad_avg**2, which rounded to {variance:.3g} ({how}); eps is added only "
        "after it."
    )
    return _Term(
        "centered variance", said, "pass centered=False; a larger eps cannot help, and a larger alpha only delays it"
    )


def _zero_denominator(entry: _Entry) -> _Term | None:
    key, eps = next((key for key in _SECOND_MOMENTS if key in entry.state), None), entry.group.get("eps")
    if key is None or not isinstance(eps, float | int) or entry.state[key] != 0:
        return None
    if torch.tensor(eps, dtype=entry.state[key].dtype) != 0:
        return None
    dtype = tensors.dtype_name(entry.weight.dtype)
    said = f"It divides by sqrt({key}) + eps, where {key} is 0 and eps={eps:g} is 0 in {dtype}."
    usable = "1e-3, or train with 16-mixed" if entry.weight.dtype == torch.float16 else "1e-8"
    return _Term("epsilon", said, f"give every parameter group an eps such as {usable}")


def _overflowed_state(entry: _Entry) -> _Term | None:
    if not entry.overflowed or all(value.isnan() for value in entry.state.values() or [torch.zeros(())]):
        return None
    said = f"Its {' and '.join(entry.overflowed)} turned non-finite, as the square of a very large gradient makes it."
    return _Term("state overflow", said, "clip the gradients, and look for outliers or fill values in this batch")


_TERMS: list[Callable[[_Entry], _Term | None]] = [_centered_variance, _zero_denominator, _overflowed_state]
