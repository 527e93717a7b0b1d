"""Living through an exception that the values provoke in an optimizer, or in the user's `optimizer_step`."""

from __future__ import annotations

from dataclasses import replace

from torch.optim import Optimizer

from lightning_nanguard.core.enums import Phase, Provocation, Symptom
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.health import Health, SyncedFlags
from lightning_nanguard.core.steps import Raised
from lightning_nanguard.detection import classify
from lightning_nanguard.engine.fault_handler import FaultHandler
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.engine.inquiry import Inquiry
from lightning_nanguard.engine.step_exceptions import NEVER_PROVOKED
from lightning_nanguard.recovery import evacuation
from lightning_nanguard.utils.errors import release_frames


class UpdateExceptions:
    """The update is left half done. Like any bad update, it is a fault of the next check, and costs a rollback."""

    def __init__(self, fit: Fit, guard: GuardParts, inquiry: Inquiry, handler: FaultHandler) -> None:
        self._fit = fit
        self._guard = guard
        self._inquiry = inquiry
        self._handler = handler
        self._survived: Fault | None = None  # until that check

    def survives(self, optimizer: Optimizer, error: Exception, is_faulted: bool) -> bool:
        """`is_faulted` says that a check of this step has failed already. That fault is then the one to report."""
        record = self._guard.steps.current
        if error is record.error or isinstance(error, NEVER_PROVOKED) or evacuation.lost_by(self._fit.loop.device):
            return False
        record.error = error  # so that it is not examined again on its way out of the step
        if is_faulted and self._guard.is_passive:
            return False
        fault = None
        may_go_on = False
        with self._fit.errors.suppress_and_warn("examining an exception"):
            fault = self._as_fault(optimizer, error)
            may_go_on = fault is not None and not self._guard.is_passive and self._nobody_waits(fault)
        if fault is None:
            return False
        if not may_go_on:
            self._handler.give_up(error, fault)
        release_frames(error)
        if not is_faulted:
            self._survived = fault
            self._fit.checker.raise_flag(SyncedFlags.STEP_RAISED)
        return True

    def find_fault(self, health: Health) -> Fault | None:
        """A collective if any rank has had an exception since the last check."""
        if SyncedFlags.STEP_RAISED not in health.flags:
            return None
        own = self._survived
        self._survived = None
        return classify.agree(self._fit.world, own)

    def _as_fault(self, optimizer: Optimizer, error: Exception) -> Fault | None:
        """None unless the values have provoked it."""
        fault = Fault.at(
            self._guard.steps.current.position,
            Symptom.EXCEPTION,
            Phase.OPTIMIZER,
            raised=Raised.of(error),
            names=self._damaged_parameters(),
            optimizer=self._fit.model.optimizers.position(optimizer),
            needs_rollback=True,
        )
        provocation = Provocation.NON_FINITE if fault.names else self._by_replay(fault, error)
        return provocation and replace(fault, raised=replace(Raised.of(error), provocation=provocation))

    def _damaged_parameters(self) -> tuple[str, ...]:
        """Those that are non-finite, or whose state in an optimizer is."""
        scanner = self._fit.scanner
        in_state = [found.place.parameter or found.place.path for found in scanner.damaged_optimizer_state()]
        return tuple(dict.fromkeys([*scanner.allowlist.damaged(self._fit.model.weights), *in_state]))

    def _by_replay(self, fault: Fault, error: Exception) -> Provocation | None:
        with self._inquiry.in_mid_step(fault) as context:
            return self._guard.diagnoser.provocation_of(context, error)

    def _nobody_waits(self, fault: Fault) -> bool:
        """Other ranks may, in a collective that the optimizer had yet to make."""
        if self._fit.world.size == 1:
            return True
        with self._inquiry.in_mid_step(fault) as context:
            return self._guard.diagnoser.update_is_local(context)
