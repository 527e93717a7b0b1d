"""A classifier with lazy layers takes its batches from dataloader_iter and is trained by sharpness-aware minimisation.
Its weights do not exist until the first step. Each step then draws two batches, runs backward twice, moves the weights
uphill by hand and moves them back before the optimizer is called. All of that is legal, and all of it stays finite."""
import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {"kind": "healthy", "findings": []}
RADIUS = 0.05


def gestures(n, seed):
    x = torch.randn(n, 10, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :4].argmax(1)


class SharpnessAware(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.net = nn.Sequential(nn.LazyLinear(32), nn.LazyBatchNorm1d(), nn.ReLU(), nn.Dropout(0.1), nn.LazyLinear(4))

    def backward_on_next(self, dataloader_iter):
        (x, y), _, _ = next(dataloader_iter)
        self.optimizers().zero_grad()
        loss = F.cross_entropy(self.net(x), y)
        self.manual_backward(loss)
        return loss.detach()

    def training_step(self, dataloader_iter):
        loss = self.backward_on_next(dataloader_iter)
        weights = list(self.parameters())
        length = nn.utils.get_total_norm([p.grad for p in weights])
        climbs = [RADIUS * p.grad / (length + 1e-12) for p in weights]
        for p, climb in zip(weights, climbs):
            p.data.add_(climb)
        self.backward_on_next(dataloader_iter)
        for p, climb in zip(weights, climbs):
            p.data.sub_(climb)
        self.optimizers().step()
        return {"loss": loss}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, nesterov=True)


def build(fixed: bool = False):
    L.seed_everything(27, verbose=False)
    loader = DataLoader(TensorDataset(*gestures(1920, seed=0)), batch_size=32)
    return SharpnessAware(), {"train_dataloaders": loader}, {"max_epochs": 2}


@torch.no_grad()
def quality(module) -> float:
    x, y = gestures(400, seed=1)
    return F.cross_entropy(module.net.eval()(x), y).item()
