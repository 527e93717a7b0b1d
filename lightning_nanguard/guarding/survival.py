"""Living through an exception that a non-finite value provokes inside `training_step`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from lightning_nanguard import batches
from lightning_nanguard.checks import exceptions, inspection
from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.diagnosis.replay import replay
from lightning_nanguard.diagnosis.scene import Scene
from lightning_nanguard.failures import brief
from lightning_nanguard.guarding.window import Window
from lightning_nanguard.patches import Patch

if TYPE_CHECKING:
    from lightning_nanguard.watching.watch import Watch

_SECONDS = 60  # for the replay that decides whether an exception is ours


class Survival:
    def __init__(self, watch: Watch, window: Window, give_up: Callable[[Exception], NoReturn], passive: bool) -> None:
        self._watch, self._window, self._give_up, self._passive = watch, window, give_up, passive
        self._strategy = watch.trainer.strategy
        self._collectives: int | None = None  # that a healthy step issues itself
        self.everywhere = False  # the last exception was raised on every rank

    def run(self, strategy_step: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Under DDP the exception is caught inside the wrapper's forward, which has to end as usual."""
        module = self._watch.layout.module
        if self._strategy.model is module:
            return self._attempt(strategy_step, args)

        def attempt(*inner: Any) -> Any:
            patch.remove()
            return self._attempt(module.training_step, inner)

        with Patch(module, "training_step", attempt) as patch:
            return strategy_step(*args)

    def _attempt(self, step: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        watch = self._watch
        issued = compat.collectives_issued() if watch.ranks.size > 1 else None
        try:
            output = step(*args)
        except Exception as error:
            if not self._is_ours(error):
                raise
            return self._go_on(error, step, args, quiet=issued is not None and issued == compat.collectives_issued())
        if issued is not None:
            self._collectives = (compat.collectives_issued() or 0) - issued
        return output

    def _is_ours(self, error: Exception) -> bool:
        watch, step = self._watch, self._watch.now
        if not exceptions.complains_of_values(error):
            return False
        step.error = brief(error)
        provoked = False
        with watch.output.failures.contained("examining an exception"):
            provoked = exceptions.raised_beside_nan(error) or self._weights_are_bad() or self._replay_agrees()
        step.error = step.error if provoked else None
        return provoked

    def _weights_are_bad(self) -> bool:
        watch = self._watch
        return not watch.ranks.sharded and bool(watch.gate.baseline.damaged(watch.layout, watch.layout.weights))

    def _replay_agrees(self) -> bool:
        watch, step = self._watch, self._watch.now
        if watch.ranks.sharded or watch.ranks.loss_only:
            return False
        fault = inspection.at(step, "exception", "forward")
        scene = Scene(watch.layout, self._window.carry, fault, [step], time.monotonic() + _SECONDS)
        scene.allowed = set(watch.gate.baseline.allowed)
        with watch.taps.paused():
            outcome = replay(scene, step, trace=True)
        return outcome.symptom == "exception" and outcome.event is not None

    def _go_on(self, error: Exception, step: Callable[..., Any], args: tuple[Any, ...], quiet: bool) -> Any:
        """Give Lightning, and the other ranks, what they expect of a step. The update is vetoed."""
        watch, layout, healthy = self._watch, self._watch.layout, self._window.healthy
        watch.gate.flags.raised = True
        for name, parameter in layout.parameters.items():  # `toggle_optimizer` was not undone
            if parameter.requires_grad != (name in layout.trainable):
                parameter.requires_grad_(name in layout.trainable)
        self.everywhere = watch.ranks.size == 1 or self._weights_are_bad()
        automatic = layout.module.automatic_optimization
        if not (self._passive or watch.ranks.sharded):
            if self.everywhere or (automatic and self._collectives == 0):
                return self._empty_loss() if automatic else None
            if quiet:  # the others wait for collectives that only a whole step issues
                batch = batches.map_tensors(healthy.batch if healthy and healthy.args else args[0], _harmless)
                with suppress(Exception):
                    return step(batch, *args[1:])
        self._give_up(error)

    def _empty_loss(self) -> Tensor:
        """NaN, with a gradient of 0 for every parameter: DDP and a scaler both wait for those."""
        layout = self._watch.layout
        loss = torch.full((), math.nan, dtype=torch.float32, device=layout.device)
        for name in (name for name in layout.parameters if name in layout.trainable):
            loss = loss + 0 * layout.parameters[name].sum().real.to(loss)
        return loss


def _harmless(_: str, tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0) if tensor.is_floating_point() else tensor.clone()
