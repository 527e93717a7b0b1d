"""What other people's LightningModules do, without those libraries. tests/ecosystem has the real ones."""

import pytest
import torch

from lightning_nanguard import NaNGuard, replay
from tests import kit
from tests.kit import INF, Net, data, fit


class Columns(torch.Tensor):
    """An op keeps this class, and loses `labels`."""

    def column(self, name):
        return self[:, self.labels.index(name)].as_subclass(torch.Tensor)


class StrictColumns(Columns):
    """Its own methods count on `labels`."""

    def __new__(cls, values):
        return super().__new__(cls, values)

    def to(self, *args, **kwargs):
        result = super().to(*args, **kwargs)
        result.labels = self.labels
        return result


class ByName(Net):
    def loss(self, batch):
        x = torch.stack([batch["x"].column(name) for name in "abcd"], dim=1)
        return super().loss(batch | {"x": type(batch["x"])(x).as_subclass(torch.Tensor)})

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch


@pytest.mark.parametrize("kind", [Columns, StrictColumns])
@pytest.mark.parametrize(("fault", "cause"), [("input", "bad-input"), ("loss", "domain-error")])
def test_a_batch_field_of_a_tensor_subclass_keeps_its_class_and_attributes(kind, fault, cause):
    batches = data(8, {1: fault, 5: fault})
    for batch in batches:
        batch["x"] = batch["x"].as_subclass(kind)
        batch["x"].labels = list("abcd")
    fit(ByName(), batches, guard := NaNGuard())
    assert [(each.cause, each.samples, each.action) for each in guard.incidents] == [
        (cause, (3,), "skip"),
        (cause, (3,), "drop"),
    ]
    assert replay(guard.incidents[0].folder, ByName()).cause == cause


def test_an_assertion_about_nan_is_survived_in_a_step_that_also_counts_on_a_mask():
    class Choosing(Net):
        def loss(self, batch):
            scores = self.body(batch["x"])
            assert not scores.isnan().any()
            allowed = torch.arange(8) < 4
            chances = scores.masked_fill(~allowed, -INF).softmax(1)
            assert not chances[:, ~allowed].any()
            return self.head(chances).square().mean()

    fitted = fit(Choosing(), data(8, {4: "input"}), guard := NaNGuard())
    assert [(each.step, each.cause) for each in guard.incidents] == [(4, "bad-input")]
    assert kit.all_finite(kit.state(fitted))
