"""The remedies, in the order in which they are considered."""

from lightning_nanguard.recovery.remedies.base import Remedy
from lightning_nanguard.recovery.remedies.float32 import Float32Module
from lightning_nanguard.recovery.remedies.gradients import ClearStaleGradients, NeutraliseGradient
from lightning_nanguard.recovery.remedies.optimizers import (
    HoldRate,
    LineSearch,
    LowerRate,
    UsableEpsilon,
    VarianceFloor,
)
from lightning_nanguard.recovery.remedies.retry import Retry
from lightning_nanguard.recovery.remedies.scale import CapLossScale, LiftLossScale
from lightning_nanguard.recovery.remedies.validation import ShieldFromValidation

REMEDIES: list[type[Remedy]] = [
    ClearStaleGradients,
    VarianceFloor,
    LiftLossScale,
    Retry,
    CapLossScale,
    Float32Module,
    UsableEpsilon,
    LineSearch,
    LowerRate,
    HoldRate,
    NeutraliseGradient,
    ShieldFromValidation,
]
