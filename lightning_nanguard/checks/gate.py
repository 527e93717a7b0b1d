"""The check of a healthy step: every verdict stays on the device until one host read fetches them all."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanguard import tensors
from lightning_nanguard.checks.state import Baseline
from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.layout import Layout, parameters_of
from lightning_nanguard.ranks import Ranks
from lightning_nanguard.steps import Reading, Step
from lightning_nanguard.tensors import Reducer

_FLAGS = ("raised", "bad_rate", "new_stage", "save_due", "news")


def bad_rates(optimizer: Optimizer) -> list[int]:
    """The parameter groups whose learning rate is not a finite real number."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    return [i for i, lr in enumerate(rates) if isinstance(lr, complex) or (isinstance(lr, float) and lr - lr != 0)]


class Gate:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.baseline = ranks, Baseline()
        self.losses: list[tuple[int, Tensor]] = []
        self.flags = dict.fromkeys(_FLAGS, False)  # raised on one rank, read on all
        self.thorough = False  # the next read also covers optimizer state
        self.updates: list[tuple[Optimizer, Step, list[Tensor]]] = []  # the verdicts on the weights after each
        self._unchecked: tuple[Optimizer, Step] | None = None
        self._requests: list[tuple[Tensor, Callable[[list[float]], None]]] = []

    def plan(self, layout: Layout) -> None:
        """Group the tensors. The weights of an optimizer are checked after its update, all others on every read."""
        self.layout = layout
        self.baseline.learn(layout)
        allowed, device = self.baseline.allowed, self.ranks.device
        checked = {id(weight): weight for name, weight in layout.weights.items() if name not in allowed}
        self._gradients = {id(o): Reducer(parameters_of(o), device) for o in layout.optimizers}
        self._weights = {
            id(o): Reducer([p for p in parameters_of(o) if id(p) in checked], device) for o in layout.optimizers
        }
        self._idle = Reducer([weight for key, weight in checked.items() if key not in layout.optimized], device)
        self._buffers, self._buffer_ids = Reducer([], device), [0]
        self._optimized = list(layout.optimized.values())
        self._versions: list[int] | None = None
        self._allowed = len(allowed)
        self._hooked = bool(layout.user_hooks(["on_train_batch_end", "on_train_batch_start"]))

    def add_loss(self, step: int, loss: Tensor) -> None:
        loss = loss.detach()
        if loss.ndim or loss.dtype != torch.float32 or loss.device != self.ranks.device or type(loss) is not Tensor:
            values = tensors.floats(loss)
            if values is None:
                return
            wide = values.sum(dtype=torch.float64 if values.dtype == torch.float64 else torch.float32)
            loss = torch.where(wide.isfinite(), wide.clamp(-3e38, 3e38), wide).to(self.ranks.device, torch.float32)
        self.losses.append((step, loss))

    def request(self, values: Tensor, receive: Callable[[list[float]], None]) -> None:
        """Have `values` fetched with the next read, so that a monitor needs none of its own."""
        self._requests.append((values.detach().to(self.ranks.device, torch.float32).flatten(), receive))

    def updating(self, optimizer: Optimizer, step: Step) -> None:
        self._unchecked = optimizer, step

    def check_update(self) -> None:
        """Check the weights that were just updated. The verdict rides on the next read."""
        if self._unchecked:
            optimizer, step = self._unchecked
            self._unchecked = None
            if reducer := self._weights.get(id(optimizer)):
                self.updates.append((optimizer, step, reducer.probes()))
            self._versions = compat.versions(self._optimized)

    def forget(self) -> None:
        """Drop the verdicts on a state that was just replaced."""
        self.losses, self.updates, self._unchecked, self._versions = [], [], None, None
        self.flags["raised"] = False

    def read(self, optimizer: Optimizer | None, scaler: GradScaler | None = None, asked: Any = None) -> Reading:
        """Check the step that `optimizer` is about to take or, without one, everything.

        `scaler` has scaled the loss. `asked` is the object under which it knows the optimizer, if it decides the step.
        """
        self.check_update()
        thorough, self.thorough = self.thorough or optimizer is None, False
        losses, self.losses = self.losses, []
        flags, self.flags = self.flags, dict.fromkeys(_FLAGS, False)
        reducer = None if self.ranks.loss_only else self._gradients.get(id(optimizer))
        gradients = reducer.gradient_norms() if reducer else []
        state = [] if self.ranks.loss_only else self._state(thorough)
        if optimizer is None:
            self._versions = None  # the hooks of an epoch's end, or of validation, are still to come
        flags["bad_rate"] = optimizer is not None and bool(bad_rates(optimizer))

        scale = compat.loss_scale(scaler) if scaler else None
        found = compat.found_inf(scaler, optimizer if asked is None else asked) if scaler else None
        local = [] if scale is None else [value.to(self.ranks.device).view(()) for value in (scale, *(found or ()))]
        shared = [[loss for _, loss in losses], gradients, state]
        loss, squares, state_sum, rest = self._fetch(shared, flags, local)

        grad_norm = math.sqrt(squares) if gradients or (reducer and self.ranks.sharded) else None
        reading = Reading(optimizer, losses, loss if losses else None, grad_norm, state_sum == 0, *flags.values())  # type: ignore[arg-type]
        if rest:
            reading.scaler, reading.scale, reading.protected = scaler, rest[0], asked is not None
            reading.scaled = found is None
            if reading.scaled and grad_norm is not None:
                reading.grad_norm = grad_norm / rest[0] if rest[0] else math.nan
            # Without a verdict yet, as for a fused optimizer, the scaler is about to see what we saw.
            reading.overflow = reading.protected and (any(rest[1:]) if found else not math.isfinite(squares))
        if optimizer is not None and squares > self._largest_square(optimizer):
            self.thorough = True  # a second moment can overflow and leave the weights finite
        return reading

    def _state(self, thorough: bool) -> list[Tensor]:
        if len(self.baseline.allowed) != self._allowed:
            self.plan(self.layout)
        parts = [part for _, _, verdict in self.updates for part in verdict]
        if self._idle.tensors:
            parts += self._idle.probes()
        if self.layout.buffer_slots:
            buffers = [buffer for name, buffer in self.layout.buffers().items() if name not in self.baseline.allowed]
            if (ids := list(map(id, buffers))) != self._buffer_ids:
                self._buffers, self._buffer_ids = Reducer(buffers, self.ranks.device), ids
            parts += self._buffers.probes()
        # The weights were checked after their update. They are again if code of the user's could have edited them since.
        if thorough or self._hooked or self._versions != compat.versions(self._optimized):
            parts += [part for reducer in self._weights.values() for part in reducer.probes()]
        if thorough:
            state = list(self.layout.optimizer_state().values())
            parts += Reducer(state, self.ranks.device).probes()
            named = self.layout.weights | self.layout.buffers()
            masks = [
                tensors.floats(named[n]) for n, kind in self.baseline.allowed.items() if kind == "inf" and n in named
            ]
            parts += [
                mask.amax().clamp(-1, 1).to(self.ranks.device, torch.float32) for mask in masks if mask is not None
            ]
        return parts

    def _fetch(
        self, shared: list[list[Tensor]], flags: dict[str, bool], local: list[Tensor]
    ) -> tuple[float, float, float, list[float]]:
        """The loss, the squared gradient norm, 0 if the state is finite, and this rank's own values."""
        if self.ranks.size == 1:
            head = [part for parts in shared for part in parts]
            values = self._read(head + local)
            first, second = len(shared[0]), len(shared[0]) + len(shared[1])
            squares = sum([value * value for value in values[first:second]])
            return sum(values[:first]), squares, sum(values[second : len(head)]) * 0, values[len(head) :]

        zero = torch.zeros((), device=self.ranks.device)
        losses, gradients, state = (torch.stack(parts or [zero]) for parts in shared)
        one = zero + 1
        raised = [one if flag else zero for flag in flags.values()]
        packed = torch.stack([losses.sum(), gradients.square().sum(), (state * 0).sum(), *raised])
        self.ranks.add_up(packed)  # the step's one collective
        values = self._read([*packed, *local])
        flags.update(zip(flags, map(bool, values[3 : len(packed)])))
        squares = values[1] / (1 if self.ranks.sharded else self.ranks.size)
        return values[0] / self.ranks.size, squares, values[2], values[len(packed) :]

    def _read(self, scalars: Sequence[Tensor]) -> list[float]:
        requests, self._requests = self._requests, []
        vectors = ([torch.stack(list(scalars))] if scalars else []) + [values for values, _ in requests]
        if not vectors:
            return []
        values = (torch.cat(vectors) if requests else vectors[0]).tolist()  # the step's one host read
        start = len(scalars)
        for vector, receive in requests:
            receive(values[start : start + len(vector)])
            start += len(vector)
        return values[: len(scalars)]

    def _largest_square(self, optimizer: Optimizer) -> float:
        first = optimizer.param_groups[0]["params"]
        return 65504.0 if first and first[0].dtype == torch.float16 else 1e37
