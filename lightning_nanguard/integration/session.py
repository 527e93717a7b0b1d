"""One fit of one trainer: its engine, built from the callbacks of ours that the trainer has."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_nanguard.core.bad_samples import Exclusion
from lightning_nanguard.core.delivery import Loader
from lightning_nanguard.core.enums import RunStatus
from lightning_nanguard.core.setup import Setup
from lightning_nanguard.core.status import Status
from lightning_nanguard.detection.allowlist import NonFiniteAllowlist, matches
from lightning_nanguard.engine.engine import Engine
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts, GuardRecords, GuardSettings
from lightning_nanguard.engine.protection import Protection
from lightning_nanguard.engine.resume import resume
from lightning_nanguard.engine.states import State
from lightning_nanguard.formats.callback_state import encode_memory
from lightning_nanguard.integration import logged
from lightning_nanguard.integration.dispatch import Handlers
from lightning_nanguard.integration.evaluation import EvaluationHooks
from lightning_nanguard.integration.feed import Feed
from lightning_nanguard.integration.locations import run_folder
from lightning_nanguard.integration.loop import LightningLoop
from lightning_nanguard.integration.requeue import requeue_between_steps
from lightning_nanguard.monitors.base import Monitor, MonitorContext
from lightning_nanguard.records import Finding, Incident
from lightning_nanguard.utils import norms
from lightning_nanguard.utils.patches import MethodPatch

_last_fits: WeakKeyDictionary[Any, Status] = WeakKeyDictionary()  # how the latest fit of each trainer has ended


@dataclass(frozen=True)
class GuardRole:
    """What the guard's callback brings to a fit."""

    settings: GuardSettings
    records: GuardRecords


@dataclass(frozen=True)
class MonitorRole:
    """What a monitor's callback brings."""

    build: Callable[[MonitorContext], Monitor]


class Member:
    """A callback that takes part in sessions. Its findings and its memory outlive them."""

    _findings: list[Finding]
    _memory: dict[str, Any]
    _session: Session | None = None
    _is_guard = False

    def _role(self, trainer: Any) -> GuardRole | MonitorRole:
        raise NotImplementedError

    def _exclusion(self, loader: Loader, digest: Callable[[int], str | None]) -> Exclusion:
        """The samples that a loader is to leave out."""
        return Exclusion()

    def _leave(self, trainer: Any) -> None:
        """The session has ended, and its memory is up to date."""


