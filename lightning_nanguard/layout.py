"""What is being trained, at one moment: modules, parameters, buffers, optimizers, schedulers and scalers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter, is_
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanguard.compat import lightning, pytorch

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_END = object()
_requires_grad, _scheduler = attrgetter("requires_grad"), attrgetter("scheduler")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
    """ZeroRedundancyOptimizer keeps this rank's state in an inner optimizer."""
    inner = getattr(optimizer, "optim", None)
    return inner.state if isinstance(inner, Optimizer) else optimizer.state


def is_stock(module: nn.Module) -> bool:
    return all(cls.__module__.startswith(("torch.", "builtins", "abc", "typing")) for cls in type(module).__mro__)


def is_users(code: Any) -> bool:
    """Whether a function or class comes from somewhere other than Lightning and this package."""
    stock = ("lightning", "pytorch_lightning", "lightning_nanguard")
    return code is not None and str(getattr(code, "__module__", "")).partition(".")[0] not in stock


def common_place(names: Iterable[str]) -> str | None:
    """The innermost module that holds all these names; the first name's top module if only the root does."""
    paths = [name.split(".") for name in names]
    if not paths:
        return None
    shared = 0
    while all(len(path) > shared and path[shared] == paths[0][shared] for path in paths):
        shared += 1
    return ".".join(paths[0][: max(shared, 1)])


