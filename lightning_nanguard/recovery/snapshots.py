"""The last few verified states of the run."""

from __future__ import annotations

import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field

from torch import Tensor

from lightning_nanguard.core.world import World
from lightning_nanguard.recovery import storage, transfers
from lightning_nanguard.recovery.constants import Comparison, Constants, Fetch
from lightning_nanguard.recovery.contents import Capture, Contents
from lightning_nanguard.recovery.shares import ShareAgreement
from lightning_nanguard.recovery.snapshot_values import Share, SnapshotValues
from lightning_nanguard.recovery.storage import DiskStore, MemoryStore, Store
from lightning_nanguard.utils import files
from lightning_nanguard.utils.errors import ErrorLog, brief
from lightning_nanguard.utils.signals import signals_held
from lightning_nanguard.utils.tensors import has_lost_memory


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The state from before `step`. If this rank could not take it, it has no contents and no stores.

    Attributes:
        progress: The batches of this fit whose work is in it.
        stores: Its own, then the one with the stage's constants.
    """

    step: int
    progress: int
    contents: Contents | None = None
    shares: Mapping[str, Share] | None = None
    stores: tuple[Store, ...] = ()


@dataclass
class _Pending:
    """A snapshot that is being taken.

    Attributes:
        own: The live tensors that this rank is to copy. None if any rank could not find its state.
        comparison: Of those among them that the stage's constants hold.
    """

    step: int
    captured: Capture | None = None
    shares: Mapping[str, Share] | None = None
    own: dict[str, Tensor] | None = None
    comparison: Comparison = field(default_factory=lambda: Comparison([], None))
    stores: tuple[Store, ...] = ()
    failure: Exception | None = None

    @property
    def maybe_constant(self) -> dict[str, Tensor]:
        assert self.captured is not None and self.own is not None
        return {key: self.own[key] for key in self.captured.maybe_constant if key in self.own}

    def without(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """The others, as far as they can be read now."""
        assert self.own is not None
        left_out = set(keys)
        return {key: value for key, value in self.own.items() if key not in left_out and not has_lost_memory(value)}


class Snapshots:
    """Takes snapshots, keeps up to `depth` of them, and finds the one to return to.

    Args:
        replicated: Whether all ranks have the same weights, so that each needs to keep only a share.
        say: Tells the user something.
    """

    def __init__(
        self, depth: int, world: World, replicated: bool, folder: str, errors: ErrorLog, say: Callable[[str], None]
    ) -> None:
        self.kept: list[Snapshot] = []
        self._depth = depth
        self._world = world
        self._replicated = replicated and world.size > 1
        self._errors = errors
        self._say = say
        parent = folder.removeprefix("file://") if files.is_local(folder) else tempfile.gettempdir()
        self._folder = os.path.join(parent, f"snapshots-{uuid.uuid4().hex[:8]}")
        self._spare: list[MemoryStore] = []
        self._constants: Constants | None = None
        self._on_disk = False
        self._agreement = ShareAgreement(world)
        self._stream = transfers.CopyStream(world.device) if transfers.can_queue(world.device) else None
        self._pending: _Pending | None = None
        self._in_flight: Snapshot | None = None
        self._host_seconds = 0.0
        self._seconds_so_far = 0.0

    def start_early(self, capture: Callable[[], Capture], step: int, fetch: Fetch) -> None:
        """Prepare a `take` of this step, which then needs no host read of its own. A collective.

        Where copies can be queued, they begin now, and run beside forward and backward. The state is not verified
        yet, so it replaces no snapshot, and needs the memory for one more.
        """
        self.cancel_early()
        with signals_held(), self._timed():
            pending = self._pending = self._plan(capture, step)
            pending.comparison.ride_on(fetch)
            if self._stream is None or self._constants is None or pending.own is None:
                return
            with suppress(Exception):  # `take` tries again
                changing = pending.without(pending.comparison.keys)
                if self._has_room_for(changing):
                    pending.stores = self._write(changing), self._constants.store

    def cancel_early(self) -> None:
        if self._pending is not None:
            self._release(self._pending.stores)
            self._pending = None

    def take(self, capture: Callable[[], Capture], step: int, progress: int, pin: int | None = None) -> None:
        """Keep a state that the caller has verified. The last snapshot from before step `pin` stays. A collective."""
        if self._pending is not None and self._pending.step != step:
            self.cancel_early()
        evicted = self._next_evicted(pin)
        with signals_held(), self._timed():
            pending = self._pending or self._plan(capture, step)
            self._pending = None
            snapshot = self._completed(pending, progress, evicted)
            if snapshot.stores or (pending.own is not None and self._world.size > 1):  # all ranks keep the same list
                if evicted in self.kept:
                    self._drop(evicted)
                self.kept.append(snapshot)
                self._in_flight = snapshot if self._stream else None
        self._host_seconds = self._seconds_so_far
        self._seconds_so_far = 0.0
        if pending.failure:
            self._warn_of_failure(pending.failure)

    def seconds_lost(self) -> float:
        """What the latest snapshot has cost training, on the host and on the device."""
        return self._host_seconds + (self._stream.seconds_waited() if self._stream else 0.0)

    def note_host_read(self) -> None:
        """All copies that training had to wait for have arrived."""
        self._in_flight = None

    def readable_without_device(self) -> Iterator[tuple[Snapshot, SnapshotValues]]:
        """Newest first. Only a rank that is alone holds whole snapshots."""
        for snapshot in reversed(self.kept):
            if snapshot is not self._in_flight and (local := self._read(snapshot, wait=False)) is not None:
                yield snapshot, self._values(snapshot, local)

    def candidates(self, before: int, go_further: bool = False) -> Iterator[tuple[Snapshot, SnapshotValues]]:
        """The snapshots that every rank can read, best first. A collective.

        Args:
            before: The latest step whose starting state is above suspicion.
            go_further: The best one has been tried before, so it comes last.
        """
        newest_first = [snapshot for snapshot in reversed(self.kept) if snapshot.step <= before] or self.kept[:1]
        if go_further:
            newest_first = newest_first[1:] + newest_first[:1]
        for snapshot in newest_first:
            local = self._read(snapshot)
            if self._world.on_all_ranks(local is not None) and local is not None:
                yield snapshot, self._values(snapshot, local)

    def forget_after(self, snapshot: Snapshot) -> None:
        self.cancel_early()
        for later in self.kept[self.kept.index(snapshot) + 1 :]:
            self._drop(later)

    def clear(self) -> None:
        self.cancel_early()
        for snapshot in list(self.kept):
            self._drop(snapshot)
        if self._constants is not None:
            self._constants.store.discard()
        self._constants = None

    def _next_evicted(self, pin: int | None) -> Snapshot | None:
        if len(self.kept) < self._depth:
            return None
        oldest_is_pinned = pin is not None and len(self.kept) > 1 and self.kept[0].step <= pin < self.kept[1].step
        return self.kept[1] if oldest_is_pinned else self.kept[0]

    def _warn_of_failure(self, error: Exception) -> None:
        usable = [snapshot for snapshot in self.kept if snapshot.stores]
        outlook = "Bad batches are still skipped, but there is no state to roll back to"
        if usable:
            outlook = f"Until one succeeds, a rollback goes back to step {usable[-1].step} or further"
        self._errors.warn(f"snapshot {bool(usable)}", f"taking a snapshot failed ({brief(error)}). {outlook}.")

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds_so_far += time.perf_counter() - start

    def _plan(self, capture: Callable[[], Capture], step: int) -> _Pending:
        """A collective, which a rank that fails still completes."""
        pending = _Pending(step)
        captured = None
        marks = None
        try:
            captured = capture()
            replicated = captured.replicated if self._replicated else ()
            marks = self._agreement.marks({key: captured.values[key] for key in replicated}) if replicated else {}
        except Exception as error:
            pending.failure = error
        shares = self._agreement.agree(marks)
        if captured is not None and shares is not None:
            others = {key for key, share in shares.items() if share.rank != self._world.rank}
            pending.captured = captured
            pending.shares = shares
            pending.own = {key: value for key, value in captured.values.items() if key not in others}
            with suppress(Exception):  # then this snapshot stores them all
                if self._constants is not None:
                    pending.comparison = self._constants.compare(pending.maybe_constant)
        return pending

    def _completed(self, pending: _Pending, progress: int, evicted: Snapshot | None) -> Snapshot:
        if pending.captured is None:
            return Snapshot(pending.step, progress)
        try:
            constants, unchanged = self._constants_for(pending)
            if pending.stores and unchanged != set(pending.comparison.keys):  # the early copy has left one out
                self._release(pending.stores)
                pending.stores = ()
            if not pending.stores:
                if evicted and not self._on_disk:  # its memory is needed
                    self._drop(evicted)
                pending.stores = self._write(pending.without(unchanged)), constants.store
        except Exception as error:
            pending.failure = error
            return Snapshot(pending.step, progress)
        finally:
            if self._stream:
                self._stream.join()
        return Snapshot(pending.step, progress, pending.captured.contents, pending.shares, pending.stores)

    def _has_room_for(self, values: dict[str, Tensor]) -> bool:
        if self._on_disk or self._spare:
            return not self._on_disk
        return storage.fits_in_memory(MemoryStore().bytes_for(values), self._world.ranks_on_host)

    def _constants_for(self, pending: _Pending) -> tuple[Constants, set[str]]:
        """With the keys that the snapshot need not store itself. The first of a stage makes them."""
        if self._constants is None:
            values = pending.maybe_constant
            self._constants = Constants(self._stored(values, MemoryStore(), copies=1), values, self._world.device)
            return self._constants, set(values)
        unchanged = pending.comparison.unchanged()
        self._constants.keep_only(unchanged)
        return self._constants, unchanged

    def _write(self, values: dict[str, Tensor]) -> Store:
        store = self._spare.pop() if self._spare else MemoryStore()
        return self._stored(values, store, copies=self._depth - len(self.kept))

    def _stored(self, values: dict[str, Tensor], memory: MemoryStore, copies: int) -> Store:
        """In `memory`, if this many more copies fit there."""
        size = memory.bytes_for(values)
        if size > memory.bytes_held and not self._on_disk:
            needed = size * max(1, copies) - memory.bytes_held
            if not storage.fits_in_memory(needed, self._world.ranks_on_host):
                self._move_to_disk(size)
        store = DiskStore(os.path.join(self._folder, f"{uuid.uuid4().hex[:8]}.pt")) if self._on_disk else memory
        with self._stream.queueing() if self._stream else nullcontext():
            store.write(values)
        return store

    def _move_to_disk(self, size: int) -> None:
        self._on_disk = True
        self._spare = []
        self._say(
            f"NaNGuard: snapshots of {size / 2**30:.2f} GiB do not fit in this host's memory, and go to "
            f"{self._folder}. That is slower: consider a larger snapshot_every_n_steps."
        )

    def _values(self, snapshot: Snapshot, local: dict[str, Tensor]) -> SnapshotValues:
        assert snapshot.contents is not None
        return SnapshotValues(local, snapshot.shares or {}, self._world, snapshot.contents.forms)

    def _read(self, snapshot: Snapshot, wait: bool = True) -> dict[str, Tensor] | None:
        if not snapshot.stores:
            return None
        try:
            return {key: value for store in reversed(snapshot.stores) for key, value in store.read(wait).items()}
        except Exception as error:
            self._errors.warn("snapshot read", f"the snapshot of step {snapshot.step} cannot be read ({brief(error)}).")
            return None

    def _drop(self, snapshot: Snapshot) -> None:
        self.kept.remove(snapshot)
        self._release(snapshot.stores)

    def _release(self, stores: tuple[Store, ...]) -> None:
        for own in stores[:1]:
            if isinstance(own, MemoryStore) and not self._on_disk:
                self._spare.append(own)
            else:
                own.discard()
