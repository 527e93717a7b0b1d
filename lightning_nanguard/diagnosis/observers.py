"""Ways to run each op of a replay that raises: to watch what leads up to that, or to keep all values finite."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.diagnosis.tracing.call import Call
from lightning_nanguard.utils import tensors, torch_compat

_NEARBY = 16  # ops between a look at some values and the exception that follows from it


class LastOps:
    """Runs each op of a replay, and remembers what the last few before an exception did.

    Attributes:
        refusing_op: One that raised on its operands, and takes others of the same shapes and dtypes.
    """

    def __init__(self) -> None:
        self.saw_non_finite = False
        self.refusing_op: str | None = None
        self._count = 0
        self._last_read = -_NEARBY
        self._decomposition: tuple[int, str] | None = None

    @property
    def looked_at_values(self) -> bool:
        """Rather than at shapes or dtypes."""
        return self.refusing_op is not None or self._count - self._last_read < _NEARBY

    @property
    def failed_decomposition(self) -> str | None:
        if self._decomposition is None or self._count - self._decomposition[0] >= _NEARBY:
            return None
        return self._decomposition[1].removeprefix("linalg_").removesuffix("_ex")

    def __call__(self, call: Call) -> Any:
        self._count += 1
        self.saw_non_finite = self.saw_non_finite or not all(map(tensors.is_finite, call.inputs))
        try:
            result = call.run()
        except Exception:
            self.refusing_op = call.name if _takes_plain_values(call) else None
            raise
        if torch.Tag.data_dependent_output in call.op.tags:
            self._last_read = self._count
        if any(info.any() for info in torch_compat.named_results(call.op, result, "info")):
            self._decomposition = self._count, call.name
        return result


def _takes_plain_values(call: Call) -> bool:
    try:
        call.run(lambda tensor: torch.full_like(tensor, 0.5 if tensor.is_floating_point() else 0))
    except Exception:
        return False
    return True


def finite_ops(value: float, keeps_infinities: bool = False) -> Callable[[Call], Any]:
    """An observer under which no op leaves a non-finite value, or none leaves a NaN."""
    mended = partial(made_finite, value, keeps_infinities=keeps_infinities)

    def run(call: Call) -> Any:
        result = call.run()
        if call.op.is_view:
            return result
        for tensor in call.written:
            if not tensors.is_finite(tensor):
                tensor.copy_(mended(tensor))
        return result if call.written else torch_compat.map_tensor_leaves(result, mended)

    return run


def made_finite(value: float, tensor: Tensor, keeps_infinities: bool = False) -> Tensor:
    if not tensors.is_dense(tensor) or tensors.is_finite(tensor):
        return tensor
    infinity = math.inf if keeps_infinities else value
    return tensor.detach().nan_to_num(value, infinity, -infinity)
