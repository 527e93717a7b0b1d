"""Reductions and copies that work on every kind of tensor: sparse, complex, integer, float8, sharded or empty."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard.compat import pytorch as compat

HALF = (torch.float16, torch.bfloat16)

_PLAIN = (Tensor, nn.Parameter)
_NATIVE = (*HALF, torch.float32, torch.float64)
_SMALL = 2048  # entries. On the CPU it is faster to join such tensors than to reduce each.
_JOINED = 256  # tensors joined at once, which bounds the temporary


def floats(tensor: Tensor) -> Tensor | None:
    """The entries that could be non-finite, as a dense real tensor; None if there are none."""
    if nn.parameter.is_lazy(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    tensor = compat.local(tensor)
    if tensor.is_meta:
        return None
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    elif tensor.is_nested or tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        tensor = tensor.values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.numel() or not is_dense(tensor):
        return None
    return tensor if tensor.dtype in _NATIVE else tensor.float()


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is an ordinary one with memory behind it, which FSDP's freed views are not."""
    if type(tensor) not in _PLAIN and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or nn.parameter.is_lazy(tensor):
        return False
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0


def is_finite(tensor: Tensor) -> bool:
    values = floats(tensor)
    if values is None or math.isfinite(values.sum(dtype=_wide(values.dtype)).item()):  # host read
        return True
    return bool(torch.isfinite(values).all())  # the sum of finite values can overflow


def has_nan(tensor: Tensor) -> bool:
    values = floats(tensor)
    return values is not None and bool(values.isnan().any())