class Session:
    """If building it fails, the trainer and the callbacks are as they were.

    Args:
        finite_before_load: The buffers that held no NaN before a checkpoint was loaded.
        trains: False for a sanity check, and for validation, test or prediction outside a fit. Only the guard takes
            part in those.
    """

    def __init__(
        self, trainer: Any, feed: Feed | None, setup: Setup, finite_before_load: Collection[str], trains: bool
    ) -> None:
        self.loop = LightningLoop(trainer, feed, setup)
        self.trains = trains
        self._trainer = trainer
        self._thread = threading.get_ident()
        self._results_before_validation: dict[str, Tensor] = {}
        self._members = [each for each in trainer.callbacks if isinstance(each, Member) and (trains or each._is_guard)]
        roles = [(member, member._role(trainer)) for member in self._members]
        self._guard = next((member for member, role in roles if isinstance(role, GuardRole)), None)
        guard = next((role for _, role in roles if isinstance(role, GuardRole)), None)

        self._keeper = self._guard or self._members[0]  # of what belongs to the run as a whole
        fit = self.fit = self._build_fit(guard, finite_before_load)
        protection = Protection(fit, GuardParts.build(fit, guard.settings, guard.records)) if guard else None
        if protection and trains:
            resume(fit, protection.parts)
        for member, role in roles:
            if isinstance(role, MonitorRole):
                fit.observer.add(role.build(self._context_for(member)))
        self.engine = Engine(fit, protection)
        if guard and trains:
            self._say_limits()
        if trains:
            fit.progress.begin_training()

        self._undo = ExitStack()
        self._evaluation = EvaluationHooks(trainer, self.loop, protection.evaluator) if protection else None
        if self._evaluation:
            self._undo.callback(self._evaluation.close)
        # A checkpoint of weights only calls no hook of a callback.
        self._undo.enter_context(MethodPatch(trainer, "save_checkpoint", self._save_checkpoint))
        if trains:
            self._undo.enter_context(requeue_between_steps(trainer, self.engine, fit.world))
        for member in self._members:
            member._session = self
            self._undo.callback(self._dismiss, member)

    def evaluation_handlers(self) -> Handlers:
        return self._evaluation.handlers() if self._evaluation else Handlers({}, {}, {})

    def is_listening(self) -> bool:
        """A tuner runs the loop without the user's callbacks, and a replay must not be taken for a step."""
        return self.loop.replaying_thread is None and any(map(self._trainer.callbacks.__contains__, self._members))

    def remember(self, member: Member) -> None:
        """Bring a member's memory up to date."""
        member._memory.pop("trend", None)
        member._memory.pop("runaways", None)
        if member is self._guard and self.engine.protection:
            member._memory.update(encode_memory(self.engine.protection.memory()))
        if member is self._keeper:
            member._memory["trend"] = self.fit.trend.state()
            if runaways := self.fit.progress.losses.state():
                member._memory["runaways"] = runaways

    def begin_validation(self) -> None:
        self.engine.begin_validation()
        self._results_before_validation = dict(self._trainer.callback_metrics)

    def end_validation(self) -> None:
        """A result that is NaN because validation has damaged the model gives way to the one before."""
        protection = self.engine.protection
        was_evaluating = self.engine.state is State.EVALUATING
        self.engine.end_validation()
        if not was_evaluating or protection is None or protection.parts.is_passive or self.loop.capabilities.is_sharded:
            return
        allowlist = self.fit.scanner.allowlist
        bad = [
            name for name in norms.non_finite(self._trainer.callback_metrics) if not matches(name, allowlist.patterns)
        ]
        if bad and allowlist.damaged(self.fit.model.weights_and_buffers()):
            logged.replace_results(self._trainer, bad, self._results_before_validation)

    def close(self, alone: bool) -> None:
        with self._undo:
            if self.trains:
                self.engine.close(alone)
                _last_fits[self._trainer] = self.fit.progress.status()
            else:
                self._close_evaluation(alone)

    def _build_fit(self, guard: GuardRole | None, finite_before_load: Collection[str]) -> Fit:
        """With what the members remember of earlier fits of the same run."""
        incidents = guard.records.incidents if guard else []
        dirpath = guard.settings.dirpath if guard else None
        folder = run_folder(self._trainer, self.loop.world, dirpath, self._keeper._memory, incidents)
        keepers = [self._guard] if self._guard else self._members  # the guard has the findings of all
        earlier: list[Incident | Finding] = [*(finding for each in keepers for finding in each._findings), *incidents]
        earlier.sort(key=lambda record: record.step)
        allowlist = NonFiniteAllowlist()
        if guard:
            allowed = guard.records.memory.allowed
            allowlist = NonFiniteAllowlist(guard.settings.allow_non_finite, allowed, finite_before_load)
        findings = guard.records.findings if guard else None
        fit = Fit.build(self.loop, self.loop.world, folder, earlier, allowlist, findings)
        fit.trend.load(next((each._memory["trend"] for each in self._members if "trend" in each._memory), []))
        fit.progress.losses.load(self._keeper._memory.get("runaways", []))
        return fit

    def _close_evaluation(self, alone: bool) -> None:
        """If all was well, nothing is logged or said."""
        protection = self.engine.protection
        assert protection is not None
        protection.close()
        self.fit.findings.share(self.fit.observer.step, alone)
        progress = self.fit.progress
        if self._trainer.state.fn != "fit":
            progress.finish_evaluation(_last_fits.get(self._trainer))
        if self.fit.reporter.records_stored and progress.state is not RunStatus.RUNNING:  # or training is yet to come
            protection.parts.ledger.log_counts()
            progress.close()
            self.fit.reporter.flush()

    def _dismiss(self, member: Member) -> None:
        self.remember(member)
        member._session = None
        member._leave(self._trainer)

    def _save_checkpoint(self, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        write = partial(save, *args, **kwargs)
        protection = self.engine.protection
        thread = threading.get_ident()
        if self.loop.replaying_thread == thread:
            return
        if thread == self._thread:
            self.engine.save_checkpoint(write)
        elif protection and (self.loop.replaying_thread or self.engine.state in (State.FAULTED, State.RECOVERING)):
            protection.parts.saves.defer(write)
        else:  # another thread can run no check
            write()

    def _context_for(self, member: Member) -> MonitorContext:
        fit = self.fit
        return MonitorContext(
            loop=fit.loop,
            world=fit.world,
            trend=fit.trend,
            errors=fit.errors,
            is_guarded=self._guard is not None,
            earlier_findings=member._findings,
            memory=member._memory,
            current_step=lambda: fit.observer.step,
            report=fit.findings.reporter_for(member._findings),
            fetch=fit.checker.fetch,
            log=fit.reporter.queue_scalars,
            log_layers=fit.reporter.layers,
        )

    def _say_limits(self) -> None:
        if torch.is_anomaly_enabled():
            self.fit.reporter.say(
                "NaNGuard: anomaly detection is on. It slows every step, and raises in backward before the guard has "
                "seen the gradients. Remove detect_anomaly=True: the guard finds the op by replay."
            )
        if self.fit.model.topology.partition:
            self.fit.reporter.say(
                "NaNGuard: under DeepSpeed, bad updates are skipped, and the master weights are checked and rolled "
                "back. Frozen weights are not checked. No step is replayed, so reports name no op, line or sample."
            )
        elif not self.loop.capabilities.sees_gradients:
            self.fit.reporter.say(
                f"NaNGuard: {type(self._trainer.strategy).__name__} owns the gradients and the update. A non-finite "
                "loss is reported, and stops the run if it persists. Nothing else is checked, diagnosed or rolled back."
            )
