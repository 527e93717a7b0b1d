"""A CRF tagger bans impossible BIO transitions by setting them to -inf inside its trainable parameters. Those weights
are infinite from the start, and so are some path scores in every step. Each logsumexp keeps a finite term, the banned
entries get a gradient of exactly zero, and Adamax without decay leaves them at -inf, as intended."""
import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {"kind": "healthy", "findings": []}
OUTSIDE, BEGIN, INSIDE = range(3)


def sentences(n, seed):
    g = torch.Generator().manual_seed(seed)
    named = torch.rand(n, 8, generator=g) < 0.5
    tags = named.long() + (named & F.pad(named, (1, -1)))
    return F.one_hot(tags, 3) + 0.5 * torch.randn(n, 8, 3, generator=g), tags


class CRF(nn.Module):
    def __init__(self):
        super().__init__()
        self.start = nn.Parameter(torch.zeros(3))
        self.transitions = nn.Parameter(torch.zeros(3, 3))
        self.start.data[INSIDE] = self.transitions.data[OUTSIDE, INSIDE] = -torch.inf

    def forward(self, emissions, tags):
        gold = self.start[tags[:, 0]] + self.transitions[tags[:, :-1], tags[:, 1:]].sum(1)
        gold = gold + emissions.gather(2, tags[..., None]).sum((1, 2))
        paths = self.start + emissions[:, 0]
        for emission in emissions.unbind(1)[1:]:
            paths = (paths[:, :, None] + self.transitions).logsumexp(1) + emission
        return (paths.logsumexp(1) - gold).mean()


class Tagger(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.emit = nn.Linear(3, 3)
        self.crf = CRF()

    def training_step(self, batch, batch_idx):
        words, tags = batch
        return self.crf(self.emit(words), tags)

    def configure_optimizers(self):
        return torch.optim.Adamax(self.parameters(), lr=0.08)


def build(fixed: bool = False):
    L.seed_everything(1, verbose=False)
    loader = DataLoader(TensorDataset(*sentences(640, seed=0)), batch_size=16, shuffle=True)
    return Tagger(), {"train_dataloaders": loader}, {"max_epochs": 2, "gradient_clip_val": 5.0}


@torch.no_grad()
def quality(module) -> float:
    return module.training_step(sentences(200, seed=1), 0).item()
