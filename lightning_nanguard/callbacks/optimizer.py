"""`OptimizerMonitor`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard import arguments, reductions, tensors
from lightning_nanguard.checks import optimizers as rules
from lightning_nanguard.checks.state import bad_optimizer_state
from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.layout import Layout, common_place, parameters_of, state_of
from lightning_nanguard.steps import Fault, Reading
from lightning_nanguard.watching.listener import Listener
from lightning_nanguard.watching.watcher import Watcher

if TYPE_CHECKING:
    from lightning_nanguard.watching.watch import Watch

_EARLY_GAPS = (2, 6)  # between the first samples of a stage
_CENTERED_EVERY = 10  # steps. Such a variance can go from sound to negative in a few dozen.
_PROBED_TENSORS, _PROBED_ENTRIES = 32, 1024  # per group: what is copied to see how far an update moves it
_LOGGED_GROUPS = 8


class OptimizerMonitor(Watcher):
    """Watches optimizers against frozen, new and dropped parameters, and their state for what is about to break.

    Args:
        every_n_steps: Training batches between two samples. The first updates of each stage are sampled too.
    """

    def __init__(self, *, every_n_steps: int = 100) -> None:
        super().__init__()
        self.every_n_steps = arguments.whole("every_n_steps", every_n_steps, 1)

    def _listen(self, watch: Watch) -> Listener:
        return _Optimizers(watch, self)


class _Optimizers(Listener):
    def __init__(self, watch: Watch, monitor: OptimizerMonitor) -> None:
        super().__init__(watch, monitor._findings, monitor._memory)
        self._every = monitor.every_n_steps
        self._sampled, self._variances_due = False, 0
        self._before: list[tuple[str, list[Tensor], Tensor]] = []  # a tag or a frozen name, its entries, their copy

    def new_layout(self, old: Layout | None) -> None:
        layout = self.watch.layout
        if old is not None and not self.watch.stage_is_pending:
            return
        self._samples = {id(optimizer): (0, 0) for optimizer in layout.optimizers}  # how many so far, the next's step
        self.rest_until(0)
        self._norms = {name: module for name, module in layout.modules.items() if _is_frozen_norm(layout, module)}
        self._norms_before: Tensor | None = None
        self._say(rules.of_structure(layout))

    def checked(self, reading: Reading) -> None:
        optimizer, layout = reading.optimizer, self.watch.layout
        assert optimizer is not None
        if reading.odd_rate:
            self._say(rules.of_rates(optimizer))
        step, (count, due) = self.watch.now.index, self._samples.get(id(optimizer), (0, 0))
        centered = rules.is_centered(optimizer)
        if centered and step >= self._variances_due:
            self._variances_due = step + _CENTERED_EVERY
            self._variances(optimizer, now=False)
        self._sampled = step >= due
        if not self._sampled:
            return
        self._samples[id(optimizer)] = count + 1, step + min(self._every, *_EARLY_GAPS[count:][:1] or [self._every])
        any_centered = any(map(rules.is_centered, layout.optimizers))
        self.rest_until(0 if any_centered else min(due for _, due in self._samples.values()))
        if not self.watch.ranks.sharded:  # there, gradients come and go with the shards
            self._say(rules.of_gradients(layout, optimizer))
            self._stale(now=count == 0)  # a stage's first update is the one that it can poison
            self._frozen_norms(count)
        if not (reading.vetoed or reading.overflow):
            self._log_groups(optimizer, reading.scale if reading.scaled else 1.0)

    def before_update(self, reading: Reading) -> None:
        if not self._sampled or reading.optimizer is None:
            return
        layout = self.watch.layout
        moved = [p for p in parameters_of(reading.optimizer) if p.grad is not None]
        frozen = [
            p
            for p in moved
            if layout.name(p) in layout.parameters and not (p.requires_grad or layout.name(p) in layout.trainable)
        ]
        probed = [
            (f"{self._tag(reading.optimizer, i)}/update_ratio", [p for p in g["params"] if p.grad is not None])
            for i, g in enumerate(reading.optimizer.param_groups[:_LOGGED_GROUPS])
        ]
        for label, group in [*probed, (f"frozen {common_place(map(layout.name, frozen))}", frozen)]:
            if entries := _probe(group):
                self._before.append((label, entries, _joined(entries)))

    def after_update(self, reading: Reading) -> None:
        before, self._before, self._sampled = self._before, [], False
        if before:
            ratios = torch.stack(
                [(_joined(entries) - copy).norm() / copy.norm().clamp(min=1e-30) for _, entries, copy in before]
            )
            labels = [label for label, _, _ in before]
            self.watch.gate.request(ratios, lambda values: self._moved(dict(zip(labels, values))))

    def faulted(self, fault: Fault) -> None:
        self._stale(now=True)
        for optimizer in filter(rules.is_centered, self.watch.layout.optimizers):
            self._variances(optimizer, now=True)

    def _moved(self, ratios: dict[str, float]) -> None:
        for label, ratio in ratios.items():
            if not label.startswith("frozen "):
                self.watch.log({label: ratio} if math.isfinite(ratio) else {})
            elif ratio > 0:
                said = (
                    "It is frozen, but has a .grad, so momentum and weight decay still move it. Use "
                    "zero_grad(set_to_none=True)."
                )
                self.find("frozen-parameter-drift", "warning", label.removeprefix("frozen "), said)

    def _log_groups(self, optimizer: Optimizer, scale: float | None) -> None:
        device, values = self.watch.ranks.device, {}
        for index, group in enumerate(optimizer.param_groups[:_LOGGED_GROUPS]):
            tag, state = self._tag(optimizer, index), state_of(optimizer)
            if (norm := reductions.gradient_norm(group["params"], device)) is not None:
                values[f"{tag}/grad_norm"] = norm / (scale or 1.0)
            moments = [state[p]["exp_avg_sq"] for p in group["params"] if "exp_avg_sq" in state.get(p, ())]
            moments = moments or [
                v for p in group["params"] for v in state.get(p, {}).values() if isinstance(v, Tensor) and v.ndim
            ]
            if moments:
                values[f"{tag}/state_finite"] = reductions.probe(moments, device).isfinite().float()
        if values:
            self.watch.gate.request(
                torch.stack(list(values.values())), lambda got: self._groups(dict(zip(values, got)))
            )

    def _groups(self, values: dict[str, float]) -> None:
        self.watch.log({tag: value for tag, value in values.items() if math.isfinite(value)})
        if self.watch.guard is None and any(
            tag.endswith("state_finite") and not value for tag, value in values.items()
        ):
            for name in bad_optimizer_state(self.watch.layout)[:1]:
                said = (
                    f"Its {name.split(':')[1]} is not finite, so those entries never move again. Clip the gradients, "
                    "and reset this state."
                )
                self.find("stuck-moment", "warning", name.partition(":")[0], said)

    def _stale(self, now: bool) -> None:
        layout = self.watch.layout
        if stale := rules.stale_gradients(layout):
            probe = reductions.probe(stale.values(), self.watch.ranks.device)
            self._fetch(
                probe, now, lambda got: self.find(*rules.of_stale_gradients(layout, list(stale), math.isfinite(got[0])))
            )

    def _variances(self, optimizer: Optimizer, now: bool) -> None:
        def receive(flags: list[float]) -> None:
            for name in [name for name, flag in zip(names, flags) if flag][:1]:
                said = (
                    "Centered RMSprop's variance is within rounding of 0 here, and its root turns NaN once it is "
                    "below. Pass centered=False."
                )
                self.find("centered-variance", "warning", name, said)

        if not self.has_found("centered-variance") and (thin := rules.thin_variances(optimizer)):
            names = list(map(self.watch.layout.name, thin))
            self._fetch(torch.stack([flag.to(self.watch.ranks.device) for flag in thin.values()]), now, receive)

    def _frozen_norms(self, count: int) -> None:
        """A teacher that is averaged on purpose moves its weights as well, and a frozen layer only its statistics."""
        active: dict[str, Any] = {name: module for name, module in self._norms.items() if module.training}
        if not active or not count:
            return
        state = torch.stack(
            [torch.stack([m.running_var.double().sum(), m.weight.detach().double().sum()]) for m in active.values()]
        )
        before, self._norms_before = self._norms_before, state

        def receive(moved: list[float]) -> None:
            names = [name for name, flag in zip(active, moved[::2]) if flag]
            if names and not any(moved[1::2]):
                said = (
                    "It is frozen but in training mode, so its running statistics still follow the data "
                    f"({len(names)} such layers). Call .eval() on it."
                )
                self.find("frozen-norm-stats", "warning", names[0], said)

        if before is not None and before.shape == state.shape:
            self.watch.gate.request(before != state, receive)

    def _fetch(self, values: Tensor, now: bool, receive: Callable[[list[float]], None]) -> None:
        receive(values.float().flatten().tolist()) if now else self.watch.gate.request(values, receive)

    def _tag(self, optimizer: Optimizer, group: int) -> str:
        return f"optimizer/{self.watch.layout.index_of(optimizer)}.{group}"

    def _say(self, hazards: Iterable[rules.Hazard]) -> None:
        for hazard in hazards:
            self.find(*hazard)


def _is_frozen_norm(layout: Layout, module: nn.Module) -> bool:
    weight = getattr(module, "weight", None) if compat.is_norm_with_statistics(module) else None
    return weight is not None and layout.name(weight) not in layout.trainable and not nn.parameter.is_lazy(weight)


def _probe(parameters: list[Tensor]) -> list[Tensor]:
    """Views of evenly spread entries of some of these parameters."""
    chosen = map(tensors.floats, parameters[:: max(1, len(parameters) // _PROBED_TENSORS)])
    flat = [values.view(-1) for values in chosen if values is not None and values.is_contiguous()]
    return [values[:: len(values) // _PROBED_ENTRIES | 1] for values in flat if values.device == flat[0].device]


def _joined(entries: list[Tensor]) -> Tensor:
    return torch.cat(entries).float()
