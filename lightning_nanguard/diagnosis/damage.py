"""Weights and buffers that were bad before a step began. No replay can show who wrote them, so the suspects are listed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lightning_nanguard import tensors
from lightning_nanguard.diagnosis.scene import Scene
from lightning_nanguard.records import Incident

_BETWEEN_STEPS = ("on_train_batch_end", "on_train_epoch_end", "on_train_epoch_start", "on_train_batch_start")
_AROUND_UPDATE = ("optimizer_step", "on_before_zero_grad", "training_step")
_VALIDATION = tuple(f"on_validation_{moment}" for moment in ("start", "epoch_start", "epoch_end", "end"))


def explain(scene: Scene, incident: Incident) -> Incident:
    name = scene.fault.names[0]
    if "at start" in incident.evidence:
        said = f"{name} was already non-finite when training began: {incident.evidence['non-finite']}."
        fix = "check the checkpoint, pretrained file or initialisation that it came from; `nanguard check` scans a checkpoint"
        return replace(incident, cause="corrupt-state", place=name, explanation=said, advice=fix)
    validation = incident.phase == "validation"
    said = f"{'Validation' if validation else 'Code that ran between two steps'} damaged {incident.evidence['non-finite']}."
    tensor = (scene.layout.weights | scene.layout.buffers()).get(name)
    span = tensors.finite_range(tensor) if tensor is not None and not tensors.has_nan(tensor) else None
    if span and 3e4 < max(map(abs, span)) <= 65504:
        said += " Its other entries lie just below 65504, as they would after a cast to float16."
    hooks = _overridden(scene, (*_VALIDATION, "validation_step") if validation else _BETWEEN_STEPS + _AROUND_UPDATE)
    fix = "look at the code that writes or casts this tensor" + (
        f"; it may be in {', '.join(hooks[:4])}" if hooks else ""
    )
    return replace(incident, cause="corrupt-state", place=name, explanation=said, advice=fix)


def _overridden(scene: Scene, hooks: tuple[str, ...]) -> list[str]:
    owners: list[Any] = [scene.layout.module, *scene.layout.trainer.callbacks]  # type: ignore[attr-defined]
    stock = ("lightning.", "pytorch_lightning.", "lightning_nanguard")
    return [
        f"{type(owner).__name__}.{hook}"
        for hook in hooks
        for owner in owners
        if not getattr(getattr(type(owner), hook, None), "__module__", "lightning.").startswith(stock)
    ]
