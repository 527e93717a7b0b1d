"""A regressor learns from interval labels, with -inf or inf for an open end, and from features in which NaN means not
measured. The gaps begin in the middle of the epoch, pass through one module untouched and are filled by the next. A
logged error on exact labels is NaN when a batch has none. The loss and the gradients are finite throughout."""
from typing import NamedTuple

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": "healthy", "findings": []}


class Sample(NamedTuple):
    features: torch.Tensor
    lower: torch.Tensor
    upper: torch.Tensor


def water_samples(n, seed):
    g = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 6, generator=g)
    level = x[:, 0] + 0.6 * x[:, 1] - 0.4 * x[:, 2]
    width = 0.3 * (torch.rand(n, generator=g) > 0.08)
    lower, upper = (level - width).masked_fill(level < -1, -torch.inf), (level + width).where(level < 1, torch.inf)
    x[n // 2 :][torch.rand(n - n // 2, 6, generator=g) < 0.1] = torch.nan
    return Sample(5 + 2 * x, lower, upper)


class Standardise(nn.Module):
    def forward(self, x):
        return (x - 5) / 2


class FillGaps(nn.Module):
    def __init__(self):
        super().__init__()
        self.default = nn.Parameter(torch.zeros(6))

    def forward(self, x):
        return torch.where(x.isnan(), self.default, x)


class IntervalRegressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(Standardise(), FillGaps(), nn.Linear(6, 24), nn.Softsign(), nn.Linear(24, 1))

    def miss(self, batch):
        level = self.net(batch.features)[:, 0]
        return F.relu(batch.lower - level) + F.relu(level - batch.upper)

    def training_step(self, batch, batch_idx):
        miss = self.miss(batch)
        exact_error = miss.detach()[batch.lower == batch.upper].mean()
        self.log("exact_error", exact_error, batch_size=len(miss))
        return {"loss": miss.square().mean(), "exact_error": exact_error}

    def configure_optimizers(self):
        return torch.optim.NAdam(self.parameters(), lr=0.01)


def build(fixed: bool = False):
    L.seed_everything(10, verbose=False)
    rows = [Sample(*row) for row in zip(*water_samples(800, seed=0))]
    loader = torch.utils.data.DataLoader(rows, batch_size=16)
    return IntervalRegressor(), {"train_dataloaders": loader}, {"max_epochs": 2}


@torch.no_grad()
def quality(module) -> float:
    return module.miss(water_samples(300, seed=1)).square().mean().item()
