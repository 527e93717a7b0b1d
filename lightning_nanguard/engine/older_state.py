"""A snapshot as something to compare the present with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from lightning_nanguard.core.state.places import Role
from lightning_nanguard.diagnosis.replay.measure import trained_weights
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.formats import older_checkpoint
from lightning_nanguard.recovery.contents import key_of
from lightning_nanguard.recovery.snapshot_values import SnapshotValues
from lightning_nanguard.recovery.snapshots import Snapshot, Snapshots
from lightning_nanguard.utils import files, tensors


@dataclass(frozen=True)
class OlderState:
    """Its tensors are valid until the next snapshot is taken.

    Attributes:
        weights: On the host, by name: those that an optimizer has been training, then or now.
    """

    snapshot: Snapshot
    values: SnapshotValues
    weights: dict[str, Tensor]

    @classmethod
    def before(cls, step: int, fit: Fit, snapshots: Snapshots) -> OlderState | None:
        """The latest that is no later than `step`, or else the oldest. A collective."""
        snapshot, values = next(snapshots.candidates(step), (None, None))
        if snapshot is None or snapshot.contents is None or values is None:
            return None
        model = fit.model
        names = trained_weights(model) | trained_weights(snapshot.contents.model_index)
        keys = {name: key_of(Role.WEIGHT, name) for name in model.parameters if name in names}
        saved = fit.attempt("reading older weights", partial(values.on_host, set(keys.values()), wanted_here=True))
        if saved is None:
            return None
        weights = {name: saved[key] for name, key in keys.items() if key in saved}
        usable = {name: each for name, each in weights.items() if _is_alike(each, model.parameters[name])}
        return cls(snapshot, values, usable)

    def save(self, fit: Fit) -> str | None:
        """As a checkpoint. Gives its path, or None if it could not be written. A collective."""
        with fit.reporter.writing():
            return fit.world.together(partial(self._write, fit))
        return None

    def _write(self, fit: Fit) -> str:
        folder = files.join(fit.reporter.folder, f"before-step-{self.snapshot.step:06d}")
        with older_checkpoint.values_replaced(fit.model.module, self._older_values(fit)):
            return fit.loop.save_last_good(folder)

    def _older_values(self, fit: Fit) -> Callable[[Tensor], Tensor | None]:
        """A `state_dict` holds other tensor objects than the model, over the same memory."""
        live = {key_of(Role.WEIGHT, name): weight for name, weight in fit.model.materialised_weights().items()}
        for found in (*fit.tracker.walk().tensors, *fit.tracker.walk_optimizers().tensors):
            live[key_of(found.place.role, found.place.path)] = found.value
        saved = self.values.on_host(live, wanted_here=fit.world.rank == 0)
        by_memory = {_memory(live[key]): value for key, value in saved.items() if _is_alike(value, live[key])}
        return lambda tensor: by_memory.get(_memory(tensor)) if tensors.is_dense(tensor) else None


def _is_alike(saved: Tensor, live: Tensor) -> bool:
    return tensors.is_dense(live) and saved.shape == live.shape


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.dtype
