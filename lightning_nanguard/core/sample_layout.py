"""Which fields of a batch hold its samples, and which all samples share."""

from __future__ import annotations

from collections.abc import Mapping, Set, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_nanguard.core import arrays, batches, containers
from lightning_nanguard.core import sample_links as links
from lightning_nanguard.core.sample_fields import Joined, Listed, Packed, SampleField, Stacked
from lightning_nanguard.utils import tensors

_MAX_VIEWS = 3  # A longer list of images is more likely the samples than views of them.


def find(batch: Any, count: int | None) -> Layout | None:
    """The layout with `count` samples, or with the number that explains most fields. None if it is not safe to use."""
    root = _parse(batch, "", ())
    layout = _inferred(root) if count is None else Layout(root, count, may_be_time_first=True)
    return layout if layout is not None and layout.is_safe else None


@dataclass(frozen=True, eq=False)
class _Node:
    """A part of a batch. It has a `shape` if it can be indexed along its first dimension."""

    path: str
    value: Any
    children: tuple[_Node, ...] = ()
    shape: tuple[int, ...] = ()
    field: SampleField | None = None  # if it knows its samples itself
    is_opaque: bool = False  # it may hold samples, and there is no way to get at them

    @property
    def is_list(self) -> bool:
        is_sequence = isinstance(self.value, list | tuple) and not isinstance(self.value, torch.Size)
        return is_sequence and not hasattr(self.value, "_fields")

    @cached_property
    def shaped(self) -> list[_Node]:
        """The nodes with a shape, from here down."""
        return [self] if self.shape else [node for child in self.children for node in child.shaped]

    @property
    def field_count(self) -> int:
        """How many fields it would be if it were not one. An innermost container counts as a field."""
        return len(self.shaped) or max(sum(bool(child.children) for child in self.children), 1)

    @cached_property
    def numbers(self) -> Tensor | None:
        if self.is_list:
            is_numbers = self.value and all(type(item) is int and abs(item) < 2**63 for item in self.value)
            return torch.tensor(self.value) if is_numbers else None
        tensor = arrays.as_tensor(self.value)
        if tensor is None or not tensors.is_dense(tensor):
            return None
        return tensor.detach().long() if links.is_integer(tensor) and tensor.ndim < 3 else tensor.detach()

    @cached_property
    def form(self) -> object:
        """What the same field of two samples has in common."""
        if isinstance(self.value, Tensor):
            return self.value.ndim, self.value.dtype
        if self.is_list:
            return frozenset(child.form for child in self.children if child.shaped)
        if isinstance(self.value, int | float):
            return float
        return type(self.value), len(self.shape)

    @cached_property
    def is_uniform_list(self) -> bool:
        """Whether it is a list of like items, as samples are, and not a group of fields."""
        if not self.is_list:
            return False
        items = [child for child in self.children if child.value is not None]
        if len(items) < len(self.children) and len({node.shape[0] for node in self.shaped}) == 1:
            return False  # optional fields
        if not self.path and len(self.value) == 2 and all(child.shape for child in items):
            return False  # an input and a target
        forms = {child.form for child in items if not child.is_list or child.value}
        return len(forms) <= 1


