"""Making an incident's batch again, from the user's present hooks and data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset

from lightning_nanguard.core import batches, datasets
from lightning_nanguard.core.enums import Phase
from lightning_nanguard.data import indices
from lightning_nanguard.diagnosis.verification import BatchSource, CannotLoad, IndicesHaveMoved
from lightning_nanguard.formats.saved_step import SavedPart, SavedStep
from lightning_nanguard.integration import compat
from lightning_nanguard.integration.namespaces import is_users
from lightning_nanguard.utils.errors import brief


def sources(saved: SavedStep, trainer: Any, data: Any) -> Iterator[BatchSource]:
    """The cheapest first. Without the data module that the run had, its hooks would be left out unseen."""
    delivery = saved.delivery
    if delivery is None or (delivery.rng and delivery.had_data_module and trainer.datamodule is None):
        return
    if delivery.rng:
        make = partial(_transferred, saved, trainer, lambda: batches.clone(delivery.batch), iter([delivery.rng]))
        yield BatchSource("the batch as your transfer hooks make it now", make, repeats_draws=True)
    if _lay_in_data(saved) and _gives_samples(data, saved):
        make = partial(_transferred, saved, trainer, partial(_loaded, saved, data), iter(()))
        yield BatchSource("its samples as your data set gives them now", make)


def _lay_in_data(saved: SavedStep) -> bool:
    original = saved.original
    if original is None or saved.record is None:
        return False
    is_trigger = original.trigger in batches.tensors_in(saved.record.batch)
    return bool(original.samples) or original.phase == Phase.INPUT.value or is_trigger


def _gives_samples(data: Any, saved: SavedStep) -> bool:
    """Lightning's own hook only says that the user has written none."""
    hook = getattr(data, f"{saved.fault.split.value}_dataloader", None)
    return data is not None and (hook is None or is_users(hook))


def _transferred(saved: SavedStep, trainer: Any, load: Any, first_draws: Iterator[Any]) -> Any:
    try:
        batch = load()
        if rng := next(first_draws, None):
            rng.restore(trainer.strategy.root_device)
        arguments = saved.record.args or () if saved.record else ()
        return compat.transfer_batch(trainer, arguments[2] if len(arguments) > 2 else 0, batch)
    except CannotLoad:
        raise
    except Exception as error:
        raise CannotLoad(f"making it again raised {brief(error)}") from error


def _loaded(saved: SavedStep, data: Any) -> Any:
    assert saved.delivery is not None and saved.record is not None
    hook = getattr(data, f"{saved.fault.split.value}_dataloader", None)
    loaders = hook() if hook else data
    loaders = getattr(loaders, "iterables", loaders)  # of a CombinedLoader
    parts = saved.delivery.parts
    if len(parts) == 1 and not parts[0].path:
        return _collated(parts[0], loaders)
    batch = batches.clone(saved.delivery.batch if saved.delivery.rng else saved.record.batch)
    for part in parts:
        batch = batches.with_field(batch, part.path, _collated(part, loaders))
    return batch


def _collated(part: SavedPart, loaders: Any) -> Any:
    if part.indices is None:
        raise CannotLoad("its loader gave no indices to load the samples by")
    is_group = isinstance(loaders, Mapping | list | tuple) and any(
        isinstance(each, DataLoader) for _, each in batches.flatten_with_paths(loaders, 1)
    )
    loader = batches.field_at(loaders, part.path or part.loader.partition("/")[2] or "0") if is_group else loaders
    if isinstance(loader, Dataset) or not hasattr(loader, "dataset"):
        loader = DataLoader(loader)
    now = indices.describe(loader, part.loader, part.path, rank=None)
    if now.collate is None:
        raise CannotLoad("the present loader has no indices to load the samples by")
    if now.size != part.dataset_size:
        raise IndicesHaveMoved(
            f"the data set has {now.size} samples and had {part.dataset_size}, so its indices have moved"
        )
    return now.collate(datasets.fetch(now.dataset, part.indices))
