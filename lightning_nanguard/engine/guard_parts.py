"""The guard's settings, and the parts that they configure."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lightning_nanguard.core.enums import HealLevel, OnNaN
from lightning_nanguard.detection.detector import FaultDetector
from lightning_nanguard.detection.history import HistoryRecorder
from lightning_nanguard.diagnosis.diagnoser import Diagnoser, DiagnosisSettings
from lightning_nanguard.engine.aftermath import Aftermath
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.saves import Saves
from lightning_nanguard.engine.snapshot_schedule import SnapshotSchedule
from lightning_nanguard.engine.step_buffer import StepBuffer
from lightning_nanguard.formats.callback_state import GuardMemory
from lightning_nanguard.formats.incident_folder import IncidentFolders
from lightning_nanguard.records import Finding, Incident
from lightning_nanguard.recovery.policy import RecoveryPolicy
from lightning_nanguard.recovery.remedy_manager import RemedyManager
from lightning_nanguard.recovery.snapshots import Snapshots
from lightning_nanguard.reporting.ledger import Ledger


@dataclass(frozen=True, kw_only=True)
class GuardSettings:
    """The arguments of `NaNGuard`, with their defaults resolved for one trainer."""

    on_nan: OnNaN
    heal: HealLevel
    dirpath: str | None
    snapshot_interval: int
    snapshot_depth: int
    max_lost_share: float
    seconds_between_saves: float
    diagnosis: DiagnosisSettings
    sample_id_field: str | None
    allow_non_finite: tuple[str, ...]
    interval_may_stretch: bool = False


@dataclass(frozen=True)
class GuardRecords:
    """What the callback keeps beyond a fit. The lists are filled in place."""

    incidents: list[Incident]
    findings: list[Finding]
    memory: GuardMemory
    on_incident: Callable[[Incident], None]


@dataclass(frozen=True)
class GuardParts:
    """What the guard's work on healthy steps and its work on faults share.

    Attributes:
        is_passive: It may change nothing, because the user or the strategy says so.
        heals: What it may do to go on. Nothing, if it is passive or is to stop at a fault.
        may_replay: Each rank can replay a step alone, and the user has not turned that off.
    """

    settings: GuardSettings
    records: GuardRecords
    is_passive: bool
    heals: HealLevel
    may_replay: bool
    steps: StepBuffer
    detector: FaultDetector
    history: HistoryRecorder
    diagnoser: Diagnoser
    policy: RecoveryPolicy
    remedies: RemedyManager
    snapshots: Snapshots
    schedule: SnapshotSchedule
    aftermath: Aftermath
    saves: Saves
    ledger: Ledger

    @classmethod
    def build(cls, fit: Fit, settings: GuardSettings, records: GuardRecords) -> GuardParts:
        loop = fit.loop
        reporter = fit.reporter
        is_passive = settings.on_nan is OnNaN.REPORT or not loop.capabilities.sees_gradients
        interval = settings.snapshot_interval
        policy = RecoveryPolicy(settings.max_lost_share, interval, loop.position().step, loop.planned_steps())
        remedies = RemedyManager(HealLevel.NONE if is_passive else settings.heal, records.memory.remedies)
        replicated = not loop.capabilities.is_sharded
        folder = reporter.run_folder
        snapshots = Snapshots(
            settings.snapshot_depth, fit.world, replicated, folder.preferred, fit.errors, reporter.say
        )
        folders = IncidentFolders(folder, (each.folder for each in records.incidents if each.folder))
        return cls(
            settings=settings,
            records=records,
            is_passive=is_passive,
            heals=settings.heal if settings.on_nan is OnNaN.RECOVER and not is_passive else HealLevel.NONE,
            may_replay=settings.diagnosis.seconds > 0 and loop.capabilities.can_replay,
            steps=StepBuffer(fit.checker.accumulated_is_finite, lambda: fit.tracker.history.steps_carry_attributes),
            detector=FaultDetector(fit.scanner, fit.world, loop.capabilities, reports_only=is_passive),
            history=HistoryRecorder(fit.world.device),
            diagnoser=Diagnoser(settings.diagnosis, fit.world, folders, fit.errors, reporter.writing),
            policy=policy,
            remedies=remedies,
            snapshots=snapshots,
            schedule=SnapshotSchedule(
                snapshots, fit.tracker, policy, fit.trend, fit.world, interval, settings.interval_may_stretch
            ),
            aftermath=Aftermath(fit),
            saves=Saves(fit, None if is_passive else settings.seconds_between_saves),
            ledger=Ledger(
                reporter,
                records.incidents,
                records.memory.tally,
                lambda: [remedy.note() for remedy in remedies.in_force],
                settings.max_lost_share,
            ),
        )
