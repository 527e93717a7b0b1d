"""Device-side asserts: those that the guard prevents, and what it saves after one that it cannot."""

import pytest
import torch
from torch import nn

from lightning_nanguard import NaNGuard
from lightning_nanguard.utils import device_asserts
from tests import kit
from tests.helpers.devices import on_host, told
from tests.helpers.journals import read_journal
from tests.kit import NAN, At, Net, data

F = nn.functional
REFUSING_NAN = {  # the loss that each makes of probabilities and labels
    "binary_cross_entropy": F.binary_cross_entropy,
    "multinomial": lambda chances, labels: (chances - labels)[torch.multinomial(chances, 4)].square().mean(),
    "bernoulli": lambda chances, labels: (chances - labels + 0.1 * torch.bernoulli(chances.detach())).square().mean(),
    "poisson": lambda chances, labels: (chances - labels + 0.1 * torch.poisson(chances.detach())).square().mean(),
}
FIRST, *OTHERS = REFUSING_NAN
OPS = [FIRST, *(pytest.param(op, marks=pytest.mark.long) for op in OTHERS)]


class Binary(Net):
    def __init__(self, op):
        super().__init__(kit.sgd)
        self.op = op

    def loss(self, batch):
        return REFUSING_NAN[self.op](self(batch["x"]).sigmoid(), (batch["y"] > 0).float())


@pytest.mark.parametrize("op", OPS)
def test_a_bad_batch_and_a_bad_weight_set_off_no_assert(device, op):
    def run(fit):
        fit(Binary(op), data(6, {1: "input"}), guard := NaNGuard(), At([3], kit.poison))
        return [(each.step, each.cause, each.place, each.samples, each.action) for each in guard.incidents]

    device.switch_on_asserts()
    incidents = run(device.fit)
    assert incidents == run(kit.fit)
    assert [(step, action) for step, *_, action in incidents] == [(1, "skip"), (3, "rollback")]


@pytest.mark.parametrize("op", OPS)
def test_looking_at_the_operands_changes_nothing_and_takes_one_read_until_the_fit_ends(device, op):
    def run(*callbacks):
        model = Binary(op)
        with device.counting_syncs() as syncs:
            state = on_host(kit.state(device.fit(model, data(3), *callbacks)))
        return state, sum("device_asserts" in sync for sync in syncs)

    (guarded, reads), (plain, reads_afterwards) = run(NaNGuard()), run()
    kit.assert_same(guarded, plain)
    assert (reads, reads_afterwards) == (3, 0)


def test_the_search_for_a_sample_sets_off_no_assert(simulated):
    class Graphs(Net):
        def loss(self, batch):
            return super().loss(batch | {"x": batch["nodes"][batch["root"]]})

    batches = data(3, {1: "loss"})
    for batch, nodes in zip(batches, (80, 16, 80)):
        batch |= {"nodes": torch.randn(nodes, 4), "root": torch.arange(8) * (nodes // 8)}
    simulated.state.asserts = True
    simulated.fit(Graphs(), batches, guard := NaNGuard())
    assert told(guard) == [("domain-error", "sqrt", "skip")]


class Checked(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        device_asserts.check_operands(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


ASSERTING = {  # a function of a 3 x 4 table and a value, a value that it takes, and one that it refuses
    "index": (lambda table, at: table[:, at], -4, 4),
    "index-behind-a-mask": (lambda table, at: table[table[:, 0] > 2, at], 3, 4),
    "index-put": (lambda table, at: table.index_put((at,), table[0]), 2, 3),
    "index-select": (lambda table, at: table.index_select(1, at), 3, -1),
    "gather": (lambda table, at: table.gather(0, at[None]), 2, 3),
    "scatter": (lambda table, at: table.scatter_add(1, at[None], table), 3, 4),
    "take": (lambda table, at: table.take(at), -12, 12),
    "embedding": (lambda table, at: F.embedding(at, table), 2, 3),
    "targets": (lambda table, at: F.nll_loss(table[:1], at), -100, 4),
    "binary-cross-entropy": (lambda table, value: F.binary_cross_entropy(value, table[0, :1]), 1.0, NAN),
    "multinomial": (lambda table, value: torch.multinomial(value, 1), 2.0, 0.0),
    "bernoulli": (lambda table, value: torch.bernoulli(value), 1.0, NAN),
    "poisson": (lambda table, value: torch.poisson(value), 0.0, -1.0),
}


@pytest.mark.parametrize("name", ASSERTING)
def test_a_replay_refuses_what_a_kernel_would_assert_on_and_no_more(device, name):
    function, taken, refused = ASSERTING[name]
    table = torch.rand(3, 4).to(device.type)
    with Checked():
        function(table, torch.tensor([taken]).to(device.type))
        with pytest.raises((IndexError, RuntimeError)) as caught:
            function(table, torch.tensor([refused]).to(device.type))
    assert caught.traceback[-1].path.name == "device_asserts.py"


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_after_an_assert_there_is_an_incident_and_a_checkpoint_from_the_host(simulated, precision):
    class Indexing(Net):
        def loss(self, batch):
            return super().loss(batch | {"x": batch["x"][batch["id"] % 8 + 8 * (self.global_step == 6)]})

    expected = on_host(kit.state(simulated.fit(Indexing(), data(4), precision=precision)))
    simulated.state.asserts = True
    with pytest.raises(RuntimeError, match="device-side assert"):
        simulated.fit(Indexing(), data(8), NaNGuard(dirpath="out"), precision=precision)

    (incident,) = read_journal("out/journal.jsonl")
    assert (incident.step, incident.action, incident.restored_step, incident.lost_steps) == (6, "stop", 4, 3)
    saved = torch.load("out/last-good.ckpt", weights_only=True)
    kit.assert_same(dict(saved["state_dict"]), expected["weights"] | expected["buffers"])
    kit.assert_same(saved["optimizer_states"], expected["optimizers"])
    assert saved.get("MixedPrecision", {}) == expected["scaler"]
    assert kit.fit(Net(), data(8), ckpt_path="out/last-good.ckpt").global_step > 6
