"""The check of a healthy step: all results stay on the device until one host read fetches them."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from operator import attrgetter, mul, or_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard.core.health import NO_FLAGS, Health, LocalHealth, LossScale, SyncedFlags, Update
from lightning_nanguard.core.loop import Capabilities
from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.core.optimizer_index import parameters_of
from lightning_nanguard.core.steps import HookCall, StepPosition
from lightning_nanguard.core.world import World
from lightning_nanguard.detection.probes import HookProbe, Probe, UpdateProbe, WriteLog
from lightning_nanguard.detection.scanner import StateScanner
from lightning_nanguard.utils import norms, sharding, tensors, torch_compat
from lightning_nanguard.utils.joining import Joiner

_LARGE = 2**24  # frozen elements. More are checked only in a full check, or once a step has failed.
_FLAGS = list(SyncedFlags)
_grad = attrgetter("grad")

Receiver = Callable[[list[float]], None]


class _Totals(NamedTuple):
    """What a check adds up, first on each rank and then over the ranks."""

    loss: float
    squared_norm: float
    state: float  # finite if the state is
    found_inf: float


@dataclass(slots=True)
class _Terms:
    """The scalars behind each of the totals, on the device."""

    losses: list[Tensor]
    gradient_norms: Sequence[Tensor]
    state: list[Tensor]
    found_inf: list[Tensor]

    def totals(self, zero: Tensor) -> Tensor:
        groups = self.losses, self.gradient_norms, self.state, self.found_inf
        losses, gradient_norms, state, found_inf = (torch.stack([zero, *terms]) for terms in groups)
        return torch.stack([losses.sum(), gradient_norms.square().sum(), state.sum() * 0, found_inf.sum()])


class HealthChecker:
    """Collects losses, probes and flags on the device, and packs them into one tensor for each check.

    The weights of an optimizer are probed after its update, and all others at each check.
    """

    def __init__(self, scanner: StateScanner, world: World, capabilities: Capabilities) -> None:
        self._scanner = scanner
        self._world = world
        self._capabilities = capabilities
        self._zero = norms.zero(world.device)
        self._flag_vectors: dict[SyncedFlags, Tensor] = {}
        self._plan: _Plan | None = None
        self._losses: list[tuple[int, Tensor]] = []
        self._flags = NO_FLAGS
        self._writes = WriteLog()
        self._requests: list[tuple[Tensor, Receiver]] = []

    @property
    def has_losses(self) -> bool:
        """Whether any loss waits to be checked."""
        return bool(self._losses)

    def add_loss(self, step: int, loss: Tensor) -> None:
        scalar = _as_scalar(loss.detach(), self._world.device)
        if scalar is not None:
            self._losses.append((step, scalar))

    def raise_flag(self, flag: SyncedFlags) -> None:
        self._flags |= flag

    def fetch(self, values: Tensor, receive: Receiver) -> None:
        """Have `values` read with the next check, so that a monitor needs no read of its own."""
        self._requests.append((values.detach().to(self._world.device, torch.float32).flatten(), receive))

    def probe_step_start(self) -> None:
        self._writes.at_step_start = self._current_plan().weights.run()

    def forget_step_start(self) -> None:
        self._writes.at_step_start = None

    def probe_update(self, optimizer: Optimizer, position: StepPosition) -> None:
        if probe := self._current_plan().by_optimizer.get(id(optimizer)):
            self._writes.updates.append(UpdateProbe(optimizer, position, probe.run()))

    def probe_hook(self, call: HookCall | None) -> None:
        plan = self._current_plan()
        self._writes.add_hook(HookProbe(call, plan.weights.run() + plan.buffers().run()))

    def discard_losses(self) -> None:
        self._losses = []

    def discard_results(self) -> None:
        """They are of a state that has just been replaced."""
        self._losses = []
        self._writes = WriteLog()
        self._flags &= ~SyncedFlags.STEP_RAISED

    def accumulated_is_finite(self) -> bool:
        """Of this rank's losses and gradients so far. It waits for the device."""
        gradients = norms.gradient_norm(self._scanner.tracker.model.weights.values(), self._world.device)
        parts = [*(loss for _, loss in self._losses), self._zero if gradients is None else gradients]
        return bool(torch.stack(parts).isfinite().all())

    def check(self, update: Update | None, full: bool, after_validation: bool) -> tuple[Health, WriteLog]:
        """Check the gradients of `update`, and the state, with one collective and one host read.

        A `full` check also covers optimizer state, averages and large frozen weights. The log says who wrote what.
        """
        rates, rates_on_device = _rates(update, self._world.device)
        local = LocalHealth(tuple(self._losses), rates)
        scale, found_inf = self._scaler_tensors(update)
        losses = [loss for _, loss in local.losses]
        terms = _Terms(
            losses, self._gradient_norms(update), self._state_probes(full, after_validation), found_inf or []
        )
        flags = _with_facts(self._flags, bool(losses), bool(terms.gradient_norms), bool(local.invalid_rates))
        of_scaler = [] if scale is None else [scale, *terms.found_inf]
        if rates_on_device:
            terms.state += rates_on_device.values()  # so that one which is not finite makes the check suspect
            totals, flags, own = self._read(terms, flags, [*rates_on_device.values(), *of_scaler])
            fetched = dict(zip(rates_on_device, own))
            local = replace(local, rates=tuple(fetched.get(group, rate) for group, rate in enumerate(rates)))
            scaler_values = own[len(fetched) :]
        else:
            totals, flags, scaler_values = self._read(terms, flags, of_scaler)

        replicas = 1 if self._capabilities.is_sharded else self._world.size
        grad_norm = math.sqrt(totals.squared_norm / replicas)
        loss_scale = None
        if update and scaler_values:
            value, *found_here = scaler_values
            skips = update.scaler_key is not None
            # A scaler that has not looked yet, as with a fused optimizer, is about to see what we saw.
            overflowed = not math.isfinite(grad_norm) if found_inf is None else totals.found_inf > 0
            loss_scale = LossScale(value, found_inf is None, skips, skips and overflowed, any(found_here))
            if found_inf is None:
                grad_norm = grad_norm / value if value else math.nan
        health = Health(
            update=update,
            loss=totals.loss / self._world.size if SyncedFlags.HAS_LOSS in flags else None,
            grad_norm=grad_norm if SyncedFlags.HAS_GRADIENTS in flags else None,
            state_is_finite=math.isfinite(totals.state),
            flags=flags,
            scale=loss_scale,
            local=local,
        )
        writes = self._writes
        self._losses = []
        self._flags = NO_FLAGS
        self._writes = WriteLog(at_step_start=writes.at_step_start)
        return health, writes

    def _read(self, terms: _Terms, flags: SyncedFlags, own: list[Tensor]) -> tuple[_Totals, SyncedFlags, list[float]]:
        """The totals and the flags of all ranks, and this rank's `own` scalars. One rank alone adds up on the host."""
        if self._world.size == 1:
            groups = [terms.losses, terms.gradient_norms, terms.state, terms.found_inf, own]
            losses, gradient_norms, state, found_inf, values = self._to_host(groups)
            squared_norm = sum(map(mul, gradient_norms, gradient_norms))
            return _Totals(sum(losses), squared_norm, sum(state), sum(found_inf)), flags, values
        shared = torch.cat([terms.totals(self._zero), self._flag_vector(flags)])
        self._world.all_reduce_sum(shared)
        totals, raised, values = self._to_host([shared[: -len(_FLAGS)].unbind(), shared[-len(_FLAGS) :].unbind(), own])
        return _Totals(*totals), SyncedFlags(sum(flag.value for flag, count in zip(_FLAGS, raised) if count)), values

    def _to_host(self, groups: list[Sequence[Tensor]]) -> list[list[float]]:
        """The step's one host read, which also serves the monitors."""
        requests = self._requests
        self._requests = []
        packed = torch.stack([*chain.from_iterable(groups), self._zero])
        if requests:
            packed = torch.cat([packed, *(values for values, _ in requests)])
        values = iter(packed.tolist())
        result = [list(islice(values, len(group))) for group in groups]
        next(values)
        for requested, receive in requests:
            receive(list(islice(values, len(requested))))
        return result

    def _gradient_norms(self, update: Update | None) -> Sequence[Tensor]:
        if update is None or not self._capabilities.sees_gradients:
            return []
        if self._capabilities.is_sharded:
            return self._norms_of_shards(parameters_of(update.optimizer))
        gradients = [gradient for gradient in map(_grad, parameters_of(update.optimizer)) if gradient is not None]
        joiner = self._current_plan().gradient_joiners[id(update.optimizer)]
        return norms.partial_norms(joiner.joined(gradients), self._world.device)

    def _norms_of_shards(self, parameters: list[Tensor]) -> list[Tensor]:
        """Scaled so that the sum of squares over all ranks counts each element once, however many hold it."""
        plan = self._current_plan()
        if partition := plan.model.topology.partition:
            pieces = list(partition.gradients().values())
            return [norms.total_norm(pieces, self._world.device) / partition.loss_scale] if pieces else []
        if plan.replicas is None:
            plan.replicas = sharding.replicas(plan.model.topology.wrapper, self._world.size)
        by_replicas = defaultdict(list)
        for parameter in parameters:
            if parameter.grad is not None:
                by_replicas[plan.replicas.get(id(parameter), 1)].append(parameter.grad)
        device = self._world.device
        return [norms.total_norm(gradients, device) / math.sqrt(count) for count, gradients in by_replicas.items()]

    def _scaler_tensors(self, update: Update | None) -> tuple[Tensor | None, list[Tensor] | None]:
        """The loss scale, and `found_inf` by device if the scaler has unscaled these gradients."""
        scale = torch_compat.loss_scale(update.scaler) if update and update.scaler else None
        if update is None or update.scaler is None or scale is None:
            return None, None
        key = update.optimizer if update.scaler_key is None else update.scaler_key
        found_inf = torch_compat.found_inf(update.scaler, key)
        device = self._world.device
        return scale.to(device).view(()), found_inf and [value.to(device).view(()) for value in found_inf]

    def _state_probes(self, full: bool, after_validation: bool) -> list[Tensor]:
        if not self._capabilities.sees_gradients:
            return []
        plan = self._current_plan()
        results = self._writes.results()
        if plan.model.buffer_owners:
            results += plan.buffers().run()
        results += plan.weights.run() if full else plan.idle.run()
        if full:
            extras = self._scanner.extras(self._scanner.tracker.inventory, after_validation)
            moments = [found.value for found in self._scanner.optimizer_state()]
            results += plan.large_frozen.run()
            results += Probe(extras, self._scanner.allowlist, self._world.device, joiner=None).run()
            results.append(norms.total_norm(moments, self._world.device))
        return results

    def _flag_vector(self, flags: SyncedFlags) -> Tensor:
        if flags not in self._flag_vectors:
            vector = torch.tensor([flag in flags for flag in _FLAGS], dtype=torch.float32, device="cpu")
            self._flag_vectors[flags] = vector.to(self._world.device, non_blocking=True)
        return self._flag_vectors[flags]

    def _current_plan(self) -> _Plan:
        model = self._scanner.tracker.model
        if not self._plan or self._plan.model is not model or self._plan.revision != self._scanner.allowlist.revision:
            self._plan = _Plan(model, self._scanner, self._world.device, self._capabilities.is_sharded)
        return self._plan


