"""The loss turns NaN, yet no forward hook sees a bad value: it is born in backward.

One sequence has a single token, so the variance over its tokens is 0, where the square root has an infinite slope.
Clipping would then spread the NaN to every gradient.
"""

import lightning as L
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanguard import NaNGuard


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(4, 8, batch_first=True, bidirectional=True), nn.Linear(32, 1)

    def training_step(self, batch):
        tokens, lengths, target = batch
        packed, _ = self.rnn(pack_padded_sequence(tokens, lengths, batch_first=True, enforce_sorted=False))
        states, _ = pad_packed_sequence(packed, batch_first=True)
        mean = states.sum(1) / lengths[:, None]
        variance = states.square().sum(1) / lengths[:, None] - mean.square()
        spread = variance.abs().sqrt()
        return nn.functional.mse_loss(self.head(torch.cat([mean, spread], 1)), target)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


L.seed_everything(0)
tokens, lengths = torch.randn(640, 8, 4), torch.randint(5, 9, (640,))
lengths[200] = 1
trainer = L.Trainer(callbacks=[NaNGuard()], gradient_clip_val=1.0, accelerator="cpu", max_epochs=2)
trainer.fit(Regressor(), DataLoader(TensorDataset(tokens, lengths, tokens[:, 0, :1]), batch_size=16))
