"""Item vectors are trained with sparse gradients and SparseAdam, and after each step a callback puts the rows that the
batch touched back on the unit sphere. One pair names a delisted item, which maps to the all-zero padding row. That step
is sound, but the callback then divides the row by its zero norm, and the NaN waits until the pair comes round again."""
import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {
    "kind": "fault",
    "step": 17,  # in the callback's on_train_batch_end
    "phase": "state",
    "causes": ["corrupt-state", "division-by-zero"],
    "place": "items.weight",
    "outcome": "finish",
}
ITEMS, AISLES = 48, 4


def pairs(n, seed):
    ids = torch.randint(1, ITEMS + 1, (n, 2), generator=torch.Generator().manual_seed(seed))
    return ids, (ids[:, 0] % AISLES == ids[:, 1] % AISLES).float()


class UnitSphere(L.Callback):
    def __init__(self, min_norm):
        self.min_norm = min_norm

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        table, touched = module.items.weight.data, batch[0].unique()
        norms = torch.linalg.vector_norm(table[touched], dim=1, keepdim=True).clamp(min=self.min_norm)
        table[touched] /= norms  # origin


class BoughtTogether(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS + 1, 8, padding_idx=0, sparse=True)
        self.items.weight.data = F.normalize(self.items.weight.data, dim=1)

    def training_step(self, batch, batch_idx):
        ids, together = batch
        similarity = torch.linalg.vecdot(*self.items(ids).unbind(1))
        return F.binary_cross_entropy_with_logits(6 * similarity - 2, together)

    def configure_optimizers(self):
        return torch.optim.SparseAdam(self.parameters(), lr=0.05)


def build(fixed: bool = False):
    L.seed_everything(14, verbose=False)
    ids, together = pairs(2560, seed=0)
    ids[1100, 1] = 0
    loader = DataLoader(TensorDataset(ids, together), batch_size=64)
    options = {"max_epochs": 3, "callbacks": [UnitSphere(min_norm=1e-12 if fixed else 0.0)]}
    return BoughtTogether(), {"train_dataloaders": loader}, options


@torch.no_grad()
def quality(module) -> float:
    return module.training_step(pairs(600, seed=1), 0).item()
