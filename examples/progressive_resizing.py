"""Progressive resizing from YAML:

python examples/progressive_resizing.py fit --config examples/progressive_resizing.yaml
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Digits(L.LightningModule):
    def __init__(self, lr: float = 0.01):
        super().__init__()
        self.lr = lr
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(256, 10))

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.head(self.stem(images)), labels)
        self.log_dict({"loss": loss, "side": float(images.shape[-1])}, prog_bar=True)
        return loss

    def train_dataloader(self):
        digits = load_digits()
        images = torch.tensor(digits.images).float().unsqueeze(1) / 16
        return DataLoader(TensorDataset(images, torch.tensor(digits.target)), batch_size=32, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=self.lr)


if __name__ == "__main__":
    LightningCLI(Digits)
