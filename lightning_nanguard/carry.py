"""What a forward pass changes besides gradients: buffers, metric state, logged values and tensors kept on modules."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from operator import methodcaller
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.amp import GradScaler
from torchmetrics import Metric, MetricCollection

from lightning_nanguard import generators, tensors
from lightning_nanguard.compat import lightning, pytorch
from lightning_nanguard.layout import Layout

LARGE = 65_536  # entries. After the first step, a larger tensor is copied only once it has changed in place.
_SHORT = 64  # items. A longer list or dict is taken to be a log that only grows.
_CONTAINERS = (list, tuple, dict, deque)

Table = dict[str, Any]
_copy = methodcaller("copy")


@dataclass
class Kept:
    """The carried state from just before a step."""

    layout: Layout
    attributes: list[tuple[Table, Table]]  # (a module's `__dict__`, its copy)
    exact: list[tuple[Any, Any]]  # (a table or short container, its copy)
    lengths: list[tuple[Any, int]]
    values: dict[int, tuple[Tensor, Tensor]]  # id -> (a tensor, its copy)
    scales: list[tuple[GradScaler, list[Tensor]]]
    logged: lightning.Logged | None
    training: list[bool]  # of each module, as last seen in a training step
    generators: list[tuple[Any, Any]]  # (one that a module holds, its state)
    unborn: list[Any]  # lazy normalisation layers that had no statistics yet

    def undo(self, plain_values: bool = False) -> None:
        """Put it all back. Counters, flags and generators on modules stay as they are, unless `plain_values`."""
        for table, copy in self.attributes:
            for key in table.keys() | copy.keys():
                now, then = table.get(key), copy.get(key)
                if callable(now) or callable(then):  # methods that we or the user have wrapped
                    continue
                if key not in copy and (plain_values or _is_numeric(now)):
                    del table[key]
                elif key in copy and (plain_values or (now is not then and (_is_numeric(now) or _is_numeric(then)))):
                    table[key] = then
        for container, copy in self.exact:
            if plain_values or _is_numeric(container) or _is_numeric(copy):
                container.clear()
                container.update(copy) if isinstance(container, dict) else container.extend(copy)
        for items, length in self.lengths:
            added = list(islice(items, length, None))
            if isinstance(items, dict) and (plain_values or _is_numeric([items[key] for key in added])):
                for key in added:
                    del items[key]
            elif isinstance(items, list) and (plain_values or _is_numeric(added)):
                del items[length:]
        for tensor, value in self.values.values():
            if tensor.shape != value.shape:  # quantization observers resize their buffers
                tensor.resize_(value.shape)
            tensors.write(tensor, value)
        for generator, state in self.generators if plain_values else ():
            generators.put(generator, state)
        for module in self.unborn:
            if not nn.parameter.is_lazy(module.running_var):
                module.reset_running_stats()
        if self.logged is not None:
            lightning.restore_logged(self.layout.trainer, self.logged)

    def undo_scales(self) -> None:
        for scaler, copies in self.scales:
            pytorch.reset_scaler(scaler, copies)

    @functools.cached_property
    def _tables(self) -> dict[int, Any]:
        return {id(live): copy for live, copy in self.exact}

    def buffer(self, name: str) -> Tensor | None:
        """A buffer's value before the step, or None if that is not known."""
        module, key = self.layout.buffer_slots[name]
        table = pytorch.buffer_table(module)
        if module in self.unborn and not nn.parameter.is_lazy(table[key]):
            return table[key].new_full(table[key].shape, key == "running_var")
        then = self._tables.get(id(table), {}).get(key)
        if id(then) in self.values:
            return self.values[id(then)][1]
        return then if then is not getattr(module, key) else None


