"""A GAN in fp16 whose generator overflows. No loss scale can mend a forward pass, so the scaler would skip for ever.

The gradient penalty is the usual suspect, and is innocent. `heal="all"` runs the generator in float32; with the
default, the run stops and says so.
"""

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanguard import NaNGuard


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.gain, self.out = nn.Linear(4, 16), nn.Linear(1, 16), nn.Linear(16, 2)

    def forward(self, noise, caption_length):
        h = self.stem(noise)
        for _ in range(4):
            h = h * self.gain(caption_length)  # a gain in every block, and no normalisation between them
        return self.out(nn.functional.layer_norm(h.float(), (16,)))


class GAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = Generator()
        self.critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))

    def training_step(self, batch):
        real, caption_length = batch
        fake = self.generator(torch.randn(len(real), 4), caption_length)
        (slope,) = torch.autograd.grad(self.critic(real.requires_grad_()).sum(), real, create_graph=True)
        gap = self.critic(fake.detach()).float().mean() - self.critic(real).float().mean()
        for_generator, for_critic = self.optimizers()
        self.descend(for_critic, gap + 10 * slope.square().sum(1).mean())
        self.descend(for_generator, -self.critic(fake).float().mean())

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), lr=2e-3, betas=(0.5, 0.9)) for net in (self.generator, self.critic)]


L.seed_everything(0)
lengths = torch.linspace(1, 30, 3200).unsqueeze(1)  # a curriculum: the captions grow longer
fp16 = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2**8))  # on a GPU: precision="16-mixed"
trainer = L.Trainer(callbacks=[NaNGuard(heal="all")], plugins=[fp16], accelerator="cpu", max_epochs=1)
trainer.fit(GAN(), DataLoader(TensorDataset(1 + 0.3 * torch.randn(3200, 2), lengths), batch_size=32))
