"""The last few verified states of the run."""

from __future__ import annotations

import os
import tempfile
import uuid
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_nanguard import files
from lightning_nanguard.carry import Carry
from lightning_nanguard.failures import Failures, brief
from lightning_nanguard.layout import Layout
from lightning_nanguard.patches import uninterrupted
from lightning_nanguard.ranks import Ranks
from lightning_nanguard.recovery import contents, storage
from lightning_nanguard.recovery.storage import DiskStore, MemoryStore
from lightning_nanguard.steps import Step

Store = MemoryStore | DiskStore
_Owners = dict[str, tuple[int, torch.Size, torch.dtype]]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WORTH_SHARING = 4096  # entries. A smaller constant is cheaper to copy than to compare.


@dataclass(eq=False)
class Snapshot:
    step: int  # the state is that from before this step
    progress: int
    contents: contents.Contents
    owners: _Owners  # under DDP, the one rank that holds each replicated tensor
    stores: list[Store]  # its own, then the one with the stage's constants. Empty if this rank could not write it.


class _Shared(Mapping[str, Tensor]):
    """A snapshot's tensors. Looking up one that a single rank holds is a collective."""

    def __init__(self, mine: Mapping[str, Tensor], owners: _Owners, ranks: Ranks) -> None:
        self._mine, self._owners, self._ranks = mine, owners, ranks
        self._names = dict.fromkeys([*owners, *mine])

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._owners:
            return self._mine[name]
        owner, shape, dtype = self._owners[name]
        tensor = torch.empty(shape, dtype=dtype, device=self._ranks.device)
        if owner == self._ranks.rank:
            tensor.copy_(self._mine[name])
        self._ranks.send(tensor.view(-1).view(torch.uint8), owner)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Snapshots:
    def __init__(self, depth: int, ranks: Ranks, folder: str, failures: Failures, say: Callable[[str], None]) -> None:
        self._depth, self._ranks, self._failures, self._say = depth, ranks, failures, say
        parent = folder if files.is_local(folder) else tempfile.gettempdir()
        self._folder = os.path.join(parent.removeprefix("file://"), f"snapshots-{uuid.uuid4().hex[:8]}")
        self.kept: list[Snapshot] = []
        self._spare: list[MemoryStore] = []
        self._constants: Store | None = None
        self._checksums: dict[str, int] = {}
        self._on_disk = False

    def take(self, layout: Layout, carry: Carry, step: Step, progress: int, pin: int | None) -> None:
        """Keep the state from before `step`, which the caller has verified. The last one from before `pin` stays."""
        structure, values = contents.Contents(), None
        with self._failures.contained("taking a snapshot"):
            structure, values = contents.collect(layout, carry, step.kept)
        if values is None and self._ranks.size == 1:
            return
        snapshot = Snapshot(step.index, progress, structure, self._share_out(layout, values or {}), [])
        evicted = None
        if len(self.kept) >= self._depth:
            pinned = pin is not None and len(self.kept) > 1 and self.kept[0].step <= pin < self.kept[1].step
            evicted = self.kept[int(pinned)]
        with uninterrupted():
            if evicted and not self._on_disk:
                self._drop(evicted)
            with self._failures.contained("taking a snapshot"):
                if values is not None:
                    for name, (owner, _, _) in snapshot.owners.items():
                        if owner != self._ranks.rank:
                            del values[name]
                    snapshot.stores = self._write(values, _maybe_constant(layout, values))
            if snapshot.stores or self._ranks.size > 1:  # all ranks must keep the same list
                if evicted in self.kept:
                    self._drop(evicted)
                self.kept.append(snapshot)

    def choose(self, before: int | None, older: bool) -> Iterator[tuple[Snapshot, Mapping[str, Tensor]]]:
        """The snapshots that every rank can read, best first, with their tensors. A collective."""
        good = [snapshot for snapshot in self.kept if before is None or snapshot.step <= before] or self.kept[:1]
        order = good[::-1]
        for snapshot in order[1:] + order[:1] if older else order:
            values = self._read(snapshot)
            if all(self._ranks.gather(values is not None)):
                assert values is not None
                yield snapshot, _Shared(values, snapshot.owners, self._ranks)

    def restore(
        self, layout: Layout, carry: Carry, snapshot: Snapshot, values: Mapping[str, Tensor], final: bool
    ) -> None:
        """Put a snapshot back in place, and forget the later ones. A collective."""
        with uninterrupted():
            contents.restore_model(layout, carry, values)
            snapshot.contents.restore_optimizers(layout, values, all_settings=final)
            layout.drop_gradients()
            for later in self.kept[self.kept.index(snapshot) + 1 :]:
                self._drop(later)

    def clear(self) -> None:
        for snapshot in list(self.kept):
            self._drop(snapshot)
        if self._constants is not None:
            self._constants.discard()
        self._constants, self._checksums = None, {}

    def _write(self, values: dict[str, Tensor], candidates: list[str]) -> list[Store]:
        """Tensors that no optimizer moves are stored once a stage, and again only by the snapshots they differ in."""
        checksums = _checksums({name: values[name] for name in candidates}, self._ranks.device)
        if self._constants is None:
            self._constants = self._store({name: values[name] for name in checksums}, copies=1)
            self._checksums = checksums
        same = {name for name, checksum in checksums.items() if self._checksums.get(name) == checksum}
        own = {name: value for name, value in values.items() if name not in same} if same else values
        return [self._store(own, copies=self._depth), self._constants]

    def _store(self, values: dict[str, Tensor], copies: int) -> Store:
        store: Store = self._spare.pop() if self._spare and copies == self._depth else MemoryStore()
        size = sum(map(storage.size_of, values.values()))
        held = store.bytes_held + (sum(s.stores[0].bytes_held for s in self.kept if s.stores) if copies > 1 else 0)
        grows = size > store.bytes_held
        if grows and not self._on_disk and not storage.fits_in_memory(size * copies - held, self._ranks.on_this_host):
            self._on_disk, self._spare = True, []
            self._say(
                f"NaNGuard: snapshots of {size / 2**30:.2f} GiB do not fit in this host's memory, and go to "
                f"{self._folder}. That is slower: consider a larger snapshot_every_n_steps."
            )
        if self._on_disk:
            store = DiskStore(os.path.join(self._folder, f"{uuid.uuid4().hex[:8]}.pt"))
        store.write(values)
        return store

    def _read(self, snapshot: Snapshot) -> Mapping[str, Tensor] | None:
        try:
            return ChainMap(*(dict(store.read()) for store in snapshot.stores)) if snapshot.stores else None
        except Exception as error:
            self._failures.warn("snapshot", f"the snapshot of step {snapshot.step} cannot be read ({brief(error)}).")
            return None

    def _drop(self, snapshot: Snapshot) -> None:
        self.kept.remove(snapshot)
        for store in snapshot.stores[:1]:
            self._spare.append(store) if isinstance(store, MemoryStore) and not self._on_disk else store.discard()

    def _share_out(self, layout: Layout, values: dict[str, Tensor]) -> _Owners:
        """Under DDP all ranks have the same weights and optimizer state, so each keeps only a share of them."""
        owners: _Owners = {}
        loads = [0] * self._ranks.size
        own = {f"weight/{layout.names[key]}" for key in layout.unsynced()} if self._ranks.replicated else ()
        for name, value in values.items() if self._ranks.replicated else ():
            alike = name.startswith(("weight/", "state/")) and name not in own
            if alike and value.numel() > 1 and value.layout == torch.strided:
                owner = loads.index(min(loads))
                loads[owner] += storage.size_of(value)
                owners[name] = owner, value.shape, value.dtype
        return owners


