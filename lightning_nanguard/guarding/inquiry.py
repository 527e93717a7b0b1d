"""The diagnosis of a fault, across ranks and within its bounds. Whatever goes wrong here costs only the report."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from torch.optim import Optimizer

from lightning_nanguard.compat import lightning as compat
from lightning_nanguard.diagnosis import bundle, casebook, diagnose
from lightning_nanguard.diagnosis.casebook import Casebook
from lightning_nanguard.diagnosis.replay import Change, replay
from lightning_nanguard.diagnosis.scene import Scene
from lightning_nanguard.failures import brief
from lightning_nanguard.guarding.window import Window
from lightning_nanguard.records import Incident
from lightning_nanguard.recovery.remedies.base import Remedy
from lightning_nanguard.recovery.snapshots import Snapshots
from lightning_nanguard.reporting import text
from lightning_nanguard.steps import Fault, History, LastGood

if TYPE_CHECKING:
    from lightning_nanguard.callbacks.guard import NaNGuard
    from lightning_nanguard.watching.watch import Watch


class Inquiry:
    def __init__(self, watch: Watch, window: Window, snapshots: Snapshots, guard: NaNGuard) -> None:
        self._watch, self._window, self._snapshots, self._guard = watch, window, snapshots, guard
        self.casebook = Casebook()
        timeout = compat.collective_timeout(watch.trainer) if watch.ranks.size > 1 else None
        self._seconds = min(guard.diagnosis_seconds, timeout / 4) if timeout else guard.diagnosis_seconds

    def scene(self, fault: Fault, history: History, updated_before: bool) -> Scene:
        watch, window = self._watch, self._window
        steps = [step for step in window.steps if fault.symptom == "gradient" or step.index == fault.step]
        if fault.phase in ("state", "validation"):
            steps = [step for step in (window.previous, *window.steps[:1]) if step]  # those on either side
        elif not steps and window.previous and (fault.skipped_before or window.previous.index == fault.step):
            steps = [window.previous]
        scene = Scene(
            watch.layout, window.carry, fault, steps, 0.0, history, donor=window.healthy, weights=window.weights
        )
        scene.allowed, scene.id_field = set(watch.gate.baseline.allowed), self._guard.sample_id_field
        if updated_before and not fault.spoilt:
            scene.unfaithful.append("an earlier update of the same batch had already moved the weights")
        return scene

    def incident(self, scene: Scene) -> Incident:
        """A collective."""
        fault, ranks = scene.fault, self._watch.ranks
        if first := self.casebook.assumed(fault):
            found = self._repeat(scene, first, None) if ranks.rank == fault.rank else None
        else:
            # A rank that gave up here would leave the others in a broadcast.
            with self._watch.output.failures.contained("reading a snapshot") if ranks.size == 1 else nullcontext():
                self._load_last_good(scene)
            # Collectives spread a bad value to all ranks, but only the one whose batch made it can reproduce it.
            spreads = fault.phase in ("forward", "backward")
            examines = ranks.rank == fault.rank or (spreads and ranks.rank in fault.witnesses)
            found = self.alone(scene) if examines else None
        answers = {rank: answer for rank, answer in enumerate(ranks.gather(found)) if answer is not None}
        best = next((rank for rank, answer in answers.items() if answer.op or answer.phase == "input"), fault.rank)
        incident = answers[best]
        if incident.repeat_of is None:
            incident = ranks.gather(self._saved(scene, incident) if ranks.rank == best else incident)[best]
        self.casebook.add(fault, incident)
        return incident

    def alone(self, scene: Scene) -> Incident:
        """This rank's own diagnosis."""
        watch, fault = self._watch, scene.fault
        incident = diagnose.bare(fault, scene.history)
        if not self._seconds:
            incident = diagnose.partial(incident, "diagnosis is turned off")
        else:
            if watch.ranks.sharded or watch.ranks.loss_only:
                scene.steps = [
                    replace(step, args=None, unreplayable="a sharded step is not replayed") for step in scene.steps
                ]
            scene.deadline = time.monotonic() + self._seconds
            try:
                with watch.taps.paused():
                    incident = diagnose.diagnose(scene, lambda located: self.casebook.original(located) is not None)
            except Exception as error:
                watch.output.failures.warn("diagnosis", f"a diagnosis failed ({brief(error)}). Recovery goes ahead.")
                incident = diagnose.partial(incident, f"the diagnosis raised {brief(error)}")
        if incident.op or incident.phase == "input":
            incident = replace(incident, rank=watch.ranks.rank, host=watch.ranks.host)
        first = self.casebook.original(incident)
        return self._repeat(scene, first, incident) if first else incident

    def trial(self, scene: Scene, incident: Incident, remedy: Remedy) -> bool | None:
        """Whether the failed step is finite and still learns under a remedy; None if unknown. A collective."""
        watch, verdict = self._watch, None
        update = scene.fault.phase == "optimizer"

        @contextmanager
        def around_update(optimizer: Optimizer) -> Iterator[None]:
            with ExitStack() as undo:
                remedy.around_update(watch.layout, optimizer, undo)
                yield

        if watch.ranks.rank == (scene.fault.rank if incident.rank is None else incident.rank) and scene.steps:
            scene.deadline = time.monotonic() + self._seconds
            with ExitStack() as undo, watch.output.failures.contained("trying a remedy"):
                remedy.attach(watch.layout, undo)
                change = Change(
                    weights=scene.good_weights if update else {}, update=update, around_update=around_update
                )
                outcomes = [replay(scene, step, change) for step in scene.steps]
                if all(step.args is not None for step in scene.steps):
                    verdict = all(outcome.finite for outcome in outcomes) and any(
                        outcome.learns for outcome in outcomes
                    )
        return next((answer for answer in watch.ranks.gather(verdict) if answer is not None), None)

    def write_report(self, incident: Incident) -> None:
        if incident.folder and incident.repeat_of is None and self._watch.ranks.rank == (incident.rank or 0):
            with self._watch.output.writing():
                bundle.write_report(incident.folder, incident, text.full_report(incident))

    def _repeat(self, scene: Scene, first: Incident, located: Incident | None) -> Incident:
        with self._watch.output.failures.contained("naming the samples of a repeat"):
            return casebook.repeat(scene, first, located)
        return casebook.repeat(replace(scene, steps=[]), first, located)

    def _saved(self, scene: Scene, incident: Incident) -> Incident:
        watch, folder = self._watch, None
        if not self._seconds:
            return incident
        with watch.output.writing():
            folder = bundle.reserve(watch.output.folder, incident)
            worth_it = self._guard.save_data and not (watch.ranks.sharded or watch.ranks.loss_only)
            if folder and worth_it and not bundle.write_data(folder, scene):
                incident = diagnose.partial(incident, "its data was not saved, being past the cap on disk use")
            incident = replace(incident, folder=folder)
        return incident

    def _load_last_good(self, scene: Scene) -> None:
        """A collective."""
        fault, layout = scene.fault, scene.layout
        if not self._seconds or self._watch.ranks.sharded:
            return
        snapshot, values = next(self._snapshots.choose(scene.history.last_good_step(fault), older=False), (None, {}))
        if snapshot is None:
            return
        keys = {name: f"weight/{name}" for name in layout.parameters}
        if fault.phase in ("state", "validation"):
            keys = {name: keys.get(name, f"buffer/{name}") for name in fault.names}
        weights = {name: values[key].cpu() for name, key in keys.items() if key in values}
        optimizer = layout.optimizers[fault.optimizer or 0]
        state = snapshot.contents.optimizer_state(optimizer, values) if fault.phase == "optimizer" else None
        scene.good = LastGood(snapshot.step, weights, {layout.name(key): e for key, e in (state or {}).items()})
        if spoilt := {name: weights[name] for name in fault.spoilt if name in weights}:
            scene.weights = spoilt | scene.weights
            scene.unfaithful.append(f"the step had damaged weights, which were replayed as of step {snapshot.step}")
