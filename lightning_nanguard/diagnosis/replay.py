"""One replay of a step, with at most one thing changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard import batches, reductions, tensors
from lightning_nanguard.compat import lightning
from lightning_nanguard.diagnosis.mode import Abort, ReplayMode
from lightning_nanguard.diagnosis.sandbox import sandbox, stand_in_collectives
from lightning_nanguard.diagnosis.scene import Scene
from lightning_nanguard.diagnosis.trace import Event, Tracer
from lightning_nanguard.failures import brief
from lightning_nanguard.layout import parameters_of
from lightning_nanguard.patches import Patch
from lightning_nanguard.steps import Step

_RECAST: dict[torch.dtype | None, dict[torch.dtype, torch.dtype]] = {
    None: {},
    torch.float32: dict.fromkeys(tensors.HALF, torch.float32),
    torch.bfloat16: {torch.float16: torch.bfloat16},
}


@dataclass(frozen=True)
class Change:
    dtype: torch.dtype | None = None
    batch: Any = None
    scale: float | None = None
    weights: Mapping[str, Tensor] = field(default_factory=dict)  # other values for weights and buffers, by name
    instead: Callable[[], Any] | None = None  # a hook to run in place of the step
    update: bool = False  # go on through clipping and the optimizer's step, from the snapshot's optimizer state
    around_update: Callable[[Optimizer], AbstractContextManager[Any]] = nullcontext


@dataclass
class Outcome:
    symptom: str | None = None  # loss, gradient, buffer, exception, clipping, update or state; None if all was finite
    failure: str | None = None  # why the replay could not be completed
    names: list[str] = field(default_factory=list)
    event: Event | None = None  # the last op on the way to the symptom, if traced
    half: set[torch.dtype] = field(default_factory=set)  # the 16-bit dtypes in use, if traced
    collectives: list[str] = field(default_factory=list)
    learns: bool = False  # some gradient was not 0

    @property
    def finite(self) -> bool | None:
        return None if self.failure else self.symptom is None


class _Finished(Abort):
    pass


def replay(scene: Scene, step: Step, change: Change | None = None, trace: bool = False) -> Outcome:
    if step.args is None:
        return Outcome(failure=step.unreplayable or "the batch was not kept")
    run = _Run(scene, step, change or Change(), trace)
    try:
        run.go()
    except _Finished:
        pass
    except Abort as abort:
        run.outcome.failure = str(abort)
    except (torch.OutOfMemoryError, MemoryError):
        run.outcome.failure = "there was not enough memory for a replay"
    except Exception as error:
        run.outcome.failure = f"the replay raised {brief(error)}"
    return run.outcome


class _Run:
    def __init__(self, scene: Scene, step: Step, change: Change, trace: bool) -> None:
        self._scene, self._step, self._change, self._layout = scene, step, change, scene.layout
        self._module, self._trainer = scene.layout.module, scene.layout.trainer
        self._tracer = Tracer(scene.layout) if trace else None
        self._mode = ReplayMode(scene.deadline, _RECAST[change.dtype], self._tracer)
        self._scale = change.scale or scene.fault.scale
        self._backward_ran = False
        self.outcome = Outcome(half=self._tracer.half if self._tracer else set())

    def go(self) -> None:
        scene, layout = self._scene, self._layout
        with (
            sandbox(
                layout, scene.carry, self._step, {**scene.weights, **self._change.weights}, self._cast
            ) as stand_ins,
            ExitStack() as stack,
        ):
            self._weights = {name: stand_ins.get(id(real), real) for name, real in layout.weights.items()}
            self._names = {id(weight): name for name, weight in self._weights.items()}
            assert self._step.args is not None
            batch = self._step.batch if self._change.batch is None else self._change.batch
            batch = batches.map_tensors(batches.clone(batch), lambda _, tensor: self._cast(tensor))
            self._bad_before = set(reductions.non_finite(layout.buffers()))
            if self._tracer:
                self._tracer.seed(batch, self._weights, scene)
            self._intercept(stack)
            stand_in_collectives(stack, self.outcome.collectives)
            stack.callback(self._mode.restore)
            with self._mode:
                if self._change.instead is None:
                    self._train((batch, *self._step.args[1:]))
                else:
                    self._change.instead()
                    state = self._weights | layout.buffers()
                    self._check("state", {name: state[name] for name in scene.fault.names if name in state})

    def _train(self, args: tuple[Any, ...]) -> None:
        try:
            with self._precision():
                output = self._module.training_step(*args)
        except Exception as error:
            if type(error).__name__ != (self._step.error or "").partition(":")[0]:
                raise
            self.outcome.symptom = "exception"
            self.outcome.event = self._tracer.last_used() if self._tracer else None
            return
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor) and self._module.automatic_optimization:
            self._check("loss", {"loss": loss})
            self._backward(loss / self._trainer.accumulate_grad_batches)
            self._optimizer_step(self._layout.optimizers[0])
        elif isinstance(loss, Tensor) and not self._backward_ran:
            self._check("loss", {"loss": loss})
        self._check("gradient", {name: self._weights[name] for name in self._scene.fault.spoilt})
        buffers = self._layout.buffers()
        self._check("buffer", {name: buffers[name] for name in buffers.keys() - self._bad_before - self._scene.allowed})

    def _intercept(self, stack: ExitStack) -> None:
        def scale(outputs: Any) -> Any:
            return batches.map_tensors(outputs, lambda _, tensor: self._scaled(tensor))

        def stepper(optimizer: Optimizer) -> Callable[..., Any]:
            return lambda closure=None, **_: self._optimizer_step(optimizer, closure)

        def backward(loss: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
            if grad_tensors is None and isinstance(loss, Tensor):  # with one, it is a checkpoint's inner call
                self._backward_ran = True
                self._check("loss", {"loss": loss})
            real_backward(loss, grad_tensors, *args, **kwargs)

        real_backward = torch.autograd.backward
        stack.enter_context(Patch(torch.autograd, "backward", backward))
        stack.enter_context(Patch(self._module, "manual_backward", self._backward))
        for optimizer in [*self._layout.every_optimizer(), *lightning.optimizer_wrappers(self._trainer)]:
            stack.enter_context(Patch(optimizer, "step", stepper(lightning.raw(optimizer))))
        for scaler in self._layout.scalers:
            stack.enter_context(Patch(scaler, "scale", scale))

    def _backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._backward_ran = True
        self._check("loss", {"loss": loss})
        by_plugin = getattr(self._trainer.precision_plugin, "scaler", None) is not None
        self._module.backward(self._scaled(loss) if by_plugin else loss, *args, **kwargs)
        self._module.on_after_backward()

    def _optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        result = closure() if closure else None
        grads = {self._names.get(id(p), ""): p.grad for p in parameters_of(optimizer) if p.grad is not None}
        self._check("gradient", grads)
        with self._paused():
            self.outcome.learns = self.outcome.learns or any(bool((v != 0).any()) for v in _values(grads))
        index = self._layout.index_of(self._layout.outer(optimizer))
        if self._change.update and index == (self._scene.fault.optimizer or 0):
            self._update(optimizer, grads)
            raise _Finished
        return result

    def _update(self, optimizer: Optimizer, grads: dict[str, Tensor]) -> None:
        for grad in grads.values():
            grad.div_(self._scale or 1.0)
        self._module.on_before_optimizer_step(optimizer)
        if self._module.automatic_optimization:
            clipping = self._trainer.gradient_clip_val, self._trainer.gradient_clip_algorithm
            self._module.configure_gradient_clipping(optimizer, *clipping)
        weights = {self._names.get(id(p), ""): p for p in parameters_of(optimizer)}
        self._check("clipping", {name: p.grad for name, p in weights.items() if p.grad is not None})
        saved = self._scene.good.optimizer_state if self._scene.good else {}
        for name in weights.keys() & saved.keys():
            optimizer.state[weights[name]] = self._on_device_of(weights[name], saved[name])
        for inner in self._layout.every_optimizer():
            vars(inner).pop("step", None)  # the sandbox puts an optimizer's attributes back
        with self._change.around_update(optimizer):
            type(optimizer).step(optimizer, closure=lambda: 0.0)
        state = {
            f"{name}:{key}": t
            for name, p in weights.items()
            for key, t in batches.tensors_in(optimizer.state[p]).items()
        }
        self._check("update", {name: weights[name] for name in weights if name not in self._scene.allowed} | state)

    def _on_device_of(self, weight: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        return batches.map_tensors(
            state, lambda _, t: self._cast(t.to(weight.device if t.ndim else t.device, copy=True))
        )

    def _check(self, symptom: str, named: Mapping[str, Tensor]) -> None:
        with self._paused():
            if names := reductions.non_finite(named):
                self.outcome.symptom, self.outcome.names = symptom, names
                self.outcome.event = self._tracer.earliest([named[name] for name in names]) if self._tracer else None
                raise _Finished

    def _scaled(self, tensor: Tensor) -> Tensor:
        return tensor * torch.tensor(self._scale or 1.0, dtype=torch.float32, device=tensor.device)

    def _cast(self, tensor: Tensor) -> Tensor:
        dtype = _RECAST[self._change.dtype].get(tensor.dtype)
        return tensor if dtype is None else tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)

    def _precision(self) -> AbstractContextManager[Any]:
        plugin = self._trainer.precision_plugin
        if self._change.dtype is None:
            return plugin.train_step_context()
        mixed = self._change.dtype == torch.bfloat16 and str(plugin.precision).endswith("mixed")
        return torch.autocast(self._trainer.strategy.root_device.type, torch.bfloat16, enabled=mixed)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._mode.paused = True
        try:
            yield
        finally:
            self._mode.paused = False


def _values(named: Mapping[str, Tensor]) -> Iterator[Tensor]:
    return (values for values in map(tensors.floats, named.values()) if values is not None)
