"""Follows each batch from the trainer's loaders to its step."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_nanguard.core import batches, containers, datasets
from lightning_nanguard.core.bad_samples import Exclusion
from lightning_nanguard.core.delivery import BatchPart, Delivery, Loader
from lightning_nanguard.core.enums import Split
from lightning_nanguard.data import indices
from lightning_nanguard.integration import compat
from lightning_nanguard.integration.namespaces import is_users
from lightning_nanguard.integration.topology import TopologyCache
from lightning_nanguard.utils.patches import MethodPatch, patch_for_this_thread
from lightning_nanguard.utils.rng import RNGState

Digest = Callable[[int], str | None]

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


@dataclass
class _Pass:
    """One pass over the loaders of a split.

    Attributes:
        loaders: By the id of each loader, as `recorders`.
        is_sequential: One loader gives all of a batch, and they take turns.
        fetched: Batches that no step has had yet, each with its parts and its loader's position.
    """

    combined: Any
    split: Split
    loaders: list[tuple[int, Loader]]
    is_sequential: bool
    has_hooks: bool
    recorders: dict[int, indices.IndexRecorder] = field(default_factory=dict)
    fetched: deque[tuple[Any, list[BatchPart], int]] = field(default_factory=lambda: deque(maxlen=2))

    def take_parts(self, position: int) -> list[BatchPart]:
        givers = self.loaders[position : position + 1] if self.is_sequential else self.loaders
        return [self.recorders[key].take() if key in self.recorders else BatchPart(loader) for key, loader in givers]


class Feed:
    """It sees only the iterators that Lightning makes. Whoever else reads a loader gets all of its samples.

    Args:
        exclusion: Gives the samples that a loader is to leave out of its next pass.
    """

    def __init__(self, trainer: Any, exclusion: Callable[[Loader, Digest], Exclusion], undo: ExitStack) -> None:
        self._trainer = trainer
        self._exclusion = exclusion
        self._topologies = TopologyCache(trainer)
        self._passes: dict[Split, _Pass] = {}
        self._digests: dict[str, tuple[Any, Digest]] = {}  # by loader, with the data set that they are of
        self._fetching: _Pass | None = None
        self._delivery: Delivery | None = None
        combined_loader = compat.combined_loader_class(trainer)
        undo.enter_context(patch_for_this_thread(combined_loader, "__iter__", self._begin_pass))
        undo.enter_context(patch_for_this_thread(combined_loader, "__next__", self._fetch))
        undo.enter_context(patch_for_this_thread(DataLoader, "__iter__", self._iterate))
        undo.enter_context(MethodPatch(trainer.precision_plugin, "convert_input", self._hand_over))

    def take_delivery(self) -> Delivery | None:
        delivery = self._delivery
        self._delivery = None
        return delivery

    def _begin_pass(self, iterate: Callable[[Any], Any], combined: Any) -> Any:
        split = compat.split_of(self._trainer, combined)
        if split is None:
            return iterate(combined)
        owners = (self._trainer.lightning_module, self._trainer.datamodule)
        has_hooks = any(is_users(getattr(owner, hook, None)) for owner in owners for hook in _TRANSFER_HOOKS)
        is_sequential = compat.is_sequential(combined)
        self._passes[split] = _Pass(combined, split, self._describe(combined, split), is_sequential, has_hooks)
        return self._while_fetching(self._passes[split], iterate)

    def _fetch(self, fetch: Callable[[Any], Any], combined: Any) -> Any:
        for current in self._passes.values():
            if current.combined is combined:
                batch, _, position = result = self._while_fetching(current, fetch)
                current.fetched.append((batch, current.take_parts(position), position))
                return result
        return fetch(combined)

    def _while_fetching(self, current: _Pass, call: Callable[[Any], Any]) -> Any:
        self._fetching = current
        try:
            return call(current.combined)
        finally:
            self._fetching = None

    def _iterate(self, iterate: Callable[[Any], Iterator[Any]], data_loader: Any) -> Iterator[Any]:
        current = self._fetching
        found = [loader for key, loader in current.loaders if key == id(data_loader)] if current else []
        if current is None or not found or found[0].dataset is None or (len(found) > 1 and not current.is_sequential):
            return iterate(data_loader)

        def recorder_for(sampler: Any) -> indices.IndexRecorder:
            exclusion = self._exclusion_of(found[0])
            recorder = indices.IndexRecorder(sampler, found[0], exclusion, may_repeat=current.split is Split.TRAIN)
            current.recorders[id(data_loader)] = recorder
            return recorder

        return indices.recorded_iterator(data_loader, partial(iterate, data_loader), recorder_for)

    def _exclusion_of(self, loader: Loader) -> Exclusion:
        """Each bad sample is loaded once more whenever the data set is a new one, to see that it is still there."""
        if self._trainer.state.fn != "fit":
            return Exclusion()
        if loader.name not in self._digests or self._digests[loader.name][0] is not loader.dataset:
            self._digests[loader.name] = loader.dataset, cache(partial(self._digest, loader.dataset))
        return self._exclusion(loader, self._digests[loader.name][1])

    def _digest(self, dataset: Any, index: int) -> str | None:
        with suppress(Exception), datasets.shielded(self._topologies.current(), dataset):
            return datasets.digest(dataset, index)
        return None

    def _hand_over(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        """This is the first thing that the loop does to a batch."""
        self._delivery = None
        for current in self._passes.values():
            if current.fetched and current.fetched[0][0] is batch:
                _, parts, position = current.fetched.popleft()
                transfer = partial(compat.transfer_batch, self._trainer, position)
                self._delivery = Delivery(parts, batch, transfer)
                if current.has_hooks:
                    rng = RNGState.capture(self._trainer.strategy.root_device)
                    with suppress(Exception):  # the step says so, if its batch cannot be copied
                        self._delivery = Delivery(parts, batches.copy_containers(batch), transfer, rng)
        return convert(batch)

    def _describe(self, combined: Any, split: Split) -> list[tuple[int, Loader]]:
        loaders = combined.flattened
        rank = self._trainer.global_rank if self._trainer.world_size > 1 else None
        paths = [""] * len(loaders) if compat.is_sequential(combined) else _paths_in(combined.iterables, loaders)
        names = [split.value] if len(loaders) == 1 else [f"{split.value}/{path or n}" for n, path in enumerate(paths)]
        return [(id(each), indices.describe(each, name, path, rank)) for each, name, path in zip(loaders, names, paths)]


def _paths_in(collection: Any, loaders: list[Any], path: str = "") -> list[str]:
    """Of each loader in a collection of them, which their batch mirrors."""
    if any(collection is loader for loader in loaders):
        return [path]
    items = containers.children(collection) or ()
    return [found for key, item in items for found in _paths_in(item, loaders, f"{path}.{key}" if path else str(key))]
