"""A spectrum decoder sums its squared error over the batch and all bins, under fp16 mixed precision. The gradients are
large, so the scaler halves from 65536 eleven times before the first update, a few more times soon after, and again
when the batches grow eightfold. It settles below 1, every later step is taken, and the model learns well."""
import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {"kind": "healthy", "findings": [], "allowed": ["stalled"]}  # the opening run of skips is real


def spectra(n, seed):
    g = torch.Generator().manual_seed(seed)
    mixture, lines = torch.randn(n, 4, generator=g), torch.randn(4, 32, generator=torch.Generator().manual_seed(5))
    return mixture, 20 + 8 * mixture @ lines + torch.randn(n, 32, generator=g)


class Decoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 24), nn.PReLU(), nn.Linear(24, 32))

    def training_step(self, batch, batch_idx):
        mixture, spectrum = batch
        return F.mse_loss(self.net(mixture).float(), spectrum, reduction="sum")

    def configure_optimizers(self):
        return torch.optim.Adamax(self.parameters(), lr=0.1)


def build(fixed: bool = False):
    L.seed_everything(18, verbose=False)
    batches = [*torch.arange(480).split(16), *torch.arange(480, 4320).split(128)]
    loader = DataLoader(TensorDataset(*spectra(4320, seed=0)), batch_sampler=[rows.tolist() for rows in batches])
    amp = MixedPrecision("16-mixed", "cpu", scaler=torch.amp.GradScaler("cpu"))
    return Decoder(), {"train_dataloaders": loader}, {"max_epochs": 2, "plugins": [amp]}


@torch.no_grad()
def quality(module) -> float:
    mixture, spectrum = spectra(300, seed=1)
    return F.mse_loss(module.net(mixture), spectrum).item()
