"""Optimizers against frozen, new and dropped parameters, and their state for what is about to break."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard.core.enums import FindingCode, Severity
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.health import Observation, UpdateStatus
from lightning_nanguard.core.model_index import ModelIndex, common_place
from lightning_nanguard.core.optimizer_index import parameters_of, state_of
from lightning_nanguard.monitors import optimizer_rules as rules
from lightning_nanguard.monitors.base import Hazard, Monitor, MonitorContext, Receiver
from lightning_nanguard.monitors.untracked import Untracked
from lightning_nanguard.utils import norms, tensors, torch_compat

_EARLY_GAPS = (2, 6)  # between the first samples of a stage
_CENTERED_EVERY = 10  # steps. Such a variance can go from sound to negative in a few dozen.
_PROBED_TENSORS = 32  # per group: those of which some entries are copied, to see how far an update moves them
_PROBED_ENTRIES = 1024
_LOGGED_GROUPS = 8


@dataclass
class _Sampling:
    """One optimizer's samples in this stage."""

    count: int = 0
    next_step: int = 0
    variances_due: int = 0


class _Movement:
    """How far an update moves evenly spread entries of some parameters."""

    def __init__(self, parameters: list[Tensor]) -> None:
        chosen = map(tensors.floats, parameters[:: max(1, len(parameters) // _PROBED_TENSORS)])
        flat = [values.view(-1) for values in chosen if values is not None and values.is_contiguous()]
        self._views = [each[:: len(each) // _PROBED_ENTRIES | 1] for each in flat if each.device == flat[0].device]
        self._before = torch.cat(self._views).float() if self._views else None

    def ratio(self) -> Tensor | None:
        if self._before is None:
            return None
        return (torch.cat(self._views).float() - self._before).norm() / self._before.norm().clamp(min=1e-30)


class Optimizers(Monitor):
    """Samples the first updates of each stage, and then one in `interval` steps."""

    name = "optimizer"

    def __init__(self, context: MonitorContext, interval: int) -> None:
        super().__init__(context)
        self._interval = interval
        self._sampling: dict[int, _Sampling] = defaultdict(_Sampling)
        self._is_sampled = False
        self._movements: list[tuple[_Movement, Receiver]] = []
        self._frozen_norms: dict[str, Any] = {}
        self._frozen_norms_before: Tensor | None = None
        self._untracked = Untracked(context)

    def on_new_model(self, model: ModelIndex, is_new_stage: bool) -> None:
        super().on_new_model(model, is_new_stage)
        self._untracked.on_new_model(model, is_new_stage)
        if is_new_stage:
            self._sampling.clear()
            self._frozen_norms = {name: each for name, each in model.modules.items() if _is_frozen_norm(model, each)}
            self._frozen_norms_before = None
            for hazard in rules.of_structure(model):
                self.report(hazard)

    def on_check(self, observation: Observation) -> None:
        optimizer = observation.optimizer
        step = observation.step
        for hazard in rules.of_rates(optimizer):
            self.report(hazard)
        self._untracked.on_check(observation)
        sampling = self._sampling[id(optimizer)]
        if step >= sampling.variances_due:
            sampling.variances_due = step + _CENTERED_EVERY
            if rules.is_centered(optimizer):
                self._look_at_variances(optimizer, now=False)
        self._is_sampled = step >= sampling.next_step
        if not self._is_sampled:
            return
        is_first = sampling.count == 0
        gap = _EARLY_GAPS[sampling.count] if sampling.count < len(_EARLY_GAPS) else self._interval
        sampling.next_step = step + min(gap, self._interval)
        sampling.count += 1
        if not self.context.loop.capabilities.is_sharded:  # there, gradients come and go with the shards
            self._untracked.sample(optimizer, step)
            self._look_for_stale_gradients(now=is_first)  # a stage's first update is the one that they can poison
            if not is_first:
                self._look_at_frozen_norms()
        if observation.status is UpdateStatus.APPLIED:
            self._log_groups(observation)

    def on_update_start(self, observation: Observation) -> None:
        if not self._is_sampled:
            return
        model = self.model
        for index, group in enumerate(observation.optimizer.param_groups[:_LOGGED_GROUPS]):
            moved = [parameter for parameter in group["params"] if parameter.grad is not None]
            self._movements.append((_Movement(moved), self._logger_of(f"{_tag(observation, index)}/update_ratio")))
        with_gradient = {model.name(p): p for p in parameters_of(observation.optimizer) if p.grad is not None}
        frozen = {
            name: parameter
            for name, parameter in with_gradient.items()
            if name in model.parameters and not parameter.requires_grad and name not in model.trainable
        }
        place = common_place(frozen)
        self._movements.append((_Movement(list(frozen.values())), lambda ratio: self._judge_drift(place, ratio[0])))

    def on_update_end(self) -> None:
        for movement, receive in self._movements:
            if (ratio := movement.ratio()) is not None:
                self.fetch(ratio, receive)
        self._movements = []
        self._is_sampled = False

    def on_fault(self, fault: Fault) -> None:
        self._look_for_stale_gradients(now=True)
        for optimizer in filter(rules.is_centered, self.model.optimizers.main):
            self._look_at_variances(optimizer, now=True)

    def close(self) -> None:
        self._untracked.close()

    def _judge_drift(self, place: str | None, ratio: float) -> None:
        if ratio > 0:
            message = (
                "This part is frozen, but has a .grad, so momentum and weight decay still move it. Use "
                "zero_grad(set_to_none=True)."
            )
            self.report(Hazard(FindingCode.FROZEN_PARAMETER_DRIFT, Severity.WARNING, place, message))

    def _logger_of(self, tag: str) -> Receiver:
        return lambda values: self.context.log({tag: values[0]} if math.isfinite(values[0]) else {})

    def _log_groups(self, observation: Observation) -> None:
        device = self.context.world.device
        optimizer = observation.optimizer
        state = state_of(optimizer)
        for index, group in enumerate(optimizer.param_groups[:_LOGGED_GROUPS]):
            tag = _tag(observation, index)
            if (norm := norms.gradient_norm(group["params"], device)) is not None:
                self.fetch(norm / observation.gradient_scale, self._logger_of(f"{tag}/grad_norm"))
            entries = [state[parameter] for parameter in group["params"] if parameter in state]
            moments = [entry["exp_avg_sq"] for entry in entries if "exp_avg_sq" in entry]
            moments = moments or [each for entry in entries for each in entry.values() if _is_moment(each)]
            if moments:
                is_finite = norms.total_norm(moments, device).isfinite()
                self.fetch(is_finite, self._logger_of(f"{tag}/state_finite"))
                if not self.context.is_guarded:
                    self.fetch(is_finite, lambda values: None if values[0] else self._report_stuck_moment(optimizer))

    def _report_stuck_moment(self, optimizer: Optimizer) -> None:
        for parameter, entry in state_of(optimizer).items():
            for key in norms.non_finite({key: value for key, value in entry.items() if _is_moment(value)}):
                message = (
                    f"The optimizer's {key} is not finite, so those entries never move again. Clip the gradients, and "
                    "reset this state."
                )
                self.report(Hazard(FindingCode.STUCK_MOMENT, Severity.WARNING, self.model.name(parameter), message))
                return

    def _look_for_stale_gradients(self, now: bool) -> None:
        stale = rules.stale_gradients(self.model)
        names = list(stale)

        def receive(values: list[float]) -> None:
            user_clips = bool(self.context.loop.user_hooks(["configure_gradient_clipping"]))
            self.report(rules.of_stale_gradients(names, math.isfinite(values[0]), user_clips))

        if stale:
            self._read(norms.total_norm(list(stale.values()), self.context.world.device), now, receive)

    def _look_at_variances(self, optimizer: Optimizer, now: bool) -> None:
        thin = {} if self.has_reported(FindingCode.CENTERED_VARIANCE) else rules.thin_variances(optimizer)
        names = list(map(self.model.name, thin))

        def receive(flags: list[float]) -> None:
            if place := next((name for name, flag in zip(names, flags) if flag), None):
                message = (
                    "Centered RMSprop's variance is within rounding of 0 here, and its root turns NaN once it is "
                    "below. Pass centered=False."
                )
                self.report(Hazard(FindingCode.CENTERED_VARIANCE, Severity.WARNING, place, message))

        if thin:
            self._read(torch.stack([flag.to(self.context.world.device) for flag in thin.values()]), now, receive)

    def _look_at_frozen_norms(self) -> None:
        """A teacher that is averaged on purpose moves its weights as well, and a frozen layer only its statistics."""
        active = {name: module for name, module in self._frozen_norms.items() if module.training}
        if not active:
            return
        watched = [tensor for module in active.values() for tensor in (module.running_var, module.weight)]
        sums = torch.stack([tensor.detach().float().sum() for tensor in watched])
        before = self._frozen_norms_before
        self._frozen_norms_before = sums

        def receive(moved: list[float]) -> None:
            names = [name for name, flag in zip(active, moved[::2]) if flag]
            if names and not any(moved[1::2]):
                message = (
                    "This layer is frozen but in training mode, so its running statistics still follow the data "
                    f"({len(names)} such layers). Call .eval() on it."
                )
                self.report(Hazard(FindingCode.FROZEN_NORM_STATS, Severity.WARNING, names[0], message))

        if before is not None and before.shape == sums.shape:
            self.fetch(before != sums, receive)

    def _read(self, values: Tensor, now: bool, receive: Receiver) -> None:
        if now:
            receive(values.float().flatten().tolist())
        else:
            self.fetch(values, receive)


def _tag(observation: Observation, group: int) -> str:
    return f"optimizer/{observation.optimizer_index}.{group}"


def _is_moment(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _is_frozen_norm(model: ModelIndex, module: nn.Module) -> bool:
    weight = getattr(module, "weight", None) if torch_compat.is_norm_with_statistics(module) else None
    return weight is not None and model.name(weight) not in model.trainable and not nn.parameter.is_lazy(weight)
