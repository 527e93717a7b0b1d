"""A click model weights each impression by its inverse propensity, streams nested dataclasses from an iterable dataset
and tracks torchmetrics. The log keeps propensities to three decimals, so one rare impression has 0.000 and arrives with
an infinite weight. The price cap is inf for most campaigns too, but it is only compared with the bid."""
from dataclasses import dataclass

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

EXPECT = {
    "kind": "fault",
    "step": 26,
    "phase": "input",
    "causes": ["bad-input"],
    "place": "feedback.weight",
    "outcome": "finish",
}


@dataclass(slots=True)
class Feedback:
    clicked: torch.Tensor
    weight: torch.Tensor


@dataclass(slots=True)
class Impressions:
    price_cap: torch.Tensor
    context: torch.Tensor
    feedback: Feedback


class ClickLog(torch.utils.data.IterableDataset):
    def __init__(self, seed, min_propensity):
        g = torch.Generator().manual_seed(seed)
        self.context = torch.randn(45, 32, 6, generator=g)
        appeal = self.context[..., 0] - self.context[..., 1] + 0.3 * torch.randn(45, 32, generator=g)
        self.clicked = (appeal > 0).float()
        self.caps = torch.where(torch.rand(45, 32, generator=g) < 0.8, torch.inf, 1.0)
        propensity = 0.2 + 0.6 * torch.rand(45, 32, generator=g)
        propensity[26, 11] = 0.0003
        self.weights = propensity.round(decimals=3).clamp(min=min_propensity).reciprocal()

    def __iter__(self):
        for caps, context, clicked, weight in zip(self.caps, self.context, self.clicked, self.weights):
            yield Impressions(caps, context, Feedback(clicked, weight))


class ClickModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 32), nn.GLU(), nn.Linear(16, 1), nn.Flatten(0))
        self.accuracy = torchmetrics.classification.BinaryAccuracy()
        self.mean_loss = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        logits, feedback = self.net(batch.context), batch.feedback
        eligible = batch.context[:, 5] < batch.price_cap
        loss = F.binary_cross_entropy_with_logits(logits, feedback.clicked, weight=feedback.weight * eligible)
        self.accuracy.update(logits.sigmoid(), feedback.clicked)
        self.mean_loss.update(loss.detach())
        self.log_dict({"accuracy": self.accuracy, "loss": self.mean_loss}, on_step=False, on_epoch=True, batch_size=32)
        return {"loss": loss, "logits": logits.detach()}

    def configure_optimizers(self):
        return torch.optim.Adadelta(self.parameters(), lr=2.0, eps=1e-5)


def build(fixed: bool = False):
    L.seed_everything(2, verbose=False)
    loader = torch.utils.data.DataLoader(ClickLog(seed=0, min_propensity=0.05 if fixed else 0.0), batch_size=None)
    return ClickModel(), {"train_dataloaders": loader}, {"max_epochs": 2}


@torch.no_grad()
def quality(module) -> float:
    log = ClickLog(seed=1, min_propensity=0.05)
    return F.binary_cross_entropy_with_logits(module.net(log.context.flatten(0, 1)), log.clicked.flatten()).item()
