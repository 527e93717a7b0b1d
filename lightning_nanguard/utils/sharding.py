"""How FSDP and FSDP2 have cut up a model, and running it without them. It rests on their private names."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard.utils import torch_compat, wrappers
from lightning_nanguard.utils.patches import Patch
from lightning_nanguard.utils.private_api import uses_private_api

_ALL = slice(None)


@dataclass(frozen=True, eq=False)
class ShardedWeight:
    """A parameter as the user wrote it, and this rank's piece of it.

    Attributes:
        holder: The parameter that the optimizer has. Under FSDP it may hold pieces of several weights.
        owners: Each module that has the weight, with its name there.
        unit: The modules for whose calls FSDP gathers it.
        dtype: The one that forward and backward see.
        region: Where the piece lies in the whole weight: by dimension or, as a lone slice, in its flattened elements.
        source: Where it lies in the flattened elements of `holder`.
    """

    holder: Tensor
    owners: list[tuple[nn.Module, str]]
    unit: tuple[nn.Module, ...]
    shape: torch.Size
    dtype: torch.dtype
    region: tuple[slice, ...] | slice
    source: slice

    def paste(self, shard: Tensor, whole: Tensor) -> None:
        """`shard` is cut as this rank's part of `holder` is. It may be an older copy of that, or optimizer state."""
        target = whole.view(-1)[self.region] if isinstance(self.region, slice) else whole[self.region]
        if target.numel():
            target.copy_(torch_compat.local(shard).detach().reshape(-1)[self.source].view(target.shape))


@uses_private_api("replaying a sharded step")
def sharded_weights(wrapper: nn.Module) -> list[ShardedWeight] | None:
    """None if the model is also cut in another way, as by tensor parallelism, or its weights are quantized."""
    weights = [weight for module in _flat_wrappers(wrapper) for weight in _weights_of_flat_wrapper(module)]
    for group in (group for state in _states(wrapper) for group in _groups(state)):
        if any(parameter.is_dtensor for parameter in group.fsdp_params):
            return None
        weights += [_weight_of_group(group, parameter) for parameter in group.fsdp_params]
    holders = {id(weight.holder) for weight in weights}
    is_cut_otherwise = any(_mesh(each) is not None and id(each) not in holders for each in wrapper.parameters())
    is_quantized = any(wrappers.has_parts(torch_compat.local(weight.holder)) for weight in weights)
    return None if is_cut_otherwise or is_quantized else weights


@uses_private_api("the exact gradient norm of a sharded model", lambda wrapper, ranks: {})
def replicas(wrapper: nn.Module, ranks: int) -> dict[int, float]:
    """By the id of each parameter, the number of ranks that hold any one of its elements."""
    pieces: dict[int, int] = {}
    for module in _flat_wrappers(wrapper):
        count = module.world_size if module._handle.uses_sharded_strategy else 1
        pieces |= {id(weight.holder): count for weight in _weights_of_flat_wrapper(module)}
    for parameter in wrapper.parameters():
        if (mesh := _mesh(parameter)) is not None:
            placements = enumerate(parameter.placements)  # type: ignore[attr-defined]
            pieces[id(parameter)] = math.prod(mesh.size(dim) for dim, each in placements if not each.is_replicate())
    return {id(parameter): ranks / pieces.get(id(parameter), 1) for parameter in wrapper.parameters()}


@contextmanager
def bypassed(wrapper: nn.Module) -> Iterator[None]:
    """The model's calls gather and reduce nothing. Their inputs and outputs are still cast as FSDP casts them."""
    with ExitStack() as undo:
        for module in _flat_wrappers(wrapper, with_weights=False):
            policy = module.mixed_precision
            dtype = policy.param_dtype if policy.cast_forward_inputs and module._handle else None
            undo.enter_context(Patch(module, "forward", partial(_call_cast, module._fsdp_wrapped_module, dtype)))
        states = _states(wrapper)
        for holder in (*states, *{id(state._state_ctx): state._state_ctx for state in states}.values()):
            undo.callback(vars(holder).update, dict(vars(holder)))
        for state in states:
            state._modules_to_run_forward = set()
            if "_fsdp_param_groups" in vars(state):
                state._fsdp_param_groups = []
            else:
                state._fsdp_param_group = None
        yield


