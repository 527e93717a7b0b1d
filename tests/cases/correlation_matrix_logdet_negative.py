"""A forecaster of three asset returns learns their correlations as three separate numbers, each kept in (-1, 1) by
tanh. The likelihood improves and then turns NaN. Valid pairs do not make a valid matrix: the true one is nearly
singular, a step carries the estimate past it, and logdet meets a negative determinant. The gradient is finite
and throws the estimate far back, to cross again later; if such steps are skipped, the matrix stays invalid."""
import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {
    "kind": "fault",
    "step": 18,
    "phase": "forward",
    "causes": ["domain-error"],
    "place": "noise",
    "outcome": "persistent",
}


def market(n, seed):
    g = torch.Generator().manual_seed(seed)
    signals, shocks = torch.randn(n, 4, generator=g), torch.randn(n, 3, generator=g)
    shocks[:, 2] = (shocks[:, 0] + shocks[:, 1]) / 2**0.5 + 0.02 * shocks[:, 2]  # a fund that holds the other two
    return signals, 0.3 * signals[:, :3] + shocks


class CorrelatedNoise(nn.Module):
    def __init__(self, factored):
        super().__init__()
        self.factored = factored
        self.pairs = nn.Parameter(torch.zeros(3))
        self.register_buffer("below", torch.tril_indices(3, 3, -1))

    def matrix(self):
        eye, lower = torch.eye(3), torch.zeros(3, 3).index_put(tuple(self.below), self.pairs)
        if self.factored:
            factor = F.normalize(eye + lower.sinh(), dim=1)
            return factor @ factor.T
        return eye + (lower + lower.T).tanh()

    def forward(self, residual):
        correlation = self.matrix()
        distance = torch.einsum("bi,ib->b", residual, torch.linalg.solve(correlation, residual.T))
        volume = torch.logdet(correlation)  # origin
        return 0.5 * (distance.mean() + volume)


class Forecaster(L.LightningModule):
    def __init__(self, factored):
        super().__init__()
        self.mean = nn.Linear(4, 3)
        self.noise = CorrelatedNoise(factored)

    def training_step(self, batch, batch_idx):
        signals, returns = batch
        return self.noise(returns - self.mean(signals))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.04, betas=(0.9, 0.95))


def build(fixed: bool = False):
    L.seed_everything(6, verbose=False)
    loader = DataLoader(TensorDataset(*market(2560, seed=0)), batch_size=64)
    return Forecaster(factored=fixed), {"train_dataloaders": loader}, {"max_epochs": 3}


@torch.no_grad()
def quality(module) -> float:
    return module.training_step(market(500, seed=1), 0).item()
