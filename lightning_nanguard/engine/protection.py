"""The guard's work on every step: keep what it takes to undo it, look at its checks, and take snapshots."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.core.enums import Phase, RunStatus, Symptom
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.health import Health, Observation, Spike, SyncedFlags, UpdateStatus
from lightning_nanguard.core.optimizer_index import parameters_of
from lightning_nanguard.core.state.history import GroupCopies, copy_groups
from lightning_nanguard.core.steps import HookCall, StepPosition, StepRecord
from lightning_nanguard.detection.classify import Check
from lightning_nanguard.detection.probes import WriteLog
from lightning_nanguard.engine.evaluation import Evaluator
from lightning_nanguard.engine.evaluation_faults import EvaluationFaults
from lightning_nanguard.engine.fault_handler import FaultHandler
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.engine.hook_exceptions import HookExceptions
from lightning_nanguard.engine.inquiry import Inquiry, Sighting
from lightning_nanguard.engine.lost_device import report_lost_device
from lightning_nanguard.engine.restorer import Restorer
from lightning_nanguard.engine.sample_keeper import SampleKeeper
from lightning_nanguard.engine.scaler_skips import ScalerSkips
from lightning_nanguard.engine.snapshot_schedule import Due, snapshots_are_cheap
from lightning_nanguard.engine.step_exceptions import StepExceptions
from lightning_nanguard.engine.update_exceptions import UpdateExceptions
from lightning_nanguard.formats.callback_state import GuardMemory
from lightning_nanguard.recovery import evacuation
from lightning_nanguard.reporting.account import Account
from lightning_nanguard.utils import checked_kernels, torch_compat
from lightning_nanguard.utils.rng import RNGState

_FLOAT16_MAX = torch.finfo(torch.float16).max
_NEAR_FLOAT32_MAX = 1e37


@dataclass(slots=True)
class _Step:
    """What the running step has done so far.

    Attributes:
        versions: Of the optimized weights when it began, if they are watched.
        groups: As they were when the running update began.
    """

    versions: list[int] | None = None
    was_checked: bool = False
    has_updated: bool = False
    groups: GroupCopies | None = None


class Protection:
    """The engine calls it at each event. A fault that it finds goes back to the engine, and from there to `handler`."""

    def __init__(self, fit: Fit, guard: GuardParts) -> None:
        self.parts = guard
        self._fit = fit
        fit.progress.account = Account(guard.ledger, guard.records.memory.bad_samples)
        inquiry = Inquiry(fit, guard)
        self.restorer = Restorer(fit, guard)
        samples = self._samples = SampleKeeper(fit, guard)
        self.handler = FaultHandler(fit, guard, inquiry, self.restorer, samples)
        self.evaluator = Evaluator(fit, EvaluationFaults(fit, guard, inquiry, self.handler, samples))
        self.exceptions = StepExceptions(fit, guard, inquiry, self.handler)
        self.update_exceptions = UpdateExceptions(fit, guard, inquiry, self.handler)
        self.hook_exceptions = HookExceptions(fit, guard, inquiry)
        self._scaler_skips = ScalerSkips(fit, guard, inquiry)
        self._step = _Step()
        self._moments_may_overflow = False
        self._update = ExitStack()
        self._validation = ExitStack()
        self._training = ExitStack()

    @property
    def wants_full_check(self) -> bool:
        return self._moments_may_overflow or self.parts.schedule.due is not Due.NO

    @property
    def wants_snapshot_between_steps(self) -> bool:
        return self.parts.schedule.is_postponed and not self.parts.steps.length

    def memory(self) -> GuardMemory:
        allowlist = self._fit.scanner.allowlist
        return replace(
            self.parts.records.memory,
            remedies=self.parts.remedies.saved(),
            allowed=allowlist.learned,
            allow_non_finite=allowlist.patterns,
        )

    def start(self) -> None:
        """The state that training begins with has been checked."""
        fit = self._fit
        self._samples.write()
        checked_kernels.install(fit.loop.device, self._training)
        if not self.parts.is_passive:  # shards differ in size, and all ranks must take the same snapshots
            self.parts.schedule.start(fit.loop.position().step, fit.world.on_all_ranks(snapshots_are_cheap(fit.model)))

    def take_postponed_snapshot(self) -> None:
        self.parts.schedule.take_if_calm(self._fit.tracker.save(), self._fit.loop.position().step, is_high=False)

    def plan_step(self) -> bool:
        """Says whether a snapshot may be taken of the state before it."""
        if self.parts.is_passive or self.parts.steps.length:
            return False
        self.parts.schedule.begin_window()
        return self.parts.schedule.due is not Due.NO

    def begin_step(self, position: StepPosition) -> None:
        fit = self._fit
        guard = self.parts
        guard.remedies.before_step(fit.model)
        guard.aftermath.note_step()
        guard.steps.make_room()
        begins_window = not guard.steps.length
        before = fit.tracker.save(with_large=begins_window)
        guard.steps.append(StepRecord(position, before, fit.loop.save_logged(), delivery=fit.loop.take_delivery()))
        if begins_window and guard.schedule.due is not Due.NO:
            guard.schedule.begin_step(before, position.step, fit.checker.fetch)
        self._step = _Step()
        if guard.saves.time_is_up:
            fit.checker.raise_flag(SyncedFlags.SAVE_DUE)
        if fit.loop.capabilities.can_replay and (fit.model.steps_can_hide_updates or self.wants_full_check):
            fit.checker.probe_step_start()
            self._step.versions = self._weight_versions()

    def keep_batch(self, args: tuple[Any, ...], fields: Mapping[str, Tensor]) -> None:
        steps = self.parts.steps
        steps.keep_batch(args, fields, RNGState.capture(self._fit.loop.device, not steps.needs_all_generators))

    def run_step(self, step: Callable[[], Any]) -> Any:
        return self.exceptions.run(step)

    def run_hook(self, call: HookCall, hook: partial[Any]) -> Any:
        """A hook of the user's between two steps."""
        try:
            result = hook()
        except Exception as error:
            if self.evaluator.is_running or not self.hook_exceptions.survives_between_steps(call.name, hook, error):
                raise
            result = None
        self.probe(call)
        return result

    def probe(self, after: HookCall | None) -> None:
        if self._fit.loop.capabilities.can_replay:
            self._fit.checker.probe_hook(after)

    def before_check(self) -> None:
        if self.parts.schedule.due is not Due.NO and self._weights_have_moved():
            self._fit.checker.raise_flag(SyncedFlags.WEIGHTS_MOVED)

    def note_flags(self, flags: SyncedFlags) -> None:
        self.parts.snapshots.note_host_read()
        self.parts.saves.is_due |= SyncedFlags.SAVE_DUE in flags
        if SyncedFlags.NEW_STAGE in flags and not self.parts.is_passive:
            self.parts.schedule.begin_stage()

    def covering(self, health: Health, writes: WriteLog, position: StepPosition) -> Check:
        steps = self.parts.steps
        return Check(health, writes, steps.records, steps.length, steps.reference, position)

    def find_fault(self, check: Check) -> Sighting | None:
        """A collective if the check is suspect."""
        fault = self.update_exceptions.find_fault(check.health)
        fault = fault or self.parts.detector.find(check) or self._scaler_skips.find_fault(check)
        if fault is None:
            return None
        return self._sighting(fault, check.health, check.writes.guilty_hook() if fault.phase.is_between_steps else None)

    def spike_as_fault(self, spike: Spike, observation: Observation) -> Sighting:
        fault = Fault.at(
            self.parts.steps.current.position,
            Symptom.SPIKE,
            Phase.FORWARD,
            names=(spike.layer,) if spike.layer else (),
            description=spike.description,
            needs_rollback=spike.needs_rollback,
            optimizer=observation.optimizer_index,
        ).seen_by_all(self._fit.world)
        return self._sighting(fault, observation.health, None)

    def after_check(self, observation: Observation, is_faulted: bool) -> None:
        """Of an update, whose fate is now known."""
        fit = self._fit
        health = observation.health
        self._step.was_checked = True
        self._moments_may_overflow = self._could_overflow_moments(observation)
        if observation.status is UpdateStatus.REJECTED:
            for parameter in parameters_of(observation.optimizer):  # clipping and the user's hooks still come
                if parameter.grad is not None:
                    parameter.grad.detach().zero_()
        if health.update and health.update.evaluation:
            return
        self.parts.history.note_rates(observation.step, observation.optimizer_index, health.local.rates)
        if observation.is_high and fit.trend.episode:
            self.parts.history.note_high_gradients(fit.model, observation.optimizer_index, fit.trend.episode.onset)
        if not is_faulted and not self._step.has_updated and self.parts.schedule.due is not Due.NO:
            self._take_snapshot(observation)
        self._step.has_updated |= observation.status is UpdateStatus.APPLIED and not is_faulted

    def begin_update(self, observation: Observation) -> None:
        model = self._fit.model
        self.parts.remedies.around_update(model, observation.optimizer, self._update)
        self._step.groups = copy_groups([observation.optimizer, *model.optimizers.inner])

    def end_update(self) -> None:
        self._fit.tracker.history.note_optimizer_code(self._step.groups or [])
        self._update.close()

    def step_needs_own_check(self, ran_backward: bool) -> bool:
        """Whether the step has ended with something that no check of an update has covered, or soon will."""
        fit = self._fit
        if not fit.loop.capabilities.sees_gradients:
            return fit.checker.has_losses
        if not fit.model.topology.manual:  # a pass without gradients, as for SWA's statistics, stands alone
            return not ran_backward and not self._step.was_checked and self.parts.steps.length == 1
        if self.parts.steps.current.raised and self.exceptions.raised_on_all_ranks:
            return True
        return fit.checker.has_losses if self._step.was_checked else self._has_updated_by_hand()

    def note_own_check(self) -> None:
        """It has passed."""
        if not self._step.was_checked and (
            self._has_updated_by_hand() or not self._fit.loop.capabilities.sees_gradients
        ):
            self._step.has_updated = True
            self.parts.schedule.is_postponed = self.parts.schedule.due is not Due.NO
        self._step.was_checked = True

    def end_healthy_step(self) -> None:
        steps = self.parts.steps
        if self._step.has_updated:
            self.parts.policy.advance(steps.length)
        if self._step.was_checked:
            steps.close(applied=self._step.has_updated)
        self._step = _Step()

    def end_faulted_step(self) -> None:
        self._step = _Step()

    def begin_validation(self) -> None:
        self.parts.remedies.around_validation(self._fit.model, self._validation)

    def leave_validation(self) -> None:
        self._validation.close()

    def interrupt(self, unhandled: Sighting | None) -> None:
        """Other callbacks may save a checkpoint now, so it must not be of a poisoned state.

        Args:
            unhandled: What a check has found in the step that the exception has ended.
        """
        if error := evacuation.lost_by(self._fit.loop.device):
            self.parts.aftermath.forget()
            report_lost_device(self._fit, self.parts, self.handler, error)
            return
        self.parts.aftermath.hide()
        if unhandled and self.parts.is_passive:  # the bad values have gone on to code that refuses them
            with self._fit.errors.suppress_and_warn("a report"):
                self.handler.report_cut_short(unhandled)
        if self._fit.progress.state is RunStatus.RUNNING and not self.parts.is_passive:
            with self._fit.errors.suppress_and_warn("restoring the state after an exception"):
                self.restorer.clean_up_alone()
                # A save waits for the other ranks, which may be gone.
                if self.parts.saves.has_deferred and self._fit.world.size == 1:
                    self.save_unless_damaged(self.parts.saves.write_deferred)

    def save_unless_damaged(self, write: Callable[[], None]) -> None:
        """After the fit has ended. Several ranks could no longer agree on that, so there it is always written."""
        fit = self._fit
        if self.parts.is_passive or fit.world.size > 1 or not fit.scanner.is_damaged():
            write()
        else:
            fit.reporter.say("NaNGuard: a checkpoint was not written, because the model holds non-finite values.")

    def close(self) -> None:
        self._training.close()
        self.evaluator.end(alone=True)
        self._update.close()
        self._validation.close()
        self.parts.aftermath.hide()
        self.parts.remedies.detach()
        self.parts.snapshots.clear()

    def _sighting(self, fault: Fault, health: Health, guilty_hook: HookCall | None) -> Sighting:
        weights = {}
        if self.parts.is_passive and health.update and self._fit.loop.capabilities.sees_gradients:
            with self._fit.errors.suppress_and_warn("copying the weights for a diagnosis"):  # it comes after the update
                weights = {
                    name: torch_compat.local(each).detach().to("cpu", copy=True)
                    for name, each in self._fit.model.parameters.items()
                }
        return Sighting(fault, guilty_hook, weights, follows_update=self._step.has_updated)

    def _take_snapshot(self, observation: Observation) -> None:
        """The weights have just given a finite step, and are not yet updated."""
        first = self.parts.steps.records[0]
        schedule = self.parts.schedule
        if SyncedFlags.WEIGHTS_MOVED in observation.health.flags or first.state is None:
            schedule.is_postponed = True
        elif schedule.take_if_calm(first.state, first.position.step, observation.is_high) and observation.is_usable:
            self.parts.history.note_calm_gradients(self._fit.model, observation.optimizer_index)

    def _could_overflow_moments(self, observation: Observation) -> bool:
        """A second moment that overflows leaves the weights finite, and stuck."""
        norm = observation.health.grad_norm or 0.0
        if not observation.is_usable or norm < math.sqrt(_FLOAT16_MAX):
            return False
        has_half = any(weight.dtype == torch.float16 for weight in parameters_of(observation.optimizer))
        return has_half or norm > math.sqrt(_NEAR_FLOAT32_MAX)

    def _has_updated_by_hand(self) -> bool:
        if self._step.versions is None or not self._fit.model.topology.manual:
            return False
        return not self._fit.model.optimizers.optimized or self._weights_have_moved()

    def _weights_have_moved(self) -> bool:
        return self._step.versions is not None and self._step.versions != self._weight_versions()

    def _weight_versions(self) -> list[int]:
        return torch_compat.versions(self._fit.model.optimizers.optimized.values())
