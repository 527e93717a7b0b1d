"""A weight turns NaN inside `optimizer.step()`, with an ordinary gradient.

Half of the inputs are always 0, so the only gradient on their weights is the steady weight decay. Centered RMSprop's
variance of it rounds below 0, and its root is NaN. The default settings repair that, and the run finishes.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanguard import NaNGuard


class ValueNet(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch):
        return nn.functional.smooth_l1_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameters(), lr=1e-3, alpha=0.95, eps=0.01, weight_decay=1e-5, centered=True)


L.seed_everything(0)
pixels = nn.functional.pad(torch.randn(3200, 32), (0, 32))
trainer = L.Trainer(callbacks=[NaNGuard()], accelerator="cpu", max_epochs=5)
trainer.fit(ValueNet(), DataLoader(TensorDataset(pixels, pixels[:, :4].sum(1, keepdim=True)), batch_size=32))
