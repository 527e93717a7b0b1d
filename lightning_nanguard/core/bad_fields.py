"""Batch fields that are non-finite. Some are so in healthy batches too, as missing labels and open bounds are."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from lightning_nanguard.core import batches
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.utils import norms


def usually_non_finite(reference: StepRecord | None) -> list[str]:
    """The paths of those that the last healthy step had."""
    return norms.non_finite(batches.numbers_in(reference.batch)) if reference else []


def newly_non_finite(fields: Mapping[str, Tensor], reference: StepRecord | None) -> tuple[str, ...]:
    """The paths of the others among `fields`."""
    usual = usually_non_finite(reference)
    return tuple(path for path in norms.non_finite(fields) if path not in usual)
