"""What a snapshot holds, and how it is put back in place."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard import tensors
from lightning_nanguard.carry import Carry, Kept, held_tensors
from lightning_nanguard.compat import lightning, pytorch
from lightning_nanguard.layout import Layout, is_users, state_of

_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_CYCLED = ("momentum", "betas")
_LOOSE_ALLOWANCE = 2**20  # entries, beyond twice the model's size


class _Stored(NamedTuple):
    """Stands for a tensor in an optimizer's state."""

    name: str
    device: torch.device
    like_parameter: bool  # it is sharded as its parameter is


@dataclass
class Contents:
    """The structure of a snapshot. The tensors are in a store, under names that start with their kind."""

    optimizers: list[tuple[Optimizer, list[dict[str, Any]], dict[Any, Any]]] = field(default_factory=list)
    scalers: list[tuple[Any, list[str]]] = field(default_factory=list)

    def restore_optimizers(self, layout: Layout, values: Mapping[str, Tensor], all_settings: bool) -> None:
        """Schedulers are not rewound, so the settings that one drives stay as they are, unless `all_settings`."""
        present = layout.stateful(held=True)
        for optimizer, groups, state in self.optimizers:
            if optimizer not in present:
                continue
            driven = () if all_settings or not layout.is_scheduled(optimizer) else _driven(layout)
            for group, saved in zip(optimizer.param_groups, groups if layout.outer(optimizer) else ()):
                for key in saved.keys() - driven:
                    group[key] = _thaw(saved[key], group.get(key), None, values)
            live = state_of(optimizer)
            for parameter in live.keys() - state.keys():
                del live[parameter]
            for parameter, saved in state.items():
                live[parameter] = _thaw(saved, live.get(parameter), parameter, values)
        known = [optimizer for optimizer, _, _ in self.optimizers]
        for optimizer in present:
            if optimizer not in known:  # built after the snapshot: back to its beginning
                state_of(optimizer).clear()
        for scaler, names in self.scalers:
            pytorch.reset_scaler(scaler, [values[name] for name in names])

    def optimizer_state(self, optimizer: Optimizer, values: Mapping[str, Tensor]) -> dict[Any, Any] | None:
        """A copy of one optimizer's saved state, in host memory."""
        state = next((state for known, _, state in self.optimizers if known is optimizer), None)
        return state and {key: _on_host(saved, values) for key, saved in state.items()}


def model_tensors(layout: Layout, carry: Carry) -> dict[str, Tensor]:
    """Everything but optimizers and scalers. "loose" tensors are put back only if they have turned non-finite."""
    named = {f"weight/{name}": weight for name, weight in layout.weights.items() if not nn.parameter.is_lazy(weight)}
    named |= {f"buffer/{name}": buffer for name, buffer in layout.buffers().items() if not nn.parameter.is_lazy(buffer)}
    own = set(map(id, named.values()))
    loose = {f"loose/{name}": tensor for name, tensor in carry.tensors().items()}
    for index, callback in enumerate(layout.trainer.callbacks):  # type: ignore[attr-defined]
        owner = f"{type(callback).__name__}{index}"
        named |= {f"average/{owner}.{name}": tensor for name, tensor in _averages(callback) if id(tensor) not in own}
        if is_users(type(callback)):
            for key, value in vars(callback).items():
                loose.update(held_tensors(f"loose/{owner}.{key}", value))
    room = 2 * sum(weight.numel() for weight in named.values()) + _LOOSE_ALLOWANCE if loose else 0
    for name, tensor in sorted(loose.items(), key=lambda item: item[1].numel()):
        if tensor.is_floating_point() and (room := room - tensor.numel()) >= 0:
            named[name] = tensor
    return named


