"""What the guard does about a fault that all ranks have agreed on: diagnose, recover, report."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from lightning_nanguard.checks import inspection
from lightning_nanguard.checks.state import bad_optimizer_state
from lightning_nanguard.diagnosis.casebook import signature
from lightning_nanguard.failures import brief
from lightning_nanguard.guarding import rerun
from lightning_nanguard.guarding.inquiry import Inquiry
from lightning_nanguard.patches import uninterrupted
from lightning_nanguard.records import Incident
from lightning_nanguard.recovery import checkpoint
from lightning_nanguard.recovery.healer import Trial
from lightning_nanguard.recovery.ladder import Rung
from lightning_nanguard.recovery.remedies.base import Case, Remedy
from lightning_nanguard.recovery.remedies.retry import Retry
from lightning_nanguard.reporting import journal, text
from lightning_nanguard.steps import Fault, History

if TYPE_CHECKING:
    from lightning_nanguard.callbacks.guard import NaNGuard
    from lightning_nanguard.guarding.protection import Protection


@dataclass
class _Plan:
    rung: Rung
    skipped: int  # batches whose update never happens
    remedies: list[Remedy] = field(default_factory=list)
    withdrawn: Remedy | None = None
    better: Remedy | None = None  # what a higher `heal` would have done instead of stopping
    restored: int | None = None  # the step of the snapshot
    undone: int = 0  # batches whose update the rollback took back
    intact: bool = True  # the model holds a good state

    @property
    def retries(self) -> bool:
        return any(isinstance(remedy, Retry) for remedy in self.remedies)


class Response:
    def __init__(self, protection: Protection, guard: NaNGuard) -> None:
        self._protection, self._guard = protection, guard
        self._watch, self._window, self._account = protection.watch, protection.window, protection.account
        self._inquiry = Inquiry(self._watch, self._window, protection.snapshots, guard)

    def respond(self, fault: Fault, may_retry: bool) -> bool:
        """A collective. True if the batches were trained on again, which needs a verdict of its own."""
        watch, window, protection = self._watch, self._window, self._protection
        watch.tell("faulted", fault)
        history = self._history(fault)
        scene = self._inquiry.scene(fault, history, protection.applied and fault.phase != "optimizer")
        steps = window.steps
        if not protection.passive:
            self._undo()

        incident = self._inquiry.incident(scene)
        can_retry = may_retry and all(watch.ranks.gather(rerun.is_possible(watch, window, fault)))
        case = Case(incident, fault, history, watch.layout, protection.healer.in_force, can_retry)
        plan = self._plan(case, partial(self._inquiry.trial, scene, incident))
        if not protection.passive:
            self._recover(plan, case)
        window.close(healthy=False)

        incident = _concluded(incident, plan, protection.applied)
        self._account.add(incident, plan.skipped)
        path = self.save() if plan.rung.action == "stop" and plan.intact else None
        self._inquiry.write_report(incident)
        self._account.announce(incident)
        if plan.rung.action == "stop":
            watch.share_findings()
            raise self._account.error(incident, plan.rung.reason, _way_on(path, plan.intact), plan.better)
        if plan.retries:
            rerun.rerun(watch, steps, protection.recorder.rates_at(0, steps[-1].index))
        return plan.retries

    def give_up(self, error: Exception) -> NoReturn:
        """Report an exception that this rank cannot live through, without waiting for the others."""
        watch, ranks = self._watch, self._watch.ranks
        fault = inspection.at(watch.now, "exception", "forward")
        fault.rank, fault.host, fault.evidence["exception"] = ranks.rank, ranks.host, brief(error)
        if ranks.size > 1:
            fault.evidence["ranks"] = f"raised on {ranks.rank} of {ranks.size}"
        incident = self._inquiry.alone(self._inquiry.scene(fault, self._history(fault), self._protection.applied))
        reporting = self._guard.on_nan == "report"
        reason = "one rank raised, and the others wait in a collective of the model's"
        done = "nothing: the exception goes on" if reporting else f"stopped the run: {reason}"
        incident = replace(incident, action="report" if reporting else "stop", done=done)
        self._account.add(incident)
        self._account.announce(incident)
        if ranks.rank != 0:
            watch.output.say_here(text.report(incident))
            with watch.output.writing():
                journal.append(watch.output.folder, incident)
        if reporting:
            raise error
        raise self._account.error(incident, reason, _way_on(None, intact=False)) from error

    def clean_up_alone(self) -> None:
        """After an exception that is not ours. Under DDP a rollback would need ranks that may be gone."""
        if not self._watch.ranks.sharded and self._damaged():
            self._undo()
            if self._watch.ranks.size == 1 and self._damaged():
                self._roll_back(_Plan(Rung("stop"), 0), self._watch.now.index)

    def save(self) -> str | None:
        with self._watch.output.writing():
            return checkpoint.save(self._watch.trainer, self._watch.ranks, self._watch.output.folder)
        return None

    def _history(self, fault: Fault) -> History:
        return self._protection.recorder.history(self._watch.trend, self._watch.stage, fault.step, fault.optimizer or 0)

    def _plan(self, case: Case, trial: Trial) -> _Plan:
        watch, fault, healer, ladder = self._watch, case.fault, self._protection.healer, self._protection.ladder
        plan = _Plan(Rung("skip"), self._window.length + fault.skipped_before)
        if self._guard.on_nan == "recover":
            recurred = case.incident.repeat_of is not None or fault.skipped_before > 0
            with watch.output.failures.contained("choosing a remedy"):
                plan.remedies = healer.choose(case, recurred, trial)
            plan.withdrawn = healer.review(repr(signature(case.incident)), watch.now.index)
        if plan.retries:
            return replace(plan, skipped=0)
        charged = plan.skipped
        if any(not remedy.once for remedy in plan.remedies):  # it gets a chance of its own
            ladder.start_afresh()
            charged, fault = 0, replace(fault, skipped_before=0)
        per_update = max(1, watch.trainer.accumulate_grad_batches)
        plan.rung = ladder.choose(fault, watch.now.index, charged, per_update, case.history.onset is not None)
        if self._guard.on_nan == "stop":
            plan.rung = Rung("stop", "on_nan is 'stop'")
        if self._protection.passive:
            stops = plan.rung.action == "stop" and self._guard.on_nan != "report"
            return _Plan(plan.rung if stops else Rung("report"), 0, intact=False)
        if plan.rung.action == "stop":
            with watch.output.failures.contained("choosing a remedy"):
                plan.better = healer.beyond_level(case, trial)
        return plan

    def _recover(self, plan: _Plan, case: Case) -> None:
        fault, history = case.fault, case.history
        self._watch.layout.drop_gradients()
        unsound = fault.broken or history.onset is not None or fault.symptom == "learning rate"
        if plan.rung.action == "rollback" or (plan.rung.action == "stop" and unsound):
            self._roll_back(plan, history.last_good_step(fault))
            if plan.restored is None and fault.broken:
                plan.rung, plan.intact = Rung("stop", "there is no good state to return to"), False
            elif plan.restored is None and plan.rung.action == "rollback":
                plan.rung = Rung("skip")
        if plan.rung.action == "stop":
            plan.remedies = []
        chosen, plan.remedies = plan.remedies, []
        for remedy in chosen:
            with self._watch.output.failures.contained("applying a remedy"):
                self._protection.healer.adopt(remedy, repr(signature(case.incident)))
                plan.remedies.append(remedy)
                self._inquiry.casebook.doubt()

    def _undo(self) -> None:
        with uninterrupted():
            if kept := self._window.steps and self._window.steps[0].kept:
                kept.undo()
                kept.undo_scales()
            self._watch.gate.forget()

    def _roll_back(self, plan: _Plan, before: int) -> None:
        watch, snapshots = self._watch, self._protection.snapshots
        for snapshot, values in snapshots.choose(before, plan.rung.older):
            snapshots.restore(watch.layout, self._window.carry, snapshot, values, final=plan.rung.action == "stop")
            if not any(watch.ranks.gather(self._damaged())):
                plan.restored, plan.undone = snapshot.step, self._protection.ladder.rolled_back(snapshot.progress)
                watch.trend.rewind(snapshot.step)
                watch.tell("rolled_back")
                return

    def _damaged(self) -> bool:
        layout = self._watch.layout
        model = self._watch.gate.baseline.damaged(layout, layout.state())
        return bool(model or bad_optimizer_state(layout))


def _concluded(incident: Incident, plan: _Plan, applied: bool) -> Incident:
    lost, done = plan.skipped + plan.undone, []
    if plan.restored is not None:
        done.append(f"rolled back to before step {plan.restored}, which lost {text.plural(lost, 'step')}")
    elif plan.skipped and plan.intact:
        what = "the step" if plan.skipped == 1 else f"{plan.skipped} steps"
        partly = "skipped the rest of the step; its earlier updates were finite, and stay"
        done.append(partly if applied else f"skipped {what}; weights, buffers and metrics are as before")
    if plan.withdrawn:
        done.append(f"withdrew the remedy {plan.withdrawn.name}, which did not help")
    done += [remedy.change if remedy.once else f"from now on the guard {remedy.change}" for remedy in plan.remedies]
    if plan.rung.action == "stop":
        done.append(f"stopped the run: {plan.rung.reason}")
    remedy = plan.remedies[-1] if plan.remedies else None
    return replace(
        incident,
        action="repair" if remedy else plan.rung.action,
        done="; ".join(done) or "nothing was changed",
        advice=incident.advice or (remedy.fix if remedy else None),
        remedy=remedy.name if remedy else None,
        lost_steps=lost,
        restored_step=plan.restored,
    )


def _way_on(path: str | None, intact: bool) -> str:
    if path:
        return f"The last good state is restored and saved. Resume with trainer.fit(model, ckpt_path={path!r})."
    if intact:
        return "The model holds the last good state, but it could not be saved: call trainer.save_checkpoint(path)."
    return "No checkpoint was written. Resume from an earlier one; `nanguard check FOLDER` names the newest good one."
