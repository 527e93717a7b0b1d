"""A replay that goes on through clipping and the optimizer's step."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.core import batches
from lightning_nanguard.diagnosis.replay.step import Finished, StepReplay
from lightning_nanguard.diagnosis.replay.terms import FailedIn
from lightning_nanguard.diagnosis.tracing.dataflow import Source


class UpdateReplay(StepReplay):
    """Applies the faulty optimizer's update to the stand-ins, and ends there."""

    def _optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **_: Any) -> Any:
        result = super()._optimizer_step(optimizer, closure)
        optimizers = self._model.optimizers
        if optimizers.position(optimizers.outer(optimizer)) == (self._context.fault.optimizer or 0):
            self._update(optimizer)
            raise Finished
        return result

    def _update(self, optimizer: Optimizer) -> None:
        for gradient in self._gradients(optimizer).values():
            gradient.div_(self._loss_scale)
        self._loop.clip_gradients(optimizer)
        self._check(FailedIn.CLIPPING, self._gradients(optimizer))
        weights = self._weights_to_update(optimizer)
        self._load_state(optimizer, weights)
        self._step_patches.close()
        try:
            with self._overrides.around_update(optimizer):
                type(optimizer).step(optimizer, closure=lambda: 0.0)
        except Exception:  # such as a decomposition's, which refuses a non-finite state
            self._check_update(optimizer, weights)
            raise
        self._check_update(optimizer, weights)

    def _load_state(self, optimizer: Optimizer, weights: dict[str, Tensor]) -> None:
        saved = self._overrides.optimizer_state
        if saved is None:
            saved = self._context.last_good.optimizer_state if self._context.last_good else {}
        if self._whole:
            saved = {**saved, **self._whole.whole_states(weights, saved)}
        for name in weights.keys() & saved.keys():
            optimizer.state[weights[name]] = batches.map_tensors(saved[name], partial(self._beside, weights[name]))
        if self._tracer:
            with self._mode.paused():
                states = {name: batches.tensors_in(optimizer.state.get(weight)) for name, weight in weights.items()}
                named = {f"{name}:{key}": value for name, state in states.items() for key, value in state.items()}
                self._tracer.seed(Source.OPTIMIZER, named, may_be_infinite=named)

    def _check_update(self, optimizer: Optimizer, weights: dict[str, Tensor]) -> None:
        checked = {name: weight for name, weight in weights.items() if name not in self._context.allowed}
        state = batches.tensors_in({name: optimizer.state[weight] for name, weight in checked.items()})
        self._check(FailedIn.UPDATE, checked | state)

    def _weights_to_update(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """The others lose their gradients."""
        weights = self._named_parameters(optimizer)
        if self._overrides.updated is None:
            return weights
        chosen = {*self._overrides.updated, *(self._whole.names_in(self._overrides.updated) if self._whole else ())}
        for name in weights.keys() - chosen:
            weights.pop(name).grad = None
        return weights

    def _beside(self, weight: Tensor, state: Tensor) -> Tensor:
        return self._cast(state.to(weight.device, copy=True))
