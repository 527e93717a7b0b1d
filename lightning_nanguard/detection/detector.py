"""From a check's result to the fault that all ranks agree on, if there is one."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto

from lightning_nanguard.core.enums import Phase
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.health import Health
from lightning_nanguard.core.loop import Capabilities
from lightning_nanguard.core.world import World
from lightning_nanguard.detection import classify
from lightning_nanguard.detection.classify import Check
from lightning_nanguard.detection.overflows import OverflowStreaks, Streak
from lightning_nanguard.detection.scanner import StateScanner


class _Damage(Enum):
    """Where faults are only reported, the damage that one leaves is not reported again on every step."""

    NONE = auto()
    POSSIBLE = auto()
    KNOWN = auto()


class FaultDetector:
    """Its methods are collectives if the check is suspect, which is the same on every rank.

    Args:
        reports_only: Nothing is done about a fault.
    """

    def __init__(self, scanner: StateScanner, world: World, capabilities: Capabilities, reports_only: bool) -> None:
        self._scanner = scanner
        self._world = world
        self._capabilities = capabilities
        self._reports_only = reports_only
        self._streaks = OverflowStreaks()
        self._damage = _Damage.NONE

    def has_work(self, health: Health) -> bool:
        """False for the ordinary healthy check, of which `find` would make nothing."""
        is_watching = self._damage is not _Damage.NONE or self._scanner.allowlist.has_values_on_trial
        return is_watching or health.scale is not None or health.is_suspect

    def find(self, check: Check) -> Fault | None:
        health = check.health
        was_damaged = self._damage is not _Damage.NONE
        lasts = was_damaged and not health.state_is_finite
        self._damage = _Damage.KNOWN if lasts else _Damage.NONE
        if lasts:
            return None
        fault = classify.agree(self._world, self._local_fault(check)) if health.is_suspect else None
        if fault is not None:
            self._damage = _Damage.POSSIBLE if self._reports_only else _Damage.NONE
            return None if was_damaged and fault.phase is Phase.STATE else fault  # a skipped update has no probe
        if health.loss is not None:
            self._scanner.allowlist.end_trial(harmless=True)
        if not (health.optimizer and health.scale and health.scale.skips_overflow and check.records):
            return None
        streak = self._streaks.observe(health.optimizer, health.scale, check.records[0].position, check.position.step)
        return self._collapse(streak, check) if streak else None

    def at_end_of_fit(self, check: Check) -> Fault | None:
        """A fit must not end quietly on a scaler that skips every update."""
        streak = self._streaks.unfinished()
        fault = self._collapse(streak, check) if streak else None
        return fault and replace(fault, ends_fit=True)

    def forget_overflows(self) -> None:
        self._streaks.clear()

    def _local_fault(self, check: Check) -> Fault | None:
        if not self._capabilities.sees_gradients:
            return classify.in_forward(check)
        classify.accept_deliberate_values(check, self._scanner)
        return classify.classify(check, self._scanner)

    def _collapse(self, streak: Streak, check: Check) -> Fault | None:
        if not self._reports_only:
            self._streaks.clear()
        return classify.agree(self._world, classify.scaler_collapse(streak, check, self._scanner))
