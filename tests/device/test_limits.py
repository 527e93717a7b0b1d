"""The limits of real devices: their memory, their asserts, and the dtypes and placements that they refuse."""

import gc
from functools import partial

import pytest
import torch
from torch import nn

from lightning_nanguard import NaNGuard
from tests import kit
from tests.helpers.devices import told
from tests.kit import NAN, Net, data


def fill_to(simulated, share, run):
    """Leave the device so small that `run` takes this share of it."""
    peak = simulated.peak_bytes(run)
    gc.collect()
    simulated.state.capacity = simulated.state.bytes_held + peak / share


class Deep(Net):
    """Its activations are most of its memory."""

    def hidden(self, out):
        hidden = out[:, None].repeat(1, 2**10)
        for _ in range(12):
            hidden = hidden.tanh()
        return hidden


def test_an_exception_is_survived_on_a_full_device(simulated):
    class Checking(Deep):
        def loss(self, batch):
            loss = self.hidden(self(batch["x"])).mean()
            assert loss.isfinite()
            return loss

    fill_to(simulated, 0.75, partial(simulated.fit, Checking(), data(2)))
    simulated.fit(Checking(), data(3, {1: "input"}), guard := NaNGuard())
    assert told(guard) == [("bad-input", None, "skip")]


def test_the_float32_experiment_runs_on_a_full_device(simulated):
    class Overflowing(Deep):
        def loss(self, batch):
            out = self(batch["x"])
            return self.hidden(out).mean().float() + 1e-6 * ((out + 4) * batch["gate"].half()).float().mean()

    batches = data(3)
    fill_to(simulated, 0.75, partial(simulated.fit, Overflowing(), batches, precision="16-mixed"))
    batches[1]["gate"][3] = 60000.0
    simulated.fit(Overflowing(), batches, guard := NaNGuard(), precision="16-mixed")
    assert told(guard) == [("precision-overflow", "mul", "skip")]


class Idle(Net):
    """The first gradient of `late` is 0, at step 2, so that Adam without an epsilon divides 0 by 0."""

    def __init__(self, width=8, **options):
        super().__init__(lambda weights: torch.optim.Adam(weights, lr=1e-3, eps=0.0, **options), norm=False)
        self.drop = nn.Sequential(
            nn.Linear(8, width), *(nn.Linear(width, width) for _ in range(3)), nn.Linear(width, 8)
        )
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.late = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        late = 0 * self.late if self.global_step == 2 else self.late.detach()
        return super().forward(x) * self.temperature + late


@pytest.mark.parametrize(("options", "op"), [({"fused": True}, "fused_adam"), ({"foreach": True}, "addcdiv")])
def test_an_update_is_replayed_within_two_model_sizes(device, options, op):
    guard = NaNGuard()
    size = sum(weight.nbytes for weight in Idle(128).parameters())
    plain = device.peak_bytes(partial(device.fit, Idle(128, **options), data(2)))
    guarded = device.peak_bytes(partial(device.fit, Idle(128, **options), data(5), guard))
    assert (guard.incidents[0].op, guard.incidents[0].place) == (op, "late")
    assert guarded - plain <= 2.5 * size  # older weights and their gradients, and the work on one layer


class Asserting(Net):
    def loss(self, batch):
        loss = super().loss(batch)
        assert loss.isfinite()
        return loss


@pytest.mark.parametrize(
    ("make", "faults"),
    [(Idle, {}), (Net, {2: "gradient"}), (Asserting, {2: "loss"})],
    ids=["update", "step", "exception"],
)
def test_a_diagnosis_gives_its_memory_back_without_the_garbage_collector(simulated, make, faults):
    freed = []

    def collect(*_):
        held = simulated.state.bytes_held
        gc.collect()
        freed.append(held - simulated.state.bytes_held)

    gc.disable()
    try:
        simulated.fit(make(), data(5, faults), guard := NaNGuard(), kit.At([1, 4], collect))
    finally:
        gc.enable()
    assert guard.incidents[0].op and freed[1] == 0


def test_a_mask_from_the_host_and_a_device_without_float64_change_no_diagnosis(simulated):
    class Masked(Net):
        def forward(self, x):
            mask = nn.Transformer.generate_square_subsequent_mask(len(x)).to(x.device)
            return super().forward((x @ x.T + mask).softmax(1) @ x)

    model = Masked()
    model.body[1].requires_grad_(False)
    simulated.state.has_float64 = False
    simulated.fit(model, data(3, {1: "loss"}), guard := NaNGuard())
    assert told(guard) == [("domain-error", "sqrt", "skip")]


@pytest.mark.parametrize("on_the_host", [True, False], ids=["on-host", "on-device"])
def test_a_learning_rate_that_is_a_tensor_is_checked(device, on_the_host):
    rate = torch.tensor(0.01).to("cpu" if on_the_host else device.type)
    model = Net(lambda weights: torch.optim.Adam(weights, lr=rate, fused=True) if not on_the_host else kit.sgd(weights))

    def spoil(trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] = rate.fill_(NAN)

    device.fit(model, data(3), guard := NaNGuard(), kit.At([1], spoil))
    assert [(incident.step, incident.symptom) for incident in guard.incidents] == [(2, "learning rate")]
    assert kit.all_finite(model.state_dict())
