"""The operands that a GPU's kernels refuse with a device-side assert, after which the process can run nothing.

Whoever looks at them first can raise what the CPU's kernel would have raised. A replay does so for all these ops, since
it mixes samples and weights that never met in training.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Arguments = Mapping[str, Any]
Rule = Callable[[Arguments], None]


def check_operands(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """Raises IndexError or RuntimeError. It waits for the device, but only for an op that can assert."""
    names, rule = _rule_for(op)
    if rule is not None:
        arguments = {**dict(zip(names, args)), **kwargs}
        if any(isinstance(value, Tensor) and not value.is_cpu for value in arguments.values()):
            with torch.no_grad():
                rule(arguments)


@functools.cache
def _rule_for(op: Any) -> tuple[list[str], Rule | None]:
    """Ops that index are known by the names of their arguments, and the others by their own."""
    types = {argument.name: str(argument.type) for argument in op._schema.arguments}
    tensors = {name for name, kind in types.items() if kind == "Tensor"}
    name = op.__name__.split(".")[0].strip("_")
    rule = _BY_NAME.get(name)
    if "backward" in name or op.namespace != "aten":  # a backward op has the indices of its forward op
        rule = None
    elif tensors >= {"self", "index"}:
        rule = functools.partial(_index_along, may_be_negative="dim" not in types or name == "index_fill")
    elif "self" in tensors and types.get("indices", "").startswith("List"):
        rule = _indices
    elif "embedding" in name and "indices" in tensors:
        rule = _embedding
    elif name == "bernoulli" and types.get("p", "Tensor") == "Tensor":
        rule = _bernoulli
    return list(types), rule


def _require_within(index: Tensor, size: int, may_be_negative: bool = False) -> None:
    if not index.numel() or index.is_floating_point():
        return
    for value in torch.stack([index.min(), index.max()]).tolist():
        if not (-size if may_be_negative else 0) <= value < size:
            raise IndexError(f"index {value} is out of bounds for a dimension with size {size}")


def _require(conditions: Mapping[str, Tensor]) -> None:
    """Each is under the message that it raises. All take one host read."""
    for message, holds in zip(conditions, torch.stack([each.all() for each in conditions.values()]).tolist()):
        if not holds:
            raise RuntimeError(message)


def _index_along(arguments: Arguments, may_be_negative: bool) -> None:
    tensor = arguments["self"]
    size = tensor.shape[arguments["dim"]] if "dim" in arguments and tensor.ndim else tensor.numel()
    _require_within(arguments["index"], size, may_be_negative)


def _indices(arguments: Arguments) -> None:
    sizes = list(arguments["self"].shape)
    for index in arguments["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and sizes:
            _require_within(index, sizes[0], may_be_negative=True)
        del sizes[: index.ndim if is_mask else 1]


def _embedding(arguments: Arguments) -> None:
    _require_within(arguments["indices"], len(arguments.get("weight", arguments.get("self"))))
    if (offsets := arguments.get("offsets")) is not None:
        _require_within(offsets, len(arguments["indices"]) + 1)
        _require({"offsets must not decrease": offsets[1:] >= offsets[:-1]})


def _class_targets(arguments: Arguments) -> None:
    scores = arguments["self"]
    targets = arguments["target"]
    if "ignore_index" in arguments:
        targets = targets.masked_fill(targets == arguments["ignore_index"], 0)
    _require_within(targets, scores.shape[min(1, scores.ndim - 1)])


def _binary_cross_entropy(arguments: Arguments) -> None:
    _require_probabilities(input=arguments["self"], target=arguments["target"])


def _bernoulli(arguments: Arguments) -> None:
    _require_probabilities(p=arguments.get("p", arguments["self"]))


def _require_probabilities(**named: Tensor) -> None:
    message = "all elements of {} should be between 0 and 1"
    _require({message.format(name): (values >= 0) & (values <= 1) for name, values in named.items()})


def _multinomial(arguments: Arguments) -> None:
    weights = arguments["self"]
    _require(
        {
            "probability tensor contains either `inf`, `nan` or element < 0": weights.isfinite() & (weights >= 0),
            "invalid multinomial distribution (sum of probabilities <= 0)": weights.sum(-1) > 0,
        }
    )


def _poisson(arguments: Arguments) -> None:
    _require({"invalid Poisson rate, expected rate to be non-negative": arguments["self"] >= 0})


def _assertion(arguments: Arguments) -> None:
    _require({arguments.get("assert_msg", "assertion failed"): arguments["self"] != 0})


_BY_NAME: dict[str, Rule] = {
    "assert_async": _assertion,
    "binary_cross_entropy": _binary_cross_entropy,
    "multi_margin_loss": _class_targets,
    "multinomial": _multinomial,
    "nll_loss2d_forward": _class_targets,
    "nll_loss_forward": _class_targets,
    "poisson": _poisson,
}
