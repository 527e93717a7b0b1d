"""DeepSpeed's ZeRO, as the ordinary optimizer that the engine knows. It rests on DeepSpeed's private names.

What ZeRO trains is each rank's partition of float32 master weights, with a torch optimizer of the user's. Those are
checked and kept. The module's own weights follow from them.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard.integration.namespaces import is_a
from lightning_nanguard.utils.patches import MethodPatch, Patch, do_nothing
from lightning_nanguard.utils.private_api import uses_private_api


class _Group(ChainMap[str, Any]):
    """One of the inner optimizer's parameter groups, with other parameters."""

    def __setitem__(self, key: str, value: Any) -> None:
        self.maps[key != "params"][key] = value


class ZeRO(Optimizer):
    """Its `step` applies the update that DeepSpeed's engine is asked for, and is where the guard can reject it.

    Attributes:
        optim: The torch optimizer that ZeRO steps.
    """

    def __init__(self, inner: Optimizer, masters: list[list[Tensor]]) -> None:
        # These share the masters' memory, but not their gradients, which with offloading are DeepSpeed's buffers.
        aliases = [[nn.Parameter(master.data, requires_grad=False) for master in group] for group in masters]
        super().__init__([alias for group in aliases for alias in group], {})
        self.param_groups = [_Group({"params": own}, group) for own, group in zip(aliases, inner.param_groups)]  # type: ignore[misc]
        self.optim = inner

    def step(self, closure: Any = None, *, apply: Callable[[], None] = do_nothing) -> None:  # type: ignore[override]
        apply()


class ZeROPartition:
    """Implements `core.topology.Partition` for stages 1 to 3."""

    def __init__(self, engine: Any, module: nn.Module) -> None:
        self.was_skipped = False
        self._engine = engine
        self._zero = zero = engine.optimizer
        self._is_stage_3 = hasattr(zero, "fp32_partitioned_groups_flat")
        self._names = {id(parameter): name for name, parameter in module.named_parameters()}
        groups: list[list[Tensor]] = [[] for _ in zero.optimizer.param_groups]
        for index, master in enumerate(self._masters):
            groups[zero.sub_group_to_group_id[index] if self._is_stage_3 else index].append(master)
        self.optimizer: Optimizer = ZeRO(zero.optimizer, groups)

    @property
    def loss_scale(self) -> float:
        return float(self._zero.loss_scale)

    def gradients(self) -> dict[str, Tensor]:
        """In float16 an overflow is routine, and is DeepSpeed's to skip for as long as a lower scale may help."""
        zero = self._zero
        scaler = zero.loss_scaler
        scale_can_fall = zero.dynamic_loss_scale and scaler.cur_scale > scaler.min_scale
        if zero.dtype == torch.float16 and (scale_can_fall or not self.was_skipped):
            return {}
        found: dict[str, Tensor | None] = {}
        for index, master in enumerate(self._masters):
            if zero.offload_optimizer if self._is_stage_3 else zero.cpu_offload:
                found[f"ZeRO partition {index}"] = master.grad
                continue
            for position, piece in enumerate(zero.averaged_gradients.get(index) or ()):
                name = self._names.get(id(zero.fp16_groups[index][position])) if self._is_stage_3 else None
                found[name or f"ZeRO partition {index}, piece {position}"] = piece
        return {name: gradient for name, gradient in found.items() if gradient is not None}

    def updating_through_optimizer(self) -> MethodPatch:
        return MethodPatch(self._engine, "step", self._step)

    @torch.no_grad()
    def publish_weights(self) -> None:
        """As at the end of an update."""
        zero = self._zero
        if not self._is_stage_3:
            zero.update_lp_params()
            return
        zero._partition_all_parameters()
        for index in range(len(self._masters)):
            zero._reassign_or_swap_out_partitioned_parameters(index)
        if zero.persistent_parameters:
            zero.persistent_parameters[0].all_gather(zero.persistent_parameters)
        zero.invalidate_secondary_tensor()

    @property
    def _masters(self) -> list[Tensor]:
        zero = self._zero
        return zero.fp32_partitioned_groups_flat if self._is_stage_3 else zero.single_partition_of_fp32_groups

    def _step(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """The engine is stepped after every batch, and updates after the last of a window."""
        step = partial(original, *args, **kwargs)
        if not self._engine.is_gradient_accumulation_boundary():
            return step()
        applied: list[None] = []

        def apply() -> None:
            applied.append(step())
            self.was_skipped = not self._engine.was_step_applied()

        self.optimizer.step(apply=apply)  # type: ignore[call-overload]
        if not applied:
            with self._as_if_overflowed():
                step()

    @contextmanager
    def _as_if_overflowed(self) -> Iterator[None]:
        """DeepSpeed's own way to skip clears all that it has accumulated. The loss scale is not to blame, and stays."""
        zero = self._zero
        with ExitStack() as undo:
            undo.enter_context(Patch(zero, "has_overflow", lambda *_, **__: True))
            undo.enter_context(Patch(zero, "_update_scale", do_nothing))
            if self._is_stage_3:
                undo.enter_context(Patch(zero, "dtype", torch.float16))  # it looks for an overflow only then
            else:
                undo.enter_context(Patch(zero, "check_grad_overflow", True))
            yield


@uses_private_api("checking and skipping DeepSpeed's updates")
def partition_of(trainer: Any) -> ZeROPartition | None:
    """None without ZeRO, and if the master weights are not in memory."""
    engine = trainer.strategy.model
    zero: Any = getattr(engine, "optimizer", None) if is_a(trainer.strategy, "DeepSpeedStrategy") else None
    if not hasattr(zero, "averaged_gradients") or getattr(zero, "swap_optimizer", False):
        return None
    return ZeROPartition(engine, trainer.lightning_module) if isinstance(zero.optimizer, Optimizer) else None
