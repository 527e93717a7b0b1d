"""NaN right after a stage change: a frozen layer keeps a bad gradient, and clipping spreads it.

The coarse stage's last batch overflows, and the scaler rightly skips it. Its gradients stay on the weights that are
then frozen. `start_stage(self.trainer, freeze=["coarse"])` in place of the last two lines of the change would clear
them.
"""

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from lightning_nanguard import NaNGuard


class Denoiser(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.coarse, self.fine = nn.Linear(16, 16), nn.Identity()

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.fine = nn.Linear(16, 16)
            self.coarse.requires_grad_(False)
            self.trainer.strategy.setup_optimizers(self.trainer)

    def training_step(self, clean):
        return nn.functional.mse_loss(self.fine(self.coarse(clean + 0.1 * torch.randn_like(clean))), clean)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=0.01)


L.seed_everything(0)
signals = torch.randn(641, 16)
signals[-1] *= 30  # a loud one, alone in the last batch
fp16 = MixedPrecision(
    "16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2**12)
)  # on a GPU: precision="16-mixed"
trainer = L.Trainer(callbacks=[NaNGuard()], plugins=[fp16], accelerator="cpu", max_epochs=3)
trainer.fit(Denoiser(), DataLoader(signals, batch_size=32))
