"""Living through an exception that the values of a step provoke in `training_step` or in its backward."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.core import batches
from lightning_nanguard.core.enums import Phase, Provocation, Symptom
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.health import SyncedFlags
from lightning_nanguard.core.steps import Raised, StepRecord
from lightning_nanguard.engine.fault_handler import FaultHandler
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.engine.inquiry import Inquiry
from lightning_nanguard.records import NaNGuardError
from lightning_nanguard.recovery import evacuation
from lightning_nanguard.utils import torch_compat
from lightning_nanguard.utils.errors import release_frames
from lightning_nanguard.utils.patches import MethodPatch

NEVER_PROVOKED = (NaNGuardError, StopIteration, MemoryError, torch.OutOfMemoryError)


class StepExceptions:
    """The exception is caught around the module's own method, since a wrapper such as DDP must end as usual.

    Attributes:
        raised_on_all_ranks: Of the latest such exception.
    """

    def __init__(self, fit: Fit, guard: GuardParts, inquiry: Inquiry, handler: FaultHandler) -> None:
        self.raised_on_all_ranks = False
        self._fit = fit
        self._guard = guard
        self._inquiry = inquiry
        self._handler = handler
        self._steps_have_collectives: bool | None = None  # of their own. None until a healthy one has run.

    def run(self, step: Callable[[], Any]) -> Any:
        """`step` calls the module's `training_step`, through the strategy."""
        topology = self._fit.model.topology
        if topology.wrapper is topology.module and self._fit.world.size == 1:
            return self._attempt(step, (), {})

        def attempt(training_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            patch.remove()
            return self._attempt(training_step, args, kwargs)

        with MethodPatch(topology.module, "training_step", attempt) as patch:
            return step()

    def survives_backward(self, error: Exception) -> bool:
        """Under automatic optimization. If so, every parameter gets the gradient that the loop counts on."""
        record = self._guard.steps.current
        if record.raised or not self._is_provoked(error, record):
            return False
        self._fit.checker.raise_flag(SyncedFlags.STEP_RAISED)
        if not self._guard.is_passive and not self._fit.loop.capabilities.is_sharded:
            with suppress(RuntimeError):  # DDP refuses a second gradient
                loss = self._empty_loss()
                self._fit.checker.add_loss(record.position.step, loss)
                loss.backward()
                return True
        self._handler.give_up(error, _fault_of(record))

    def _attempt(self, training_step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        steps = self._guard.steps  # not the record: an error that it keeps has this frame in its traceback
        iterators = self._fit.tracker.inventory.iterators
        issued = torch_compat.collectives_issued() if self._fit.world.size > 1 else None
        try:
            with steps.current.draws.recording(iterators, self._fit.loop.device) if iterators else nullcontext():
                output = training_step(*args, **kwargs)
        except Exception as error:
            has_issued_none = issued is not None and issued == torch_compat.collectives_issued()
            if not self._is_provoked(error, steps.current):
                raise
            return self._go_on(error, training_step, args, has_issued_none)
        if issued is not None:
            self._steps_have_collectives = self._steps_have_collectives or issued != torch_compat.collectives_issued()
        return output

    def _is_provoked(self, error: Exception, record: StepRecord) -> bool:
        if error is record.error or isinstance(error, NEVER_PROVOKED) or evacuation.lost_by(self._fit.loop.device):
            return False
        record.raised = Raised.of(error)
        provocation = None
        with self._fit.errors.suppress_and_warn("examining an exception"):
            provocation = Provocation.NON_FINITE if self._weights_are_bad() else self._by_replay(error, record)
        record.raised = provocation and replace(Raised.of(error), provocation=provocation)
        record.error = error if provocation else None
        if provocation:  # its frames hold the step's activations, and replays need that memory
            release_frames(error)
        return provocation is not None

    def _weights_are_bad(self) -> bool:
        fit = self._fit
        return not fit.loop.capabilities.is_sharded and bool(fit.scanner.allowlist.damaged(fit.model.weights))

    def _by_replay(self, error: Exception, record: StepRecord) -> Provocation | None:
        with self._inquiry.in_mid_step(_fault_of(record)) as context:
            return self._guard.diagnoser.provocation_of(context, error)

    def _go_on(self, error: Exception, step: Callable[..., Any], args: tuple[Any, ...], has_issued_none: bool) -> Any:
        """Give the loop, and the other ranks, what they expect of a step. Its update will be skipped."""
        model = self._fit.model
        self._fit.checker.raise_flag(SyncedFlags.STEP_RAISED)
        for name, parameter in model.parameters.items():  # `toggle_optimizer` was not undone
            if parameter.requires_grad != (name in model.trainable):
                parameter.requires_grad_(name in model.trainable)
        self.raised_on_all_ranks = self._fit.world.size == 1 or self._weights_are_bad()
        is_automatic = not model.topology.manual
        if not self._guard.is_passive and not self._fit.loop.capabilities.is_sharded:
            # The others may wait in a collective, even if no earlier step has made one. A whole step joins them.
            reference = self._guard.steps.reference
            for batch in [*args[:1], *([reference.batch] if reference and reference.args else [])]:
                if not has_issued_none:
                    break
                issued = torch_compat.collectives_issued()
                with suppress(Exception):
                    return step(batches.map_tensors(batch, _harmless), *args[1:])
                has_issued_none = issued == torch_compat.collectives_issued()
            nobody_waits = is_automatic and has_issued_none and self._steps_have_collectives is False
            if self.raised_on_all_ranks or nobody_waits:
                return self._empty_loss() if is_automatic else None
        self._handler.give_up(error, _fault_of(self._guard.steps.current))

    def _empty_loss(self) -> Tensor:
        """NaN, with a gradient of 0 for every parameter: DDP and a scaler both wait for those."""
        model = self._fit.model
        loss = torch.full((), math.nan, dtype=torch.float32, device=self._fit.loop.device)
        used = [parameter for name, parameter in model.materialised_weights().items() if name in model.trainable]
        if getattr(model.topology.wrapper, "static_graph", False):  # it refuses a gradient where there was none before
            used = [parameter for parameter in used if parameter.grad is not None] or used
        for parameter in used:
            loss = loss + 0 * parameter.sum().real.to(loss)
        return loss


def _fault_of(record: StepRecord) -> Fault:
    return Fault.at(record.position, Symptom.EXCEPTION, Phase.FORWARD, raised=record.raised)


def _harmless(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0) if tensor.is_floating_point() else tensor.clone()