@uses_private_api("saving FSDP's state under manual optimization")
def mark_idle(wrapper: nn.Module, undo: ExitStack) -> None:
    """Between steps. FSDP never learns that a backward inside its root's forward has ended, and refuses to save."""
    for module in _flat_wrappers(wrapper, with_weights=False):
        undo.enter_context(Patch(module, "training_state", type(module.training_state).IDLE))
        if (handle := module._handle) is not None:
            undo.enter_context(Patch(handle, "_training_state", type(handle._training_state).IDLE))


def input_dtype(wrapper: Any) -> torch.dtype | None:
    """The dtype to which FSDP casts a step's arguments, if it does."""
    if not is_flat_wrapper(wrapper) or not wrapper.mixed_precision.cast_root_forward_inputs:
        return None
    return wrapper.mixed_precision.param_dtype


def cast_floats(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return value
    return torch_compat.map_tensor_leaves(value, lambda each: each.to(dtype) if each.is_floating_point() else each)


def _call_cast(function: Callable[..., Any], dtype: torch.dtype | None, /, *args: Any, **kwargs: Any) -> Any:
    return function(*cast_floats(args, dtype), **cast_floats(kwargs, dtype))


def _mesh(tensor: Tensor) -> Any:
    return getattr(tensor, "device_mesh", None)


def is_flat_view(tensor: Tensor) -> bool:
    """Of a weight, as FSDP leaves it in an attribute. Its memory is freed after each use."""
    return type(tensor) is Tensor and hasattr(tensor._base, "_is_flat_param")


def is_flat_wrapper(module: nn.Module) -> bool:
    return "_fsdp_wrapped_module" in getattr(module, torch_compat.CHILD_TABLE)


def _flat_wrappers(wrapper: nn.Module, with_weights: bool = True) -> list[Any]:
    """FSDP's."""
    found: list[Any] = list(filter(is_flat_wrapper, wrapper.modules()))
    return [module for module in found if module._handle is not None or not with_weights]


def _weights_of_flat_wrapper(module: Any) -> Iterator[ShardedWeight]:
    handle = module._handle
    flat = handle.flat_param
    for index, (info, shape, piece) in enumerate(zip(flat._param_infos, flat._shapes, flat._shard_param_infos)):
        owners = [(info.module, info.param_name)]
        owners += [
            (tied.module, tied.param_name)
            for tied in flat._shared_param_infos
            if tied.prim_module is info.module and tied.prim_param_name == info.param_name
        ]
        length = piece.numel_in_shard or 0
        start = piece.intra_param_start_idx or 0
        offset = piece.offset_in_shard or 0
        yield ShardedWeight(
            holder=flat._params[index] if handle._use_orig_params else flat,
            owners=owners,
            unit=(module._fsdp_wrapped_module,),
            shape=shape,
            dtype=handle._fwd_bwd_param_dtype,
            region=slice(start, start + length),
            source=_ALL if handle._use_orig_params else slice(offset, offset + length),
        )


def _states(wrapper: nn.Module) -> list[Any]:
    """FSDP2's. Several modules can share one."""
    modules: list[Any] = [module for module in wrapper.modules() if hasattr(type(module), "_get_fsdp_state")]
    return list({id(state): state for state in (module._get_fsdp_state() for module in modules)}.values())


def _groups(state: Any) -> list[Any]:
    if "_fsdp_param_groups" in vars(state):
        return state._fsdp_param_groups
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def _weight_of_group(group: Any, parameter: Any) -> ShardedWeight:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    holder = parameter.sharded_param
    info = parameter._module_info
    lengths, offsets = compute_local_shape_and_global_offset(holder.shape, holder.device_mesh, holder.placements)
    return ShardedWeight(
        holder=holder,
        owners=[(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names)],
        unit=tuple(group.modules),
        shape=holder.shape,
        dtype=(holder.is_floating_point() and group.mp_policy.param_dtype) or holder.dtype,
        region=tuple(slice(offset, offset + length) for offset, length in zip(offsets, lengths)),
        source=_ALL,
    )
