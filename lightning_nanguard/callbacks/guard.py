"""`NaNGuard`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from lightning_nanguard.callbacks.base import GuardCallback
from lightning_nanguard.callbacks.divergence import DivergenceMonitor
from lightning_nanguard.callbacks.grad_scaler import GradScalerMonitor
from lightning_nanguard.callbacks.optimizer import OptimizerMonitor
from lightning_nanguard.callbacks.precision import PrecisionMonitor
from lightning_nanguard.callbacks.stage import StageMonitor
from lightning_nanguard.core.bad_samples import BadSamples, Exclusion
from lightning_nanguard.core.delivery import Loader
from lightning_nanguard.core.enums import Cause, HealLevel, OnNaN
from lightning_nanguard.diagnosis.diagnoser import DiagnosisSettings
from lightning_nanguard.engine.guard_parts import GuardRecords, GuardSettings
from lightning_nanguard.formats.callback_state import decode_memory, encode_memory
from lightning_nanguard.integration import compat
from lightning_nanguard.integration.session import GuardRole
from lightning_nanguard.records import BadSample, Incident
from lightning_nanguard.utils import arguments, files

if TYPE_CHECKING:
    import lightning.pytorch as pl

_MINUTES_BETWEEN_SAVES = 30.0
_SNAPSHOT_INTERVAL = 50
_MONITORS = (PrecisionMonitor, GradScalerMonitor, OptimizerMonitor, StageMonitor, DivergenceMonitor)


class NaNGuard(GuardCallback):
    """Detects non-finite values, finds their cause by replay, recovers, and reports.

    A healthy run is the same with and without it, bit for bit.

    Args:
        on_nan: "recover" goes on if it can. "stop" restores, saves and raises. "report" changes nothing.
        heal: Which remedies it may apply. "safe" ones leave the mathematics and the hyperparameters as they are.
        monitors: Whether to add each of the five monitors that the trainer does not have.
        dirpath: The folder for the journal, incidents and `last-good.ckpt`. None is `nanguard/` in the log folder.
        snapshot_every_n_steps: The most training batches between two snapshots. None is 50, or as many more as keep
            their cost to 1% of the time.
        snapshot_depth: How many snapshots are kept. Each takes host memory for weights and optimizer state.
        max_lost_share: The share of recent steps, or of the samples, that may be lost before the run is stopped.
            1 sets no limit.
        save_every_n_minutes: How often `last-good.ckpt` is written. None is 30 if there is no ModelCheckpoint, and
            otherwise only before a stop.
        diagnosis_seconds: The time that one diagnosis may take. 0 turns diagnosis off.
        save_data: Whether an incident's folder gets the batch and the weights that `replay` needs.
        sample_id_field: The dotted path or position of a batch field with an id per sample, which reports then give.
        allow_non_finite: The names of parameters, buffers, modules or logged values that are non-finite on purpose.
            A name may hold wildcards, as in "*.mask".
    """

    allow_non_finite: tuple[str, ...] = ()  # for a pickle from before it was an argument
    _has_default_interval = False  # likewise

    def __init__(
        self,
        *,
        on_nan: Literal["recover", "stop", "report"] = "recover",
        heal: Literal["none", "safe", "all"] = "safe",
        monitors: bool = True,
        dirpath: str | os.PathLike | None = None,
        snapshot_every_n_steps: int | None = None,
        snapshot_depth: int = 2,
        max_lost_share: float = 0.2,
        save_every_n_minutes: float | None = None,
        diagnosis_seconds: float = 120.0,
        save_data: bool = True,
        sample_id_field: str | int | None = None,
        allow_non_finite: str | Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.on_nan = arguments.choice("on_nan", on_nan, [each.value for each in OnNaN])
        self.heal = arguments.choice("heal", heal, [each.argument for each in HealLevel])
        self.monitors = arguments.flag("monitors", monitors)
        self.dirpath = arguments.optional_text("dirpath", dirpath, "a path")
        self._has_default_interval = snapshot_every_n_steps is None
        interval = _SNAPSHOT_INTERVAL if snapshot_every_n_steps is None else snapshot_every_n_steps
        self.snapshot_every_n_steps = arguments.whole("snapshot_every_n_steps", interval, 1)
        self.snapshot_depth = arguments.whole("snapshot_depth", snapshot_depth, 1)
        self.max_lost_share = arguments.number("max_lost_share", max_lost_share, 0, 1)
        self.save_every_n_minutes = save_every_n_minutes
        if save_every_n_minutes is not None and not arguments.number("save_every_n_minutes", save_every_n_minutes, 0):
            arguments.refuse("save_every_n_minutes", save_every_n_minutes, "above 0, or None")
        self.diagnosis_seconds = arguments.number("diagnosis_seconds", diagnosis_seconds, 0)
        self.save_data = arguments.flag("save_data", save_data)
        path = str(sample_id_field) if type(sample_id_field) is int else sample_id_field
        self.sample_id_field = arguments.optional_text("sample_id_field", path, 'a path such as "meta.id", a position,')
        self.allow_non_finite = arguments.patterns("allow_non_finite", allow_non_finite)
        try:
            files.filesystem(self.dirpath or ".")
        except (ValueError, ImportError) as error:
            arguments.refuse("dirpath", dirpath, f"a path that fsspec can open ({error})")
        self._incidents: list[Incident] = []

    @property
    def incidents(self) -> list[Incident]:
        """The incidents of this run, oldest first. Of more than 1,000, the first and the latest 500."""
        self._catch_up()
        return list(self._incidents)

    @property
    def bad_samples(self) -> list[BadSample]:
        """The samples that make a step fail, by loader and index. One that failed only by chance is not among them."""
        self._catch_up()
        return self._known_samples().records()

    def on_incident(self, trainer: pl.Trainer, incident: Incident) -> None:
        """Override this to send an alert. It is called on every rank, after recovery and before any stop."""

    def setup(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        """Lightning is iterating over the old list of callbacks, so it gets a new one."""
        missing = [kind for kind in _MONITORS if not any(isinstance(each, kind) for each in trainer.callbacks)]
        if self.monitors:
            trainer.callbacks = [*trainer.callbacks, *(kind() for kind in missing)]
        super().setup(trainer, pl_module, stage)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"incidents": [incident.to_dict() for incident in self._incidents]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """After a stop the code may have been mended, so the finite samples that it failed on get another chance."""
        super().load_state_dict(state_dict)
        memory = decode_memory(self._memory)
        if self._session is None and memory.stopped_with:
            still_bad = [sample for sample in memory.bad_samples if sample.record.cause == Cause.BAD_INPUT.value]
            self._memory.update(encode_memory(replace(memory, bad_samples=BadSamples(still_bad))))

    def _load(self, state: dict[str, Any]) -> None:
        super()._load(state)
        self._incidents = [Incident.from_dict(incident) for incident in state.get("incidents", ())]

    def _known_samples(self) -> BadSamples:
        protection = self._session.engine.protection if self._session else None
        return (protection.parts.records.memory if protection else decode_memory(self._memory)).bad_samples

    def _exclusion(self, loader: Loader, digest: Callable[[int], str | None]) -> Exclusion:
        may_drop = OnNaN(self.on_nan) is OnNaN.RECOVER and self.heal != HealLevel.NONE.argument
        return self._known_samples().exclusion(loader, digest) if may_drop else Exclusion()

    def _role(self, trainer: Any) -> GuardRole:
        timeout = compat.collective_timeout(trainer) if trainer.world_size > 1 else None
        # The other ranks wait in a collective while one replays.
        seconds = min(self.diagnosis_seconds, timeout / 4) if timeout else self.diagnosis_seconds
        minutes = self.save_every_n_minutes or (math.inf if trainer.checkpoint_callbacks else _MINUTES_BETWEEN_SAVES)
        settings = GuardSettings(
            on_nan=OnNaN(self.on_nan),
            heal=HealLevel[self.heal.upper()],
            dirpath=self.dirpath,
            snapshot_interval=self.snapshot_every_n_steps,
            interval_may_stretch=self._has_default_interval and self.snapshot_every_n_steps == _SNAPSHOT_INTERVAL,
            snapshot_depth=self.snapshot_depth,
            max_lost_share=self.max_lost_share,
            seconds_between_saves=60 * minutes,
            diagnosis=DiagnosisSettings(seconds, self.save_data),
            sample_id_field=self.sample_id_field,
            allow_non_finite=self.allow_non_finite,
        )
        memory = decode_memory(self._memory)
        return GuardRole(
            settings, GuardRecords(self._incidents, self._findings, memory, partial(self.on_incident, trainer))
        )
