"""The one walk of the training state. Checks, undo, snapshots, replays and incident files all use what it finds."""

from __future__ import annotations

import functools
import gc
import io
import sys
import threading
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import replace
from enum import Enum
from types import BuiltinMethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler
from torchmetrics import Metric, MetricCollection

from lightning_nanguard.core.containers import ATOMS
from lightning_nanguard.core.state.inventory import HeldIterator, Inventory
from lightning_nanguard.core.state.nodes import Attributes, Items, SlotTable, Tail
from lightning_nanguard.core.state.places import EACH_SLOT, MODEL, Found, Place, Role
from lightning_nanguard.core.topology import Topology, is_stock
from lightning_nanguard.utils import rng, sharding, tensors, torch_compat

_MAX_DEPTH = 12
_MAX_ENTERED = 256  # items. A longer container holds data or a log, unless it could be a copy of the weights.
_MAX_ENTERED_PER_STEP = 32  # items, of a busy container. The items of a log stay as they are.
_MAX_COPIED = 4096  # items. Of a longer container only the end is remembered.
_CONTAINERS = (dict, list, deque, set)
_NOT_STATE = (type, ModuleType, Enum, str, int, float, np.generic, Dataset, DataLoader, Sampler)
_PLAIN_STDLIB = ("types", "argparse", "collections")  # namespaces and wrappers of containers
_THREADING = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread)
_METRIC_CONSTANTS = frozenset(("_defaults", "_persistent", "_reductions"))


