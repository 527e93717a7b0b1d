"""The result of one check."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer


class SyncedFlags(Flag):
    """Facts that one rank knows and all must act on. They ride on the check's one collective."""

    HAS_LOSS = auto()
    HAS_GRADIENTS = auto()
    STEP_RAISED = auto()
    INVALID_RATE = auto()
    NEW_STAGE = auto()
    SAVE_DUE = auto()
    NEW_FINDINGS = auto()
    WEIGHTS_MOVED = auto()  # the step or its optimizer wrote to the weights before they were checked


NO_FLAGS = SyncedFlags(0)
MIN_USABLE_SCALE = 2.0**-6  # a healthy run with large gradients may settle a little below 1, but not this far


@dataclass(slots=True)
class Update:
    """An optimizer is about to apply its gradients.

    Attributes:
        scaler: The one that scaled the loss.
        scaler_key: The object under which that scaler knows the optimizer, if it decides whether the update runs.
        evaluation: How often the optimizer has already evaluated its closure in this update.
    """

    optimizer: Optimizer
    scaler: GradScaler | None = None
    scaler_key: Any = None
    evaluation: int = 0


class UpdateStatus(Enum):
    """What becomes of an update."""

    APPLIED = auto()
    SCALER_SKIPPED = auto()
    REJECTED = auto()


@dataclass(frozen=True)
class LossScale:
    """The GradScaler's part in an update.

    Attributes:
        in_gradients: The gradients are not unscaled yet.
        skips_overflow: The scaler will skip the update if a gradient has overflowed.
        overflowed: It will do so, on some rank.
        overflowed_here: It will do so on this rank.
    """

    value: float
    in_gradients: bool
    skips_overflow: bool
    overflowed: bool
    overflowed_here: bool


@dataclass(frozen=True)
class LocalHealth:
    """The part of a check that ranks may differ in. No collective may depend on it.

    Attributes:
        losses: Those since the last check, each with its step.
        rates: Of the optimizer's groups; None for one that is a tensor.
    """

    losses: tuple[tuple[int, Tensor], ...] = ()
    rates: tuple[Any, ...] = ()

    @property
    def invalid_rates(self) -> list[int]:
        """The groups whose learning rate is not a finite real number."""
        return [i for i, rate in enumerate(self.rates) if isinstance(rate, complex) or not math.isfinite(rate or 0)]


@dataclass(slots=True)
class Health:
    """One host read. But for `local` and `scale.overflowed_here`, it is the same on every rank.

    Attributes:
        update: None for a check between steps.
        grad_norm: Without the loss scale.
        state_is_finite: Of the weights and buffers and, in a full check, of everything.
    """

    update: Update | None = None
    loss: float | None = None
    grad_norm: float | None = None
    state_is_finite: bool = True
    flags: SyncedFlags = NO_FLAGS
    scale: LossScale | None = None
    local: LocalHealth = LocalHealth()

    @property
    def optimizer(self) -> Optimizer | None:
        return self.update.optimizer if self.update else None

    @property
    def scaler_skips(self) -> bool:
        return self.scale is not None and self.scale.overflowed

    @property
    def loss_is_finite(self) -> bool:
        return math.isfinite(self.loss or 0.0)

    @property
    def step_is_finite(self) -> bool:
        """Of the loss and the gradients. An overflow that the scaler skips is no fault."""
        gradients_pass = self.scaler_skips or math.isfinite(self.grad_norm or 0.0)
        return self.loss_is_finite and gradients_pass and SyncedFlags.STEP_RAISED not in self.flags

    @property
    def is_suspect(self) -> bool:
        """Whether it needs a closer look, which may clear it: a sum of finite values can overflow."""
        return not (self.step_is_finite and self.state_is_finite) or SyncedFlags.INVALID_RATE in self.flags


@dataclass(slots=True)
class Observation:
    """The check of an update, and what becomes of it.

    Attributes:
        optimizer_index: The optimizer's place in the loop's list.
        series: Tells apart the updates of one batch, whose losses have nothing in common.
        is_high: The loss or the gradient norm is far above its usual level.
    """

    health: Health
    optimizer: Optimizer
    status: UpdateStatus
    step: int
    optimizer_index: int = 0
    series: int = 0
    is_high: bool = False

    def in_trend(self, series: int, is_high: bool) -> Observation:
        return Observation(self.health, self.optimizer, self.status, self.step, self.optimizer_index, series, is_high)

    @property
    def is_usable(self) -> bool:
        """Whether its values may enter statistics."""
        return self.status is UpdateStatus.APPLIED and self.health.loss_is_finite

    @property
    def gradient_scale(self) -> float:
        """The factor that the gradients still carry."""
        scale = self.health.scale
        return (scale.value or 1.0) if scale and scale.in_gradients else 1.0


@dataclass(frozen=True)
class Spike:
    """A monitor's request to treat a finite update as a fault."""

    description: str
    needs_rollback: bool
    layer: str | None = None
