"""The ways in which a field of a batch holds its samples: stacked, listed, packed, or joined by its own class."""

from __future__ import annotations

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence

from lightning_nanguard.core import arrays, batches, containers
from lightning_nanguard.utils import tensors

_SPLIT_METHOD = re.compile(r"to_(\w*list)")


@dataclass(eq=False)
class SampleField(ABC):
    """A part of a batch that holds something of every sample."""

    path: str
    value: Any

    @abstractmethod
    def take(self, rows: Sequence[int]) -> Any:
        """The field of a batch of these samples."""

    @abstractmethod
    def replace(self, sources: Mapping[int, int], donor: Any) -> Any:
        """The field with samples of `donor`, a field of the same class, at the keys of `sources`."""

    @abstractmethod
    def numbers_of(self, row: int) -> dict[str, Tensor]:
        """A sample's numbers, by their path inside the field."""

    @abstractmethod
    def split_mask(self, path: str, mask: Tensor) -> dict[int, Tensor] | None:
        """Each sample's part of a mask over the leaf at `path` inside the field. Unmarked samples may be absent."""


@dataclass(eq=False)
class Stacked(SampleField):
    """A tensor, an array, a table or a tensor-like container, in which `dim` runs over the samples."""

    dim: int = 0

    def take(self, rows: Sequence[int]) -> Any:
        if arrays.is_array(self.value):
            return self.value.take(list(rows), axis=self.dim)
        return _like(self.value, self._taken(rows))

    def replace(self, sources: Mapping[int, int], donor: Stacked) -> Any:
        if donor.dim != self.dim or donor._sample_shape != self._sample_shape:
            raise ValueError(f"the shapes of {self.path or 'the batches'} differ")
        if arrays.is_array(self.value):
            return arrays.with_rows(self.value, list(sources), donor.value, list(sources.values()), self.dim)
        count = self.value.shape[self.dim]
        new = donor._taken(list(sources.values()))
        if isinstance(new, Tensor):
            new = new.to(self.value.device, self.value.dtype)
        both = Stacked(self.path, torch.cat([_detached(self.value), new], self.dim), self.dim)
        appended = {row: count + index for index, row in enumerate(sources)}
        return _like(self.value, both._taken([appended.get(row, row) for row in range(count)]))

    def numbers_of(self, row: int) -> dict[str, Tensor]:
        return {path: tensor.select(self.dim, row) for path, tensor in self._numbers.items()}

    def split_mask(self, path: str, mask: Tensor) -> dict[int, Tensor] | None:
        return dict(enumerate(mask.unbind(self.dim))) if path in self._numbers else None

    @cached_property
    def _numbers(self) -> dict[str, Tensor]:
        return {path: tensor for path, tensor in all_numbers(self.value).items() if tensor.ndim > self.dim}

    @property
    def _sample_shape(self) -> tuple[int, ...]:
        return tuple(length for dim, length in enumerate(self.value.shape) if dim != self.dim)

    def _taken(self, rows: Sequence[int]) -> Any:
        value = _detached(self.value)
        value = tensors.plain(value) if isinstance(value, Tensor) else value
        if isinstance(value, Tensor) and value.is_sparse:
            return value.index_select(self.dim, torch.tensor(rows, device=value.device))
        return value[(slice(None),) * self.dim + (torch.tensor(rows),)]


class Listed(SampleField):
    """A list or a tuple with an item per sample."""

    def take(self, rows: Sequence[int]) -> Any:
        return self._collate([self._samples[row] for row in rows])

    def replace(self, sources: Mapping[int, int], donor: Listed) -> Any:
        samples = list(self._samples)
        for row, source in sources.items():
            samples[row] = donor._samples[source]
        return self._collate(samples)

    def numbers_of(self, row: int) -> dict[str, Tensor]:
        return all_numbers(self._samples[row])

    def split_mask(self, path: str, mask: Tensor) -> dict[int, Tensor] | None:
        row = path.partition(".")[0]
        return {int(row): mask} if row.isdigit() else None

    @cached_property
    def _samples(self) -> Sequence[Any]:
        return self.value

    def _collate(self, samples: list[Any]) -> Any:
        return containers.rebuild(self.value, list(enumerate(map(batches.clone, samples))))


class Packed(Listed):
    """A `PackedSequence`."""

    def numbers_of(self, row: int) -> dict[str, Tensor]:
        return {"data": self._samples[row]}

    def split_mask(self, path: str, mask: Tensor) -> dict[int, Tensor] | None:
        return dict(enumerate(self._unpacked(mask.to(self.value.data.device)))) if path == "data" else None

    @cached_property
    def _samples(self) -> Sequence[Any]:
        return self._unpacked(self.value.data.detach())

    def _unpacked(self, data: Tensor) -> list[Tensor]:
        padded, lengths = pad_packed_sequence(PackedSequence(data, *self.value[1:]), batch_first=True)
        return [sequence[:length] for sequence, length in zip(padded, lengths.tolist())]

    def _collate(self, samples: list[Any]) -> Any:
        lengths = [len(sample) for sample in samples]
        stays_sorted = self.value.sorted_indices is None and lengths == sorted(lengths, reverse=True)
        return _like(self.value, pack_sequence(samples, enforce_sorted=stays_sorted))