def collect(layout: Layout, carry: Carry, kept: Kept | None) -> tuple[Contents, dict[str, Tensor]]:
    """The state from before the running step, whose forward pass `kept` takes back. Nothing is copied yet."""
    values = model_tensors(layout, carry)
    if kept is not None:
        values |= {name: kept.values[id(tensor)][1] for name, tensor in values.items() if id(tensor) in kept.values}
        earlier = {f"buffer/{name}": kept.buffer(name) for name in kept.layout.buffer_slots}
        values |= {name: tensor for name, tensor in earlier.items() if tensor is not None and name in values}
    contents = Contents()
    unsynced = layout.unsynced()
    for index, optimizer in enumerate(layout.stateful(held=True)):
        groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
        # Only what is named "state" is the same on all ranks.
        alike = layout.index_of(optimizer) is not None and state_of(optimizer) is optimizer.state
        state = {}
        for position, (key, entry) in enumerate(state_of(optimizer).items()):
            kind = "state" if alike and id(key) in layout.names and id(key) not in unsynced else "own"
            state[key] = _freeze(entry, f"{kind}/{index}/{layout.names.get(id(key), position)}", values)
        contents.optimizers.append((optimizer, _freeze(groups, f"group/{index}", values), state))
    for index, scaler in enumerate(layout.scalers):
        state_tensors = {f"scaler/{index}/{i}": tensor for i, tensor in enumerate(pytorch.scaler_tensors(scaler))}
        values |= state_tensors
        contents.scalers.append((scaler, list(state_tensors)))
    return contents, {name: pytorch.local(tensor) for name, tensor in values.items()}


def restore_model(layout: Layout, carry: Carry, values: Mapping[str, Tensor]) -> None:
    for name, tensor in model_tensors(layout, carry).items():
        if name not in values or (name.startswith("loose/") and tensors.is_finite(tensor)):
            continue
        saved = values[name]
        if saved.shape == pytorch.local(tensor).shape:
            tensors.write(tensor, saved)
        elif name.startswith("buffer/"):
            module, key = layout.buffer_slots[name.partition("/")[2]]
            pytorch.buffer_table(module)[key] = saved.to(tensor.device, copy=True)


def _averages(callback: Any) -> Iterator[tuple[str, Tensor]]:
    """The weights of Lightning's averaging callbacks, and of any model that another callback holds."""
    if found := lightning.averages(callback):
        yield from found.items()
        return
    for key, value in vars(callback).items():
        if isinstance(value, nn.Module):
            yield from [*value.named_parameters(key), *value.named_buffers(key)]


def _driven(layout: Layout) -> tuple[str, ...]:
    return _SCHEDULED + (_CYCLED if any(getattr(item, "cycle_momentum", False) for item in layout.schedulers) else ())


def _freeze(value: Any, name: str, values: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        values[name] = value
        return _Stored(name, value.device, pytorch.local(value) is not value)
    if type(value) is dict:
        return {key: _freeze(item, f"{name}/{key}", values) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_freeze(item, f"{name}/{index}", values) for index, item in enumerate(value))
    return value if callable(value) else copy.copy(value)


def _on_host(saved: Any, values: Mapping[str, Tensor]) -> Any:
    if isinstance(saved, _Stored):
        return values[saved.name].to("cpu", copy=True)
    if type(saved) is dict:
        return {key: _on_host(item, values) for key, item in saved.items()}
    return type(saved)(_on_host(item, values) for item in saved) if type(saved) in (list, tuple) else saved


def _thaw(saved: Any, live: Any, parameter: Any, values: Mapping[str, Tensor]) -> Any:
    """The saved value, written into the live tensors where they still fit. It never aliases the snapshot."""
    if isinstance(saved, _Stored):
        value = values[saved.name]
        part = pytorch.local(live) if isinstance(live, Tensor) else None
        if part is None or (part.shape, part.dtype, part.layout) != (value.shape, value.dtype, torch.strided):
            if not saved.like_parameter:
                return value.to(saved.device, copy=True)
            live = torch.zeros_like(parameter, dtype=value.dtype)
        tensors.write(live, value)
        return live
    if type(saved) is dict:
        old = live if isinstance(live, dict) else {}
        return {key: _thaw(item, old.get(key), parameter, values) for key, item in saved.items()}
    if type(saved) in (list, tuple):
        return type(saved)(_thaw(item, None, parameter, values) for item in saved)
    return saved if callable(saved) else copy.copy(saved)
