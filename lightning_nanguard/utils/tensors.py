"""Checks and copies that work on every kind of tensor: sparse, complex, float8, quantized, sharded or empty."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard.utils import torch_compat, wrappers

HALF = (torch.float16, torch.bfloat16)

_PLAIN = (Tensor, nn.Parameter)
_NATIVE = (*HALF, torch.float32, torch.float64)


def floats(tensor: Tensor) -> Tensor | None:
    """The elements that could be non-finite, as a dense real tensor; None if there are none."""
    tensor = torch_compat.local(tensor)
    if wrappers.has_parts(tensor):
        return _floats_of_parts(tensor)
    if nn.parameter.is_lazy(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    if tensor.is_meta or has_lost_memory(tensor):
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
    tensor = plain(tensor)
    return tensor if tensor.dtype in _NATIVE else tensor.float()


def plain(tensor: Tensor) -> Tensor:
    """The same memory without the methods of a subclass, which may count on attributes that results lack."""
    return tensor.as_subclass(Tensor) if _is_labelled(tensor) else tensor


def labelled_like(values: Tensor, model: Tensor) -> Tensor:
    """New values outside any graph, with the class, the attributes and the `requires_grad` of `model`."""
    if _is_labelled(model) and is_dense(values):
        values = values.as_subclass(type(model))
        vars(values).update(vars(model) | vars(values))
    return Tensor.requires_grad_(values) if model.requires_grad else values


def _is_labelled(tensor: Tensor) -> bool:
    """Whether it is of a subclass that only adds methods and attributes, such as column names or a box format."""
    return type(tensor) not in _PLAIN and is_dense(tensor)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether `floats` would give the tensor as it is. This is the quick test."""
    plain = type(tensor) in _PLAIN and tensor.dtype in _NATIVE and tensor.layout is torch.strided
    try:
        return plain and not tensor.is_nested and has_memory(tensor)
    except RuntimeError:  # it has expired
        return False


def has_memory(tensor: Tensor) -> bool:
    """Of a plain tensor. An empty one has the address 0, and a view of a storage that was freed only its offset."""
    return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize


def has_expired(tensor: Tensor) -> bool:
    """Whether this was an output of a CUDA graph, whose next run has taken its memory. Any use of it raises."""
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    try:
        tensor.data_ptr()
    except RuntimeError:
        return True
    return False


def has_lost_memory(tensor: Tensor) -> bool:
    """Whether it has expired, or its storage was emptied, as offloading does. To read it then crashes the process."""
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    return has_expired(tensor) or (tensor.numel() > 0 and not has_memory(tensor))


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is an ordinary one with memory behind it, which FSDP's freed views are not."""
    if type(tensor) not in _PLAIN and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or nn.parameter.is_lazy(tensor):
        return False
    try:
        storage = tensor.untyped_storage()
        storage.data_ptr()
    except RuntimeError:  # it has expired
        return False
    return not tensor.numel() or storage.nbytes() > 0


def address(tensor: Tensor) -> int:
    """Identifies the memory behind a tensor and its views, or behind a wrapper's floats. 0 if there is none."""
    if tensor.is_sparse:
        return id(tensor)
    if is_dense(tensor):
        return tensor.untyped_storage().data_ptr()
    if wrappers.has_parts(tensor):
        return next((address(part) for part in wrappers.parts(tensor) if part.is_floating_point()), 0)
    return 0


def size_in_bytes(tensor: Tensor) -> int:
    return tensor.nbytes if tensor.layout is torch.strided and not tensor.is_nested else 0


def is_finite(tensor: Tensor) -> bool:
    values = floats(tensor)
    if values is None or math.isfinite(values.sum(dtype=wide(values.dtype)).item()):  # host read
        return True
    return bool(torch.isfinite(values).all())  # the sum of finite values can overflow


def has_nan(tensor: Tensor) -> bool:
    values = floats(tensor)
    return values is not None and bool(values.isnan().any())


def same_values(first: Tensor, second: Tensor) -> bool:
    """`torch.equal`, but a NaN equals a NaN."""
    first = plain(first)
    second = plain(second)
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if first.dtype.itemsize == 1 and first.is_floating_point():
        return same_values(first.float(), second.float())
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def bad_rows(tensor: Tensor) -> list[int]:
    """The positions along the first dimension that hold a non-finite element."""
    bad = ~torch.isfinite(tensor)
    return bad.reshape(len(bad), -1).any(dim=1).nonzero().flatten().tolist()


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
    if values is None or not values.numel():
        return None
    return values.min().item(), values.max().item()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@torch.no_grad()
def write(target: Tensor, value: Tensor) -> None:
    """Put saved values back in place."""
    target = torch_compat.local(target)
    if target.layout == torch.strided:
        for dim, stride in enumerate(target.stride()):
            if stride == 0 and target.shape[dim] > 1:  # an expanded tensor refuses a copy
                target = target.narrow(dim, 0, 1)
                value = value.narrow(dim, 0, 1)
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(value)


def copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Detached copies, with one kernel per dtype on an accelerator."""
    result: list[Any] = [None] * len(tensors)
    groups: dict[Any, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.requires_grad:
            result[index] = tensor.detach().clone()
        elif tensor.is_cpu or not (tensor.dtype in _NATIVE or tensor.dtype == torch.int64):
            result[index] = tensor.clone()
        else:
            groups[tensor.device, tensor.dtype].append(index)
    for indices in groups.values():
        for index, copy in zip(indices, torch_compat.foreach_clone([tensors[index] for index in indices])):
            result[index] = copy
    return result


def _floats_of_parts(wrapper: Tensor) -> Tensor | None:
    found = [values for values in map(floats, wrappers.parts(wrapper)) if values is not None]
    if len(found) < 2:
        return found[0] if found else None
    return torch.cat([values.flatten().to(wrapper.device, torch.float32) for values in found])


def wide(dtype: torch.dtype) -> torch.dtype | None:
    """The dtype to reduce in, if not the tensor's own."""
    return torch.float32 if dtype in HALF else None
