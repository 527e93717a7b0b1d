"""Snapshots of a device whose copies to the host are queued, as CUDA's are."""

import pytest
import torch

from lightning_nanguard import NaNGuard
from lightning_nanguard.recovery import storage, transfers
from tests import kit
from tests.helpers.devices import on_host
from tests.helpers.models import with_frozen_layer
from tests.kit import At, Net, data


@pytest.fixture
def slabs(monkeypatch):
    """The simulated device is treated as CUDA is. Gives the size of each pinned allocation."""
    sizes = []
    monkeypatch.setattr(transfers, "_QUEUEING", ("sim",))
    monkeypatch.setattr(
        transfers, "pinned_bytes", lambda size: sizes.append(size) or torch.empty(size, dtype=torch.uint8)
    )
    return sizes


def run(simulated, damaged_at):
    """Gives the steps whose forward ran beside a snapshot's copies."""
    beside = []

    class Looking(Net):
        def loss(self, batch):
            if simulated.state.queued_copies:
                beside.append(self.global_step)
            return super().loss(batch)

    guard, batches = NaNGuard(snapshot_every_n_steps=3, diagnosis_seconds=0), data(9)
    guarded = on_host(kit.state(simulated.fit(Looking(), batches, guard, At(damaged_at, kit.poison))))
    (incident,) = guard.incidents
    lost = range(incident.restored_step, incident.restored_step + incident.lost_steps)
    kit.assert_same(guarded, on_host(kit.state(simulated.fit(Net(), kit.without(batches, *lost)))))
    return beside, incident.restored_step


def test_the_copies_run_beside_forward_and_end_before_the_update(simulated, slabs):
    assert run(simulated, damaged_at=[7]) == ([3, 6], 6)
    assert all(size.bit_count() == 1 for size in slabs)


def test_an_early_copy_of_a_bad_state_replaces_no_snapshot(simulated, slabs):
    beside, restored = run(simulated, damaged_at=[5])
    assert (beside[:2], restored) == ([3, 6], 3)


@pytest.mark.parametrize("copies", ["queued", "blocking"])
def test_a_frozen_layer_that_begins_to_move_is_rolled_back(simulated, request, copies):
    def run(batches, *callbacks):
        def move(trainer, module):
            if trainer.global_step > 3:
                module.frozen.weight.data.add_(module.head.bias)

        return on_host(kit.state(simulated.fit(with_frozen_layer(), batches, At(range(9), move), *callbacks)))

    if copies == "queued":
        request.getfixturevalue("slabs")
    guard = NaNGuard(snapshot_every_n_steps=3, diagnosis_seconds=0)
    guarded = run(data(9), guard, At([7], kit.poison))
    assert [each.restored_step for each in guard.incidents] == [6]
    kit.assert_same(guarded["weights"]["head.bias"], run(data(6))["weights"]["head.bias"])
    moved_once_more = run(data(6))["weights"]["frozen.weight"] + guarded["weights"]["head.bias"]
    kit.assert_same(guarded["weights"]["frozen.weight"], moved_once_more)


def test_without_memory_for_one_more_snapshot_the_copies_wait_for_the_check(simulated, slabs, monkeypatch):
    simulated.fit(Net(), data(1), NaNGuard(snapshot_depth=1))
    for_one = len(slabs)
    slabs.clear()
    monkeypatch.setattr(storage, "fits_in_memory", lambda more, ranks: len(slabs) < for_one)
    simulated.fit(Net(), data(7), NaNGuard(snapshot_depth=1, snapshot_every_n_steps=3))
    assert len(slabs) == for_one
