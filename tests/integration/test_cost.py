"""What decides the cost on a GPU: host reads, and hooks. Collectives are counted in tests/distributed/."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_nanguard import NaNGuard
from lightning_nanguard.integration.hooks import HookRelay
from tests import kit
from tests.helpers.models import Manual, with_frozen_layer
from tests.kit import At, Net, data, fit


class Reads(TorchDispatchMode):
    """Counts what would wait for a GPU. `tolist` and `numpy` reach no dispatcher on the CPU, so they are wrapped."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.count, self.active = 0, False
        for name in ("tolist", "numpy"):
            monkeypatch.setattr(torch.Tensor, name, self.counting(getattr(torch.Tensor, name)))

    def counting(self, method):
        def counted(tensor):
            self.count += self.active
            return method(tensor)

        return counted

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.__name__.split(".")[0] in (
            "_local_scalar_dense",
            "nonzero",
            "equal",
            "is_nonzero",
            "masked_select",
        )
        return op(*args, **(kwargs or {}))


def reads(monkeypatch, model, *callbacks, **options):
    """In 240 batches, which hold snapshots, samples and logging steps."""
    counter = Reads(monkeypatch)
    with ExitStack() as stack:

        def start(*_):
            stack.enter_context(counter)
            stack.enter_context(mock.patch.object(counter, "active", True))

        edges = At([3], start), At([243], lambda *_: stack.close())
        fit(model, data(1) * 248, *callbacks, *edges, logger=TensorBoardLogger("logs"), **options)
    return counter.count


@pytest.mark.parametrize(
    ("make", "options", "extra"),
    [
        (lambda: Net(kit.sgd), {}, 240),
        (lambda: Net(kit.sgd), {"accumulate_grad_batches": 4, "gradient_clip_val": 1.0}, 60),
        (lambda: Net(kit.sgd), {"precision": "bf16-mixed"}, 240),
        (lambda: Net(kit.sgd), {"precision": "16-mixed"}, 0),
        (lambda: Manual("lightning"), {}, 480),
        (lambda: Manual("raw scaler"), {}, 0),
        (with_frozen_layer, {}, 240),
    ],
)
def test_one_read_per_update_and_none_beyond_the_scalers_own(make, options, extra, monkeypatch):
    assert reads(monkeypatch, make(), NaNGuard(), **options) - reads(monkeypatch, make(), **options) == extra


def test_snapshots_reuse_their_memory_and_share_frozen_parameters():
    model, seen = Net(), []
    model.frozen, model.teacher = (nn.Linear(100, 100).requires_grad_(False) for _ in range(2))

    def look(trainer, module):
        module.teacher.weight.data.add_(1e-3)
        for snapshot in HookRelay.of(trainer).session.engine.protection.parts.snapshots.kept:
            own, constants = (store.read() for store in snapshot.stores)
            seen.append(
                (
                    snapshot.step,
                    own["weight/head.weight"].data_ptr(),
                    id(constants),
                    sorted(own.keys() & constants.keys()),
                )
            )

    fit(model, data(40), NaNGuard(), At(range(40), look))
    assert len({step for step, *_ in seen}) > 5 and len({address for _, address, *_ in seen}) == 2
    assert len({constants for _, _, constants, _ in seen}) == 1 and seen[-1][3] == ["weight/teacher.weight"]


def test_a_rollback_restores_frozen_parameters_that_were_shared():
    def damage(trainer, module):
        module.frozen.weight.data[0, 0] = kit.NAN

    model = Net()
    model.frozen = nn.Linear(100, 100).requires_grad_(False)
    before = model.frozen.weight.clone()
    fit(model, data(20), guard := NaNGuard(), At([14], damage))
    assert kit.brief(guard) == [(14, "state", "rollback")] and torch.equal(model.frozen.weight, before)
