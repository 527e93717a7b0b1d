"""Non-finite values in a checkpoint file, without the model's code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_nanguard import batches, files, tensors
from lightning_nanguard.checks.state import open_bounds
from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.records import FormatError, check_version

_WEIGHTS = ("state_dict", "current_model_state")


@dataclass(frozen=True)
class Scan:
    good: bool
    step: int | None
    verdict: str


def scan(path: str) -> Scan:
    data = files.load_tensors(path)
    if not isinstance(data, Mapping):
        raise FormatError(f"{path} is not a checkpoint")
    tables = [data[key] for key in _WEIGHTS if isinstance(data.get(key), Mapping)] or [data]
    weights = [(name, t) for table in tables for name, t in batches.tensors_in(table).items()]
    if not weights:
        raise FormatError(f"{path} is not a checkpoint: it holds no tensors")
    allowed = _allowed(data, path)
    optimizers = data.get("optimizer_states", [])
    bad = [(name, t) for name, t in weights if not tensors.is_finite(t) and not _is_meant(name, t, allowed)]
    meant = {key for saved in optimizers if isinstance(saved, Mapping) for key in open_bounds(saved.get("state", {}))}
    moments = {name: t for name, t in batches.tensors_in(optimizers).items() if name.rpartition(".")[2] not in meant}
    bad += [(f"optimizer {name}", t) for name, t in moments.items() if not tensors.is_finite(t)]
    problems = [f"{name} ({tensors.census(tensor)})" for name, tensor in bad]
    rates = [
        group.get("lr") for state in optimizers if isinstance(state, Mapping) for group in state.get("param_groups", ())
    ]
    problems += [f"learning rate {rate}" for rate in rates if isinstance(rate, float) and rate - rate != 0]
    step = data.get("global_step") if isinstance(data.get("global_step"), int) else None
    more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
    verdict = f"BAD: {', '.join(problems[:3])}{more}" if problems else "good"
    return Scan(not problems, step, verdict + ("" if step is None else f" (global step {step})"))


def _allowed(data: Mapping[str, Any], path: str) -> dict[str, str] | None:
    """What the guard found to be non-finite on purpose. None if the run had no guard."""
    for state in data.get("callbacks", {}).values() if isinstance(data.get("callbacks"), Mapping) else ():
        if isinstance(state, Mapping) and "incidents" in state and "memory" in state:
            check_version(state, path)
            return dict(state["memory"].get("allowed", {}))
    return None


def _is_meant(name: str, tensor: Tensor, allowed: dict[str, str] | None) -> bool:
    if allowed is not None:
        kind = allowed.get(compat.plain_name(name))
        return kind == "any" or (kind == "inf" and not tensors.has_nan(tensor))
    # A file does not tell buffers from weights. A mask is -inf, and a best value so far is one infinity.
    learnt = name.rpartition(".")[2].startswith(("weight", "bias", "running_")) and "mask" not in name
    return not learnt and not tensors.has_nan(tensor) and (tensor.numel() == 1 or not tensor.isposinf().any())