def is_small(layout: Layout) -> bool:
    """Whether a snapshot costs so little that the early steps of a run can have more of them."""
    sizes = [p.numel() for p in layout.optimized.values() if not torch.nn.parameter.is_lazy(p)]
    return len(sizes) <= 256 and sum(sizes) <= 2**20


def _maybe_constant(layout: Layout, values: Mapping[str, Tensor]) -> list[str]:
    frozen = [f"weight/{name}" for name in layout.parameters if name not in layout.trainable]
    names = [name for name in [*frozen, *(f"buffer/{name}" for name in layout.buffer_slots)] if name in values]
    usable = (name for name in names if values[name].layout == torch.strided and values[name].is_contiguous())
    return [name for name in usable if values[name].numel() >= _WORTH_SHARING]


def _checksums(values: Mapping[str, Tensor], device: torch.device) -> dict[str, int]:
    """The wrapping sum of each tensor's bits. Version counters would miss an edit through `.data`."""
    sums = []
    for value in values.values():
        bits = value.detach().view(-1).view(torch.uint8)
        width = next(width for width in (8, 4, 2, 1) if not (len(bits) % width or bits.storage_offset() % width))
        sums.append(bits.view(_INTEGERS[width]).sum(dtype=_INTEGERS[width]).to(device, torch.int64))
    return dict(zip(values, torch.stack(sums).tolist())) if sums else {}  # host read