class _Plan:
    """The weights, grouped by when they are probed.

    Attributes:
        replicas: Of a sharded model, how many ranks hold each weight's elements.
        gradient_joiners: By the id of the optimizer.
    """

    def __init__(self, model: ModelIndex, scanner: StateScanner, device: torch.device, is_sharded: bool) -> None:
        self.model = model
        self.revision = scanner.allowlist.revision
        self.replicas: dict[int, float] | None = None
        self._allowlist = scanner.allowlist
        self._device = device
        self._is_sharded = is_sharded  # then the memory behind a weight comes and goes
        self._buffer_joiner = Joiner()
        self.gradient_joiners: dict[int, Joiner] = defaultdict(Joiner)
        idle = {name: weight for name, weight in model.weights.items() if id(weight) not in model.optimizers.optimized}
        frozen = {
            name: weight
            for name, weight in idle.items()
            if not weight.requires_grad and not nn.parameter.is_lazy(weight)
        }
        rare = frozen if sum(map(Tensor.numel, frozen.values())) > _LARGE else {}
        self.large_frozen = self._probe(rare)
        self.idle = self._probe({name: weight for name, weight in idle.items() if name not in rare})
        self.weights = self._probe({name: weight for name, weight in model.weights.items() if name not in rare})
        self.by_optimizer = {
            id(optimizer): self._probe({model.name(parameter): parameter for parameter in parameters_of(optimizer)})
            for optimizer in model.optimizers.main
        }

    def buffers(self) -> Probe:
        """Without the counts, of which each normalisation layer has one."""
        named = {name: buffer for name, buffer in self.model.buffers().items() if buffer.dtype is not torch.int64}
        return Probe(named, self._allowlist, self._device, self._buffer_joiner)

    def _probe(self, named: dict[str, Tensor]) -> Probe:
        return Probe(named, self._allowlist, self._device, None if self._is_sharded else Joiner())


