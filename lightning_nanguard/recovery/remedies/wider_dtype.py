"""Run the module that its dtype cannot hold in a wider one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lightning_nanguard.core import batches
from lightning_nanguard.core.enums import Cause, Phase
from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.recovery.remedies.base import Remedy, RemedyContext, Trial, widening, wrap_region
from lightning_nanguard.utils import tensors, torch_compat
from lightning_nanguard.utils.patches import MethodPatch
from lightning_nanguard.utils.paths import is_within


@dataclass
class WiderModule(Remedy):
    """Runs one module in `dtype` or, if `module` is "", the whole step. The weights keep their own dtype.

    Attributes:
        narrower: The dtypes that it replaces.
        causes: Those that it may cure.
    """

    module: str
    in_forward: bool

    dtype: ClassVar[torch.dtype]
    narrower: ClassVar[tuple[torch.dtype, ...]]
    causes: ClassVar[tuple[Cause, ...]]
    trial = Trial.STEP

    @classmethod
    def propose(cls, context: RemedyContext) -> Iterator[Remedy]:
        diagnosis = context.diagnosis
        if diagnosis.cause in cls.causes and diagnosis.phase.is_in_model:
            for module in widening(diagnosis.origin.module or "", context.model):
                yield cls(module, in_forward=diagnosis.phase is Phase.FORWARD)

    @property
    def change(self) -> str:
        inference = "inference in 16 bits" if self.dtype == torch.float32 else "inference"
        note = f"; {inference} will need that too" if self.in_forward else ""
        return f"runs {self.module or 'the whole step'} in {tensors.dtype_name(self.dtype)}{note}"

    def replaces(self, other: Remedy) -> bool:
        if not isinstance(other, WiderModule) or other.dtype.itemsize > self.dtype.itemsize:
            return False
        return not self.module or is_within(other.module, self.module)

    def attach(self, model: ModelIndex, undo: ExitStack) -> None:
        if self.module not in model.modules:
            return
        device = model.topology.device.type
        module = model.modules[self.module]

        def run(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return self._run(module, original, (args, kwargs), device)

        def backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with torch.autocast(device, enabled=False):  # `manual_backward` runs under it, and would cast back down
                return original(*args, **kwargs)

        undo.enter_context(MethodPatch(model.module, "backward", backward))
        wrap_region(self.module, model, run, undo)

    def _run(self, module: nn.Module, function: Callable[..., Any], inputs: Any, device: str) -> Any:
        """A module's result is cast back, but under autocast no further than to float32."""
        default = torch.get_default_dtype()
        seen = [torch.float32] if torch.is_autocast_enabled(device) else []

        def widen(tensor: Tensor) -> Tensor:
            if tensor.dtype not in self.narrower:
                return tensor
            seen.append(tensor.dtype)
            return tensor.to(self.dtype)

        with ExitStack() as stack:
            for table, key, tensor in _tensors_held(module):
                if tensor.dtype in self.narrower:
                    table[key] = widen(tensor)
                    stack.callback(_put_back, table, key, tensor, table[key])
            stack.enter_context(torch.autocast(device, enabled=False))
            if default in self.narrower:
                stack.callback(torch.set_default_dtype, default)
                torch.set_default_dtype(self.dtype)
            args, kwargs = batches.map_tensors(inputs, widen, objects=False)
            result = function(*args, **kwargs)
        if not seen or not self.module:
            return result
        return batches.map_tensors(result, lambda t: t.to(seen[0]) if t.dtype == self.dtype else t, objects=False)


@dataclass
class Float32Module(WiderModule):
    """For a value that 16 bits cannot hold."""

    name = "float32-module"
    fix = "wrap it in torch.autocast(enabled=False) and call .float() on its inputs, or train in bf16 if it overflowed"
    dtype = torch.float32
    narrower = tensors.HALF
    causes = (Cause.PRECISION_OVERFLOW, Cause.PRECISION_UNDERFLOW)


@dataclass
class Float64Module(WiderModule):
    """For a value that passes float32's range, or that its rounding takes to 0 or out of an op's domain."""

    name = "float64-module"
    fix = "rewrite that code in a form that float32 can hold, or call .double() on its inputs"
    dtype = torch.float64
    narrower = (*tensors.HALF, torch.float32)
    causes = (Cause.OVERFLOW, Cause.DOMAIN_ERROR, Cause.DIVISION_BY_ZERO, Cause.SINGULAR_GRADIENT)


def _tensors_held(module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
    """The parameters, buffers and plain tensor attributes in and below a module, each with its table and key."""
    tables = [
        table
        for inner in module.modules()
        for table in (torch_compat.parameter_table(inner), torch_compat.buffer_table(inner), vars(inner))
    ]
    return [(table, key, value) for table in tables for key, value in table.items() if isinstance(value, Tensor)]


def _put_back(table: dict[str, Any], key: str, tensor: Tensor, wide: Tensor) -> None:
    now = table.get(key)
    if now is wide:
        if not isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
            tensors.write(tensor, wide)  # running statistics
        table[key] = tensor
    elif isinstance(now, Tensor) and now.dtype == wide.dtype:  # the code has assigned a new one
        table[key] = now.to(tensor.dtype)