@dataclass(eq=False)
class Joined(Listed):
    """An object that splits itself with a method `to_*list`, and whose class joins samples with `from_*list`.

    A batch of graphs is one: only its class knows which fields are indices, and how to renumber them.
    """

    split_method: str
    join: Callable[[list[Any]], Any]

    @staticmethod
    def split_method_of(value: Any) -> str | None:
        names = dir(type(value))
        matches = filter(None, map(_SPLIT_METHOD.fullmatch, names))
        return next((match[0] for match in matches if f"from_{match[1]}" in names), None)

    @classmethod
    def of(cls, path: str, value: Any, split_method: str) -> Joined | None:
        """None unless splitting and joining gives the object back."""
        with suppress(Exception):
            samples = getattr(_detached(value), split_method)()
            for join in _joins(value, samples, split_method.replace("to_", "from_", 1)):
                with suppress(Exception):
                    if _same(join(samples), value):
                        return cls(path, value, split_method, join)
        return None

    @property
    def count(self) -> int:
        return len(self._samples)

    def split_mask(self, path: str, mask: Tensor) -> dict[int, Tensor] | None:
        unmarked = self._split_with(path, torch.zeros_like(mask))
        parts = _differences(self._split_with(path, mask), unmarked)
        is_per_sample = parts or _differences(self._split_with(path, torch.ones_like(mask)), unmarked)
        return parts if is_per_sample else None

    @cached_property
    def _samples(self) -> Sequence[Any]:
        return getattr(_detached(self.value), self.split_method)()

    def _collate(self, samples: list[Any]) -> Any:
        return _like(self.value, self.join([batches.clone(sample) for sample in samples]))

    def _split_with(self, path: str, mask: Tensor) -> list[dict[str, Tensor]]:
        leaf = all_numbers(self.value)[path]
        value = batches.with_field(_detached(self.value), path, mask.to(leaf.device, leaf.dtype))
        return [all_numbers(sample) for sample in getattr(value, self.split_method)()]


def all_numbers(value: Any) -> dict[str, Tensor]:
    """The numbers of any dtype, as detached tensors by path."""
    found = {path: arrays.as_tensor(leaf) for path, leaf in batches.flatten_with_paths(value)}
    return {path: tensors.plain(tensor.detach()) for path, tensor in found.items() if tensor is not None}


def _detached(value: Any) -> Any:
    return batches.map_tensors(value, lambda tensor: tensor.detach())


def _like(original: Any, result: Any) -> Any:
    """The result, whose tensors are new, with the classes and the `requires_grad` of the original's."""
    models = batches.tensors_in(original)

    def restored(path: str, tensor: Tensor) -> Tensor:
        model = models.get(path)
        return tensor if model is None else tensors.labelled_like(tensors.plain(tensor), model)

    return batches.map_fields(result, restored)


def _joins(value: Any, samples: list[Any], name: str) -> Iterator[Callable[[list[Any]], Any]]:
    """The ways to join samples that are worth a try."""
    for kind in reversed(type(value).__mro__):
        join = getattr(kind, name, None)
        if join is None:
            continue
        yield join
        # A join may have been given the names of fields from which to derive others, such as `x_batch` from `x`.
        lost = batches.tensors_in(value).keys() - batches.tensors_in(join(samples)).keys()
        names = sorted({path.rpartition(".")[2].rpartition("_")[0] for path in lost})
        for option in list(inspect.signature(join).parameters)[1:]:
            yield partial(join, **{option: names})


def _same(first: Any, second: Any) -> bool:
    if type(first).__name__ != type(second).__name__:
        return False
    if dict(batches.flatten_with_paths(first)).keys() != dict(batches.flatten_with_paths(second)).keys():
        return False
    others = all_numbers(second)
    dense = {path: tensor for path, tensor in all_numbers(first).items() if tensors.is_dense(tensor)}
    return all(tensors.same_values(tensor, others[path].to(tensor.device)) for path, tensor in dense.items())


def _differences(samples: list[dict[str, Tensor]], others: list[dict[str, Tensor]]) -> dict[int, Tensor]:
    return {
        row: tensor != other[path]
        for row, (sample, other) in enumerate(zip(samples, others))
        for path, tensor in sample.items()
        if tensors.is_dense(tensor) and not tensors.same_values(tensor, other[path])
    }
