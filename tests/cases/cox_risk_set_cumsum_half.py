"""A Cox survival model is trained in true half precision, and sums the hazards of each risk set in place on a view of
its work table. One batch comes from an intensive-care ward where every patient has a very high marker. Each hazard
still fits in fp16, but their running sum passes 65504. The loss is inf and the gradients are finite but wrong."""
import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {
    "kind": "fault",
    "step": 33,
    "phase": "forward",
    "causes": ["precision-overflow"],
    "place": "likelihood",
    "outcome": "finish",
}


def cohort(n, seed):
    g = torch.Generator().manual_seed(seed)
    markers = torch.randn(n, 6, generator=g)
    time = torch.empty(n).exponential_(generator=g) / (1.2 * markers[:, 0] - 0.8 * markers[:, 1]).exp()
    return markers, time.argsort().argsort(), torch.rand(n, generator=g) < 0.7


class PartialLikelihood(nn.Module):
    def __init__(self, log_space):
        super().__init__()
        self.log_space = log_space

    def forward(self, risk, exit_rank, died):
        order = exit_rank.argsort(descending=True)
        risk, died = risk[order], died[order]
        if self.log_space:
            return (risk.float().logcumsumexp(0) - risk)[died].mean()
        table = torch.stack([risk, risk.exp()])
        table[1].cumsum_(0)  # origin
        return (table[1].log() - table[0])[died].mean()


class Survival(L.LightningModule):
    def __init__(self, log_space):
        super().__init__()
        self.risk = nn.Linear(6, 1, bias=False)
        self.likelihood = PartialLikelihood(log_space)

    def training_step(self, batch, batch_idx):
        markers, exit_rank, died = batch
        return self.likelihood(self.risk(markers).squeeze(1), exit_rank, died)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.7, nesterov=True)


def build(fixed: bool = False):
    L.seed_everything(7, verbose=False)
    markers, exit_rank, died = cohort(64 * 70, seed=0)
    ward = markers[64 * 33 : 64 * 34]
    ward.mul_(0.4)[:, 0] += 7.3
    loader = DataLoader(TensorDataset(markers, exit_rank, died), batch_size=64)
    return Survival(log_space=fixed), {"train_dataloaders": loader}, {"max_epochs": 1, "precision": "16-true"}


@torch.no_grad()
def quality(module) -> float:
    markers, exit_rank, died = cohort(400, seed=1)
    return PartialLikelihood(log_space=True)(markers @ module.risk.weight[0].float(), exit_rank, died).item()