class Carry:
    """Finds the carried state of a layout, and takes cheap copies of it."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._versions: dict[int, list[int]] = {}  # of large tensors, when first seen
        self._keeps = 0
        self._search()

    def keep(self, everything: bool = False) -> Kept:
        """`everything` is slower, and allows a return to this state from an earlier one too."""
        self._keeps += 1
        # Attributes appear over time.
        if everything or self._unborn or self._keeps % 64 == 0 or self._keeps in (2, 3, 5, 9, 17):
            self._search()
        exact: list[tuple[Any, Any]] = list(zip(self._exact_tables, map(_copy, self._exact_tables)))
        lengths: list[tuple[Any, int]] = []
        found = list(chain.from_iterable(map(dict.values, self._buffer_tables))) if self._buffer_tables else []
        for table, key in self._slots.values():
            if (value := table.get(key)) is not None:
                _collect(value, found, exact, None if everything else lengths)
        chosen = list(filter(self._needs_copy, found)) if found else found
        tables = list(map(vars, self._layout.all_modules)) if everything else self._attribute_tables
        return Kept(
            self._layout,
            list(zip(tables, map(dict.copy, tables))),
            exact,
            lengths,
            dict(zip(map(id, chosen), zip(chosen, tensors.copies(chosen)))) if chosen else {},
            list(map(_scale_of, self._layout.scalers)),
            lightning.keep_logged(self._layout.trainer),
            self._training,
            list(zip(self._generators, map(generators.state_of, self._generators))),
            self._unborn,
        )

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that modules hold in plain attributes, by name. Metric state is not among them."""
        slots = ((name, table.get(key)) for name, (table, key) in self._slots.items() if not name.startswith("#"))
        return {path: tensor for name, value in slots for path, tensor in held_tensors(name, value)}

    def _search(self) -> None:
        layout, stock = self._layout, _stock_attributes()
        metrics = [module for module in layout.own_modules if isinstance(module, Metric)]
        self._slots: dict[str, tuple[Table, str]] = {}
        self._attribute_tables = []
        self._generators: list[Any] = []
        norms: list[Any] = list(filter(pytorch.is_norm_with_statistics, layout.all_modules))
        self._unborn = [module for module in norms if nn.parameter.is_lazy(module.running_var)]
        self._training = [module.training for module in layout.all_modules]
        for module in layout.own_modules:
            table = vars(module)
            if not isinstance(module, Metric | MetricCollection):
                self._attribute_tables.append(table)
                for key in [key for key in table if key not in stock]:
                    metrics += _metrics_in(table[key])
                    if isinstance(table[key], generators.KINDS):
                        self._generators.append(table[key])
                    elif isinstance(table[key], Tensor) or type(table[key]) in _CONTAINERS:
                        self._slots[layout.qualified(module, key)] = table, key
        for callback in layout.user_callbacks():
            metrics += [metric for value in vars(callback).values() for metric in _metrics_in(value)]
        for metric in metrics:
            self._slots.update({f"#{id(metric)}.{key}": (vars(metric), key) for key in metric.metric_state})
        tables = map(pytorch.buffer_table, layout.all_modules)
        self._buffer_tables = [table for table in tables if isinstance(table, dict) and table]
        self._exact_tables = self._buffer_tables + [vars(metric) for metric in metrics]
        self._metric_state = {id(state) for metric in metrics for state in metric.metric_state.values()}

    def _needs_copy(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor or tensor.requires_grad or not tensors.is_dense(tensor):
            return False
        if tensor.numel() <= LARGE or id(tensor) in self._metric_state:
            return True
        version = pytorch.versions([tensor])
        if len(self._versions) > 4096:  # tensors that are replaced on every step
            self._versions.clear()
        return self._versions.setdefault(id(tensor), version) != version or self._keeps == 1


def _scale_of(scaler: GradScaler) -> tuple[GradScaler, list[Tensor]]:
    return scaler, tensors.copies(pytorch.scaler_tensors(scaler))


@functools.cache
def _stock_attributes() -> frozenset[str]:
    return frozenset(vars(LightningModule()))


def held_tensors(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if not isinstance(value, nn.Parameter) and tensors.is_dense(value):
            yield name, value
    elif type(value) in _CONTAINERS and depth < 2 and len(value) <= 4096:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from held_tensors(f"{name}.{key}", item, depth + 1)


def _collect(value: Any, found: list[Tensor], exact: list[Any], lengths: list[Any] | None, depth: int = 0) -> None:
    if isinstance(value, Tensor):
        found.append(value)
    elif type(value) not in _CONTAINERS or depth > 1:
        return
    elif len(value) > _SHORT and lengths is not None:
        if type(value) in (list, dict):
            lengths.append((value, len(value)))
    else:
        if type(value) is not tuple:
            exact.append((value, value.copy()))
        if len(value) <= _SHORT:
            for item in value.values() if type(value) is dict else value:
                _collect(item, found, exact, lengths, depth + 1)


def _is_numeric(value: Any, depth: int = 0) -> bool:
    """Whether a value holds a tensor or a non-finite float: what a bad batch can leave behind."""
    if isinstance(value, dict | list | tuple | deque):
        items = value.values() if isinstance(value, dict) else value
        return depth < 3 and any(_is_numeric(item, depth + 1) for item in items)
    return isinstance(value, Tensor) or (isinstance(value, float) and not math.isfinite(value))


def _metrics_in(value: Any) -> list[Metric]:
    short = type(value) in _CONTAINERS and len(value) <= _SHORT
    holders = (value.values() if type(value) is dict else value) if short else [value]
    modules = [
        module for holder in holders if isinstance(holder, Metric | MetricCollection) for module in holder.modules()
    ]
    return [module for module in modules if isinstance(module, Metric)]
