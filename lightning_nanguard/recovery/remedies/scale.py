"""Remedies that act on the loss scale."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.layout import Layout
from lightning_nanguard.recovery.remedies.base import Case, Remedy

_DEFAULT_SCALE = 2.0**16


@dataclass
class LiftLossScale(Remedy):
    scale: float

    name = "lift-loss-scale"
    level = "safe"
    once = True
    fix = "remove the fault that no scale could cure"

    @classmethod
    def propose(cls, case: Case) -> Iterator[Remedy]:
        before = case.fault.scale_before
        if before is not None and case.incident.cause != "precision-overflow":  # there, a low scale is the cure
            yield cls(before if before >= 1 else _DEFAULT_SCALE)

    @property
    def change(self) -> str:
        return f"lifted the loss scale back to {self.scale:g}"

    def attach(self, layout: Layout, undo: ExitStack) -> None:
        for scaler in layout.scalers:
            if (scale := compat.loss_scale(scaler)) is not None and scale < self.scale:
                scaler.update(self.scale)


@dataclass
class CapLossScale(Remedy):
    most: float

    name = "cap-loss-scale"
    fix = "step every optimizer through the scaler"

    @classmethod
    def propose(cls, case: Case) -> Iterator[Remedy]:
        scale = case.fault.scale or 0.0  # above 1 only for an update that no scaler checks
        if case.incident.cause == "precision-overflow" and case.fault.symptom == "gradient" and scale >= 16:
            yield cls(scale / 16)

    @property
    def change(self) -> str:
        return f"keeps the loss scale at {self.most:g} or less"

    def replaces(self, other: Remedy) -> bool:
        return isinstance(other, CapLossScale)

    def before_step(self, layout: Layout) -> None:
        for scale in map(compat.loss_scale, layout.scalers):
            if scale is not None:
                scale.clamp_(max=self.most)
