"""Private and undocumented names of torch."""

from __future__ import annotations

import ctypes
import functools
import random
import sys
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from lightning_nanguard.compat.fallback import private

try:
    from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
except ImportError:  # entering a replay then fails, and the incident gets a partial report
    DispatchMode = object  # type: ignore[misc,assignment]

__all__ = ["DispatchMode"]

_version = attrgetter("_version")
_MT19937_BYTES = 625 * 4


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def is_norm_with_statistics(module: nn.Module) -> bool:
    return bool(getattr(module, "track_running_stats", False)) and hasattr(module, "running_var")


@private("fused checks", lambda tensors, dtype: [torch.linalg.vector_norm(t, dtype=dtype) for t in tensors])
def norms(tensors: list[Tensor], dtype: torch.dtype | None) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors, 2, dtype=dtype)


@private("fused copies", lambda targets, sources: [target.copy_(source) for target, source in zip(targets, sources)])
def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources, non_blocking=bool(sources) and sources[0].is_cuda)


@private("fused copies", lambda tensors: [tensor.clone() for tensor in tensors])
def clones(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Copies of real tensors of one device and dtype, in one kernel."""
    return torch._foreach_mul(tensors, 1)


@private("noticing in-place edits", lambda tensors: [])
def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Counters that an in-place op raises. Edits through `.data` or NumPy leave them alone."""
    try:
        return list(map(_version, tensors))
    except RuntimeError:  # a tensor made in inference mode has none
        return [-1 if tensor.is_inference() else _version(tensor) for tensor in tensors]


@private("reading the loss scale without a sync", lambda scaler: torch.tensor(scaler.get_scale()))
def loss_scale(scaler: GradScaler) -> Tensor | None:
    """None until the scaler has scaled a loss."""
    return scaler._scale


@private("undoing a batch's change to the loss scale", lambda scaler: [])
def scaler_tensors(scaler: GradScaler) -> list[Tensor]:
    return [tensor for tensor in (scaler._scale, scaler._growth_tracker) if tensor is not None]


@private("sharing the scaler's host read")
def found_inf(scaler: GradScaler, optimizer: Any) -> list[Tensor] | None:
    """The scaler's verdict on this optimizer's gradients, or None if it has not unscaled them."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return list(state["found_inf_per_device"].values()) if state and state["stage"].name != "READY" else None


@private("undoing a batch's change to the loss scale")
def reset_scaler(scaler: GradScaler, values: list[Tensor]) -> None:
    """Forget a step that may be unfinished, and take these values of `scaler_tensors`, or the initial ones."""
    scaler._per_optimizer_states.clear()
    initial: list[Any] = [scaler._init_scale, scaler._init_growth_tracker]
    for tensor, value in zip(scaler_tensors(scaler), values or initial):
        tensor.copy_(torch.as_tensor(value))


@private("sharing the scaler's host read")
def step_decider(scaler: GradScaler) -> str | None:
    """The name of the method in which a scaler reads its verdict and steps, unless a subclass has its own."""
    return "_maybe_opt_step" if type(scaler)._maybe_opt_step is GradScaler._maybe_opt_step else None


def unscales_in_step(optimizer: Any) -> bool:
    """Whether a scaler has handed this fused optimizer its verdict for the running step."""
    return getattr(optimizer, "found_inf", None) is not None


@private("recovering an exception under DDP")
def collectives_issued() -> int | None:
    return torch.distributed.group.WORLD._get_sequence_number_for_group()  # type: ignore[union-attr]


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a sharded tensor."""
    return tensor if type(tensor) in (Tensor, nn.Parameter) else getattr(tensor, "_local_tensor", tensor)


def is_compiled(module: nn.Module) -> bool:
    """Whether calling this module, or one of its methods, enters compiled code."""
    if getattr(module, "_compiled_call_impl", None) is not None or "_orig_mod" in child_table(module):
        return True
    members = [*vars(module).values(), *vars(type(module)).values()]
    return any(callable(item) and "_torchdynamo_orig_callable" in getattr(item, "__dict__", ()) for item in members)


def plain_name(name: str) -> str:
    """A qualified name without what torch.compile, FSDP and checkpoint wrappers put into it."""
    wrappers = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".") if part not in wrappers) if "_" in name else name


@private("finding the forward line of a backward op")
def running_node() -> Any:
    return torch._C._current_autograd_node()


@private("finding the forward line of a backward op", lambda node=None: -1)
def sequence_number(node: Any = None) -> int:
    """The number of an autograd node; without one, that of the newest node made on this thread."""
    return torch.autograd._get_sequence_nr() - 1 if node is None else node._sequence_nr()


def op_arguments(op: Any) -> list[tuple[str, bool]]:
    """The name of each argument of an ATen op, and whether the op writes to it."""
    arguments = [(item.name, bool(item.alias_info and item.alias_info.is_write)) for item in op._schema.arguments]
    hidden = "batch_norm" in op.__name__ and "backward" not in op.__name__  # their schemas declare no write
    return [(name, writes or (hidden and name.startswith("running_"))) for name, writes in arguments]


def python_random_reader() -> Callable[[], Any]:
    """`random.getstate`. In CPython the generator's state lies in its object, after the header."""
    generator, header = random.getstate.__self__, object.__basicsize__  # type: ignore[attr-defined]
    if sys.implementation.name != "cpython" or random.Random.__basicsize__ < header + _MT19937_BYTES:
        return random.getstate
    return _when_changed(random.getstate, id(generator) + header, lambda _: generator.gauss_next is None)


def numpy_random_reader() -> Callable[[], Any]:
    """`np.random.get_state`."""
    current = np.random.get_bit_generator  # type: ignore[attr-defined]
    generator, read = current(), functools.partial(np.random.get_state, legacy=False)
    if type(generator) is not np.random.MT19937:
        return read
    # A spare normal number is used up without a change to that memory.
    return _when_changed(
        read, generator.ctypes.state_address, lambda last: current() is generator and not (last and last["has_gauss"])
    )


def _when_changed(read: Callable[[], Any], address: int, applies: Callable[[Any], bool]) -> Callable[[], Any]:
    """A Mersenne Twister's state takes 10 to 40 us to build, and most steps leave it alone. Its memory tells."""
    memory = (ctypes.c_char * _MT19937_BYTES).from_address(address)
    seen: list[Any] = [None, None]

    def state() -> Any:
        now = memory.raw if applies(seen[1]) else None
        if now is None or now != seen[0]:
            seen[:] = now, read()
        return seen[1]

    return state


@private("measuring layers beside vmap", lambda: False)
def inside_transform() -> bool:
    """Whether vmap or another transform of torch.func is running, out of which no tensor may escape."""
    return torch._C._are_functorch_transforms_active()
