"""A compass model is trained on the angle between its heading and the true one, computed by a method of a metric module
whose forward is never called. The cosine is clamped to [-1, 1], so the loss stays finite, yet the weights turn NaN as
the errors shrink. One near 0.01 degrees gives a cosine of exactly 1, where the slope of acos is infinite."""
import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {
    "kind": "fault",
    "step": 8,
    "phase": "backward",
    "causes": ["singular-gradient"],
    "outcome": "persistent",
}


def magnetometer(n, seed):
    g = torch.Generator().manual_seed(seed)
    heading = F.normalize(torch.randn(n, 2, generator=g), dim=1)
    coils = torch.randn(2, 6, generator=torch.Generator().manual_seed(3))
    return heading @ coils + 0.02 * torch.randn(n, 6, generator=g), heading


class Circle(nn.Module):
    def __init__(self, margin):
        super().__init__()
        self.bound = 1 - margin

    def forward(self, vector):
        return F.normalize(vector, dim=1)

    def geodesic(self, a, b):
        cosine = F.cosine_similarity(a, b).clamp(-self.bound, self.bound)
        return torch.arccos(cosine)  # origin


class Compass(L.LightningModule):
    def __init__(self, margin):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 24), nn.Mish(), nn.Linear(24, 2))
        self.circle = Circle(margin)

    def training_step(self, batch, batch_idx):
        field, heading = batch
        return self.circle.geodesic(self.net(field), heading).mean()

    def configure_optimizers(self):
        return torch.optim.RAdam(self.parameters(), lr=0.03)


def build(fixed: bool = False):
    L.seed_everything(4, verbose=False)
    loader = DataLoader(TensorDataset(*magnetometer(5120, seed=0)), batch_size=128)
    return Compass(margin=1e-6 if fixed else 0.0), {"train_dataloaders": loader}, {"max_epochs": 3}


@torch.no_grad()
def quality(module) -> float:
    field, heading = magnetometer(400, seed=1)
    return module.circle.geodesic(module.net(field), heading).mean().item()
