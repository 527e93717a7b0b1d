"""Running a step again without leaving a trace on the run."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_nanguard import batches
from lightning_nanguard.carry import Carry
from lightning_nanguard.compat import lightning, pytorch
from lightning_nanguard.layout import Layout
from lightning_nanguard.patches import Patch, uninterrupted
from lightning_nanguard.steps import RandomState, Step


@contextmanager
def sandbox(
    layout: Layout, carry: Carry, step: Step, weights: Mapping[str, Tensor], cast: Callable[[Tensor], Tensor]
) -> Iterator[dict[int, Tensor]]:
    """Set the run up as it was before `step`, on stand-in parameters. Gives those, by the id of the real ones."""
    stack = ExitStack()
    try:
        with uninterrupted():
            _rewind(stack, layout, carry, step)
            stand_ins = _stand_ins(stack, layout, weights, cast)
            _silence(stack, layout)
        yield stand_ins
    finally:
        with uninterrupted():
            stack.close()


def stand_in_collectives(stack: ExitStack, used: list[str]) -> None:
    """Answer the common collectives as if every rank held this rank's values, noting each in `used`."""

    class Done:
        def wait(self, *_: Any, **__: Any) -> bool:
            return True

    def gather(outputs: list[Tensor], tensor: Tensor) -> None:
        for output in outputs:
            output.copy_(tensor)

    answers: dict[str, Callable[..., Any]] = {
        "all_reduce": lambda *_: None,
        "broadcast": lambda *_: None,
        "barrier": lambda *_: None,
        "all_gather": lambda outputs, tensor, *_: gather(outputs, tensor),
        "all_gather_into_tensor": lambda out, tensor, *_: gather(list(out.view(-1, *tensor.shape)), tensor),
        "reduce_scatter": lambda out, inputs, *_: out.copy_(inputs[dist.get_rank()]),
        "all_to_all": lambda outputs, inputs, *_: gather(outputs, inputs[dist.get_rank()]),
    }

    def answer(name: str) -> Callable[..., Any]:
        def collective(*args: Any, async_op: bool = False, **_: Any) -> Any:
            used.append(name)
            with torch.no_grad():
                answers[name](*args)
            return Done() if async_op else None

        return collective

    for name in answers if dist.is_available() and dist.is_initialized() else ():
        stack.enter_context(Patch(dist, name, answer(name)))


def _rewind(stack: ExitStack, layout: Layout, carry: Carry, step: Step) -> None:
    device = layout.device
    stack.callback(RandomState.take(device).put, device)
    now = carry.keep(everything=True)
    stack.callback(now.undo, plain_values=True)
    stack.callback(lightning.set_counters(layout.trainer, step.global_step, step.epoch))
    validating = layout.trainer.validating
    if step.kept:
        step.kept.undo(plain_values=True)
        for module, training in zip(step.kept.layout.all_modules, step.kept.training) if validating else ():
            module.training = training
    if step.random:
        step.random.put(device)


def _stand_ins(
    stack: ExitStack, layout: Layout, weights: Mapping[str, Tensor], cast: Callable[[Tensor], Tensor]
) -> dict[int, Tensor]:
    """They share the real ones' memory, but have their own gradients and none of DDP's or the user's hooks."""

    def values(name: str, real: Tensor) -> Tensor:
        other = weights.get(name)
        return cast(real if other is None or other.shape != real.shape else other.to(real))

    stand_ins: dict[int, Tensor] = {}
    idle = layout.idle_gradients()
    for name, real in layout.parameters.items():
        stand_in = stand_ins[id(real)] = nn.Parameter(values(name, real.data), requires_grad=name in layout.trainable)
        vars(stand_in).update(vars(real))
        stand_in.grad = cast(idle[name].data) if name in idle else None
    for real in layout.weights.values():
        stack.callback(setattr, real, "grad", real.grad)
        real.grad = None
    for module in layout.all_modules:
        parameters, buffers = pytorch.parameter_table(module), pytorch.buffer_table(module)
        for table in (parameters, buffers):
            for key, tensor in list(table.items()):
                if tensor is not None:
                    stack.callback(table.__setitem__, key, tensor)
                    is_buffer = table is buffers
                    table[key] = (
                        values(layout.qualified(module, key), tensor)
                        if is_buffer
                        else stand_ins.get(id(tensor), tensor)
                    )
    for optimizer in layout.every_optimizer():
        stack.callback(_put_back, vars(optimizer), dict(vars(optimizer)))
        if "param_groups" not in vars(optimizer):  # a wrapper that passes them through
            continue
        vars(optimizer)["state"] = defaultdict(dict)
        optimizer.param_groups = [
            batches.clone({**group, "params": []}) | {"params": [stand_ins.get(id(p), p) for p in group["params"]]}
            for group in optimizer.param_groups
        ]
    return stand_ins


def _silence(stack: ExitStack, layout: Layout) -> None:
    def nothing(*_: Any, **__: Any) -> None:
        return None

    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "(?!NaNGuard)")  # the step has already given its own
    stack.enter_context(torch.compiler.set_stance("force_eager"))  # under a dispatch mode it would stay eager for good
    stack.enter_context(torch.enable_grad())
    stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # so that an `Abort` reaches this thread
    stack.enter_context(torch.autocast(layout.device.type, enabled=False))
    stack.enter_context(Patch(layout.module, "log", nothing))
    stack.enter_context(Patch(layout.module, "print", nothing))
    stack.callback(setattr, layout.trainer, "should_stop", layout.trainer.should_stop)
    stack.enter_context(Patch(layout.trainer, "save_checkpoint", nothing))
    for logger in layout.trainer.loggers:
        stack.enter_context(Patch(logger, "log_metrics", nothing))
    for callback in layout.user_callbacks():
        stack.callback(_put_back, vars(callback), dict(vars(callback)))
        for value in (value for value in vars(callback).values() if type(value) is list):
            stack.callback(value.__setitem__, slice(None), list(value))
    for scheduler in layout.schedulers:
        stack.enter_context(Patch(scheduler, "step", nothing))
    for scaler in layout.scalers:
        stack.enter_context(Patch(scaler, "update", nothing))
        stack.enter_context(Patch(scaler, "unscale_", nothing))
        stack.enter_context(Patch(scaler, "step", lambda optimizer, *args, **kwargs: optimizer.step(*args, **kwargs)))


def _put_back(table: dict[str, Any], copy: dict[str, Any]) -> None:
    table.clear()
    table.update(copy)