@functools.cache
def _with_facts(flags: SyncedFlags, has_loss: bool, has_gradients: bool, has_invalid_rate: bool) -> SyncedFlags:
    facts = {
        SyncedFlags.HAS_LOSS: has_loss,
        SyncedFlags.HAS_GRADIENTS: has_gradients,
        SyncedFlags.INVALID_RATE: has_invalid_rate,
    }
    return functools.reduce(or_, (flag for flag, holds in facts.items() if holds), flags)


def _rates(update: Update | None, device: torch.device) -> tuple[tuple[Any, ...], dict[int, Tensor]]:
    """The learning rate of each group. Those on a device are None there, and come by group for the host read."""
    rates = []
    on_device = {}
    for index, group in enumerate(update.optimizer.param_groups if update else ()):
        rate = group.get("lr")
        if isinstance(rate, Tensor):
            if rate.numel() == 1 and not rate.is_cpu:
                on_device[index] = rate.detach().to(device, torch.float32).view(())
            rate = rate.item() if rate.numel() == 1 and rate.is_cpu else None
        rates.append(rate)
    return tuple(rates), on_device


def _as_scalar(loss: Tensor, device: torch.device) -> Tensor | None:
    """A float32 scalar that is finite exactly if the loss is."""
    if not loss.ndim and loss.dtype == torch.float32 and loss.device == device and type(loss) is Tensor:
        return loss
    values = tensors.floats(loss)
    if values is None:
        return None
    wide = values.sum(dtype=torch.float64 if values.dtype == torch.float64 else torch.float32)
    return torch.where(wide.isfinite(), wide.clamp(-3e38, 3e38), wide).to(device, torch.float32)
