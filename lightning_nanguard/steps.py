"""What the checks, the diagnosis and the recovery tell each other about training steps."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanguard.carry import Kept
from lightning_nanguard.compat import pytorch as compat

_CPU = torch.device("cpu")
_python_state, _numpy_state = compat.python_random_reader(), compat.numpy_random_reader()


@dataclass(slots=True)
class RandomState:
    cpu: Tensor
    accelerator: Tensor | None
    python: Any
    numpy: Any

    @classmethod
    def take(cls, device: torch.device) -> RandomState:
        accelerator = None if device == _CPU else torch.get_device_module(device).get_rng_state(device)
        return cls(torch.default_generator.get_state(), accelerator, _python_state(), _numpy_state())

    def put(self, device: torch.device) -> None:
        torch.set_rng_state(self.cpu)
        if self.accelerator is not None and device.type != "cpu":
            torch.get_device_module(device).set_rng_state(self.accelerator, device)
        random.setstate(self.python)
        np.random.set_state(self.numpy)


@dataclass(slots=True)
class Step:
    """One training batch. The guard adds what it takes to undo it and to run it again."""

    index: int
    epoch: int
    batch_idx: int
    global_step: int
    args: tuple[Any, ...] | None = None  # of `training_step`, the batch first
    unreplayable: str | None = None  # why `args` is missing or cannot be trusted
    random: RandomState | None = None
    kept: Kept | None = None
    error: str | None = None  # the exception that a non-finite value provoked

    @property
    def batch(self) -> Any:
        return self.args[0] if self.args else None


@dataclass
class Flags:
    """Raised on one rank, and read on all."""

    raised: bool = False  # an exception was survived
    bad_rate: bool = False
    new_stage: bool = False
    save_due: bool = False
    news: bool = False  # there is a finding to share


@dataclass(slots=True)
class Reading:
    """The result of one host read, the same on every rank."""

    optimizer: Optimizer | None  # None for a check between steps
    losses: list[tuple[int, Tensor]]  # this rank's, with their steps
    loss: float | None
    grad_norm: float | None  # without the loss scale
    state_ok: bool  # weights, buffers and, in a thorough read, optimizer state
    rates: list[Any]  # of the optimizer's groups; None for one that is a tensor
    odd_rate: bool  # one of them is negative or not finite
    flags: Flags
    scaler: GradScaler | None = None  # the one that scaled the loss
    scale: float | None = None
    scaled: bool = False  # the gradients still carry the scale
    protected: bool = False  # the scaler will skip this update if a gradient overflowed
    overflow: bool = False  # it will, on some rank
    overflow_here: bool = False  # its verdict on this rank, which is the only value that ranks may differ in
    vetoed: bool = False  # set by the guard


@dataclass
class Fault:
    """A non-finite value as the checks see it, before any replay. It is sent between ranks."""

    symptom: str  # loss, gradient, weight, buffer, optimizer state, learning rate, exception or spike
    phase: str
    step: int
    epoch: int
    batch_idx: int | None = None
    names: list[str] = field(default_factory=list)  # of the tensors or parameter groups at fault
    inputs: list[str] = field(default_factory=list)  # non-finite batch fields that were finite in the last good batch
    carried: list[str] = field(default_factory=list)  # non-finite tensors in plain attributes, before the step
    optimizer: int | None = None
    broken: bool = False  # undoing the batch is not enough
    spoilt: list[str] = field(default_factory=list)  # weights that the step's own code has made non-finite
    scale: float | None = None  # the loss scale that a replay needs
    skipped_before: int = 0  # batches that the scaler had dropped before this counted as a fault
    scale_before: float | None = None  # at the first of those
    final: bool = False  # no step follows, so that a rollback could only lose work
    rank: int = 0
    host: str | None = None
    witnesses: list[int] = field(default_factory=list)  # the ranks that saw the same
    evidence: dict[str, str] = field(default_factory=dict)


@dataclass
class History:
    """What the steps before a fault looked like."""

    onset: int | None = None  # of a divergence that was going on
    steep: bool = False  # it was too large to be chance
    first_layer: str | None = None  # whose gradient grew first
    facts: dict[str, str] = field(default_factory=dict)
    rates: list[float] = field(default_factory=list)  # of the faulty optimizer's groups: the last positive ones
    rates_at_onset: list[float] = field(default_factory=list)

    def last_good_step(self, fault: Fault) -> int:
        """The latest step whose starting state is above suspicion. A high reading is the update before's doing."""
        return fault.step if self.onset is None else self.onset - 1


@dataclass
class LastGood:
    """The snapshot that a rollback would return to."""

    step: int
    weights: dict[str, Tensor]
    optimizer_state: dict[str, dict[str, Any]]  # of the faulty optimizer, by parameter name
