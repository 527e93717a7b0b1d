"""A step as a replay runs it: forward, backward and the checks of both."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.core import batches
from lightning_nanguard.core.enums import Split
from lightning_nanguard.core.evaluation import EvaluationStep, edited_in_place
from lightning_nanguard.core.optimizer_index import parameters_of
from lightning_nanguard.core.state.places import Role
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.replay.collectives import collectives_answered_locally
from lightning_nanguard.diagnosis.replay.mode import Abort, ReplayMode
from lightning_nanguard.diagnosis.replay.sandbox import Sandbox, sandbox
from lightning_nanguard.diagnosis.replay.terms import FailedIn, ReplayOverrides, ReplayResult
from lightning_nanguard.diagnosis.replay.whole_weights import WholeWeights
from lightning_nanguard.diagnosis.tracing.dataflow import Source
from lightning_nanguard.diagnosis.tracing.provenance import Provenance
from lightning_nanguard.diagnosis.tracing.sites import Site, Sites
from lightning_nanguard.diagnosis.tracing.tracer import Tracer
from lightning_nanguard.utils import norms, sharding, tensors
from lightning_nanguard.utils.errors import ended_frames, release_frames
from lightning_nanguard.utils.patches import Patch, patch_for_this_thread
from lightning_nanguard.utils.rng import RNGState

_RECAST: dict[torch.dtype | None, dict[torch.dtype, torch.dtype]] = {
    None: {},
    torch.float32: dict.fromkeys(tensors.HALF, torch.float32),
    torch.bfloat16: {torch.float16: torch.bfloat16},
    torch.float64: dict.fromkeys((*tensors.HALF, torch.float32), torch.float64),
}


class Finished(Abort):
    """The replay has seen what it came for."""

    def __init__(self, failed_in: FailedIn | None = None, provenance: Provenance | None = None) -> None:
        self.failed_in = failed_in
        self.provenance = provenance


class StepReplay:
    """Stands in for the training loop, and ends at the first non-finite loss or gradient. No update is applied."""

    def __init__(
        self, context: DiagnosisContext, record: StepRecord, overrides: ReplayOverrides, tracer: Tracer | None
    ) -> None:
        self._context = context
        self._loop = context.loop
        self._model = context.model
        self._record = record
        self._overrides = overrides
        self._tracer = tracer
        self._mode = ReplayMode(context.deadline, _RECAST[overrides.dtype], tracer or overrides.observer)
        self._loss_scale = overrides.loss_scale or context.fault.loss_scale or 1.0
        self._step_patches = ExitStack()
        self._weights: dict[str, Tensor] = {}
        self._whole: WholeWeights | None = None
        self._collectives: list[str] = []
        self._backward_ran = False
        self._raised_at: Site | None = None
        self._drew = False
        self._drew_anew = False
        self._gradient_norms: dict[str, float] = {}
        self._names: tuple[str, ...] = ()
        self._losses: list[float] = []

    def result(self, failed_in: FailedIn | None, provenance: Provenance | None) -> ReplayResult:
        return ReplayResult(
            failed_in=failed_in,
            provenance=provenance,
            half=frozenset(self._tracer.half if self._tracer else ()),
            used_collectives=bool(self._collectives),
            raised_at=self._raised_at,
            last_check=self._tracer.last_check if self._tracer else None,
            drew=self._drew,
            drew_anew=self._drew_anew,
            drew_elsewhere=self._tracer is not None and self._tracer.unsaved.has_draws(self._record),
            edited_unsaved=self._tracer is not None and self._tracer.unsaved.has_edits(self._record),
            names=self._names,
            losses=tuple(self._losses),
            gradient_norms=self._gradient_norms,
        )

    def start(self) -> None:
        context = self._context
        other_values = {**context.weights, **self._overrides.weights}
        needed = {*context.allowed, *context.fault.corrupted_weights, *(self._overrides.updated or ())}
        with ExitStack() as stack:
            box = stack.enter_context(
                sandbox(self._loop, context.tracker, self._record, other_values, self._cast, context.shards, needed)
            )
            self._weights = box.weights
            self._whole = box.whole
            if self._overrides.offloads:
                stack.enter_context(torch.autograd.graph.save_on_cpu())
            batch = self._record.batch if self._overrides.batch is None else self._overrides.batch
            batch = batches.map_tensors(batches.clone(batch), self._cast)
            sound_buffers = self._model.buffers().keys() - norms.non_finite(self._model.buffers()) - {*context.allowed}
            self._seed(box, batch)
            self._intercept(stack)
            stack.enter_context(self._overrides.around_step())
            stack.callback(self._mode.restore)
            stack.callback(self._note_draws, RNGState.capture(self._loop.device))
            with self._mode:
                if self._overrides.instead:
                    self._overrides.instead()
                    self._check(FailedIn.STATE, self._overrides.also_checked)
                    self._check_state(FailedIn.STATE, context.fault.names)
                else:
                    self._step((batch, *(self._record.args or ())[1:]), box)
                    self._check_state(FailedIn.GRADIENT, context.fault.corrupted_weights)
                    self._check_state(FailedIn.BUFFER, sorted(sound_buffers))
                    self._check_last(batch)

    def _check_last(self, batch: Any) -> None:
        """A value that has gone through NumPy or a Python number has lost its record."""
        with self._mode.paused():
            named = self._overrides.checked_last() if self._overrides.checked_last else {}
        try:
            self._check(FailedIn.STATE, named)
        except Finished as finished:
            raise Finished(FailedIn.STATE, finished.provenance or self._last_non_finite(batch)) from None

    def _note_draws(self, before: RNGState) -> None:
        others_have_moved = before.others_have_moved()
        now = RNGState.capture(self._loop.device, torch_only=True)
        pairs = [(before.cpu, now.cpu), (before.accelerator, now.accelerator)]
        self._drew = others_have_moved or any(a is not None and b is not None and not a.equal(b) for a, b in pairs)
        self._drew_anew = others_have_moved and self._record.rng is not None and self._record.rng.is_torch_only

    def _seed(self, box: Sandbox, batch: Any) -> None:
        if self._tracer is None:
            return
        context = self._context
        attributes = box.inventory.named_tensors(Role.ATTRIBUTE, Role.HELD_MODULE)
        gradients = {name: weight.grad for name, weight in box.weights.items() if weight.grad is not None}
        fields = batches.tensors_in(batch)
        usual_fields = fields.keys() - context.fault.bad_inputs if context.reference else ()
        self._tracer.seed(Source.ATTRIBUTE, attributes, may_be_infinite=attributes)
        self._tracer.seed(Source.BUFFER, self._model.buffers(), may_be_infinite=context.allowed)
        self._tracer.seed(Source.WEIGHT, box.weights, may_be_infinite=context.allowed)
        self._tracer.seed(Source.GRADIENT, gradients)
        self._tracer.seed(Source.INPUT, fields, may_be_infinite=usual_fields)

    def _intercept(self, stack: ExitStack) -> None:
        stack.enter_context(patch_for_this_thread(torch.autograd, "backward", self._plain_backward))
        stack.enter_context(collectives_answered_locally(self._collectives))
        stack.enter_context(Patch(self._model.module, "manual_backward", self._backward))
        for scaler in self._model.scalers:
            stack.enter_context(Patch(scaler, "scale", lambda outputs: batches.map_tensors(outputs, self._scaled)))
        stack.push(self._step_patches)
        for optimizer in [*self._model.optimizers.all, *self._loop.optimizer_wrappers()]:
            step = partial(self._optimizer_step, self._model.topology.unwrap(optimizer))
            self._step_patches.enter_context(Patch(optimizer, "step", step))

    def _step(self, args: tuple[Any, ...], box: Sandbox) -> None:
        try:
            if self._record.evaluation:
                self._evaluate(self._record.evaluation, args, box.logged)
            else:
                self._train(args)
        except Exception as error:
            if self._record.raised is None or type(error).__name__ != self._record.raised.class_name:
                raise
            self._raised_at = Sites(self._model, outermost=sys._getframe()).of_frames(reversed(ended_frames(error)))
            release_frames(error)
            raise Finished(FailedIn.EXCEPTION, self._last_non_finite(args[0])) from None

    def _last_non_finite(self, batch: Any) -> Provenance | None:
        """For a symptom that is no tensor. NumPy can look at a batch field without any op."""
        if self._tracer is None:
            return None
        with self._mode.paused():
            last = self._tracer.last_used() or self._tracer.earliest(list(batches.tensors_in(batch).values()))
        return Provenance.of(last, [], in_gradient=False) if last else None

    def _evaluate(self, evaluation: EvaluationStep, args: tuple[Any, ...], logged: dict[str, Any]) -> None:
        with torch.no_grad():
            output = self._loop.run_step(evaluation.split, args, self._overrides.dtype)
            if evaluation.afterwards:
                evaluation.afterwards(output, args)
        before = self._record.state
        with self._mode.paused():
            changes = [*before.inventory.changes(), *edited_in_place(before)] if before else []
            failed = [result for result in evaluation.failures(output, logged, changes) if result.symptom]
            last = self._tracer.earliest([result.value for result in failed]) if self._tracer else None
        if failed:
            provenance = Provenance.of(last, [failed[0].name], False) if last else self._last_non_finite(args[0])
            raise Finished(FailedIn.LOSS, provenance)
        raise Finished

    def _train(self, args: tuple[Any, ...]) -> None:
        args = sharding.cast_floats(args, sharding.input_dtype(self._model.topology.wrapper))
        output = self._loop.run_step(Split.TRAIN, args, self._overrides.dtype)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor):
            return
        if not self._backward_ran:
            self._check(FailedIn.LOSS, {"loss": loss})
        if not self._model.topology.manual:
            self._backward(loss / self._loop.settings.accumulate_grad_batches)
            self._optimizer_step(self._model.optimizers.main[0])

    def _backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._backward_ran = True
        self._check(FailedIn.LOSS, {"loss": loss})
        scaled_by_loop = self._model.topology.scaler is not None
        self._loop.backward(self._scaled(loss) if scaled_by_loop else loss, *args, **kwargs)

    def _plain_backward(self, original: Any, loss: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
        if grad_tensors is None and isinstance(loss, Tensor):  # with one, it is a checkpoint's inner call
            self._backward_ran = True
            self._check(FailedIn.LOSS, {"loss": loss})
        original(loss, grad_tensors, *args, **kwargs)

    def _optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **_: Any) -> Any:
        result = closure() if closure else None
        gradients = self._gradients(optimizer)
        self._check(FailedIn.GRADIENT, gradients)
        with self._mode.paused():
            for name, norm in zip(gradients, norms.each_norm(list(gradients.values())).tolist()):
                self._gradient_norms[name] = max(norm, self._gradient_norms.get(name, 0.0))
        return result

    def _named_parameters(self, optimizer: Optimizer) -> dict[str, Tensor]:
        names = {id(weight): name for name, weight in self._weights.items()}
        return {names.get(id(parameter), ""): parameter for parameter in parameters_of(optimizer)}

    def _gradients(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self._named_parameters(optimizer).items() if p.grad is not None}

    def _check_state(self, failed_in: FailedIn, names: Any) -> None:
        state = self._weights | self._model.buffers()
        self._check(failed_in, {name: state[name] for name in names if name in state})

    def _check(self, failed_in: FailedIn, named: Mapping[str, Tensor]) -> None:
        with self._mode.paused():
            names = norms.non_finite(named)
            last = self._tracer.earliest([named[name] for name in names]) if self._tracer else None
            if failed_in is FailedIn.LOSS:
                self._losses += [loss.item() for loss in named.values() if loss.numel() == 1]
        if names:
            self._names = self._whole.holders_of(names) if self._whole else tuple(names)
            raise Finished(failed_in, Provenance.of(last, names, failed_in is FailedIn.GRADIENT) if last else None)

    def _scaled(self, tensor: Tensor) -> Tensor:
        return tensor * torch.tensor(self._loss_scale, dtype=torch.float32, device=tensor.device)

    def _cast(self, tensor: Tensor) -> Tensor:
        dtype = _RECAST[self._overrides.dtype].get(tensor.dtype)
        return tensor if dtype is None else tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)
