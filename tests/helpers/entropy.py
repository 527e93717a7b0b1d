"""A model whose own bug makes it fail on ordinary samples."""

import lightning as L
import torch


class Entropy(L.LightningModule):
    """`p * p.log()` is NaN once a softmax underflows, which it does for an input of 2 and not for one of 1."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.0, 60.0]))

    def training_step(self, batch):
        p = (batch * self.weight).softmax(1)
        return 1 - (p * p.log()).sum(1).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def confident(count=24, every=2, samples=1, value=2.0):
    """Batches of 8 inputs, some of which begin with `samples` inputs of `value`."""
    batches = list(torch.rand(count, 8, 1, generator=torch.Generator().manual_seed(0)) / 4 + 0.75)
    for batch in batches[::every]:
        batch[:samples] = value
    return batches
