"""A factorisation machine is trained by averaged SGD, and the recipe says to cut the rate by a factor of 10 after two
epochs. The config passes that 10 to MultiStepLR as gamma, so the rate jumps tenfold instead. The loss, which had
settled, then grows from step to step along with the weights until it overflows; earlier weights fare no better."""
import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {
    "kind": "fault",
    "step": 50,
    "phase": "forward",
    "causes": ["divergence"],
    "outcome": "persistent",
}


def ratings(n, seed):
    g = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 8, generator=g)
    return x, 1 + x[:, 0] - 0.5 * x[:, 1] + x[:, 2] * x[:, 3] + 0.1 * torch.randn(n, generator=g)


class FactorisationMachine(L.LightningModule):
    def __init__(self, gamma):
        super().__init__()
        self.gamma = gamma
        self.linear = nn.Linear(8, 1)
        self.factors = nn.Parameter(0.1 * torch.randn(8, 4))

    def forward(self, x):
        terms = torch.einsum("bf,fk->bfk", x, self.factors)
        return self.linear(x)[:, 0] + 0.5 * (terms.sum(1).square() - terms.square().sum(1)).sum(1)

    def training_step(self, batch, batch_idx):
        x, rating = batch
        return F.mse_loss(self(x), rating)

    def configure_optimizers(self):
        optimizer = torch.optim.ASGD(self.parameters(), lr=0.07)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[2], gamma=self.gamma)]


def build(fixed: bool = False):
    L.seed_everything(3, verbose=False)
    loader = DataLoader(TensorDataset(*ratings(1280, seed=0)), batch_size=64)
    return FactorisationMachine(gamma=0.1 if fixed else 10), {"train_dataloaders": loader}, {"max_epochs": 6}


@torch.no_grad()
def quality(module) -> float:
    return module.training_step(ratings(400, seed=1), 0).item()
