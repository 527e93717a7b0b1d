"""A camera pipeline predicts linear light and encodes it as sRGB inside a reentrant checkpoint. The loss is always
finite, but the gradients turn NaN once the shadows are learnt. Dark pixels undershoot zero; where picks the linear
segment for them, yet the unselected power 1/2.4 of a negative number still sends 0 * NaN backward."""
import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {
    "kind": "fault",
    "step": 7,
    "phase": "backward",
    "causes": ["singular-gradient", "domain-error"],
    "place": "develop.2",
    "outcome": "persistent",
}
KNEE = 0.0031308


class EncodeSRGB(nn.Module):
    def __init__(self, clamp_base):
        super().__init__()
        self.clamp_base = clamp_base

    def forward(self, light):
        base = light.clamp(min=KNEE) if self.clamp_base else light
        curve = 1.055 * base ** (1 / 2.4) - 0.055  # origin
        return torch.where(light <= KNEE, 12.92 * light, curve)


def photographs(n, seed):
    g = torch.Generator().manual_seed(seed)
    light = torch.rand(n, 3, 4, 4, generator=g) ** 2
    raw = 0.8 * light + 0.2 * light.roll(1, dims=1) + 0.02 * torch.randn(light.shape, generator=g)
    return 4 * raw - 1.3, EncodeSRGB(clamp_base=True)(light)


class Pipeline(L.LightningModule):
    def __init__(self, clamp_base):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 1)
        self.develop = nn.Sequential(nn.Hardswish(), nn.Conv2d(16, 3, 1), EncodeSRGB(clamp_base))
        nn.init.zeros_(self.develop[1].weight)
        nn.init.constant_(self.develop[1].bias, 0.5)

    def training_step(self, batch, batch_idx):
        raw, picture = batch
        return F.smooth_l1_loss(checkpoint(self.develop, self.stem(raw), use_reentrant=True), picture, beta=0.1)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.015)


def build(fixed: bool = False):
    L.seed_everything(12, verbose=False)
    loader = DataLoader(TensorDataset(*photographs(640, seed=0)), batch_size=16)
    return Pipeline(clamp_base=fixed), {"train_dataloaders": loader}, {"max_epochs": 3}


@torch.no_grad()
def quality(module) -> float:
    raw, picture = photographs(100, seed=1)
    return F.l1_loss(module.develop(module.stem(raw)), picture).item()
