"""What a replay must know of the device that its step ran on."""

from torch import nn

from lightning_nanguard import NaNGuard, replay
from tests.kit import NAN, Net, data


class FailsOnce(Net):
    """As if it depended on random numbers that a replay does not draw again."""

    def __init__(self, factors):
        super().__init__()
        self.factor = lambda: factors.pop() if factors else 1.0

    def loss(self, batch):
        return super().loss(batch) * self.factor()


def test_the_dropout_of_a_recurrent_layer_makes_a_finite_replay_unfaithful(device):
    model = FailsOnce([NAN, 1.0])
    model.recurrent = nn.LSTM(2, 2, num_layers=2, dropout=0.5)
    device.fit(model, data(2), guard := NaNGuard())
    assert "recurrent layer's dropout" in guard.incidents[0].evidence["unfaithful"]


class WithLengths(Net):
    """Keeps a field on the host, as `pack_padded_sequence` demands."""

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return {key: value if key == "id" else value.to(device) for key, value in batch.items()}

    def loss(self, batch):
        assert batch["id"].is_cpu
        return super().loss(batch)


def test_a_saved_incident_keeps_the_hosts_fields_and_knows_its_device(device):
    device.fit(WithLengths(), data(2, {1: "loss"}), guard := NaNGuard())
    folder = guard.incidents[0].folder
    assert replay(folder, WithLengths().to(device.type)).op == "sqrt"

    class Mended(Net):
        def loss(self, batch):
            return super().loss(batch | {"gate": batch["gate"].abs()})

    assert f"it failed on {device.type}" in replay(folder, Mended()).evidence["unfaithful"]
