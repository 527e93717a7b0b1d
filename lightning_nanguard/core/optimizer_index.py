"""The optimizers of a run, and how they relate to each other."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.core.topology import Topology


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
    """ZeroRedundancyOptimizer keeps this rank's state in an inner optimizer."""
    inner = getattr(optimizer, "optim", None)
    return inner.state if isinstance(inner, Optimizer) else optimizer.state


class OptimizerIndex:
    """The optimizers by their kind of tie to the training loop.

    Attributes:
        main: Those that the loop knows.
        inner: Those that a main one wraps, as Lookahead and SAM do.
        held: Those that a module or a callback keeps, and that the loop does not know.
        optimized: The parameters of the main ones, by id.
    """

    def __init__(self, topology: Topology, found: Iterable[Optimizer], found_schedulers: Iterable[Any]) -> None:
        self._unwrap = topology.unwrap
        self.main = list(topology.optimizers)
        self._positions = {id(optimizer): position for position, optimizer in enumerate(self.main)}
        self._outer = {id(optimizer): optimizer for optimizer in self.main}
        self.inner: list[Optimizer] = []
        for outer in self.main:
            for inner in _wrapped_by(outer):
                if self._outer.setdefault(id(inner), outer) is outer and inner is not outer:
                    self.inner.append(inner)
        held = (each for optimizer in map(self._unwrap, found) for each in (optimizer, *_wrapped_by(optimizer)))
        self.held = list({id(each): each for each in held if id(each) not in self._outer}.values())
        self.optimized = {id(p): p for optimizer in self.main for p in parameters_of(optimizer)}
        self._schedulers = [*topology.schedulers, *found_schedulers]

    @property
    def all(self) -> list[Optimizer]:
        return [*self.main, *self.inner, *self.held]

    def position(self, optimizer: Optimizer | None) -> int | None:
        """The place of a main optimizer in the loop's list."""
        return self._positions.get(id(optimizer))

    def outer(self, optimizer: Any) -> Optimizer | None:
        """The main optimizer that is this one, or wraps it."""
        return self._outer.get(id(optimizer)) or self._outer.get(id(self._unwrap(optimizer)))

    def is_scheduled(self, optimizer: Optimizer) -> bool:
        driven = (item for scheduler in self._schedulers for item in vars(scheduler).values())
        roots = (self._root(item) for item in driven if isinstance(item, Optimizer))
        return any(root is self._root(optimizer) for root in roots)

    def _root(self, optimizer: Optimizer) -> Optimizer:
        return self.outer(optimizer) or self._unwrap(optimizer)


def _wrapped_by(optimizer: Optimizer, depth: int = 3) -> Iterator[Optimizer]:
    for value in vars(optimizer).values() if depth else ():
        for item in value[:8] if type(value) in (list, tuple) else [value]:
            if isinstance(item, Optimizer) and item is not optimizer and hasattr(item, "param_groups"):
                yield item
                yield from _wrapped_by(item, depth - 1)
