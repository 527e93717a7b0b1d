"""What the training loop says that it is training."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanguard.utils.patches import Patch


class Partition(Protocol):
    """This rank's part of master weights that a strategy keeps, and from which it makes the module's.

    Attributes:
        optimizer: Has them as its parameters.
        was_skipped: The strategy has by itself skipped the latest update that it was allowed.
    """

    optimizer: Optimizer
    was_skipped: bool

    @property
    def loss_scale(self) -> float: ...

    def gradients(self) -> dict[str, Tensor]:
        """Of the coming update, by name."""

    def updating_through_optimizer(self) -> Patch:
        """While it is applied, an update of the strategy's is applied only if `optimizer.step` runs."""

    def publish_weights(self) -> None:
        """Make the module's weights from the master weights. A collective."""


@dataclass(frozen=True, eq=False)
class Topology:
    """The roots from which all training state is reached, and how to tell the framework's own objects from it.

    Attributes:
        wrapper: What the strategy calls, such as DistributedDataParallel. Without one it is `module`.
        listed_optimizers: Those that the user sees in the trainer.
        optimizers: The same, and any that was replaced there but is still being stepped.
        callbacks: Those that can hold training state, and the states of DDP's communication hooks.
        framework_attributes: The names of the attributes that every module has.
        unwrap: Gives the optimizer inside the framework's wrapper.
        partition: If there is one, it stands for the module's parameters.
    """

    module: nn.Module
    wrapper: nn.Module
    device: torch.device
    manual: bool
    listed_optimizers: tuple[Optimizer, ...]
    optimizers: tuple[Optimizer, ...]
    schedulers: tuple[Any, ...]
    scaler: GradScaler | None
    callbacks: tuple[Any, ...]
    framework_attributes: frozenset[str]
    is_framework_class: Callable[[type], bool]
    is_framework_object: Callable[[Any], bool]
    unwrap: Callable[[Any], Optimizer]
    partition: Partition | None = None

    def same_as(self, other: Topology) -> bool:
        return self is other or (self.manual == other.manual and self._identities() == other._identities())

    def _identities(self) -> list[int]:
        roots = (*self.listed_optimizers, *self.optimizers, *self.schedulers, *self.callbacks)
        return list(map(id, (self.wrapper, self.scaler, *roots)))


def is_stock(instance: Any) -> bool:
    """Whether a module or an optimizer is torch's own, with no code of anyone else's."""
    return all(cls.__module__.startswith(("torch.", "builtins", "abc", "typing")) for cls in type(instance).__mro__)
