"""`OptimizerMonitor`."""

from __future__ import annotations

from functools import partial
from typing import Any

from lightning_nanguard.callbacks.base import SessionCallback
from lightning_nanguard.integration.session import MonitorRole
from lightning_nanguard.monitors.optimizer import Optimizers
from lightning_nanguard.utils import arguments


class OptimizerMonitor(SessionCallback):
    """Watches optimizers against frozen, new and dropped parameters, and their state for what is about to break.

    Args:
        every_n_steps: Training batches between two samples. The first updates of each stage are sampled too.
    """

    def __init__(self, *, every_n_steps: int = 100) -> None:
        super().__init__()
        self.every_n_steps = arguments.whole("every_n_steps", every_n_steps, 1)

    def _role(self, trainer: Any) -> MonitorRole:
        return MonitorRole(partial(Optimizers, interval=self.every_n_steps))