class Layout:
    """The fields of a batch, if it has `count` samples.

    Attributes:
        fields: Those that hold something of every sample.
        sizes: The `torch.Size` leaves that are the shape of a stacked field, and its dimension of samples, by path.
    """

    def __init__(self, root: _Node, count: int, may_be_time_first: bool) -> None:
        self.count = count
        self.fields: list[SampleField] = []
        self._stacked: dict[_Node, int] = {}
        self._listed: list[_Node] = []
        self._square: list[_Node] = []  # lists of `count` items that each have `count` rows
        self._shared: list[_Node] = []
        self._is_ambiguous = False
        self._visit(root)
        self._settle_square_lists()
        if may_be_time_first:
            self._settle_time_first()
        self._settle_coincidences()
        self.fields += [Stacked(node.path, node.value, dim) for node, dim in self._stacked.items()]
        self.fields += [node.field or Listed(node.path, node.value) for node in self._listed]
        dims = {node.shape: dim for node, dim in self._stacked.items()}
        sizes = {node.path: tuple(node.value) for node in self._shared if isinstance(node.value, torch.Size)}
        self.sizes = {path: dims[size] for path, size in sizes.items() if size in dims}

    @property
    def is_safe(self) -> bool:
        if self._is_ambiguous or not self.fields:
            return False
        for node, dim in self._stacked.items():
            if dim == 1 and any(int(vector.sum()) == node.shape[0] for vector in self._vectors if self.count > 1):
                return False  # the samples end to end, with as many columns by chance
            if dim == 0 and node.numbers is not None and links.is_linked_by_rows(node.numbers, self.count):
                return False
        return not any(map(self._is_linked, self._shared))

    @property
    def holds_positions(self) -> bool:
        """Whether a field may give each sample the position of one in the batch."""
        return any(map(links.is_permutation, self._vectors))

    @property
    def explained(self) -> int:
        """How many fields have a part for each sample, or fit inside a sample. A long list of records counts too."""
        listed = sum(node.field_count for node in self._listed)
        fitting = sum(node.shape[0] in self._inner for node in self._shared if node.shape)
        records = sum(self.count > _MAX_VIEWS and any(item.children for item in node.children) for node in self._listed)
        return len(self._stacked) + listed + fitting + records

    @property
    def looks_time_first(self) -> bool:
        """Whether a shared field could as well be the targets of samples that lie along the second dimension."""
        seconds = {node.shape[1:2] for node in self._stacked}
        rivals = [node for node in self._shared if node.shape and not arrays.is_labels(node.value)]
        lengths = {node.shape[:1] for node in rivals if node.shape[:1] != node.shape[1:2]}
        return not self._listed and len(seconds) == 1 and seconds <= lengths

    @property
    def _inner(self) -> set[int]:
        return {length for node, dim in self._stacked.items() for length in node.shape[:dim] + node.shape[dim + 1 :]}

    @cached_property
    def _vectors(self) -> list[Tensor]:
        """The fields with one integer per sample."""
        nodes = [node for node in self._stacked if len(node.shape) == 1] + self._listed
        return [node.numbers for node in nodes if node.numbers is not None and links.is_integer(node.numbers)]

    def _visit(self, node: _Node) -> None:
        has_count = node.shape[:1] == (self.count,)
        if node.is_opaque or (node.field and not has_count):
            self._is_ambiguous = True
        elif node.field:
            self._listed.append(node)
        elif has_count:
            self._stacked[node] = 0
        elif node.is_uniform_list and len(node.value) == self.count:
            is_square = all(map(self._has_rows, node.children))
            (self._square if is_square else self._listed).append(node)
        else:
            self._shared.append(node)
            for child in node.children:
                self._visit(child)

    def _has_rows(self, node: _Node) -> bool:
        if type(node.value) is tuple and all(isinstance(item, str) for item in node.value):
            return len(node.value) == self.count  # as `default_collate` transposes strings
        return bool(node.shaped) and all(inner.shape[0] == self.count for inner in node.shaped)

    def _settle_square_lists(self) -> None:
        """A collate function that lists one field lists the others too, and the default one transposes lists."""
        lists_tensors = any(node.shaped and not node.field for node in self._listed)
        while self._square:
            node = self._square.pop()
            is_transposed = all(len(inner.shape) == 1 for inner in node.shaped)
            if lists_tensors:
                self._listed.append(node)
            elif is_transposed or self.count == 1:
                for child in node.children:
                    self._visit(child)
            else:
                self._is_ambiguous = True

    def _settle_time_first(self) -> None:
        nodes = [node for node in self._shared if node.shape[1:2] == (self.count,) and not arrays.is_frame(node.value)]
        has_batch_first = any(len(node.shape) > 1 for node in self._stacked) or any(n.shaped for n in self._listed)
        steps = {node.shape[0] for node in nodes if len(node.shape) > 2}
        inner = self._inner
        for node in nodes:
            may_be_flattened = len(node.shape) > 3 and node.shape[0] % self.count == 0
            if not has_batch_first or (node.shape[0] in steps and not may_be_flattened):
                self._shared.remove(node)
                self._stacked[node] = 1
            elif self.count not in inner:
                self._is_ambiguous = True

    def _settle_coincidences(self) -> None:
        """Column names, a causal mask and an image size are shared, even if they are as long as the batch."""
        for node in list(self._stacked):
            others = [
                other.shape[1:] for other in self._stacked if other is not node and not arrays.is_frame(other.value)
            ]
            is_mask = len(node.shape) == 2 and node.numbers is not None and links.is_causal_mask(node.numbers)
            if (is_mask or arrays.is_labels(node.value)) and any(self.count in shape for shape in others):
                del self._stacked[node]
        endings = {node.shape[1:][-self.count :] for node in self._stacked if self.count > 1}
        self._listed = [node for node in self._listed if node.numbers is None or tuple(node.value) not in endings]

    def _is_linked(self, node: _Node) -> bool:
        if node.is_list:
            return node.numbers is not None and links.is_pointer(node.numbers, self.count)
        if not node.shape:
            is_leaf = containers.children(node.value) is None and not isinstance(node.value, str | bytes | tuple | Set)
            return is_leaf and _length(node.value) == self.count
        if node.numbers is None:
            return isinstance(node.value, Tensor) and node.shape[0] not in self._inner
        if arrays.is_labels(node.value):
            return False
        return links.is_linked(node.numbers, self.count, self._inner, self._vectors)