def non_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of those that hold a NaN or an infinity."""
    if math.isfinite(Reducer(tensors.values()).probe().item()):  # host read
        return []
    return [name for name, tensor in tensors.items() if not is_finite(tensor)]


def census(tensor: Tensor) -> str:
    """Such as "3 NaN and 1 inf of 64"."""
    values = floats(tensor)
    if values is None:
        return "no values"
    counts = {"NaN": int(values.isnan().sum()), "inf": int(values.isinf().sum())}
    bad = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    return f"{bad or 'none non-finite'} of {values.numel()}"


def finite_range(tensor: Tensor) -> tuple[float, float] | None:
    values = floats(tensor)
    if values is not None and not is_finite(values):
        values = values[values.isfinite()]
    return (values.min().item(), values.max().item()) if values is not None and values.numel() else None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@torch.no_grad()
def write(target: Tensor, value: Tensor) -> None:
    """Put saved values back in place."""
    target = compat.local(target)
    if target.layout == torch.strided:
        for dim, stride in enumerate(target.stride()):
            if stride == 0 and target.shape[dim] > 1:  # an expanded tensor refuses a copy
                target, value = target.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(value)


def copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Detached copies, with one kernel per dtype on an accelerator."""
    result: list[Any] = [None] * len(tensors)
    groups: dict[Any, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.is_cpu or tensor.requires_grad or not (tensor.dtype in _NATIVE or tensor.dtype == torch.int64):
            result[index] = tensor.detach().clone() if tensor.requires_grad else tensor.clone()
        else:
            groups[tensor.device, tensor.dtype].append(index)
    for indices in groups.values():
        for index, copy in zip(indices, compat.clones([tensors[index] for index in indices])):
            result[index] = copy
    return result


def each_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The 2-norm of each tensor, as one float32 vector on `device`."""
    result = torch.zeros(len(tensors), device=device)
    groups: dict[Any, list[tuple[int, Tensor]]] = defaultdict(list)
    for index, values in enumerate(map(floats, tensors)):
        if values is not None:
            groups[values.device, values.dtype].append((index, values))
    for (_, dtype), group in groups.items():
        norms = torch.stack(list(compat.norms([values for _, values in group], _wide(dtype))))
        result[torch.tensor([index for index, _ in group]).to(device, non_blocking=True)] = norms.to(result)
    return result


class Reducer:
    """Reduces a fixed set of tensors, or their gradients, to one number on the device. The grouping is made once."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device | None = None) -> None:
        self.tensors = list(tensors)
        self._device = device or torch.device("cpu")
        self._group()

    def probe(self) -> Tensor:
        """A number that is non-finite if any entry is. It can also overflow, so confirm before acting on it."""
        parts = self.probes()
        return torch.stack(parts).sum() if parts else torch.zeros((), device=self._device)

    def probes(self) -> list[Tensor]:
        """As `probe`, but in parts, which saves a reduction where the caller stacks them anyway."""
        return self._parts(gradients=False)

    def gradient_norms(self) -> list[Tensor]:
        """Parts whose 2-norm is that of all the gradients."""
        return self._parts(gradients=True)

    def _group(self) -> None:
        joined: dict[Any, list[Tensor]] = defaultdict(list)
        fused: dict[Any, list[Tensor]] = defaultdict(list)
        self._odd: list[Tensor] = []
        for tensor in self.tensors:
            if not (tensor.is_floating_point() or tensor.is_complex()):
                continue
            if tensor.dtype not in _NATIVE or not is_dense(tensor) or not tensor.numel():
                self._odd.append(tensor)
            elif tensor.is_cpu and tensor.ndim and tensor.numel() <= _SMALL:
                joined[tensor.dtype, tensor.shape[1:]].append(tensor)
            else:
                fused[tensor.device, tensor.dtype].append(tensor)
        self._joined = []
        for (dtype, _), group in joined.items():
            if len(group) < 8:
                fused[torch.device("cpu"), dtype] += group
            else:
                self._joined += [group[start : start + _JOINED] for start in range(0, len(group), _JOINED)]
        self._fused = list(fused.values())

    def _parts(self, gradients: bool) -> list[Tensor]:
        enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        try:
            return self._reduce(gradients)
        except (RuntimeError, IndexError):  # a gradient is sparse, or a tensor changed its shape or dtype
            self._group()
            if gradients:
                sparse = {id(t) for t in self.tensors if t.grad is not None and not is_dense(t.grad)}
                self._odd += [t for group in self._joined + self._fused for t in group if id(t) in sparse]
                self._joined = [[t for t in group if id(t) not in sparse] for group in self._joined]
                self._fused = [[t for t in group if id(t) not in sparse] for group in self._fused]
            return self._reduce(gradients)
        finally:
            torch.set_grad_enabled(enabled)

    def _reduce(self, gradients: bool) -> list[Tensor]:
        def pick(group: list[Tensor]) -> list[Tensor]:
            return [grad for tensor in group if (grad := tensor.grad) is not None] if gradients else group

        parts: list[Tensor] = []
        for group in self._joined:
            if chosen := pick(group):
                parts += self._norms([torch.cat(chosen)], gradients)
        for group in self._fused:
            if chosen := pick(group):
                parts += self._norms(chosen, gradients)
        odd: dict[Any, list[Tensor]] = defaultdict(list)
        for values in map(floats, pick(self._odd)):
            if values is not None:
                odd[values.device, values.dtype].append(values)
        for chosen in odd.values():
            parts += self._norms(chosen, gradients)
        return parts

    def _norms(self, group: list[Tensor], exact: bool) -> Sequence[Tensor]:
        first = group[0]
        wide = _wide(first.dtype)
        if first.is_cpu and not exact:
            parts: Sequence[Tensor] = [tensor.sum(dtype=wide) for tensor in group]  # twice as fast as the norm
        else:
            parts = compat.norms(group, wide)
        if len(parts) > 16 or first.dtype == torch.float64 or first.device != self._device:
            return [torch.linalg.vector_norm(torch.stack(list(parts))).to(self._device, torch.float32)]
        return parts


def _wide(dtype: torch.dtype) -> torch.dtype | None:
    return torch.float32 if dtype in HALF else None
