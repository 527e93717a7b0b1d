"""The size of each layer's outputs and of their gradients, measured by hooks that live for one step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard import batches, tensors
from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.layout import Layout

TINY = 2.0**-20  # a float16 below this has at most four significant bits

_RECURRENT = (nn.RNNBase, nn.RNNCellBase)
_MOST_LAYERS = 1000


def hookable(layout: Layout) -> dict[str, nn.Module]:
    """The modules that a hook leaves as they are.

    It would make compiled code recompile, and an evaluating transformer layer leave its fused path for one that rounds
    differently.
    """

    def walk(module: nn.Module) -> Iterator[nn.Module]:
        fused = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and not module.training
        if not (fused or compat.is_compiled(module) or isinstance(module, torch.jit.ScriptModule)):
            yield module
            for child in module.children():
                yield from walk(child)

    found = {layout.module_names.get(id(module)): module for module in walk(layout.module)}
    return {
        name: module for name, module in found.items() if name and not isinstance(module, nn.Sequential | nn.Identity)
    }


def recurrent_dtypes(modules: dict[str, nn.Module], report: Callable[[str, dict[str, torch.dtype]], None]) -> list[Any]:
    """Hooks that report the dtypes which each recurrent layer is called with."""

    def hook(name: str) -> Callable[..., None]:
        def look(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            given = [*args, *kwargs.values()]
            parts = {"input": given[:1], "states": given[1:], "weights": list(module.parameters())}
            floating = {
                key: [t.dtype for t in batches.tensors_in(value).values() if t.is_floating_point()]
                for key, value in parts.items()
            }
            report(
                name,
                {
                    key: max(dtypes, key=lambda d: d != floating["input"][0])
                    for key, dtypes in floating.items()
                    if dtypes
                },
            )

        return look

    layers = {name: module for name, module in modules.items() if isinstance(module, _RECURRENT)}
    return [module.register_forward_pre_hook(hook(name), with_kwargs=True) for name, module in layers.items()]


class Sample:
    """One step's measurements. They stay on the device until `values` is fetched."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self.peaks: dict[str, tuple[torch.dtype, list[Tensor]]] = {}
        self.gradients: dict[str, Tensor] = {}  # of float16 outputs: the largest, how many are not 0, how many tiny
        chosen = list(modules.items())[:: -(-len(modules) // _MOST_LAYERS) or 1]
        self._handles = [module.register_forward_hook(self._hook(name)) for name, module in chosen]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _hook(self, name: str) -> Callable[..., None]:
        def measure(module: nn.Module, _: Any, output: Any) -> None:
            found = [output] if isinstance(output, Tensor) else batches.tensors_in(output, depth=6).values()
            output = next((t for t in found if t.is_floating_point()), None)
            if torch.compiler.is_compiling() or compat.inside_transform() or output is None:
                return
            if type(output) is not Tensor or (values := tensors.floats(output)) is None:
                return
            low, high = torch.aminmax(values)
            # Large negative values from a layer without weights are a mask's.
            peaks = self.peaks.setdefault(name, (output.dtype, []))[1]
            peaks += [high, low] if compat.parameter_table(module) else [high.clamp(min=0)]
            if output.dtype == torch.float16 and output.requires_grad and compat.parameter_table(module):
                self._handles.append(output.register_hook(lambda grad: self._measure_gradient(name, grad)))

        return measure

    def _measure_gradient(self, name: str, grad: Tensor | None) -> None:
        if grad is not None and not compat.inside_transform():
            size = grad.detach().abs()
            nonzero = size.count_nonzero()
            self.gradients[name] = torch.stack(
                [size.max().float(), nonzero.float(), (nonzero - (size >= TINY).sum()).float()]
            )
