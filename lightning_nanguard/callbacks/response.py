"""What the guard does about a fault that all ranks have agreed on: diagnose, recover, report."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from lightning_nanguard import batches, tensors
from lightning_nanguard.callbacks.inquiry import Inquiry
from lightning_nanguard.checks import inspection
from lightning_nanguard.checks.devices import Devices
from lightning_nanguard.checks.history import Recorder
from lightning_nanguard.compat import lightning as compat
from lightning_nanguard.diagnosis.casebook import signature
from lightning_nanguard.patches import brief, uninterrupted
from lightning_nanguard.records import Incident, NaNGuardError
from lightning_nanguard.recovery import checkpoint
from lightning_nanguard.recovery.healer import Healer
from lightning_nanguard.recovery.ladder import Ladder, Rung
from lightning_nanguard.recovery.remedies.base import Case, Remedy, override
from lightning_nanguard.recovery.remedies.retry import Retry
from lightning_nanguard.recovery.snapshots import Snapshots
from lightning_nanguard.reporting import journal, text
from lightning_nanguard.steps import Fault, RandomState, Step

if TYPE_CHECKING:
    from lightning_nanguard.callbacks.guard import NaNGuard
    from lightning_nanguard.callbacks.protection import Protection

MOST_INCIDENTS = 1000  # kept in memory and in checkpoints: the first half and the latest half


class Response:
    def __init__(self, protection: Protection, guard: NaNGuard) -> None:
        watch = self._watch = protection.watch
        self._protection, self._guard, self._window = protection, guard, protection.window
        self._counts = protection.memory.setdefault("counts", {"causes": {}, "skipped": 0, "lost": 0, "rollbacks": 0})
        output = watch.output
        self.snapshots = Snapshots(guard.snapshot_depth, watch.ranks, output.folder, output.failures, output.say)
        self.ladder = Ladder(guard.max_lost_share, guard.snapshot_every_n_steps, watch.first_step)
        self.healer = Healer("none" if protection.passive else guard.heal, protection.memory.get("remedies", []))
        self.recorder, self._devices = Recorder(), Devices(watch.ranks.size)
        self._inquiry = Inquiry(watch, self._window, self.snapshots, guard)
        self._retrying = False
        self.state = "running"

    def respond(self, fault: Fault) -> None:
        watch, window, passive = self._watch, self._window, self._protection.passive
        watch.tell("faulted", fault)
        history = self.recorder.history(watch.trend, watch.stage, fault.step, fault.optimizer or 0)
        scene = self._inquiry.scene(fault, history, self._protection.applied and fault.phase != "optimizer")
        steps, skipped = window.steps, window.length + fault.skipped_before
        if not passive:
            self._undo(steps)
        incident = self._inquiry.incident(scene)

        case = Case(incident, fault, history, watch.layout, self.healer.in_force, self._can_retry(fault))
        trial = partial(self._inquiry.trial, scene, incident)
        remedies, notes = self._choose_remedies(case, trial)
        retry = any(isinstance(remedy, Retry) for remedy in remedies)
        if any(not remedy.once for remedy in remedies):
            self.ladder.start_afresh()
        rung = Rung("skip")
        if not retry:
            per_update = max(1, watch.trainer.accumulate_grad_batches)
            rung = self.ladder.choose(fault, watch.now.index, skipped, per_update, history.onset is not None)
        if passive and not (watch.ranks.loss_only and self._guard.on_nan != "report"):
            rung = Rung("report")
        elif self._guard.on_nan == "stop":
            rung = Rung("stop", "on_nan is 'stop'")
        elif passive and rung.action != "stop":
            rung = Rung("report")
        better = self.healer.beyond_level(case, trial) if rung.action == "stop" and not passive else None

        restored, undone = None, 0
        if not passive:
            watch.layout.drop_gradients()
            stop_needs_it = rung.action == "stop" and (
                fault.broken or history.onset is not None or fault.symptom == "learning rate"
            )
            if rung.action == "rollback" or stop_needs_it:
                restored, undone = self._roll_back(fault.step if history.onset is None else history.onset, rung)
                if restored is None and fault.broken:
                    rung = Rung("stop", "there is no good state to return to")
        intact = not passive and (restored is not None or not fault.broken)
        remedies = [] if rung.action == "stop" else remedies
        for remedy in remedies:
            self.healer.adopt(remedy, repr(signature(incident)))
            self._inquiry.casebook.doubt()
        window.close(healthy=False)

        skipped = 0 if retry or passive else skipped
        done = [_what_was_done(rung, skipped, restored, undone, retry, self._protection.applied), *notes]
        done += [f"{'' if remedy.once else 'from now on the guard '}{remedy.change}" for remedy in remedies]
        lasting = remedies[-1] if remedies and not remedies[-1].once else None
        incident = replace(
            incident,
            action="repair" if remedies else "skip" if rung.action == "rollback" and restored is None else rung.action,
            done="; ".join(filter(None, done)),
            advice=incident.advice or (lasting.fix if lasting else None),
            remedy=remedies[-1].name if remedies else None,
            lost_steps=skipped + undone,
        )
        self._counts["skipped"] += skipped
        path = self.save() if rung.action == "stop" and intact else None
        self._report(incident)
        if rung.action == "stop":
            self.state = "stopped"
            watch.share_findings()
            raise NaNGuardError(self._stop_message(incident, rung.reason, path, intact, better), incident)
        if retry:
            self._retry(steps)

    def give_up(self, error: Exception) -> None:
        """Report an exception that this rank cannot live through, without waiting for the others."""
        watch, step = self._watch, self._watch.now
        fault = inspection.at(step, "exception", "forward")
        fault.rank, fault.host, fault.evidence["exception"] = watch.ranks.rank, watch.ranks.host, brief(error)
        if watch.ranks.size > 1:
            fault.evidence["ranks"] = f"raised on {watch.ranks.rank} of {watch.ranks.size}"
        history = self.recorder.history(watch.trend, watch.stage, step.index, 0)
        incident = self._inquiry.alone(self._inquiry.scene(fault, history, self._protection.applied))
        if self._guard.on_nan == "report":
            self._report(replace(incident, done="nothing: on_nan is 'report', so the exception goes on"))
            raise error
        incident = replace(
            incident, action="stop", done="ended the job: the other ranks wait in a collective of the model's"
        )
        self._report(incident)
        if watch.ranks.rank != 0:
            with watch.output.writing():
                journal.append(watch.output.folder, incident)
        self.state = "stopped"
        raise NaNGuardError(f"{text.report(incident)}\nResume from your last checkpoint.", incident) from error

    def clean_up_alone(self) -> None:
        """After an exception that is not ours. Under DDP a rollback would need ranks that may be gone."""
        watch = self._watch
        if watch.ranks.sharded or not self._damaged():
            return
        self._undo(self._window.steps)
        if watch.ranks.size == 1 and self._damaged():
            self._roll_back(watch.now.index, Rung("stop"))

    def save(self) -> str | None:
        with self._watch.output.writing():
            return checkpoint.save(self._watch.trainer, self._watch.ranks, self._watch.output.folder)
        return None

    def log_counts(self) -> None:
        counts, remedies = self._counts, self.healer.in_force
        self._watch.log(
            {
                "incidents": sum(counts["causes"].values()),
                "skipped_steps": counts["skipped"],
                "rollbacks": counts["rollbacks"],
            }
            | {f"cause/{cause}": count for cause, count in counts["causes"].items()}
            | ({"lost_steps": counts["lost"], "remedies": len(remedies)} if counts["causes"] else {})
        )
        self._watch.output.status(
            {
                "state": self.state,
                "steps": self._watch.now.index + 1,
                "causes": counts["causes"],
                "lost_steps": counts["lost"],
                "rollbacks": counts["rollbacks"],
                "remedies": [{"name": r.name, "change": r.change, "fix": r.fix} for r in remedies],
            }
        )

    def sum_up(self) -> None:
        counts, output = self._counts, self._watch.output
        self.log_counts()
        self._watch.flush_scalars()
        if summary := text.summary(counts["causes"], counts["lost"], counts["rollbacks"], self._protection.findings):
            lines = [
                f"  Removed now: the remedy that {r.change}. To make it last, {r.fix}." for r in self.healer.in_force
            ]
            output.say(
                "\n".join([summary, *map(text.printable, [*lines, f"  Details: nanguard show {output.folder}"])])
            )

    def _choose_remedies(self, case: Case, trial: partial[bool | None]) -> tuple[list[Remedy], list[str]]:
        if self._guard.on_nan != "recover":
            return [], []
        recurred = case.incident.repeats is not None or case.fault.skipped_before > 0
        remedies = self.healer.choose(case, recurred, trial)
        withdrawn = self.healer.review(repr(signature(case.incident)), self._watch.now.index)
        return remedies, [f"withdrew the remedy {withdrawn.name}, which did not help"] if withdrawn else []

    def _undo(self, steps: list[Step]) -> None:
        with uninterrupted():
            if steps and steps[0].kept:
                steps[0].kept.undo()
                steps[0].kept.undo_scales()
            self._watch.gate.forget()

    def _roll_back(self, before: int, rung: Rung) -> tuple[int | None, int]:
        """The step of the snapshot that was restored, and the number of batches undone."""
        watch = self._watch
        for snapshot, values in self.snapshots.choose(before, rung.older):
            self.snapshots.restore(watch.layout, self._window.carry, snapshot, values, final=rung.action == "stop")
            if not any(watch.ranks.gather(self._damaged())):
                undone = self.ladder.rolled_back(snapshot.progress)
                self._counts["rollbacks"] += 1
                watch.trend.rewind(snapshot.step)
                watch.tell("rolled_back", snapshot.step)
                return snapshot.step, undone
        return None, 0

    def _damaged(self) -> bool:
        layout, baseline = self._watch.layout, self._watch.gate.baseline
        return bool(
            baseline.damaged(layout, layout.weights | layout.buffers()) or tensors.non_finite(layout.optimizer_state())
        )

    def _can_retry(self, fault: Fault) -> bool:
        window, watch = self._window, self._watch
        whole = 0 < window.length == len(window.steps) and all(step.args for step in window.steps)
        possible = whole and not fault.broken and not self._retrying and fault.optimizer is not None
        return possible and watch.layout.module.automatic_optimization and bool(compat.batch_runner(watch.trainer))

    def _retry(self, steps: list[Step]) -> None:
        """The counters, the rates and the random numbers are for a moment as they were in the failed step."""
        watch, protection = self._watch, self._protection
        run, device = compat.batch_runner(watch.trainer), watch.ranks.device
        assert run is not None
        with ExitStack() as undo:
            undo.callback(RandomState.take(device).put, device)
            undo.callback(compat.set_counters(watch.trainer, steps[0].global_step, steps[0].epoch))
            for group, rate in zip(watch.layout.optimizers[0].param_groups, self.recorder.rates_at(0, steps[-1].index)):
                override(group, "lr", rate, undo)
            for step in steps:
                assert step.random is not None
                step.random.put(device)
                watch.begin(Step(step.index, step.epoch, step.batch_idx, step.global_step))
                run(batches.clone(step.args), step.batch_idx, step is steps[-1])
                watch.end()
        self._retrying = True
        try:
            protection.step_end(watch.now)
        finally:
            self._retrying = False

    def _report(self, incident: Incident) -> None:
        watch, counts, kept = self._watch, self._counts, self._guard._incidents
        counts["causes"] = dict(Counter(counts["causes"]) + Counter([incident.cause]))
        counts["lost"] += incident.lost_steps
        kept.append(incident)
        del kept[MOST_INCIDENTS // 2 : -MOST_INCIDENTS // 2]
        self._inquiry.write_report(incident)
        watch.output.incident(incident)
        if suspicion := self._devices.observe(incident):
            self._protection.find("suspect-device", "warning", f"rank {incident.rank} on {incident.host}", suspicion)
        self.log_counts()
        watch.flush_scalars()
        if incident.repeats is None:
            watch.output.flush()
        with watch.output.failures.contained("on_incident"):
            self._guard.on_incident(watch.trainer, incident)

    def _stop_message(
        self, incident: Incident, reason: str, path: str | None, intact: bool, better: Remedy | None
    ) -> str:
        first = next(
            (kept for kept in self._guard._incidents if kept.step == incident.repeats and kept.repeats is None),
            incident,
        )
        lines = [f"NaNGuard stopped the run at step {self._watch.now.index}: {reason}."]
        if path:
            lines.append(
                f"The last good state is restored and saved. Resume with trainer.fit(model, ckpt_path={path!r})."
            )
        elif intact:
            lines.append(
                "The model holds the last good state, but it could not be saved: call trainer.save_checkpoint(path)."
            )
        else:
            lines.append(
                "No checkpoint was written. Resume from an earlier one; `nanguard check FOLDER` names the newest good one."
            )
        if better:
            lines.append(f'NaNGuard(heal="{better.level}") has a remedy for this: it {better.change}.')
        return "\n".join([*map(text.printable, lines), text.report(replace(first, done=None))])


def _what_was_done(rung: Rung, skipped: int, restored: int | None, undone: int, retry: bool, applied: bool) -> str:
    if rung.action == "report":
        return "nothing was changed"
    parts = []
    if restored is not None:
        parts.append(f"rolled back to before step {restored}, which lost {text.plural(skipped + undone, 'step')}")
    elif skipped and applied:
        parts.append(
            "skipped the rest of the step; its earlier updates were finite and stay, buffers and metrics are as before it"
        )
    elif skipped and rung.reason != "there is no good state to return to":
        what = "the step" if skipped == 1 else f"{skipped} steps"
        parts.append(f"skipped {what}; weights, buffers and metrics are as before")
    return "; ".join([*parts, f"stopped the run: {rung.reason}"] if rung.action == "stop" else parts)
