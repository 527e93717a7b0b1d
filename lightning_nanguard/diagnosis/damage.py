"""Weights and buffers that were bad before a step began: the user's hooks that ran in between are replayed."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard import batches, tensors
from lightning_nanguard.diagnosis import advice, origin
from lightning_nanguard.diagnosis.replay import Change, replay
from lightning_nanguard.diagnosis.scene import Scene
from lightning_nanguard.records import Experiment, Incident

_AFTER_STEP = ("on_train_batch_end", "on_train_batch_start")
_BETWEEN_EPOCHS = ("on_train_epoch_end", "on_train_epoch_start")
_VALIDATION = tuple(f"on_validation_{moment}" for moment in ("start", "epoch_start", "epoch_end", "end"))
_NEVER_REPLAYED = ("optimizer_step", "validation_step")
# A hook may send mail or write files, so it runs again only if its code looks as if it writes to a tensor.
_WRITES = re.compile(r"\w_\(|\] *[-+*/]?= |\.data\b|\.(half|bfloat16|to|load_state_dict|update_parameters)\(")


def explain(scene: Scene, incident: Incident) -> Incident:
    name, listing = scene.fault.names[0], incident.evidence["non-finite"]
    incident = replace(incident, cause="corrupt-state", place=name)
    if "at start" in incident.evidence:
        fix = "check the checkpoint, pretrained file or initialisation that it came from"
        return replace(incident, explanation=f"Non-finite before training began: {listing}.", advice=fix)

    validation = incident.phase == "validation"
    said = f"{'Validation' if validation else 'Code that ran between two steps'} damaged {listing}."
    hooks = scene.layout.user_hooks(_VALIDATION if validation else _AFTER_STEP + _BETWEEN_EPOCHS)
    for owner, hook in hooks:
        if found := _replayed(scene, owner, hook):
            fields: dict[str, Any] = found.fields(scene.layout) | {"phase": incident.phase, "place": name}
            fields["evidence"] = {**incident.evidence, "operands": found.event.operands}
            fields["path"] = tuple(replace(hop, phase=incident.phase) for hop in fields["path"])
            tested = Experiment(f"{type(owner).__name__}.{hook} again", "does the same damage", False)
            said += f" {origin.describe(found.event)}."
            return replace(
                incident,
                explanation=said,
                advice=advice.for_op(found.op, "keep this line from making a non-finite value"),
                experiments=(tested,),
                **fields,
            )

    then = tensors.finite_range(scene.good.weights[name]) if scene.good and name in scene.good.weights else None
    if then and max(map(abs, then)) > 3e4:
        said += f" It had reached {max(map(abs, then)):.5g}, and a cast to float16 makes inf of anything past 65504."
    suspects = hooks + scene.layout.user_hooks(_NEVER_REPLAYED[validation:][:1])
    named = ", ".join(f"{type(owner).__name__}.{hook}" for owner, hook in suspects[:4])
    fix = "look at the code that writes or casts this tensor" + (f"; it may be in {named}" if named else "")
    return replace(incident, explanation=said, advice=fix)


def _replayed(scene: Scene, owner: Any, hook: str) -> origin.Origin | None:
    """Run one hook on the present state, with its damaged entries taken from the last good one."""
    if not scene.steps or scene.steps[0].args is None or not scene.good or not _writes_tensors(owner, hook):
        return None
    step, named = scene.steps[0], scene.layout.state()
    healed = {name: _healed(named[name], scene.good.weights.get(name)) for name in scene.fault.names}
    later = hook == "on_train_batch_start"
    batch = batches.clone(scene.steps[-1 if later else 0].batch)
    args = {
        "on_train_batch_end": ({"loss": torch.zeros(())}, batch, step.batch_idx),
        "on_train_batch_start": (batch, scene.steps[-1].batch_idx),
    }.get(hook, ())
    context = () if owner is scene.layout.module else (scene.layout.trainer, scene.layout.module)
    call: Callable[[], Any] = partial(getattr(type(owner), hook), owner, *context, *args)
    epoch = scene.steps[-1].epoch if hook.endswith("_start") else step.epoch
    moment = replace(step, kept=None, epoch=epoch, global_step=max(s.global_step for s in scene.steps))
    if len(scene.steps) == 1:
        moment.global_step = scene.layout.trainer.global_step
    outcome = replay(scene, moment, Change(weights=healed, instead=call), trace=True)
    return origin.find(outcome.event, "state", outcome.names) if outcome.event else None


def _healed(tensor: Tensor, good: Tensor | None) -> Tensor:
    fallback = good.to(tensor) if good is not None and good.shape == tensor.shape else 0
    return torch.where(tensor.isfinite(), tensor.detach(), fallback)


def _writes_tensors(owner: Any, hook: str) -> bool:
    """Looks at the hook, and at the methods of its own class that it calls."""
    with suppress(OSError, TypeError):
        function = getattr(type(owner), hook)
        called = [getattr(type(owner), name, None) for name in inspect.unwrap(function).__code__.co_names]
        own = [item for item in called if inspect.isfunction(item) and item.__module__ == function.__module__]
        return any(_WRITES.search(inspect.getsource(item)) for item in (function, *own))
    return False
