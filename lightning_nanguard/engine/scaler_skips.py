"""Tells a GradScaler's routine overflow from a sample whose gradient is non-finite at any scale.

A scaler would skip every batch with such a sample and halve its scale each time, until nothing is learned.
"""

from __future__ import annotations

from dataclasses import replace

from lightning_nanguard.core.enums import HealLevel, Phase, Symptom
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.health import MIN_USABLE_SCALE
from lightning_nanguard.detection.classify import Check, agree
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.engine.inquiry import Inquiry


class ScalerSkips:
    """Replays a skipped update at the lowest usable scale, and ever more rarely while that shows nothing.

    The scaler's search for a scale is left alone, with its first skip after that. So is manual optimization, where a
    replay in mid-step could invalidate a graph that waits for a later backward.
    """

    def __init__(self, fit: Fit, guard: GuardParts, inquiry: Inquiry) -> None:
        self._fit = fit
        self._guard = guard
        self._inquiry = inquiry
        self._may_drop = guard.may_replay and guard.heals >= HealLevel.SAFE
        self._has_found_scale = False
        self._routine_skips = 0  # since samples were last to blame

    def find_fault(self, check: Check) -> Fault | None:
        """A collective if the scaler skips this update."""
        scale = check.health.scale
        if scale is None or not check.records or not self._may_drop or self._fit.model.topology.manual:
            return None
        if not scale.overflowed:
            self._has_found_scale = True
        if not (scale.overflowed and self._has_found_scale):
            return None
        self._routine_skips += 1
        if self._routine_skips == 1 or self._routine_skips.bit_count() > 1:
            return None
        optimizer = self._fit.model.optimizers.position(check.health.optimizer)
        fault = Fault.at(check.position, Symptom.GRADIENT, Phase.BACKWARD, optimizer=optimizer, loss_was_finite=True)
        agreed = agree(self._fit.world, fault if self._samples_are_to_blame(fault) else None)
        if agreed is None:
            return None
        self._routine_skips = 1
        self._guard.detector.forget_overflows()
        return replace(agreed, loss_scale=min(scale.value, 1.0))

    def _samples_are_to_blame(self, fault: Fault) -> bool:
        with self._inquiry.in_mid_step(replace(fault, loss_scale=MIN_USABLE_SCALE)) as context:
            diagnosis = self._guard.diagnoser.diagnose_alone(context)
        return diagnosis.blames_data and diagnosis.blame is not None and bool(diagnosis.blame.culprits)