class Walker:
    """Goes through attributes, containers, helper objects and modules, and visits each once.

    It stays out of data sets, of the framework's own objects, and of objects that hold a lock or a thread, since
    those are shared with code that goes on while we look.

    Args:
        busy_ids: The containers that are known to change with the batches.
        passed_over: The ids of values that another walk covers.

    Attributes:
        busy: The busy containers and what lies in them.
        quiet: All the rest.
    """

    def __init__(self, topology: Topology, busy_ids: Container[int] = (), passed_over: Container[int] = ()) -> None:
        self.quiet = Inventory()
        self.busy = Inventory()
        self._topology = topology
        self._busy_ids = busy_ids
        self._passed_over = passed_over
        self._seen: set[int] = set()
        self._seen_in_busy: set[int] = set()
        self._is_revisit = False
        self._parameter_names: Mapping[int, str] = {}
        self._weight_addresses: set[int] = set()
        self._model_size = 0

    @property
    def inventory(self) -> Inventory:
        return self.quiet + self.busy

    def walk_model(self) -> None:
        """The model and the callbacks. Optimizers are only listed."""
        modules = list(self._topology.module.named_modules())
        self._seen.update(id(module) for _, module in modules)
        places = [
            _place_of_module(module, torch_compat.plain_name(name), MODEL, Role.ATTRIBUTE, registered=True)
            for name, module in modules
        ]
        # Registered tensors first, so that one which an attribute refers to as well keeps its registered name.
        for (_, module), place in zip(modules, places):
            self._module_tables(module, place, Role.WEIGHT, Role.BUFFER)
        self._weight_addresses = _addresses(self._topology.module.parameters())
        self._model_size = len(self._seen) - len(modules)
        for (_, module), place in zip(modules, places):
            self._module_attributes(module, place, depth=0)
        self._class_attributes(self._topology.module, places[0])
        self.walk_roots([*self._topology.callbacks, *self._topology.schedulers])

    def walk_roots(self, roots: Iterable[Any]) -> None:
        """Objects that stand beside the model. Each is an owner, named after its class."""
        taken: set[str] = set()
        for position, root in enumerate(roots):
            name = type(root).__name__
            name = f"{name} {position}" if name in taken else name
            taken.add(name)
            if self._first_visit(root):
                place = Place(name, name, name, _role_of_root(root))
                self._object(root, place, depth=0)
                self._class_attributes(root, place)

    def walk_optimizers(self, optimizers: Iterable[Optimizer], weights: Mapping[str, Tensor]) -> None:
        """Their groups, their state and whatever else they keep."""
        self._parameter_names = {id(weight): name for name, weight in weights.items()}
        self._weight_addresses = _addresses(weights.values())
        self._model_size = len(weights)
        self._seen.update(self._parameter_names)
        self._seen.update(map(id, self._topology.module.modules()))
        for index, optimizer in enumerate(optimizers):
            name = f"optimizer {index}"
            place = Place(name, name, name, Role.OPTIMIZER)
            for position, group in enumerate(optimizer.param_groups):
                if self._first_visit(group):
                    self._seen.add(id(group["params"]))
                    self._attributes(group, place.attribute(f"group {position}"), {"params"}, depth=0)
            self._attributes(vars(optimizer), place, {"param_groups", torch_compat.STEP_WAS_CALLED}, depth=0)

    def revisit_busy(self) -> Inventory:
        """The busy part of this walk, as it is now."""
        again = Walker(self._topology, passed_over=self._quiet_ids)
        again._is_revisit = True
        again._weight_addresses = self._weight_addresses
        roots = [node for node in self.busy.nodes if node.identity in self._busy_ids]
        again._seen.update(node.identity for node in roots)
        for node in roots:
            if isinstance(node, Attributes):
                again._attributes(node.container, node.place, node.ignored, depth=0)
            else:
                again._container(node.container, node.place, 0, again.busy)
        return again.busy

    @functools.cached_property
    def _quiet_ids(self) -> set[int]:
        return self._seen - self._seen_in_busy

    def _visit(self, value: Any, place: Place, depth: int, into: Inventory) -> None:
        if isinstance(value, tuple):
            if depth < _MAX_DEPTH and self._may_enter(value, place):
                self._members(None, enumerate(value), place.item, depth, into)
        elif not self._first_visit(value) or self._collect(value, place, into) or depth >= _MAX_DEPTH:
            return
        elif isinstance(value, _CONTAINERS):
            self._container(value, place, depth, into)
        elif isinstance(value, nn.Module):
            place = _place_of_module(value, place.path, place.owner, place.role, registered=False)
            self._module_tables(value, place, Role.HELD_MODULE, Role.HELD_MODULE, depth)
            self._module_attributes(value, place, depth)
        elif _is_scheduler(value):
            self._part_for(id(value)).schedulers.append(value)
            self._object(value, replace(place, owner=place.path, role=_role_of_root(value)), depth)
        elif self._is_helper(value):
            self._object(value, place, depth)
        elif _is_standard_library(value):
            into.streams.extend(_streams_behind(value))

    def _part_for(self, identity: int) -> Inventory:
        return self.busy if self._is_revisit or identity in self._busy_ids else self.quiet

    def _first_visit(self, value: Any) -> bool:
        if id(value) in self._seen or id(value) in self._passed_over:
            return False
        self._seen.add(id(value))
        return True

    def _collect(self, value: Any, place: Place, inventory: Inventory) -> bool:
        """List a value that is not entered. False if it is of no such kind."""
        if isinstance(value, Tensor):
            is_weight = place.role is Role.WEIGHT or sharding.is_flat_view(value)
            if not is_weight and _address(value) not in self._weight_addresses:
                inventory.tensors.append(Found(value, place))
        elif isinstance(value, np.ndarray):
            inventory.arrays.append(Found(value, place))
        elif isinstance(value, rng.GENERATORS):
            inventory.generators.append(value)
        elif isinstance(value, io.IOBase):
            inventory.streams.append(value)
        elif isinstance(value, Optimizer):
            inventory.optimizers.append(value)
        elif isinstance(value, GradScaler):
            inventory.scalers.append(value)
        else:
            return False
        if inventory is self.busy:
            self._seen_in_busy.add(id(value))
        return True

    def _members(
        self, holder: Any, members: Iterable[Any], place_of: Callable[[Any], Place], depth: int, into: Inventory
    ) -> None:
        for key, value in members:
            if type(value) in ATOMS:
                continue
            if type(value) is Tensor:  # as nearly all of an optimizer's state is
                if self._first_visit(value):
                    self._collect(value, place_of(key), into)
            elif holder is not None and _is_iterator(value):
                into.iterators.append(HeldIterator(value, place_of(key), holder, key))
            else:
                self._visit(value, place_of(key), depth + 1, into)

    def _container(self, container: Any, place: Place, depth: int, around: Inventory) -> None:
        may_enter = self._may_enter(container, place)
        if len(container) > _MAX_COPIED and not may_enter:
            if not isinstance(container, set):
                self._part_for(id(container)).nodes.append(Tail(place, container))
            return
        # An item of a busy container, such as one step's dict in a list of outputs, comes and goes with it.
        is_item_of_busy = around is self.busy and place.path != place.slot
        into = self.busy if is_item_of_busy else self._part_for(id(container))
        if into is self.busy:
            self._seen_in_busy.add(id(container))
        node = Items(place, container)
        into.nodes.append(node)
        if may_enter and not isinstance(container, set):
            members = zip(node.keys, node.members)
            self._members(container, members, functools.partial(self._place_of_item, place), depth, into)
        own = getattr(container, "__dict__", None)
        if own and own is not container:  # a subclass with attributes of its own
            self._attributes(own, place, (), depth)

    def _may_enter(self, container: Any, place: Place) -> bool:
        if self._is_revisit:
            return len(container) <= _MAX_ENTERED_PER_STEP
        if len(container) <= _MAX_ENTERED:
            return True
        first = next(iter(container.values() if isinstance(container, dict) else container))
        could_mirror_model = place.role is Role.OPTIMIZER or isinstance(first, Tensor)
        return could_mirror_model and len(container) <= 2 * self._model_size

    def _place_of_item(self, place: Place, key: Any) -> Place:
        if parameter := self._parameter_names.get(id(key)):
            return replace(place.item(parameter), parameter=parameter)
        is_printable = type(key) in ATOMS or isinstance(key, Enum)
        return place.item(key if is_printable else f"{type(key).__name__} {id(key):x}")

    def _attributes(self, table: MutableMapping[str, Any], place: Place, ignored: Container[str], depth: int) -> None:
        node = Attributes(place, table, ignored)
        into = self._part_for(node.identity)
        into.nodes.append(node)
        members = [(key, value) for key, value in zip(node.keys, node.members) if key not in ignored]
        self._members(table, members, place.attribute, depth, into)

    def _object(self, instance: Any, place: Place, depth: int) -> None:
        if hasattr(type(instance), "__slots__") and (slots := SlotTable(instance)):
            self._attributes(slots, place, (), depth)
        if type(instance).__dictoffset__:
            self._attributes(vars(instance), place, (), depth)

    def _module_tables(self, module: nn.Module, place: Place, weights: Role, buffers: Role, depth: int = 0) -> None:
        if place.role is not Role.ATTRIBUTE:  # a metric, or a module that an optimizer keeps
            weights = weights if weights is Role.WEIGHT else place.role
            buffers = buffers if buffers is Role.BUFFER else place.role
        tables = {
            torch_compat.PARAMETER_TABLE: weights,
            torch_compat.BUFFER_TABLE: buffers,
            torch_compat.CHILD_TABLE: Role.WEIGHT if weights is Role.WEIGHT else place.role,
        }
        for name, role in tables.items():
            table = getattr(module, name)
            if isinstance(table, dict):
                self._attributes(table, replace(place, role=role), (), depth - 1)
            elif name != torch_compat.CHILD_TABLE:  # TorchScript's tables can be read, but not rebuilt
                self._members(None, table.items(), replace(place, role=role).attribute, depth, self.quiet)

    def _module_attributes(self, module: nn.Module, place: Place, depth: int) -> None:
        if sharding.is_flat_wrapper(module):  # it sets itself up in the first step, and an undo must leave that
            return
        ignored = self._topology.framework_attributes
        if isinstance(module, Metric):
            ignored = ignored | _METRIC_CONSTANTS
        self._attributes(vars(module), place, ignored, depth)

    def _class_attributes(self, root: Any, place: Place) -> None:
        """A list or a tensor in the body of a class, which its instances fill."""
        for cls in type(root).__mro__:
            if not self._topology.is_framework_class(cls):
                shared = vars(cls).items()
                members = ((k, v) for k, v in shared if not k.startswith("__") and k not in vars(root))
                state = [(key, value) for key, value in members if isinstance(value, (*_CONTAINERS, Tensor))]
                self._members(None, state, place.attribute, 0, self.quiet)

    def _is_helper(self, value: Any) -> bool:
        """Whether this is a plain Python object of the user's or a library's, whose attributes are its state."""
        kind = type(value)
        package = str(kind.__module__).partition(".")[0]
        if isinstance(value, _NOT_STATE) or self._topology.is_framework_object(value) or package == "torch":
            return False
        if _is_standard_library(value) and package not in _PLAIN_STDLIB:
            return False
        return not (kind.__dictoffset__ and any(isinstance(item, _THREADING) for item in vars(value).values()))


