"""A two-task network is trained with a hand-written LARS, which scales each update by |weight| / |gradient|. One batch
happens to hold no label for the second task. Its masked loss is a clean zero and every gradient is finite, but that
head's gradient is all zeros, so its trust ratio is infinite and the update is inf * 0."""
import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {
    "kind": "fault",
    "step": 23,
    "phase": "optimizer",
    "causes": ["optimizer-state", "division-by-zero"],
    "place": "severity.weight",
    "outcome": "finish",
}


class LARS(torch.optim.Optimizer):
    def __init__(self, params, lr, eps, momentum=0.8):
        super().__init__(params, {"lr": lr, "eps": eps, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                update = p.grad
                if p.ndim > 1:
                    trust = p.norm() / (update.norm() + group["eps"])  # origin
                    update = trust * update
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
                p.sub_(velocity.mul_(group["momentum"]).add_(update), alpha=group["lr"])
        return loss


def tickets(n, seed):
    g = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 8, generator=g)
    return x, x[:, :3].argmax(1), x[:, 3] - 0.5 * x[:, 4], (torch.rand(n, generator=g) < 0.4).float()


class Triage(L.LightningModule):
    def __init__(self, eps):
        super().__init__()
        self.eps = eps
        self.trunk = nn.Sequential(nn.Linear(8, 32), nn.CELU())
        self.topic = nn.Linear(32, 3)
        self.severity = nn.Linear(32, 1)

    def training_step(self, batch, batch_idx):
        x, topic, severity, rated = batch
        shared = self.trunk(x)
        error = F.huber_loss(self.severity(shared)[:, 0], severity, reduction="none")
        return F.cross_entropy(self.topic(shared), topic) + (error * rated).sum() / rated.sum().clamp(min=1)

    def configure_optimizers(self):
        return LARS(self.parameters(), lr=0.015, eps=self.eps)


def build(fixed: bool = False):
    L.seed_everything(9, verbose=False)
    x, topic, severity, rated = tickets(1280, seed=0)
    rated[730:775] = 0  # a weekend when nobody rated tickets
    loader = DataLoader(TensorDataset(x, topic, severity, rated), batch_size=32)
    return Triage(eps=1e-9 if fixed else 0.0), {"train_dataloaders": loader}, {"max_epochs": 2}


@torch.no_grad()
def quality(module) -> float:
    return module.training_step(tickets(400, seed=1), 0).item()
