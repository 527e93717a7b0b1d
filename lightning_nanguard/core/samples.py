"""The samples of a batch: where each lies, and batches with other samples in them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.core import arrays, batches, sample_layout
from lightning_nanguard.core.sample_fields import SampleField, Stacked, all_numbers
from lightning_nanguard.core.sample_layout import Layout
from lightning_nanguard.utils import tensors
from lightning_nanguard.utils.errors import brief
from lightning_nanguard.utils.paths import is_within

_LISTED = 4  # positions that are named one by one


class SampleView:
    """The samples of one batch.

    The batches that it makes have new per-sample fields, and the same tensors in the fields that all samples share.
    """

    def __init__(self, batch: Any, count: int, layout: Layout | None) -> None:
        self.count = count
        self._batch = batch
        self._layout = layout  # a lone sample needs none
        self._fields = {field.path: field for field in layout.fields} if layout else {}

    @classmethod
    def of(cls, batch: Any, count: int | None = None) -> SampleView | None:
        """None if the samples cannot be told apart safely.

        Args:
            count: How many samples the loader put in, if that is known. Only this can show that they lie along the
                second dimension. If it is 1, the whole batch is the sample.
        """
        if count is not None and count < 1:
            return None
        layout = None
        with suppress(Exception):  # a container's own code may raise anything
            layout = sample_layout.find(batch, count)
        if layout is not None:
            return cls(batch, layout.count, layout)
        return cls(batch, 1, None) if count == 1 else None

    @property
    def dims(self) -> dict[str, int | None]:
        """The dimension along which the samples lie in each per-sample field. None for a list of them."""
        return {path: field.dim if isinstance(field, Stacked) else None for path, field in self._fields.items()}

    def select(self, rows: Sequence[int]) -> Any:
        """A batch of the same form with these samples, in this order. Raises ValueError."""
        self._check(rows)
        if len(rows) == 0:
            raise ValueError("a batch needs a sample")
        if self.count == len(rows) == 1:
            return batches.clone(self._batch)
        if self._layout is None:
            raise ValueError("the sample cannot be repeated")
        if self._layout.holds_positions and len(rows) < self.count:
            raise ValueError("a field may hold positions in the batch, which would point outside a smaller one")
        with _as_value_error():
            changed = {path: field.take(list(rows)) for path, field in self._fields.items()}
            for path, dim in self._layout.sizes.items():
                size = batches.field_at(self._batch, path)
                changed[path] = torch.Size([*size[:dim], len(rows), *size[dim + 1 :]])
            return self._with(changed)

    def replace(self, sources: Mapping[int, int], donor: SampleView) -> Any:
        """A batch of the same size, in which sample `row` is the donor's sample `sources[row]`. Raises ValueError."""
        self._check(sources)
        donor._check(sources.values())
        if not sources:
            return self.select(range(self.count))
        if self.count == 1:
            return donor.select([sources[0]])
        kinds = [{path: type(field) for path, field in view._fields.items()} for view in (self, donor)]
        if kinds[0] != kinds[1]:
            raise ValueError("the batches have different fields")
        if donor.count > self.count and donor._layout and donor._layout.holds_positions:
            raise ValueError("a field may hold positions in the donor, which would point outside this batch")
        with _as_value_error():
            changed = {path: field.replace(sources, donor._fields[path]) for path, field in self._fields.items()}
            return self._with(changed)

    def non_finite_rows(self, path: str) -> list[int] | None:
        """The samples with a NaN or an infinity in a field; None if the field is not per sample."""
        marked = self._non_finite(path)
        return None if marked is None else self.rows_of(path, marked)

    def rows_of(self, path: str, marked: Tensor) -> list[int] | None:
        """The samples with a marked element, for a boolean mask shaped like the field."""
        parts = self._split_mask(path, marked)
        return None if parts is None else [row for row, part in parts.items() if part.any()]

    def numbers_of(self, row: int) -> dict[str, Tensor]:
        """A sample's part of each per-sample field, by a path that leaves out its position in a list."""
        self._check([row])
        numbers = {
            batches.joined(field.path, path) if path else field.path: tensor
            for field in self._fields.values()
            for path, tensor in field.numbers_of(row).items()
        }
        if self.count == 1:
            numbers |= {path: tensor for path, tensor in all_numbers(self._batch).items() if not self._field_of(path)}
        return numbers

    def position_in(self, path: str, row: int, marked: Tensor | None = None) -> str | None:
        """Where in a sample the marked (or else the non-finite) elements lie. None if there is nothing to say."""
        if marked is None:
            marked = self._non_finite(path)
        parts = None if marked is None else self._split_mask(path, marked)
        part = (parts or {}).get(row)
        if part is None or not part.any():
            return None
        names = arrays.column_names(batches.field_at(self._batch, path))
        if part.numel() == 1 and names is None:
            return None
        if part.numel() > 1 and part.all():
            return f"all {part.numel():,} elements"
        field = self._field_of(path)
        if part.ndim == 1 and isinstance(field, Stacked) and field.dim == 0:
            return _columns(_marked_along(part, 0), names)
        return f"[{', '.join(_index(_marked_along(part, dim), length) for dim, length in enumerate(part.shape))}]"

    def ids(self, field: str, rows: Sequence[int]) -> tuple[str | int, ...]:
        """The samples' values in a field. Raises KeyError, IndexError or TypeError if there is no such column."""
        column = batches.field_at(self._batch, field)
        if hasattr(column, "tolist"):
            column = column.tolist()
        if self.count == 1 and isinstance(column, str | int):
            column = [column]
        if not isinstance(column, Sequence) or isinstance(column, str | bytes):
            raise TypeError(f"{field} is not a column")
        if len(column) != self.count:
            raise IndexError(f"{field} has {len(column)} items for {self.count} samples")
        return tuple(_as_id(column[row]) for row in rows)

    def _check(self, rows: Iterable[int]) -> None:
        for row in rows:
            if not 0 <= row < self.count:
                raise ValueError(f"there is no sample {row} among {self.count}")

    def _with(self, changed: Mapping[str, Any]) -> Any:
        batch = self._batch
        for path, value in changed.items():
            batch = batches.with_field(batch, path, value)
        return batch

    def _field_of(self, path: str) -> SampleField | None:
        holders = (field for field in self._fields.values() if not field.path or is_within(path, field.path))
        return next(holders, None)

    def _numbers_at(self, path: str) -> Tensor | None:
        try:
            return arrays.as_tensor(batches.field_at(self._batch, path))
        except KeyError:
            return None

    def _non_finite(self, path: str) -> Tensor | None:
        tensor = self._numbers_at(path)
        if tensor is not None and tensor.is_sparse and self._field_of(path):
            tensor = tensor.to_dense()
        if tensor is None or not tensors.is_dense(tensor):
            return None
        return ~torch.isfinite(tensor.float() if tensor.dtype.itemsize == 1 else tensor)

    def _split_mask(self, path: str, mask: Tensor) -> dict[int, Tensor] | None:
        tensor = self._numbers_at(path)
        if tensor is None or tensor.is_nested or tensor.shape != mask.shape:
            return None
        parts = None
        if field := self._field_of(path):
            parts = field.split_mask(path.removeprefix(field.path).removeprefix("."), mask.cpu())
        return {0: mask} if parts is None and self.count == 1 else parts


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise
    except Exception as error:  # a container's own code may raise anything
        raise ValueError(f"the samples do not fit together ({brief(error)})") from error


def _as_id(value: Any) -> str | int:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value if isinstance(value, int | str) else str(value)


def _marked_along(mask: Tensor, dim: int) -> list[int]:
    return mask.movedim(dim, 0).reshape(mask.shape[dim], -1).any(dim=1).nonzero().flatten().tolist()


def _is_run(positions: list[int]) -> bool:
    return positions[-1] - positions[0] + 1 == len(positions)


def _columns(positions: list[int], names: list[Any] | None) -> str:
    if names is None and len(positions) > 2 and _is_run(positions):
        return f"columns {positions[0]} to {positions[-1]}"
    listed = ", ".join(repr(names[position] if names else position) for position in positions[:_LISTED])
    if len(positions) > _LISTED:
        return f"columns {listed} and {len(positions) - _LISTED} more"
    return f"column {listed}" if len(positions) == 1 else f"columns {listed}"


def _index(positions: list[int], length: int) -> str:
    """An index along one dimension that covers the positions."""
    if len(positions) == length:
        return ":"
    if len(positions) == 1:
        return str(positions[0])
    if _is_run(positions) or len(positions) > _LISTED:
        return f"{positions[0]}:{positions[-1] + 1}"
    return str(positions)
