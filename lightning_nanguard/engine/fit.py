"""The parts that every fit has, with or without a guard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from torch.optim import Optimizer

from lightning_nanguard.core.loop import TrainingLoop
from lightning_nanguard.core.model_index import ModelIndex, common_place
from lightning_nanguard.core.optimizer_index import parameters_of
from lightning_nanguard.core.state.tracker import StateTracker
from lightning_nanguard.core.trend import Trend
from lightning_nanguard.core.world import World
from lightning_nanguard.detection.allowlist import NonFiniteAllowlist
from lightning_nanguard.detection.health import HealthChecker
from lightning_nanguard.detection.scanner import StateScanner
from lightning_nanguard.engine.findings import FindingBoard
from lightning_nanguard.engine.observer import Observer
from lightning_nanguard.formats.run_folder import RunFolder
from lightning_nanguard.records import Finding, Incident
from lightning_nanguard.reporting.curves import Curves
from lightning_nanguard.reporting.progress import Progress
from lightning_nanguard.reporting.reporter import Reporter
from lightning_nanguard.utils.errors import ErrorLog

_T = TypeVar("_T")


@dataclass(frozen=True)
class Fit:
    """What the engine, the guard and the monitors of one fit share."""

    loop: TrainingLoop
    world: World
    errors: ErrorLog
    reporter: Reporter
    findings: FindingBoard
    curves: Curves
    progress: Progress
    tracker: StateTracker
    scanner: StateScanner
    checker: HealthChecker
    trend: Trend
    observer: Observer

    @classmethod
    def build(
        cls,
        loop: TrainingLoop,
        world: World,
        folder: RunFolder,
        earlier_records: Sequence[Incident | Finding],
        allowlist: NonFiniteAllowlist,
        guards_findings: list[Finding] | None,
    ) -> Fit:
        errors = ErrorLog()
        reporter = Reporter(folder, earlier_records, loop.loggers, errors, world.rank)
        tracker = StateTracker(loop.topology)
        scanner = StateScanner(tracker, allowlist, loop.checkpointed_attributes)
        trend = Trend()
        findings = FindingBoard(reporter, world, guards_findings)
        progress = Progress(reporter, trend, loop.position().step, findings.of_the_run, partial(_name_of, tracker))
        return cls(
            loop=loop,
            world=world,
            errors=errors,
            reporter=reporter,
            findings=findings,
            progress=progress,
            curves=Curves(reporter, loop.loggers),
            tracker=tracker,
            scanner=scanner,
            checker=HealthChecker(scanner, world, loop.capabilities),
            trend=trend,
            observer=Observer(loop, trend, progress, errors),
        )

    @property
    def model(self) -> ModelIndex:
        return self.tracker.model

    def attempt(self, task: str, work: Callable[[], _T]) -> _T | None:
        """For work with collectives that training can do without. None on all ranks if it fails on any."""
        with self.errors.suppress_and_warn(task):
            return self.world.together(work)
        return None

    def allowed_non_finite(self, model: ModelIndex) -> set[str]:
        """The weights and buffers that are so on purpose."""
        return {name for name in model.weights_and_buffers() if self.scanner.allowlist.tolerance(name)}


def _name_of(tracker: StateTracker, optimizer: Optimizer) -> str:
    """By the module that it trains, such as "generator (Adam 0)"."""
    model = tracker.model
    place = common_place(map(model.name, parameters_of(optimizer)))
    own = f"{type(optimizer).__name__} {model.optimizers.position(optimizer) or 0}"
    return f"{place} ({own})" if place else own
