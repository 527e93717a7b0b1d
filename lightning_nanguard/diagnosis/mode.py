"""The dispatch mode under every replay. It keeps the replay from touching the run, and can change its precision."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard import tensors
from lightning_nanguard.compat import pytorch as compat


class Abort(BaseException):
    """Ends a replay. It is no Exception, so that the user's own handlers let it pass."""


@dataclass(slots=True)
class Call:
    """One ATen op about to run."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    written: list[Tensor]

    @property
    def name(self) -> str:
        return _name(self.op)

    def run(self, replace: Callable[[Tensor], Tensor] | None = None) -> Any:
        if replace is None:
            return self.op(*self.args, **self.kwargs)
        return self.op(*mapped(self.args, replace), **{key: mapped(v, replace) for key, v in self.kwargs.items()})


Observer = Callable[[Call], Any]


def address(tensor: Tensor) -> int:
    """Identifies the memory behind a tensor and all its views. 0 if there is none."""
    if tensor.is_sparse:
        return id(tensor)
    return tensor.untyped_storage().data_ptr() if tensors.is_dense(tensor) else 0


def tensors_of(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_of(item)


def mapped(value: Any, function: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(mapped(item, function) for item in value) if type(value) in (list, tuple) else value
    return function(value) if isinstance(value, Tensor) else value


class ReplayMode(compat.DispatchMode):
    """Memory that existed before the replay is saved before its first write, and `restore` puts it back."""

    supports_higher_order_operators = True

    def __init__(self, deadline: float, dtypes: dict[torch.dtype, torch.dtype], observer: Observer | None) -> None:
        super().__init__()
        self._deadline, self._dtypes, self._observer = deadline, dtypes, observer
        self._fresh: set[int] = set()
        self._saved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._draws: list[tuple[torch.Generator, Tensor]] = []  # a generator's state before each use
        self.paused = False  # the replay's own checks are not part of the step

    def restore(self) -> None:
        for generator, state in reversed(self._draws):
            generator.set_state(state)
        for storage, copy in self._saved.values():
            if storage.nbytes() == copy.nbytes():
                storage.copy_(copy)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or getattr(op, "namespace", None) == "profiler" or not hasattr(op, "is_view"):
            return op(*args, **kwargs)
        if "c10d" in op.namespace:
            raise Abort("the step talks to other ranks")
        if time.monotonic() > self._deadline:
            raise Abort("the time allowed by diagnosis_seconds ran out")
        written = [
            tensor
            for position, name in _written(op)
            for tensor in tensors_of(args[position] if position < len(args) else kwargs.get(name))
        ]
        if self._dtypes and not op.is_view:
            args = tuple(self._recast(value, bool(written)) for value in args)
            kwargs = {key: self._recast(value, bool(written)) for key, value in kwargs.items()}
        for tensor in written:
            key = address(tensor)
            if key and key not in self._fresh and key not in self._saved and not tensor.is_sparse:
                self._saved[key] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):
                self._draws.append((value, value.get_state()))
        inputs = list(tensors_of([*args, *kwargs.values()]))
        call = Call(op, args, kwargs, inputs, written)
        result = self._observer(call) if self._observer else call.run()
        if not written and not op.is_view:
            self._fresh |= set(map(address, tensors_of(result))) - set(map(address, inputs))
        return result

    def _recast(self, value: Any, in_place: bool) -> Any:
        if isinstance(value, torch.dtype):
            return self._dtypes.get(value, value)
        return (
            value if in_place else mapped(value, lambda tensor: tensor.to(self._dtypes.get(tensor.dtype, tensor.dtype)))
        )


@functools.cache
def _written(op: Any) -> list[tuple[int, str]]:
    return [(position, name) for position, (name, writes) in enumerate(compat.op_arguments(op)) if writes]


@functools.cache
def _name(op: Any) -> str:
    """`aten._foreach_sqrt_.default` is "sqrt"."""
    name = op.__name__.split(".")[0].strip("_").removeprefix("foreach_").removeprefix("native_")
    return {"to_copy": "cast", "true_divide": "div", "lift_fresh": "tensor"}.get(name, name.removesuffix("_forward"))
