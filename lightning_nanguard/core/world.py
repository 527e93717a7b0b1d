"""The processes of a run. Every collective of the package goes through here."""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_nanguard.utils.errors import brief
from lightning_nanguard.utils.patches import do_nothing

_T = TypeVar("_T")


class RankFailed(RuntimeError):
    """Another rank has raised in work that all do together."""


class _Abandoned(BaseException):
    """Leaves the call of `together` at this depth. It is no Exception, so that handlers on the way let it pass."""

    def __init__(self, depth: int, reason: str) -> None:
        self.depth = depth
        self.reason = reason


class World:
    """This rank, and its way to the others. All ranks must call the same methods in the same order."""

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, ranks_on_host: int = 1) -> None:
        self.device = device
        self.rank = rank
        self.size = size
        self.ranks_on_host = ranks_on_host
        self.host = socket.gethostname()
        self._serve: Callable[[], None] = do_nothing
        self._depth = 0  # of the calls of `together` that are running

    def alone(self) -> World:
        """The same rank without its peers, for when they may be gone."""
        return World(self.device, self.rank, 1, self.ranks_on_host)

    @contextmanager
    def serving(self, serve: Callable[[], None]) -> Iterator[None]:
        """In this block, and at its end, `serve` comes before each collective. It returns when all ranks call it."""
        self._serve = serve
        try:
            yield
        finally:
            self._serve = do_nothing
        serve()

    def together(self, work: Callable[[], _T]) -> _T:
        """Run `work`, which may have collectives. If it raises on any rank, it does on all, and none is left waiting.

        That costs one more collective before each of its own, and one at its end.
        """
        if self.size == 1:
            return work()
        self._depth += 1
        failure = None
        try:
            try:
                result = work()
            except Exception as error:
                failure = error
            self._meet(failure)
            return result
        except _Abandoned as abandoned:
            if abandoned.depth < self._depth:
                raise
            if failure is None:
                raise RankFailed(abandoned.reason) from None
        finally:
            self._depth -= 1
        raise failure

    def merge_bytes(self, values: Tensor) -> None:
        """Each byte becomes the largest of any rank's. This alone is for `serve`, and passes a replay's stand-ins."""
        if self.size > 1:
            dist.distributed_c10d.all_reduce(values, dist.ReduceOp.MAX)

    def all_reduce_sum(self, values: Tensor) -> None:
        """A sum, because a MAX reduction can lose a NaN."""
        if self.size > 1:
            self._meet()
            dist.all_reduce(values)

    def all_gather_object(self, value: _T) -> list[_T]:
        values = [value] * self.size
        if self.size > 1:
            self._meet()
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.size > 1:
            self._meet()
            dist.broadcast(tensor, source)

    def on_any_rank(self, fact: bool) -> bool:
        return any(self.all_gather_object(fact))

    def on_all_ranks(self, fact: bool) -> bool:
        return all(self.all_gather_object(fact))

    def _meet(self, failure: Exception | None = None) -> None:
        """Before each collective. Inside `together`, a rank that has failed comes here too, and says so."""
        self._serve()
        if not self._depth:
            return
        own = None if failure is None else (self._depth, f"rank {self.rank} raised {brief(failure)}")
        failures = [own] * self.size
        dist.all_gather_object(failures, own)
        if outermost := min(filter(None, failures), default=None):
            raise _Abandoned(*outermost)
