"""The dispatch mode under every replay. It keeps the replay from touching the run, and can change its precision."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.diagnosis.context import Deadline
from lightning_nanguard.diagnosis.replay.constructors import subclasses_constructible
from lightning_nanguard.diagnosis.tracing.call import Call
from lightning_nanguard.utils import device_asserts, tensors, torch_compat, wrappers
from lightning_nanguard.utils.copy_on_write import CopyOnWrite, is_tensor_op, written_tensors


class Abort(BaseException):
    """Ends a replay. It is no Exception, so that the user's own handlers let it pass."""


def abort_after(deadline: Deadline) -> None:
    if deadline.has_passed:
        raise Abort("the time allowed by diagnosis_seconds ran out")


class ReplayMode(CopyOnWrite):
    """`restore` takes back each write to older memory, and each draw from a generator that an op was given.

    Args:
        dtypes: Operands of these dtypes are cast to the others.
        observer: Runs each op in place of the mode.
    """

    def __init__(
        self, deadline: Deadline, dtypes: Mapping[torch.dtype, torch.dtype], observer: Callable[[Call], Any] | None
    ) -> None:
        super().__init__()
        self._deadline = deadline
        self._dtypes = dtypes
        self._observer = observer or Call.run
        self._draws: list[tuple[torch.Generator, Tensor]] = []  # a generator's state before each use
        self._packed: set[int] = set()  # the addresses of codes that are stored as floats
        self._paused = False
        self._while_active = ExitStack()

    def __enter__(self) -> Any:
        self._while_active.enter_context(subclasses_constructible())
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        with self._while_active:
            super().__exit__(*exception)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the replay's own checks, which are no part of the step."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def restore(self) -> None:
        for generator, state in reversed(self._draws):
            generator.set_state(state)
        super().restore()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or not is_tensor_op(op):
            return op(*args, **kwargs)
        if "c10d" in op.namespace:
            raise Abort("the step talks to other ranks")
        abort_after(self._deadline)
        device_asserts.check_operands(op, args, kwargs)
        written = written_tensors(op, args, kwargs)
        if self._dtypes:
            self._packed.update(tensors.address(each) for each in args if _is_packed(each))
        if self._dtypes and not op.is_view:
            args = tuple(self._recast(value, bool(written)) for value in args)
            kwargs = {key: self._recast(value, bool(written)) for key, value in kwargs.items()}
        self._save(written)
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):
                self._draws.append((value, value.get_state()))
        inputs = torch_compat.tensor_leaves([*args, *kwargs.values()])
        result = self._observer(Call(op, args, kwargs, inputs, written))
        if not written and not op.is_view:
            self._note_fresh(result, inputs)
        return result

    def _recast(self, value: Any, in_place: bool) -> Any:
        if isinstance(value, torch.dtype):
            return self._dtypes.get(value, value)
        if in_place:
            return value
        return torch_compat.map_tensor_leaves(value, self._cast)

    def _cast(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in self._dtypes or (self._packed and tensors.address(tensor) in self._packed):
            return tensor
        return tensor.to(self._dtypes[tensor.dtype])


def _is_packed(value: Any) -> bool:
    return isinstance(value, Tensor) and wrappers.is_packed(value)
