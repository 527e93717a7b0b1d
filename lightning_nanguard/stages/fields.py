"""Which tensors of a batch are images, masks and coordinates, and which image each belongs to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_nanguard.core import batches, containers


@dataclass(frozen=True)
class Fields:
    """Dotted paths. Each chooses the tensor there or all tensors below it, and `*` stands for any item of a list.

    Attributes:
        images: None is the first tensor of 3 or more dimensions, or the list that it is an item of.
    """

    images: Sequence[str] | None = None
    masks: Sequence[str] = ()
    boxes: Sequence[str] = ()
    keypoints: Sequence[str] = ()


class Layout:
    """One batch, sorted by `Fields`.

    Args:
        batch_size: The loader's, if it has one. It tells a list of images from a list of batches.

    Attributes:
        leaders: The images that get the stage's size: one for the whole batch, or one for each sample. All other
            tensors are scaled as their leader is.
    """

    def __init__(self, batch: Any, fields: Fields, batch_size: int | None = None) -> None:
        self.tensors = batches.tensors_in(batch)
        self._batch = batch
        self._batch_size = batch_size
        self.masks = self._below(fields.masks)
        self.boxes = self._below(fields.boxes)
        self.keypoints = self._below(fields.keypoints)
        others = {*self.masks, *self.boxes, *self.keypoints}
        if fields.images:
            candidates = self._below(fields.images)
        else:
            candidates = [path for path, tensor in self.tensors.items() if tensor.ndim >= 3]
        candidates = [path for path in candidates if path not in others]
        if not candidates:
            raise ValueError(f"no field of the batch has 3 or more dimensions, so name one in `fields`; {self._shapes}")
        per_sample = self._one_for_each_sample(candidates[0], is_named=bool(fields.images))
        self.is_per_sample = bool(per_sample)
        self.leaders = per_sample or candidates[:1]
        self.images = list(dict.fromkeys([*self.leaders, *(candidates if fields.images else self._views())]))

    def sample_of(self, path: str) -> int | None:
        """The position of a tensor's own leader; None if the tensor is for the whole batch."""
        if not self.is_per_sample:
            return 0
        if path in self.leaders:
            return self.leaders.index(path)
        return next((index for _, items, index in self._lists_around(path) if len(items) == len(self.leaders)), None)

    @property
    def _shapes(self) -> str:
        shapes = [f"{path or 'the batch'} {list(tensor.shape)}" for path, tensor in self.tensors.items()]
        return f"it has {', '.join(shapes[:12]) or 'no tensor'}{', ...' if shapes[12:] else ''}"

    def _below(self, patterns: Sequence[str]) -> list[str]:
        found = []
        for pattern in patterns:
            matching = [path for path in self.tensors if _matches(path, pattern)]
            if not matching:
                raise ValueError(f"the batch has no field {pattern!r} to resize; {self._shapes}")
            found += matching
        return list(dict.fromkeys(found))

    def _views(self) -> list[str]:
        """A field that is a list of batches, as for contrastive learning, is resized as a whole."""
        for prefix, items, _ in self._lists_around(self.leaders[0])[-1:]:
            ndim = self.tensors[self.leaders[0]].ndim
            if prefix and all(isinstance(item, Tensor) and item.ndim == ndim for item in items):
                return self._below([prefix])
        return []

    def _one_for_each_sample(self, path: str, is_named: bool) -> list[str]:
        """The paths of this field in all samples, if the batch holds it in a list with an item for each."""
        for prefix, items, index in self._lists_around(path):
            start = f"{prefix}." if prefix else ""
            rest = path.removeprefix(f"{start}{index}")
            paths = [f"{start}{position}{rest}" for position in range(len(items))]
            group = [self.tensors[each] for each in paths if each in self.tensors]
            is_alike = len(group) == len(items) and len({(tensor.ndim, tensor.dtype) for tensor in group}) == 1
            if is_alike and self._are_samples(group, prefix, may_be_fields=not prefix and not rest and not is_named):
                return paths
        return []

    def _are_samples(self, group: list[Tensor], prefix: str, may_be_fields: bool) -> bool:
        """The other reading is that each is a batch, so that its first dimension runs over the samples."""
        counts = self._other_lengths(prefix) or {self._batch_size}
        fits_samples = len(group) in counts
        if len({tensor.shape[:1] for tensor in group}) > 1 or group[0].ndim < 3:
            return not may_be_fields
        if fits_samples != (len(group[0]) in counts):
            return fits_samples and not (may_be_fields and group[0].ndim > 3)
        is_long_or_ragged = len(group) > 3 or len({tensor.shape[1:] for tensor in group}) > 1
        return group[0].ndim == 3 and (bool(prefix) or not may_be_fields or is_long_or_ragged)

    def _other_lengths(self, prefix: str) -> set[int | None]:
        """Of the fields beside a list."""
        if not prefix:
            return set()
        parent, _, key = prefix.rpartition(".")
        beside = [value for name, value in containers.children(self._at(parent)) or () if str(name) != key]
        lists = [value for value in beside if isinstance(value, list | tuple)]
        return {*map(len, lists), *(len(value) for value in beside if isinstance(value, Tensor) and value.ndim)}

    def _lists_around(self, path: str) -> list[tuple[str, Sequence[Any], int]]:
        """The lists that a path leads through, outermost first: each one's path, itself, and the position in it."""
        parts = path.split(".")
        prefixes = [(".".join(parts[:depth]), int(part)) for depth, part in enumerate(parts) if part.isdigit()]
        lists = [(prefix, self._at(prefix), index) for prefix, index in prefixes]
        return [each for each in lists if isinstance(each[1], list | tuple) and _has_one_kind(each[1])]

    def _at(self, path: str) -> Any:
        try:
            return batches.field_at(self._batch, path) if path else self._batch
        except KeyError:  # the dots were part of a key
            return None


def _has_one_kind(items: Sequence[Any]) -> bool:
    """Whether the items can be samples. Lists of samples, as in `(images, targets)`, differ in what they hold."""
    return len(set(map(_kind, items))) == 1


def _kind(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.ndim, item.dtype
    if isinstance(item, list | tuple):
        return frozenset(map(_kind, item))
    return Mapping if isinstance(item, Mapping) else type(item)


def _matches(path: str, pattern: str) -> bool:
    parts = path.split(".")
    wanted = pattern.split(".")
    return len(wanted) <= len(parts) and all(want in ("*", part) for want, part in zip(wanted, parts))
