"""Updates that were finite, but so large that the model could not work with the weights that they left."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_nanguard.core.optimizer_index import state_of
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.schedules import rate_of
from lightning_nanguard.diagnosis.tracing.definitions import writers_of
from lightning_nanguard.diagnosis.tracing.mechanisms import magnitude
from lightning_nanguard.diagnosis.tracing.sites import Line
from lightning_nanguard.utils import tensors

_PER_UPDATE = 0.5  # of a parameter's largest element. No sound rate moves it that far in each update.
_IN_ALL = 100  # the same, however many updates it took
_WITHOUT_OVERFLOW = 5
_BEYOND_RATE = 30  # times the rate. An update that is larger did not get its size from the rate.


@dataclass(frozen=True)
class Jump:
    """How far the parameter that has moved most is from its last good value.

    Attributes:
        since: The step of that value.
        size: Its largest element then.
        rates: Of all its optimizer's groups; `rate` is its own group's.
        empty_state: The optimizer's state that is 0 where the parameter has jumped, while other state is not.
        writer: A line of the user's that writes the parameter during training.
    """

    name: str
    since: int
    updates: int
    distance: float
    size: float
    optimizer: str
    rate: float | None
    rates: tuple[float, ...]
    empty_state: str | None
    writer: Line | None

    @property
    def is_beyond_rate(self) -> bool:
        return self.rate is not None and self.distance > _BEYOND_RATE * self.updates * abs(self.rate)


def find(context: DiagnosisContext, has_overflowed: bool) -> Jump | None:
    """It takes a larger jump to explain anything but an overflow, since a small step can cross the edge of a domain."""
    good = context.last_good
    if good is None:
        return None
    moves = {name: magnitude(now - then) for name, (then, now) in _pairs(context).items()}
    sizes = {name: magnitude(good.weights[name]) for name in moves}
    floor = statistics.median([size for size in sizes.values() if size] or [1.0])  # for one that began at 0
    name = max(moves, key=lambda name: moves[name] / max(sizes[name], floor), default=None)
    steps = context.fault.step - good.step
    updates = max(1, steps // context.loop.settings.accumulate_grad_batches)
    least = min(max(_PER_UPDATE * updates, 0 if has_overflowed else _WITHOUT_OVERFLOW), _IN_ALL)
    if name is None or moves[name] < least * max(sizes[name], floor):
        return None
    weight = context.model.weights[name]
    for optimizer in context.model.optimizers.main:
        for group in optimizer.param_groups:
            if any(weight is parameter for parameter in group["params"]):
                jumped = (weight.detach().cpu() - good.weights[name].cpu()).abs() > 0.01 * moves[name]
                return Jump(
                    name=name,
                    since=good.step,
                    updates=updates,
                    distance=moves[name],
                    size=sizes[name],
                    optimizer=type(optimizer).__name__,
                    rate=rate_of(group),
                    rates=tuple(rate_of(each) or 0.0 for each in optimizer.param_groups),
                    empty_state=_empty_state(state_of(optimizer).get(weight, {}), jumped),
                    writer=writers_of(context.model, name).later,
                )
    return None


def shortened(context: DiagnosisContext, share: float) -> dict[str, Tensor]:
    """The weights after only this share of the way from the last good ones."""
    return {name: then + share * (now - then) for name, (then, now) in _pairs(context).items()}


def _pairs(context: DiagnosisContext) -> dict[str, tuple[Tensor, Tensor]]:
    """The last good value of each trainable parameter and the present one, on the host."""
    pairs = {}
    for name, then in context.good_weights.items():
        now = context.weights.get(name, context.model.weights.get(name))
        if now is not None and name in context.model.trainable and tensors.is_dense(now) and now.shape == then.shape:
            pairs[name] = then.cpu(), now.detach().cpu()
    return pairs


def _empty_state(state: Mapping[str, object], jumped: Tensor) -> str | None:
    alike = {key: value for key, value in state.items() if isinstance(value, Tensor) and value.shape == jumped.shape}
    zero_shares = {key: float(torch.mean((value.cpu()[jumped] == 0).float())) for key, value in alike.items()}
    empty = [key for key, share in zero_shares.items() if share > 0.3]
    return empty[0] if empty and min(zero_shares.values()) < 0.05 else None
