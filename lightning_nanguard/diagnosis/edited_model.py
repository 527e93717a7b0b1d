"""Loading a saved step into a model whose code the user may have edited, without undoing the edit."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard.core import batches, containers
from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.core.new_settings import Edit, apply_edits
from lightning_nanguard.core.setup import OptimizerSetup, attribute_nodes, schedulers_of
from lightning_nanguard.core.state.inventory import Inventory
from lightning_nanguard.diagnosis.layer_names import matched, shapes_of
from lightning_nanguard.formats.frozen_tensors import FrozenTensor
from lightning_nanguard.formats.saved_step import SavedStep
from lightning_nanguard.utils import tensors, torch_compat


@dataclass
class Differences:
    """How the module differs from the one that failed.

    Attributes:
        added: Parameters that keep the module's own values.
        edits: Settings that keep the module's own values.
        own_values: What the module had for the other values that the run never changed, where that differs. It may
            be the user's edit, or only another random draw.
        unverified: Frozen tensors that were not stored, and are not the same in the module.
    """

    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    own_values: dict[str, Any] = field(default_factory=dict)
    unverified: list[str] = field(default_factory=list)


class EditedModel:
    """Raises ValueError if most of the saved parameters have no place in the model.

    Args:
        keeps_dtype: The precision is not that of the failed run, so the saved values are cast to the model's.
    """

    def __init__(self, saved: SavedStep, model: ModelIndex, inventory: Inventory, keeps_dtype: bool) -> None:
        self.differences = Differences()
        self._saved = saved
        self._model = model
        self._keeps_dtype = keeps_dtype
        self._tensors = model.weights_and_buffers()
        self._tables = {node.place.path: node.container for node in attribute_nodes(inventory)}
        self._names = matched(saved.shapes, shapes_of(model))  # the model's name for each saved tensor
        self.differences.added = [name for name in model.parameters if name not in self._names.values()]
        self.differences.removed = [name for name in saved.parameter_names if name not in self._names]
        if 2 * len(self.differences.removed) > len(saved.parameter_names):
            name = self.differences.removed[0]
            now = shapes_of(model).get(name, "missing")
            raise ValueError(
                f"`module` is not the model of this incident: {name} is {now}, and was {saved.shapes[name]}"
            )

    def load(self) -> None:
        saved = self._saved
        stored = {**saved.weights, **saved.buffers}
        for then, name in self._names.items():
            if then not in stored:
                self._verify(name, saved.frozen[then])
                continue
            is_candidate = then in saved.buffers or then in saved.blamed
            self._load(name, stored[then], is_constant=is_candidate and then in (saved.constants or ()))
        for then in self._names.keys() & saved.parameter_names:
            parameter = self._model.parameters[self._names[then]]
            gradient = saved.idle_gradients.get(then)
            parameter.requires_grad_(then in saved.trainable)
            parameter.grad = None if gradient is None else gradient.to(parameter)
        layers = {then.rpartition(".")[0]: name.rpartition(".")[0] for then, name in self._names.items()}
        evaluating = {layers.get(name, name) for name in saved.evaluating}
        for name, module in self._model.modules.items():
            module.training = name not in evaluating
        for path, value in saved.attributes.items():
            self._load_attribute(path, value)

    def load_optimizers(self, model: ModelIndex, setups: list[OptimizerSetup]) -> None:
        """`model` has them, and `setups` says how the user's code builds them now."""
        saved = self._saved
        weights = {then: model.parameters[name] for then, name in self._names.items() if name in model.parameters}
        for index, (optimizer, groups, setup) in enumerate(zip(model.optimizers.main, saved.groups, setups)):
            old = saved.optimizers[index] if index < len(saved.optimizers) else None
            if old and old.kind != setup.kind:
                self.differences.edits.append(Edit("the optimizer", "class", old.kind, setup.kind))
                continue
            new = {id(model.parameters[name]) for name in self.differences.added}
            added = [each for group in optimizer.param_groups for each in group["params"] if id(each) in new]
            optimizer.param_groups = [
                group | {"params": [weights[name] for name in group["params"] if name in weights]} for group in groups
            ]
            optimizer.param_groups[0]["params"] += added
            for name in saved.optimizer_state.keys() & weights.keys():
                optimizer.state[weights[name]] = saved.optimizer_state[name]
            for scheduler in schedulers_of(optimizer, model.topology.schedulers)[:1]:
                if hasattr(scheduler, "last_epoch"):
                    scheduler.last_epoch = saved.schedule_position(index) or 0
            if old:
                self.differences.edits += apply_edits(optimizer, model.topology.schedulers, old, setup).edits

    def renamed(self, by_name: Mapping[str, Any]) -> dict[str, Any]:
        return {self._names[then]: value for then, value in by_name.items() if then in self._names}

    def swap(self, names: Collection[str]) -> None:
        """Exchange these of `own_values` with what the model holds."""
        own = self.differences.own_values
        for name in names:
            own[name] = self._put(name, own[name])

    def _load(self, name: str, value: Tensor, is_constant: bool) -> None:
        present = self._tensors.get(name)
        value = value.to(self._model.topology.device)
        if present is not None and present.is_floating_point() and value.is_floating_point():
            is_chosen = present.dtype != torch.float32  # which is what a new module has unless someone has cast it
            value = value.to(present.dtype) if self._keeps_dtype or is_chosen else value
        own = self._put(name, value)
        if is_constant and own is not None and not are_same(own, value):
            self.differences.own_values[name] = own.to(value.dtype)

    def _load_attribute(self, path: str, value: Any) -> None:
        holder, _, key = path.rpartition(".")
        if holder not in self._tables:
            return
        table = self._tables[holder]
        constants = self._saved.constants
        is_number = type(value) in (int, float, bool)
        if key not in table:
            table[key] = value
        elif is_number and path in (constants or ()):
            if not are_same(table[key], value):
                self.differences.edits.append(Edit(holder or "the module", key, value, table[key]))
        else:
            own = self._put(path, value)
            may_be_constant = is_number if constants is None else path in constants
            if may_be_constant and own is not None and not are_same(own, value):
                self.differences.own_values[path] = own

    def _put(self, name: str, value: Any) -> Any:
        """Gives what was there."""
        model = self._model
        if name in model.parameters:
            return _put_parameter(model.parameters[name], value)
        holder, _, key = name.rpartition(".")
        is_buffer = name in model.buffer_owners
        table = torch_compat.buffer_table(model.buffer_owners[name][0]) if is_buffer else self._tables[holder]
        before = table[key]
        table[key] = value
        return None if isinstance(before, Tensor) and nn.parameter.is_lazy(before) else before

    def _verify(self, name: str, frozen: FrozenTensor) -> None:
        if frozen.digest is None:
            return
        own = self._tensors[name].detach().to(frozen.dtype)
        self._load(name, own, is_constant=False)
        if FrozenTensor.of(own) != frozen:
            self.differences.unverified.append(name)


def _put_parameter(parameter: Any, value: Tensor) -> Tensor | None:
    before = None if nn.parameter.is_lazy(parameter) else parameter.data
    if before is None:
        parameter.materialize(value.shape)
    parameter.data = value
    return before


def are_same(first: Any, second: Any) -> bool:
    def are_equal(one: Any, other: Any) -> bool:
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            return not tensors.is_dense(other) or tensors.same_values(
                tensors.plain(one.detach()).to(other), other.detach()
            )
        return type(one) not in containers.ATOMS or one == other or (one != one and other != other)

    ones, others = (dict(batches.flatten_with_paths(each)) for each in (first, second))
    return ones.keys() == others.keys() and all(are_equal(ones[path], others[path]) for path in ones)
