"""The check of a healthy step: every verdict stays on the device until one host read fetches them all."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanguard import tensors
from lightning_nanguard.checks.state import Baseline
from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.failures import Failures
from lightning_nanguard.layout import Layout, parameters_of
from lightning_nanguard.ranks import Ranks
from lightning_nanguard.reductions import Fixed, Reducer
from lightning_nanguard.steps import Flags, Reading, Step

_second = itemgetter(1)
_LARGE = 2**24  # frozen entries. More are checked only in a thorough read, or once a step has failed.


def bad_rates(rates: list[Any]) -> list[int]:
    """The parameter groups whose learning rate is not a finite real number."""
    return [i for i, rate in enumerate(rates) if isinstance(rate, complex) or not math.isfinite(rate or 0)]


class Gate:
    def __init__(self, ranks: Ranks, failures: Failures) -> None:
        self.ranks, self.baseline, self._failures = ranks, Baseline(), failures
        self.at_start: Sequence[Tensor] | None = None  # the verdict on the weights when this step began, if taken
        self.losses: list[tuple[int, Tensor]] = []
        self.flags = Flags()  # raised on one rank, read on all
        self.thorough = False  # the next read also covers optimizer state
        self.updates: list[tuple[Optimizer, Step, Sequence[Tensor]]] = []  # the verdicts on the weights after each
        self._hooked = False  # the user has hooks that may edit the weights between two steps
        self._unchecked: tuple[Optimizer, Step] | None = None
        self._requests: list[tuple[Tensor, Callable[[list[float]], None]]] = []

    def plan(self, layout: Layout) -> None:
        """Group the tensors. The weights of an optimizer are checked after its update, all others on every read."""
        self.check_update()
        self.layout = layout
        self.baseline.learn(layout)
        allowed, device = self.baseline.allowed, self.ranks.device
        checked = {id(weight): weight for name, weight in layout.weights.items() if name not in allowed}
        parameters = {id(o): parameters_of(o) for o in layout.optimizers}
        self._gradients = {key: Fixed(group, device) for key, group in parameters.items() if not self.ranks.loss_only}
        self._weights = {
            key: Fixed([p for p in group if id(p) in checked], device) for key, group in parameters.items()
        }
        idle = [weight for key, weight in checked.items() if key not in layout.optimized]
        frozen = [weight for weight in idle if not weight.requires_grad and tensors.is_dense(weight)]
        frozen = frozen if sum(map(Tensor.numel, frozen)) > _LARGE else []
        rare = set(map(id, frozen))
        self._any_idle = len(idle) > len(frozen)
        self._idle, self._frozen = Fixed([w for w in idle if id(w) not in rare], device), Fixed(frozen, device)
        self._buffers, self._optimizer_state = Reducer(device), Reducer(device)
        self._allowed, self._between_steps = len(allowed), True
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

    def step_began(self) -> None:
        """Where a step can move weights unseen, this tells its own damage from what it was handed."""
        groups = [self._idle, *self._weights.values()]
        self.at_start = [part for weights in groups for part in weights.probes()]

    def updating(self, optimizer: Optimizer, step: Step) -> None:
        self._unchecked = optimizer, step

    def check_update(self) -> None:
        """The verdict on the weights just updated waits on the device for the next read."""
        if self._unchecked:
            (optimizer, step), self._unchecked = self._unchecked, None
            if weights := self._weights.get(id(optimizer)):
                self.updates.append((optimizer, step, weights.probes()))

    def forget(self) -> None:
        """Drop the verdicts on a state that was just replaced."""
        self.losses, self.updates, self._unchecked = [], [], None
        self.flags.raised, self.at_start = False, None

    def read(self, optimizer: Optimizer | None, scaler: GradScaler | None = None, asked: Any = None) -> Reading:
        """Check the step that `optimizer` is about to take or, without one, everything.

        `scaler` has scaled the loss. `asked` is the object under which it knows the optimizer, if it decides the step.
        """
        if self._unchecked:  # an earlier update of this batch
            self.check_update()
        thorough, self.thorough = self.thorough or optimizer is None, False
        losses, self.losses = self.losses, []
        flags, self.flags = self.flags, Flags()
        parameters = self._gradients.get(id(optimizer))
        gradients = parameters.gradient_norms() if parameters else ()
        state = [] if self.ranks.loss_only else self._state(thorough)
        self._between_steps = optimizer is None  # the hooks of an epoch's end, or of validation, are still to come
        rates, odd_rate = [], False
        for group in optimizer.param_groups if optimizer else ():
            rate = None if isinstance(rate := group.get("lr"), Tensor) else rate  # looking at one would be a host read
            odd_rate |= rate is not None and (isinstance(rate, complex) or not 0 <= rate < math.inf)
            rates.append(rate)
        flags.bad_rate = odd_rate and bool(bad_rates(rates))

        scale = compat.loss_scale(scaler) if scaler else None
        found = compat.found_inf(scaler, optimizer if asked is None else asked) if scaler else None
        local = [] if scale is None else [value.to(self.ranks.device).view(()) for value in (scale, *(found or ()))]
        shared: list[Sequence[Tensor]] = [list(map(_second, losses)), gradients, state]
        loss, squares, state_sum, anywhere, rest = self._fetch(shared, flags, local)

        grad_norm = math.sqrt(squares) if gradients or (parameters and self.ranks.sharded) else None
        reading = Reading(
            optimizer, losses, loss if losses else None, grad_norm, state_sum == 0, rates, odd_rate, flags
        )
        if rest:
            reading.scaler, reading.scale, reading.protected = scaler, rest[0], asked is not None
            reading.scaled = found is None
            if reading.scaled and grad_norm is not None:
                reading.grad_norm = grad_norm / rest[0] if rest[0] else math.nan
            # Without a verdict yet, as for a fused optimizer, the scaler is about to see what we saw.
            reading.overflow = reading.protected and (anywhere if found else not math.isfinite(squares))
            reading.overflow_here = any(rest[1:])
        if optimizer is not None and squares > 65504 and (squares > 1e37 or _is_half(optimizer)):
            self.thorough = True  # a second moment can overflow and leave the weights finite
        return reading

    def _state(self, thorough: bool) -> list[Tensor]:
        if len(self.baseline.allowed) != self._allowed:
            self.plan(self.layout)
        parts = list(self._idle.probes()) if self._any_idle else []
        for _, _, verdict in self.updates:
            parts += verdict
        if self.layout.buffer_slots:
            buffers = [buffer for name, buffer in self.layout.buffers().items() if name not in self.baseline.allowed]
            parts += self._buffers.probes(buffers)
        if thorough or self._hooked or self._between_steps:
            parts += [part for weights in self._weights.values() for part in weights.probes()]
        if thorough:
            parts += self._frozen.probes()
            parts += self._optimizer_state.probes(self.layout.optimizer_tensors())
            named = self.layout.state()
            masks = [
                tensors.floats(named[n]) for n, kind in self.baseline.allowed.items() if kind == "inf" and n in named
            ]
            parts += [
                mask.amax().clamp(-1, 1).to(self.ranks.device, torch.float32) for mask in masks if mask is not None
            ]
        return parts

    def _fetch(
        self, shared: list[Sequence[Tensor]], flags: Flags, local: list[Tensor]
    ) -> tuple[float, float, float, bool, list[float]]:
        """The loss, the squared gradient norm, 0 if the state is finite, whether any rank overflowed, and `local`.

        `local` is empty, or the loss scale and then the scaler's verdicts.
        """
        if self.ranks.size == 1:
            head = [*shared[0], *shared[1], *shared[2]]
            values = self._read(head + local)
            first, second = len(shared[0]), len(shared[0]) + len(shared[1])
            squares = math.hypot(*values[first:second]) ** 2
            rest = values[len(head) :]
            return sum(values[:first]), squares, sum(values[second : len(head)]) * 0, any(rest[1:]), rest

        zero = torch.zeros((), device=self.ranks.device)
        losses, gradients, state, found = (torch.stack(list(parts) or [zero]) for parts in (*shared, local[1:]))
        one = zero + 1
        raised = [one if flag else zero for flag in vars(flags).values()]
        packed = torch.stack([losses.sum(), gradients.square().sum(), (state * 0).sum(), found.sum(), *raised])
        self.ranks.add_up(packed)  # the step's one collective
        values = self._read([*packed, *local])
        vars(flags).update(zip(vars(flags), map(bool, values[4 : len(packed)])))
        squares = values[1] / (1 if self.ranks.sharded else self.ranks.size)
        return values[0] / self.ranks.size, squares, values[2], bool(values[3]), values[len(packed) :]

    def _read(self, scalars: list[Tensor]) -> list[float]:
        if not self._requests:
            return torch.stack(scalars).tolist() if scalars else []  # the step's one host read
        requests, self._requests = self._requests, []
        vectors = ([torch.stack(scalars)] if scalars else []) + [values for values, _ in requests]
        values = torch.cat(vectors).tolist()  # or this
        start = len(scalars)
        for vector, receive in requests:
            with self._failures.contained("a monitor"):
                receive(values[start : start + len(vector)])
            start += len(vector)
        return values[: len(scalars)]


def _is_half(optimizer: Optimizer) -> bool:
    return any(group["params"] and group["params"][0].dtype == torch.float16 for group in optimizer.param_groups)
