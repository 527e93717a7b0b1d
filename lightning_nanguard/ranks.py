"""The processes of a run, and what the strategy lets us do."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING, TypeVar

import torch.distributed as dist
from torch import Tensor

from lightning_nanguard.compat import lightning as compat

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_T = TypeVar("_T")


class Ranks:
    """Every method that talks to the others must be called by all ranks, in the same order."""

    def __init__(self, trainer: Trainer) -> None:
        strategy = trainer.strategy
        self.device = strategy.root_device
        self.rank, self.host = trainer.global_rank, socket.gethostname()
        self.size = trainer.world_size if dist.is_available() and dist.is_initialized() else 1
        self.on_this_host = max(1, trainer.num_devices)
        self.sharded = compat.is_a(strategy, "FSDPStrategy", "ModelParallelStrategy")
        self.replicated = self.size > 1 and not self.sharded
        # These engines own the gradients and the update, so that only the loss can be checked.
        self.loss_only = compat.is_a(strategy, "DeepSpeedStrategy", "XLAStrategy", "XLAFSDPStrategy")
        self.loss_only |= compat.is_a(strategy, "SingleDeviceXLAStrategy")

    def add_up(self, values: Tensor) -> None:
        """A sum, since a MAX reduction can lose a NaN."""
        dist.all_reduce(values)

    def gather(self, value: _T) -> list[_T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def send(self, tensor: Tensor, source: int) -> None:
        dist.broadcast(tensor, source)
