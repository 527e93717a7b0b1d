"""Many tensors to a few numbers, on the device and in one kernel for each dtype."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, gt, mul

import torch
from torch import Tensor, nn

from lightning_nanguard.utils import tensors, torch_compat, wrappers

_CPU = torch.device("cpu")
_form = attrgetter("dtype", "layout", "is_nested", "device")


def total_norm(values: Sequence[Tensor], device: torch.device = _CPU) -> Tensor:
    """The 2-norm of all elements, as a float32 scalar on `device`.

    It is non-finite if any element is. It can also overflow on finite ones, so confirm before acting on it.
    """
    with torch.no_grad():
        parts = [torch.linalg.vector_norm(norms) for _, norms in _grouped_norms(values)]
    parts = [part.to(device, torch.float32, non_blocking=part.is_cpu) for part in parts]
    if len(parts) == 1:
        return parts[0]
    return torch.linalg.vector_norm(torch.stack(parts)) if parts else zero(device)


def partial_norms(values: list[Tensor], device: torch.device) -> Sequence[Tensor]:
    """Float32 scalars on `device` whose 2-norm is `total_norm`, for a caller that has more of them to add up."""
    are_plain = set(map(type, values)) <= {Tensor, nn.Parameter}
    if are_plain and set(map(_form, values)) == {(torch.float32, torch.strided, False, device)}:
        with torch.set_grad_enabled(False):
            if _have_memory(values):
                return torch_compat.foreach_norm(values, None)
    return [total_norm(values, device)] if values else []


def gradient_norm(parameters: Iterable[Tensor], device: torch.device) -> Tensor | None:
    """None if no parameter has a gradient."""
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    return total_norm(gradients, device) if gradients else None


@torch.no_grad()
def each_norm(values: Sequence[Tensor], device: torch.device = _CPU) -> Tensor:
    """The 2-norm of each tensor, as one float32 vector on `device`."""
    result = torch.zeros(len(values), dtype=torch.float32, device=device)
    for indices, norms in _grouped_norms(values):
        result[torch.tensor(indices).to(device, non_blocking=True)] = norms.to(result)
    return result


def non_finite(named: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors that hold a NaN or an infinity. It waits for the device."""
    if not named or math.isfinite(total_norm(list(named.values())).item()):
        return []
    return [name for name, tensor in named.items() if not tensors.is_finite(tensor)]


def zero(device: torch.device) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device=device)


def _grouped_norms(values: Sequence[Tensor]) -> Iterator[tuple[list[int], Tensor]]:
    """Positions in `values`, with the norms of the tensors there. Tensors without float elements are left out."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(values):
        elements = tensor if tensors.is_ordinary(tensor) else tensors.floats(tensor)
        if elements is None:
            continue
        if elements is not tensor and _is_widened(tensor):  # only one such copy may live at a time
            yield [index], torch.linalg.vector_norm(elements, dtype=tensors.wide(elements.dtype)).view(1)
        else:
            groups[elements.device, elements.dtype][index] = elements
    for (_, dtype), group in groups.items():
        norms = torch_compat.foreach_norm(list(group.values()), tensors.wide(dtype))
        yield list(group), torch.stack(list(norms))


def _have_memory(values: list[Tensor]) -> bool:
    """`tensors.has_memory` of many float32 tensors, without a Python call for each."""
    offsets = map(mul, map(Tensor.storage_offset, values), repeat(torch.float32.itemsize))
    return all(map(gt, map(Tensor.data_ptr, values), offsets))


def _is_widened(tensor: Tensor) -> bool:
    return tensor.dtype.itemsize == 1 or wrappers.has_parts(torch_compat.local(tensor))
