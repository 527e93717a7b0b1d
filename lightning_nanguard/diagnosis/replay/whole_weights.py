"""The weights of a sharded model as whole tensors, for a replay that runs without FSDP.

As under FSDP, a large model has memory for only a few of its units at a time. The others' storages are empty, and are
filled from the ranks when a module or an op is about to use them.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.core.shard_exchange import Request, ShardExchange
from lightning_nanguard.diagnosis.replay.mode import Abort
from lightning_nanguard.utils import sharding, tensors, torch_compat
from lightning_nanguard.utils.copy_on_write import is_tensor_op, written_tensors

LEAST_ROOM = 2**28  # bytes for whole weights, and as many for their gradients
_UNITS_AT_ONCE = 3  # the one that runs, the one before it, and one around both


@dataclass(eq=False)
class _Unit:
    """Weights that come and go together.

    Attributes:
        users: While there are any, it stays.
    """

    modules: tuple[nn.Module, ...]
    requests: list[Request] = field(default_factory=list)
    users: int = 0

    @property
    def size(self) -> int:
        return sum(request.target.nbytes for request in self.requests)


class WholeWeights:
    """Stand-ins for the sharded parameters, with the shapes and dtypes that forward sees.

    Args:
        other_values: Shards that the exchange has been offered, by the name of their parameter.
        cast: Gives a weight the dtype of the replay.

    Attributes:
        parameters: By the weights' own names.
        by_holder: By the id of the parameter that the optimizer has.
    """

    def __init__(
        self,
        exchange: ShardExchange,
        model: ModelIndex,
        other_values: Mapping[str, Tensor],
        cast: Callable[[Tensor], Tensor],
    ) -> None:
        self.parameters: dict[str, Tensor] = {}
        self.by_holder: dict[int, list[Tensor]] = defaultdict(list)
        self._exchange = exchange
        self._model = model
        self._unit_of: dict[int, _Unit] = {}  # by the id of a storage, whose Python object lives as long as it does
        self._resident: OrderedDict[_Unit, None] = OrderedDict()
        self._kept: Counter[bool] = Counter()  # bytes of gradients, by whether they are finite
        units: dict[tuple[nn.Module, ...], _Unit] = {}
        for index, (weight, holder) in enumerate(zip(exchange.weights, exchange.holder_names)):
            source = exchange.source_of(holder, other_values[holder]) if holder in other_values else 0
            if source is None:
                raise Abort("the other ranks do not have those values of a sharded weight")
            dtype = cast(torch.empty(0, dtype=weight.dtype)).dtype
            values = torch.empty(weight.shape, dtype=dtype, device=model.topology.device)
            stand_in = nn.Parameter(values.data, requires_grad=holder in model.trainable)
            values.untyped_storage().resize_(0)
            unit = units.setdefault(weight.unit, _Unit(weight.unit))
            unit.requests.append(Request(source, index, values))
            self._unit_of[id(values.untyped_storage())] = unit
            self.parameters[model.qualified(*weight.owners[0])] = stand_in
            self.by_holder[id(weight.holder)].append(stand_in)
        self._units = list(units.values())
        self._room = max([LEAST_ROOM, *(_UNITS_AT_ONCE * unit.size for unit in self._units)])

    @contextmanager
    def installed(self, needed: Collection[str]) -> Iterator[None]:
        """The model runs on them. `needed` names the parameters whose values and gradients must stay throughout."""
        with ExitStack() as undo:
            undo.enter_context(sharding.bypassed(self._model.topology.wrapper))
            for weight, stand_in in zip(self._exchange.weights, self.parameters.values()):
                for module, key in weight.owners:
                    _put_parameter(module, key, stand_in, undo)
            if sum(unit.size for unit in self._units) <= self._room:
                self._bring_in(self._units)
            else:
                self._page(undo, needed)
            yield

    def holders_of(self, names: Iterable[str]) -> tuple[str, ...]:
        """The names by which the checks know these weights."""
        holders = dict(zip(self.parameters, self._exchange.holder_names))
        return tuple(dict.fromkeys(holders.get(name, name) for name in names))

    def names_in(self, holders: Collection[str]) -> list[str]:
        """Of the weights that these parameters hold."""
        return [name for name, holder in zip(self.parameters, self._exchange.holder_names) if holder in holders]

    def whole_states(self, names: Collection[str], saved: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        """The optimizer's state for these weights, from this rank's `saved` state by parameter."""
        with torch_compat.outside_dispatch_modes():
            return {
                name: {key: self._whole(index, key, value) for key, value in saved[holder].items()}
                for index, (name, holder) in enumerate(zip(self.parameters, self._exchange.holder_names))
                if name in names and holder in saved
            }

    def _whole(self, index: int, key: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.ndim:
            return value
        source = self._exchange.source_of(self._exchange.holder_names[index], value)
        if source is None:
            raise Abort(f"the optimizer's {key} is not sharded as its weight is")
        whole = torch.empty(self._exchange.weights[index].shape, dtype=value.dtype, device=self._model.topology.device)
        self._exchange.fetch([Request(source, index, whole)])
        return whole

    def _page(self, undo: ExitStack, needed: Collection[str]) -> None:
        """Modules and saved tensors are watched too, since a kernel such as Triton's reads memory without any op."""
        lasting = [self.parameters[name] for name in self.names_in(needed)]
        self._hold(self._units_of(lasting) + [unit for unit in self._units if self._model.module in unit.modules])
        for unit in self._units:
            for module in unit.modules:
                undo.enter_context(module.register_forward_pre_hook(partial(self._enter, unit), prepend=True))
                undo.enter_context(module.register_forward_hook(partial(self._leave, unit), always_call=True))
        for parameter in self.parameters.values():
            if parameter.requires_grad and not any(parameter is each for each in lasting):
                undo.enter_context(parameter.register_post_accumulate_grad_hook(self._thin_out))
        undo.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, self._unpack))
        undo.enter_context(_BeforeEachOp(self._prepare))

    def _prepare(self, operands: list[Tensor], written: list[Tensor]) -> None:
        self._bring_in(self._units_of(operands))
        self._hold(self._units_of(written))  # the ranks do not have what the step writes

    def _enter(self, unit: _Unit, *_: Any) -> None:
        self._hold([unit])

    def _leave(self, unit: _Unit, *_: Any) -> None:
        unit.users -= 1

    def _unpack(self, saved: Tensor) -> Tensor:
        self._bring_in(self._units_of([saved]))
        return saved

    def _thin_out(self, parameter: Tensor) -> None:
        """The first bad gradients tell where the fault began, and one that is not 0 shows that the step learns."""
        assert parameter.grad is not None
        with torch_compat.outside_dispatch_modes():
            is_finite = tensors.is_finite(parameter.grad)
            tells = not self._kept[True] and bool(parameter.grad.any()) if is_finite else self._kept[False] < self._room
        if tells:
            self._kept[is_finite] += parameter.grad.nbytes
        else:
            parameter.grad = None

    def _units_of(self, operands: Iterable[Tensor]) -> list[_Unit]:
        plain = (each for each in operands if type(each) in (Tensor, nn.Parameter) and each.layout is torch.strided)
        return list(filter(None, (self._unit_of.get(id(each.untyped_storage())) for each in plain)))

    def _hold(self, units: list[_Unit]) -> None:
        for unit in units:
            unit.users += 1
        self._bring_in(units)

    def _bring_in(self, units: list[_Unit]) -> None:
        absent = [unit for unit in dict.fromkeys(units) if unit not in self._resident]
        if absent:
            self._make_room(sum(unit.size for unit in absent), spared=units)
            requests = [request for unit in absent for request in unit.requests]
            with torch_compat.outside_dispatch_modes():
                for request in requests:
                    request.target.untyped_storage().resize_(request.target.nbytes)
                self._exchange.fetch(requests)
        for unit in units:
            self._resident[unit] = None
            self._resident.move_to_end(unit)

    def _make_room(self, size: int, spared: list[_Unit]) -> None:
        excess = size + sum(unit.size for unit in self._resident) - self._room
        for unit in list(self._resident):
            if excess > 0 and not unit.users and unit not in spared:
                del self._resident[unit]
                excess -= unit.size
                for request in unit.requests:
                    request.target.untyped_storage().resize_(0)


class _BeforeEachOp(torch_compat.DispatchMode):
    """Tells a function of an op's operands, and of those among them that it writes to."""

    supports_higher_order_operators = True

    def __init__(self, prepare: Callable[[list[Tensor], list[Tensor]], None]) -> None:
        super().__init__()
        self._prepare = prepare

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = written_tensors(op, args, kwargs) if is_tensor_op(op) else []
        self._prepare(torch_compat.tensor_leaves([args, kwargs]), written)
        return op(*args, **kwargs)


def _put_parameter(module: nn.Module, key: str, stand_in: Tensor, undo: ExitStack) -> None:
    """Without `use_orig_params`, FSDP keeps a view in a plain attribute, which would hide the parameter."""
    parameters = torch_compat.parameter_table(module)
    if key in vars(module):
        undo.callback(vars(module).__setitem__, key, vars(module).pop(key))
    if key in parameters:
        undo.callback(parameters.__setitem__, key, parameters[key])
    else:
        undo.callback(parameters.pop, key)
    parameters[key] = stand_in
