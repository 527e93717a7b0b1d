"""`GradScalerMonitor`."""

from __future__ import annotations

from typing import Any

from lightning_nanguard.callbacks.base import SessionCallback
from lightning_nanguard.integration.session import MonitorRole
from lightning_nanguard.monitors.grad_scaler import Scalers


class GradScalerMonitor(SessionCallback):
    """Watches the loss scale of Lightning's GradScaler or the user's own, and every update that is skipped."""

    def _role(self, trainer: Any) -> MonitorRole:
        return MonitorRole(Scalers)
