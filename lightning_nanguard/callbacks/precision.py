"""`PrecisionMonitor`."""

from __future__ import annotations

from functools import partial
from typing import Any

from lightning_nanguard.callbacks.base import SessionCallback
from lightning_nanguard.integration.session import MonitorRole
from lightning_nanguard.monitors.precision import Precision
from lightning_nanguard.utils import arguments


class PrecisionMonitor(SessionCallback):
    """Samples each layer's headroom to its dtype's maximum, the gradients that underflow, and attention logits.

    Args:
        every_n_steps: The most batches between two samples. They come sooner at the start of a stage, and while a
            layer is closing in on the maximum.
    """

    def __init__(self, *, every_n_steps: int = 200) -> None:
        super().__init__()
        self.every_n_steps = arguments.whole("every_n_steps", every_n_steps, 1)

    def _role(self, trainer: Any) -> MonitorRole:
        return MonitorRole(partial(Precision, interval=self.every_n_steps))
