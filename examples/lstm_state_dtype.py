"""An fp16 LSTM that is given float32 initial states.

A kernel that reads their bytes as fp16 finds NaN in random states, and none in zeros. The CPU promotes the dtype
instead, so this run stays finite, and the guard notes the mismatch. It is a warning when the weights are half too.
"""

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanguard import NaNGuard


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.front, self.lstm, self.head = nn.Linear(4, 8), nn.LSTMCell(8, 8), nn.Linear(8, 2)

    def training_step(self, batch):
        clips, labels = batch
        state = tuple(0.1 * torch.randn(2, len(clips), 8))  # float32, whatever autocast makes of the frames
        for frame in self.front(clips).unbind(1):
            state = self.lstm(frame, state)
        return nn.functional.cross_entropy(self.head(state[0]), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


L.seed_everything(0)
clips, guard = torch.randn(320, 6, 4), NaNGuard()
fp16 = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))  # on a GPU: precision="16-mixed"
trainer = L.Trainer(callbacks=[guard], plugins=[fp16], accelerator="cpu", max_epochs=2)
trainer.fit(Classifier(), DataLoader(TensorDataset(clips, (clips.sum((1, 2)) > 0).long()), batch_size=16))
for finding in guard.findings:
    print(f"{finding.code} in {finding.place}: {finding.message}")
