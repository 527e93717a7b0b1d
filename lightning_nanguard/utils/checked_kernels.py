"""Turns the device-side assert that a NaN sets off in a training step into the exception that the CPU raises.

The guard reads its verdict after backward. By then a kernel such as `binary_cross_entropy` has met the bad weight or
batch, and has taken the device with it. So the dispatcher gets a look at the operands in front of each such kernel.
That costs a host read for each call of these ops, and nothing in a model that calls none.

The private names of torch that this needs are all in this file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.utils import device_asserts
from lightning_nanguard.utils.patches import SharedContext
from lightning_nanguard.utils.private_api import uses_private_api

_WITHOUT_ASSERTS = ("cpu", "mps", "xla", "meta")
_KEY = "BackendSelect"  # the last before a device's own kernel: below autograd, autocast, vmap and all tracing

# The ops that assert on floating values. Those that assert on an index are too common to wait for.
_OPS = (
    "bernoulli.out",
    "bernoulli_.Tensor",
    "binary_cross_entropy",
    "binary_cross_entropy.out",
    "multinomial",
    "multinomial.out",
    "poisson",
)


@uses_private_api("preventing device-side asserts")
def install(device: torch.device, undo: ExitStack) -> None:
    """Until `undo` closes, for the whole process."""
    if device.type not in _WITHOUT_ASSERTS:
        undo.enter_context(_registration)


@contextmanager
def _registered() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in _OPS:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, _kernel(op), _KEY, with_keyset=True)
        yield


_registration = SharedContext(_registered)


def _kernel(op: Any) -> Callable[..., Any]:
    later_keys = torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, _KEY))
    without_overrides = torch._C.DisableTorchFunction

    def kernel(keys: Any, first: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        with without_overrides():  # they have had this call already
            if first.device.type not in _WITHOUT_ASSERTS and not _is_being_recorded(first):
                device_asserts.check_operands(op, (first, *args), kwargs)
            return op.redispatch(keys & later_keys, first, *args, **kwargs)

    return torch.compiler.disable(kernel)


def _is_being_recorded(tensor: Tensor) -> bool:
    """A CUDA graph cannot hold a host read."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
