"""What a healthy run costs on a device: syncs, and memory."""

from collections import Counter
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_nanguard import NaNGuard
from tests import kit
from tests.helpers.models import with_frozen_layer
from tests.kit import At, Net, data

QUEUE_BYTES = 2**20


class Queue(Net):
    """Keeps a large buffer of past targets, as a contrastive model keeps its keys."""

    def __init__(self):
        super().__init__(kit.sgd)
        self.register_buffer("queue", torch.zeros(QUEUE_BYTES // 4))

    def training_step(self, batch, batch_idx):
        self.queue[batch_idx : batch_idx + 8] = batch["y"]
        return super().training_step(batch, batch_idx)


def syncs(device, model, *callbacks, **options):
    """In 8 batches, which hold snapshots and the monitors' samples."""
    counted = []
    with ExitStack() as stack:
        start = At([3], lambda *_: counted.append(stack.enter_context(device.counting_syncs())))
        device.fit(model, data(13), *callbacks, start, At([11], lambda *_: stack.close()), **options)
    return counted[0]


@pytest.mark.parametrize(
    ("make", "options", "extra"),
    [
        pytest.param(partial(Net, kit.sgd), {}, 8, id="plain"),
        pytest.param(partial(Net, kit.sgd), {"accumulate_grad_batches": 4, "gradient_clip_val": 1.0}, 2, id="window"),
        pytest.param(partial(Net, kit.sgd), {"precision": "16-mixed"}, 0, id="scaler"),
        pytest.param(partial(Net, partial(kit.adam, fused=True)), {"precision": "16-mixed"}, 8, id="fused-scaler"),
        pytest.param(Net, {}, 8, id="state-on-the-host"),
        pytest.param(with_frozen_layer, {}, 8, id="frozen-layer"),
    ],
)
def test_one_sync_per_update_and_none_beyond_the_scalers_own(device, make, options, extra):
    guarded, plain = syncs(device, make(), NaNGuard(), **options), syncs(device, make(), **options)
    assert len(guarded) - len(plain) == extra, Counter(guarded)


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.namespace == "c10d"
        return op(*args, **(kwargs or {}))


def test_under_ddp_an_update_takes_one_collective_and_one_host_read(simulated):
    def cost_of_each_step(*callbacks):
        totals = []
        note = At(range(12), lambda *_: totals.append([collectives.count, simulated.state.syncs.total()]))
        with simulated.first_of_two_ranks() as options, Collectives() as collectives:
            simulated.fit(Net(), data(12), *callbacks, note, **options)
        return torch.tensor(totals).diff(dim=0)

    extra = (cost_of_each_step(NaNGuard()) - cost_of_each_step()).tolist()
    ordinary, with_snapshot = [1, 1], [3, 2]  # there the ranks also agree on who keeps which tensor
    assert extra == [ordinary if step % 4 else with_snapshot for step in range(1, 12)]


def test_a_large_buffer_is_copied_once_for_an_accumulation_window(device):
    def peak(*callbacks):
        return device.peak_bytes(partial(device.fit, Queue(), data(14), *callbacks, accumulate_grad_batches=6))

    assert 1 <= (peak(NaNGuard()) - peak()) / QUEUE_BYTES <= 3.1