def _inferred(root: _Node) -> Layout | None:
    layouts = [Layout(root, count, may_be_time_first=False) for count in _lengths(root) - {0}]
    most = max((layout.explained for layout in layouts), default=0)
    best = [layout for layout in layouts if layout.explained == most]
    return best[0] if len(best) == 1 and not best[0].looks_time_first else None


def _lengths(node: _Node) -> set[int]:
    """The numbers of samples that are worth a try."""
    lengths = set(node.shape[:1]).union(*map(_lengths, node.children))
    if node.is_uniform_list:
        could_be_fields = all(child.shape for child in node.children) and len(lengths) == 1
        could_be_images = len(node.value) > _MAX_VIEWS and all(len(child.shape) > 2 for child in node.children)
        if could_be_images or not could_be_fields:
            lengths.add(len(node.value))
    return lengths


def _length(value: Any) -> int | None:
    return (
        len(value)
        if isinstance(value, Sized) and not isinstance(value, Tensor) and not arrays.is_array(value)
        else None
    )


def _parse(value: Any, path: str, above: tuple[Any, ...], in_object: bool = False) -> _Node:
    if type(value) in containers.ATOMS or _leads_back(value, above) or len(above) > batches.MAX_DEPTH:
        return _Node(path, value)
    if isinstance(value, Tensor):
        return _parse_tensor(value, path)
    if isinstance(value, PackedSequence):
        return _Node(path, value, shape=(int(value.batch_sizes[0]),), field=Packed(path, value))
    if arrays.is_array(value) or (hasattr(type(value), "__torch_function__") and getattr(value, "shape", None)):
        return _Node(path, value, shape=tuple(value.shape))
    if not isinstance(value, list | tuple | dict) and (split_method := Joined.split_method_of(value)):
        field = Joined.of(path, value, split_method)
        return _Node(path, value, shape=(field.count,), field=field) if field else _Node(path, value, is_opaque=True)
    is_data = isinstance(value, list | tuple | Mapping) or containers.is_record(value) or batches.holds_arrays(value)
    items = containers.children(value) if is_data else None
    if items is None or (in_object and len(items) > batches.MAX_LENGTH):
        return _Node(path, value)
    below = (*above, value)
    in_object |= not isinstance(value, list | tuple | Mapping)
    children = tuple(_parse(child, batches.joined(path, key), below, in_object) for key, child in items)
    return _Node(path, value, children)


def _leads_back(value: Any, above: tuple[Any, ...]) -> bool:
    """An object inside one with the same class and fields is a link of a graph, whose cycles a copy unrolls."""
    if isinstance(value, list | tuple | Mapping):
        return any(value is holder for holder in above)
    return any(type(holder) is type(value) and _keys(holder) == _keys(value) for holder in above)


def _keys(value: Any) -> list[Any]:
    return [key for key, _ in containers.children(value) or ()]


def _parse_tensor(tensor: Tensor, path: str) -> _Node:
    if tensor.is_nested:
        return _Node(path, tensor, is_opaque=True)
    is_adjacency = tensor.ndim == 2 and tensor.shape[0] == tensor.shape[1]
    has_rows = tensors.is_dense(tensor) or (tensor.is_sparse and not is_adjacency)
    return _Node(path, tensor, shape=tuple(tensor.shape), is_opaque=not has_rows)