def _place_of_module(module: nn.Module, path: str, owner: str, role: Role, registered: bool) -> Place:
    """Metrics and torch's own layers are self-contained: no value of the user's describes their state."""
    if isinstance(module, Metric | MetricCollection):
        return Place(path, path, path, Role.METRIC)
    return Place(path, path, EACH_SLOT if registered and is_stock(module) else owner, role)


def _role_of_root(root: Any) -> Role:
    return Role.SCHEDULER if isinstance(root, LRScheduler) else Role.ATTRIBUTE


def _is_scheduler(value: Any) -> bool:
    """torch's, a library's or a hand-written one: an object that holds an optimizer and can step."""
    if isinstance(value, LRScheduler):
        return True
    if not type(value).__dictoffset__ or not callable(getattr(type(value), "step", None)):
        return False
    return any(isinstance(item, Optimizer) for item in vars(value).values())


def _is_standard_library(value: Any) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    return package in sys.stdlib_module_names and package != "__main__"


def _streams_behind(value: Any, depth: int = 3) -> Iterator[io.IOBase]:
    """The files whose `write` method an object such as a `csv.writer` holds, where no attribute shows it."""
    if isinstance(value, BuiltinMethodType) and isinstance(value.__self__, io.IOBase):
        yield value.__self__
    elif depth and not callable(value) and not isinstance(value, _NOT_STATE):
        for referent in gc.get_referents(value)[:_MAX_ENTERED_PER_STEP]:
            yield from _streams_behind(referent, depth - 1)


def _is_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase | nn.Module)


def _addresses(weights: Iterable[Tensor]) -> set[int]:
    return set(map(_address, weights)) - {0}


def _address(tensor: Tensor) -> int:
    return tensors.address(torch_compat.local(tensor))