class Layout:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self._strategy, self.device = trainer.strategy, trainer.strategy.root_device
        self.manual = not self.module.automatic_optimization
        self.all_modules = list(self.module.modules())
        self.module_names = {id(module): pytorch.plain_name(name) for name, module in self.module.named_modules()}
        self.modules = {self.module_names[id(module)]: module for module in self.all_modules}  # the innermost wins
        self.parameters: dict[str, Tensor] = {pytorch.plain_name(n): p for n, p in self.module.named_parameters()}
        self.trainable = {name for name, parameter in self.parameters.items() if parameter.requires_grad}
        self.optimizers = self._optimizers()
        self._indices = {id(optimizer): index for index, optimizer in enumerate(self.optimizers)}
        self._inner = [(inner, outer) for outer in self.optimizers for inner in self._optimizers_in([outer])]
        self._outer = {id(inner): outer for inner, outer in self._inner} | {id(o): o for o in self.optimizers}
        self.schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self.optimized = {id(p): p for optimizer in self.optimizers for p in parameters_of(optimizer)}
        self.names = {id(parameter): name for name, parameter in self.parameters.items()}
        self.outsiders = {  # in an optimizer, but not in the module
            f"optimizer {index}, parameter {position}": parameter
            for index, optimizer in enumerate(self.optimizers)
            for position, parameter in enumerate(parameters_of(optimizer))
            if id(parameter) not in self.names
        }
        self.names.update((id(parameter), name) for name, parameter in self.outsiders.items())
        self.weights = self.parameters | self.outsiders
        self.buffer_slots = {
            self.qualified(module, key): (module, key)
            for module in self.all_modules
            for key in pytorch.buffer_table(module).keys()  # noqa: SIM118 - TorchScript's table is not a dict
        }
        self.own_modules = [module for module in self.all_modules if not is_stock(module)]
        hooks = self.user_hooks(["on_before_optimizer_step", "configure_gradient_clipping"])
        # A step's result is the loss of one update, and nothing touches the gradients before it.
        self.plain = not (hooks or self.manual or trainer.gradient_clip_val or trainer.accumulate_grad_batches > 1)
        self.scalers: list[GradScaler] = []
        self.held: list[Optimizer] = []  # by a module or a callback, and unknown to Lightning
        self.find_helpers()

        self._buffer_tables = [(name, pytorch.buffer_table(m), key) for name, (m, key) in self.buffer_slots.items()]
        tables = [table(m) for m in self.all_modules for table in (pytorch.parameter_table, pytorch.child_table)]
        self._filled = [table for table in tables if isinstance(table, dict) and table]
        self._counted = [table for table in tables if not len(table)] + list(
            map(pytorch.buffer_table, self.all_modules)
        )
        self._flat = list(self.parameters.values())
        self.lazy = list(filter(nn.parameter.is_lazy, self._flat))
        self._members = [*chain.from_iterable(map(dict.values, self._filled)), _END]
        self._fingerprint = self._take_fingerprint()

    def is_current(self) -> bool:
        """This runs on every step, so the long loops stay inside C."""
        members = chain(chain.from_iterable(map(dict.values, self._filled)), (_END,))
        return all(map(is_, members, self._members)) and self._fingerprint == self._take_fingerprint()

    def qualified(self, module: nn.Module, key: str) -> str:
        prefix = self.module_names[id(module)]
        return f"{prefix}.{key}" if prefix else key

    def name(self, parameter: Tensor) -> str:
        return self.names.get(id(parameter), "a new parameter")

    def buffers(self) -> dict[str, Tensor]:
        """Looked up anew each time, since a cast or an assignment replaces a buffer."""
        return {name: buffer for name, table, key in self._buffer_tables if (buffer := _get(table, key)) is not None}

    def state(self) -> dict[str, Tensor]:
        return self.weights | self.buffers()

    def optimizer_state(self) -> dict[str, Tensor]:
        return {
            f"{self.name(parameter)}:{key}" + (f":{index}" if index else ""): value
            for index, optimizer in enumerate(self.stateful())
            for parameter, state in state_of(optimizer).items()
            if isinstance(state, dict)
            for key, value in state.items()
            if isinstance(value, Tensor)
        }

    def optimizer_tensors(self) -> list[Tensor]:
        """The same without names, which is several times faster."""
        states = (state for optimizer in self.stateful() for state in state_of(optimizer).values())
        return [v for state in states if isinstance(state, dict) for v in state.values() if isinstance(v, Tensor)]

    def index_of(self, optimizer: Optimizer | None) -> int | None:
        return self._indices.get(id(optimizer))

    def outer(self, optimizer: Any) -> Optimizer | None:
        """The trainer's optimizer that is this one or, as Lookahead and SAM do, wraps it."""
        return self._outer.get(id(optimizer))

    def wraps(self, optimizer: Optimizer) -> bool:
        return any(outer is optimizer for _, outer in self._inner)

    def every_optimizer(self) -> list[Optimizer]:
        return [*self.optimizers, *(inner for inner, _ in self._inner), *self.held]

    def stateful(self, held: bool = False) -> list[Optimizer]:
        """One optimizer for each state, which a wrapper may share with the one inside it."""
        found: dict[int, Optimizer] = {}
        for optimizer in self.every_optimizer():
            if held or self.outer(optimizer) is not None:
                found.setdefault(id(state_of(optimizer)), optimizer)
        return list(found.values())

    def unsynced(self) -> set[int]:
        """The ids of the weights that DDP does not keep equal on all ranks."""
        ignored = set(map(pytorch.plain_name, getattr(self._strategy.model, "parameters_to_ignore", ())))
        return {id(weight) for name, weight in self.weights.items() if name in ignored or name in self.outsiders}

    def is_scheduled(self, optimizer: Optimizer) -> bool:
        bound = [lightning.raw(getattr(item, "optimizer", None)) for item in self.schedulers]
        return any((self.outer(other) or other) is (self.outer(optimizer) or optimizer) for other in bound)

    def idle_gradients(self) -> dict[str, Tensor]:
        """The gradients on parameters that are frozen or in no optimizer."""
        optimized = self.optimized.keys() | {id(p) for optimizer in self.held for p in parameters_of(optimizer)}
        return {
            name: grad
            for name, parameter in self.parameters.items()
            if (name not in self.trainable or id(parameter) not in optimized) and (grad := parameter.grad) is not None
        }

    def user_callbacks(self) -> list[Any]:
        return [callback for callback in self.trainer.callbacks if is_users(type(callback))]  # type: ignore[attr-defined]

    def user_hooks(self, names: Iterable[str]) -> list[tuple[Any, str]]:
        """Who implements these hooks, apart from Lightning and us, in the order in which Lightning calls them."""
        owners = [*self.user_callbacks(), self.module]
        return [(o, name) for name in names for o in owners if is_users(getattr(type(o), name, None))]

    def drop_gradients(self) -> None:
        for parameter in self.weights.values():
            parameter.grad = None

    def find_helpers(self) -> None:
        """The precision plugin's scaler, and the scalers and optimizers that the user keeps in attributes."""
        values = [getattr(self.trainer.precision_plugin, "scaler", None), *_attributes(self.own_modules)]
        found = {id(value): value for value in values if isinstance(value, GradScaler) and value.is_enabled()}
        self.scalers = list(found.values())
        held = self._optimizers_in([*self.own_modules, *self.user_callbacks()])
        self.held = [optimizer for optimizer in held if self.outer(optimizer) is None]
        # A step may write to the weights before any check, or without one.
        self.moves_unseen = bool(self.manual or self._inner or self.held)

    def _optimizers_in(self, owners: Iterable[Any]) -> list[Optimizer]:
        found = (lightning.raw(value) for value in _attributes(owners) if isinstance(value, Optimizer))
        return list({id(o): o for o in found if id(o) not in self._indices and hasattr(o, "state")}.values())

    def _optimizers(self) -> list[Optimizer]:
        """`trainer.optimizers[0] = new` leaves Lightning stepping the old one, so both lists count."""
        both = map(lightning.raw, [*self.trainer.optimizers, *lightning.optimizer_wrappers(self.trainer)])
        return list({id(optimizer): optimizer for optimizer in both}.values())

    def _take_fingerprint(self) -> tuple[Any, ...]:
        return (
            sum(map(len, self._counted)),
            list(map(_requires_grad, self._flat)),
            list(optimizers := self._strategy.optimizers),
            [len(group["params"]) for optimizer in optimizers for group in optimizer.param_groups],
            list(map(_scheduler, self._strategy.lr_scheduler_configs)),
            list(map(type, self.lazy)),
            self.module.automatic_optimization,
            self.trainer.gradient_clip_val,
            self.trainer.accumulate_grad_batches,
        )


def _attributes(owners: Iterable[Any]) -> Iterator[Any]:
    """Their values, and those in short lists and dicts."""
    for value in chain.from_iterable(vars(owner).values() for owner in owners):
        if type(value) in (list, tuple, dict) and len(value) < 9:
            yield from value.values() if type(value) is dict else value
        else:
            yield value


def _get(table: Any, key: str) -> Tensor | None:
    return table[key] if key in table else None  # noqa: SIM401 - TorchScript's table has no `get`
