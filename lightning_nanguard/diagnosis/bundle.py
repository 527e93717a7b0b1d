"""An incident's folder: the report, and the tensors that reproduce it. See docs/formats.md."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanguard import batches, files
from lightning_nanguard.diagnosis.scene import Scene
from lightning_nanguard.layout import state_of
from lightning_nanguard.records import FORMAT_VERSION, FormatError, Incident

DATA = "replay.pt"
MOST_FOLDERS = 20  # per run folder
MOST_BYTES = 4 * 2**30  # of all their `replay.pt` files together

_ATOMS = (str, bytes, int, float, bool, complex, type(None), torch.dtype)


def reserve(parent: str, incident: Incident) -> str | None:
    """The path for a new incident's folder, or None if there are enough."""
    taken = files.filesystem(parent).glob(files.join(parent, "incident-*"))
    name = f"incident-{incident.step:06d}"
    twins = sum(path.rpartition("/")[2].startswith(name) for path in taken)
    return files.join(parent, name + (f"-{twins + 1}" if twins else "")) if len(taken) < MOST_FOLDERS else None


def write_data(folder: str, scene: Scene) -> bool:
    """False if the tensors would pass the cap on disk use."""
    data = _pack(scene)
    fs = files.filesystem(folder)
    used = sum(fs.size(path) for path in fs.glob(files.join(folder.rpartition("/")[0], "incident-*", DATA)))
    size = sum(tensor.numel() * tensor.element_size() for tensor in batches.tensors_in(data, depth=-24).values())
    if used + size > MOST_BYTES:
        return False
    with files.replacing(files.join(folder, DATA)) as file:
        torch.save(data, file)
    return True


def write_report(folder: str, incident: Incident, report: str) -> None:
    with files.replacing(files.join(folder, "report.txt")) as file:
        file.write(report.encode(errors="backslashreplace") + b"\n")
    with files.replacing(files.join(folder, "incident.json")) as file:
        file.write(json.dumps({"version": FORMAT_VERSION, "kind": "incident", **incident.to_dict()}).encode() + b"\n")


def encode(value: Any) -> Any:
    """A batch, or any other nest of containers, as values that load with `weights_only=True`."""
    if isinstance(value, Tensor):
        return (
            value.detach().as_subclass(Tensor).clone().requires_grad_(value.requires_grad)
        )  # a view drags its base along
    if type(value) in _ATOMS:
        return value
    if isinstance(value, np.ndarray | np.generic):
        return {"array": value.tolist(), "dtype": str(value.dtype)}
    kind = type(value)
    if isinstance(value, Enum):
        return {"class": [kind.__module__, kind.__qualname__], "member": value.name}
    if kind in (list, tuple) and all(type(item) in _ATOMS for item in value):
        return value
    if isinstance(value, Mapping) and not isinstance(value, dict):
        items = list(vars(value).items())
    else:
        items = batches.children(value)  # type: ignore[assignment]
    if items is None or not (
        isinstance(value, dict | list | tuple) or dataclasses.is_dataclass(value) or batches.tensors_in(value)
    ):
        return None  # nothing that a step computes with
    return {
        "class": [kind.__module__, kind.__qualname__],
        "items": [(encode(key), encode(item)) for key, item in items],
    }


def decode(value: Any, device: torch.device) -> Any:
    """Classes are looked up among those already imported, and their constructors are not run."""
    if isinstance(value, Tensor):
        return value.detach().to(device).requires_grad_(value.requires_grad)
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return np.array(value["array"], dtype=value["dtype"])[()]
    module, name = value["class"]
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = vars(kind).get(part) if hasattr(kind, "__dict__") else None
    if not isinstance(kind, type):
        raise FormatError(f"the batch holds a {module}.{name}; import that class before the replay")
    if "member" in value:
        return kind.__members__[value["member"]]  # type: ignore[attr-defined]
    items = [(decode(key, device), decode(item, device)) for key, item in value["items"]]
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [item for _, item in items])
    if issubclass(kind, list):
        return _filled(list.__new__(kind), [(slice(None), [item for _, item in items])])
    if issubclass(kind, dict):
        return _filled(dict.__new__(kind), items)
    result = object.__new__(kind)
    for key, item in items:
        object.__setattr__(result, key, item)
    return result


def _filled(container: Any, items: list[tuple[Any, Any]]) -> Any:
    for key, item in items:
        container[key] = item
    return container


def _pack(scene: Scene) -> dict[str, Any]:
    layout, trainer, fault = scene.layout, scene.layout.trainer, scene.fault
    step = scene.steps[-1] if scene.steps else None
    kept = step.kept if step and fault.phase in ("forward", "backward") else None
    buffers = {
        name: before if kept and (before := kept.buffer(name)) is not None else now
        for name, now in layout.buffers().items()
    }
    state = state_of(layout.optimizers[fault.optimizer or 0]) if fault.phase == "optimizer" else {}
    algorithm = trainer.gradient_clip_algorithm
    return {
        "version": FORMAT_VERSION,
        "fault": dataclasses.asdict(fault),
        "history": dataclasses.asdict(scene.history),
        "allowed": sorted(scene.allowed),
        "id_field": scene.id_field,
        "precision": str(trainer.precision_plugin.precision),
        "trainer": {
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "gradient_clip_val": trainer.gradient_clip_val,
            "gradient_clip_algorithm": algorithm and algorithm.value,
        },
        "weights": {name: scene.weights.get(name, weight).detach() for name, weight in layout.parameters.items()},
        "buffers": buffers,
        "trainable": sorted(layout.trainable),
        "evaluating": [
            name for name, module in layout.modules.items() if not module.training and not trainer.validating
        ],
        "attributes": encode(_attributes(scene, kept)),
        "idle_gradients": layout.idle_gradients(),
        "groups": [
            [encode({**group, "params": [layout.name(p) for p in group["params"]]}) for group in o.param_groups]
            for o in layout.optimizers
        ],
        "optimizer_state": {layout.name(weight): entry for weight, entry in state.items()},
        "good": vars(scene.good) if scene.good and fault.phase == "optimizer" else None,
        "step": step
        and step.args
        and step.random
        and {
            "counters": [step.index, step.epoch, step.batch_idx, step.global_step],
            "args": encode(step.args),
            "random": [step.random.cpu, step.random.accelerator, step.random.python, encode(step.random.numpy)],
        },
    }


def _attributes(scene: Scene, kept: Any) -> dict[str, dict[str, Any]]:
    """The numbers and tensors in the plain attributes of the user's modules, from before the step."""
    before = {id(table): copy for table, copy in kept.attributes} if kept else {}
    values = kept.values if kept else {}
    carried = scene.carry.tensors()
    found: dict[str, dict[str, Any]] = {}
    for module in scene.layout.own_modules:
        for key, value in before.get(id(vars(module)), vars(module)).items():
            name = scene.layout.qualified(module, key)
            number = type(value) in (int, float, bool) and not key.startswith("_") and key != "training"
            if number or name in carried or f"{name}.0" in carried:
                value = batches.map_tensors(value, lambda _, tensor: values.get(id(tensor), (None, tensor))[1])
                found.setdefault(scene.layout.module_names[id(module)], {})[key] = value
    return found
