"""What is being trained, by name: modules, parameters, buffers, optimizers and scalers."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter, eq
from typing import Any, Protocol

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanguard.core.optimizer_index import OptimizerIndex, parameters_of
from lightning_nanguard.core.topology import Topology
from lightning_nanguard.utils.torch_compat import buffer_table, is_norm_with_statistics, plain_name

_requires_grad = attrgetter("requires_grad")
_shape = attrgetter("shape")


class Held(Protocol):
    """What a walk of the state has found in attributes, beside what the loop lists."""

    optimizers: list[Optimizer]
    schedulers: list[Any]
    scalers: list[GradScaler]


def common_place(names: Iterable[str]) -> str | None:
    """The innermost module that holds all these names; the first name's top module if only the root does."""
    paths = [name.split(".") for name in names]
    if not paths:
        return None
    shared = 0
    while all(len(path) > shared and path[shared] == paths[0][shared] for path in paths):
        shared += 1
    return ".".join(paths[0][: max(shared, 1)])


class ModelIndex:
    """The model's structure at one moment. A new one is built whenever that changes.

    Attributes:
        parameters: The module's own, unless a strategy makes them from master weights.
        outside_parameters: Those that are in an optimizer, but not in the module.
        weights: Both together.
        shapes: Of the weights, but for those of lazy layers that have not run yet.
        lazy_norms: The normalisation layers that have no statistics yet.
    """

    def __init__(self, topology: Topology, held: Held) -> None:
        self.topology = topology
        self.module = topology.module
        named_modules = [(plain_name(name), module) for name, module in self.module.named_modules()]
        self.all_modules = [module for _, module in named_modules]
        self.module_names = {id(module): name for name, module in named_modules}
        self.modules = dict(named_modules)  # of a wrapper and its module, the inner one wins
        self.optimizers = OptimizerIndex(topology, held.optimizers, held.schedulers)
        self.scalers = _enabled_scalers(topology, held)

        own = () if topology.partition else self.module.named_parameters()
        self.parameters: dict[str, Tensor] = {plain_name(name): p for name, p in own}
        self.trainable = {name for name, parameter in self.parameters.items() if parameter.requires_grad}
        registered = set(map(id, self.parameters.values()))
        self.outside_parameters = {
            f"optimizer {index}, parameter {position}": parameter
            for index, optimizer in enumerate(self.optimizers.main)
            for position, parameter in enumerate(parameters_of(optimizer))
            if id(parameter) not in registered
        }
        self.weights = self.parameters | self.outside_parameters
        self.names = {id(weight): name for name, weight in self.weights.items()}
        self.shapes = {name: weight.shape for name, weight in self.weights.items() if not nn.parameter.is_lazy(weight)}
        self.buffer_owners = {
            self.qualified(module, key): (module, key)
            for module in self.all_modules
            for key in buffer_table(module).keys()  # noqa: SIM118 - TorchScript's table is not a dict
        }
        self._sized = [self.weights[name] for name in self.shapes]
        self._lazy = [weight for name, weight in self.weights.items() if name not in self.shapes]
        self.lazy_norms: list[Any] = [module for module in self.all_modules if _is_lazy_norm(module)]
        self._lazy += [module.running_var for module in self.lazy_norms]
        self._fingerprint = self._take_fingerprint(held)

    def is_current(self, held: Held) -> bool:
        """Whether all that can change without a change to a module's tables is as it was."""
        have_their_shapes = all(map(eq, map(_shape, self._sized), self.shapes.values()))
        return have_their_shapes and self._fingerprint == self._take_fingerprint(held)

    def qualified(self, module: nn.Module, key: str) -> str:
        prefix = self.module_names[id(module)]
        return f"{prefix}.{key}" if prefix else key

    def name(self, parameter: Tensor) -> str:
        return self.names.get(id(parameter), "a new parameter")

    def buffers(self) -> dict[str, Tensor]:
        """Looked up anew each time, since a cast or an assignment replaces a buffer."""
        found = {}
        for name, (module, key) in self.buffer_owners.items():
            table = buffer_table(module)
            if key in table and table[key] is not None:
                found[name] = table[key]
        return found

    def materialised_weights(self) -> dict[str, Tensor]:
        """Without those of lazy layers that have still not run."""
        return {name: weight for name, weight in self.weights.items() if not nn.parameter.is_lazy(weight)}

    def weights_and_buffers(self) -> dict[str, Tensor]:
        return self.weights | self.buffers()

    def is_running_statistic(self, name: str) -> bool:
        return name in self.buffer_owners and is_norm_with_statistics(self.buffer_owners[name][0])

    def unsynced(self) -> set[str]:
        """The weights that DDP does not keep equal on all ranks."""
        ignored = map(plain_name, getattr(self.topology.wrapper, "parameters_to_ignore", ()))
        return {*ignored, *self.outside_parameters}

    def gradients(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """Those that its next update is to apply, by name."""
        if self.topology.partition:
            return self.topology.partition.gradients()
        return {self.name(p): p.grad for p in parameters_of(optimizer) if p.grad is not None}

    def idle_gradients(self) -> dict[str, Tensor]:
        """The gradients on parameters that are frozen or in no optimizer."""
        held = {id(p) for optimizer in self.optimizers.held for p in parameters_of(optimizer)}
        optimized = self.optimizers.optimized.keys() | held
        return {
            name: parameter.grad
            for name, parameter in self.parameters.items()
            if parameter.grad is not None and (name not in self.trainable or id(parameter) not in optimized)
        }

    @property
    def steps_can_hide_updates(self) -> bool:
        """Whether a step may write to the weights before any check, or without one."""
        return bool(self.topology.manual or self.optimizers.inner or self.optimizers.held)

    def _take_fingerprint(self, held: Held) -> tuple[Any, ...]:
        groups = [group for optimizer in self.optimizers.main for group in optimizer.param_groups]
        return (
            list(map(_requires_grad, self._sized)),
            list(map(type, self._lazy)),
            [list(map(id, group["params"])) for group in groups],
            set(map(id, [*held.optimizers, *held.schedulers, *held.scalers])),
        )


def _is_lazy_norm(module: Any) -> bool:
    return is_norm_with_statistics(module) and nn.parameter.is_lazy(module.running_var)


def _enabled_scalers(topology: Topology, held: Held) -> list[GradScaler]:
    candidates = [topology.scaler, *held.scalers]
    return list({id(scaler): scaler for scaler in candidates if scaler is not None and scaler.is_enabled()}.values())
