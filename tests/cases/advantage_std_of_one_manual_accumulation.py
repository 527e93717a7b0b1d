"""A policy is trained on logged episodes, one namedtuple per batch, with gradients accumulated by hand over three
episodes. Advantages are standardised in place within each episode, with an epsilon. One episode ended on its first
move; the unbiased deviation of one reward is NaN, and it reaches the weights at the optimizer step a batch later."""
from collections import namedtuple

import lightning as L
import torch
from torch import nn

EXPECT = {
    "kind": "fault",
    "step": 31,
    "phase": "forward",
    "causes": ["empty-reduction"],
    "outcome": "finish",
}
Episode = namedtuple("Episode", "states actions rewards")
ACCUMULATE = 3


def episode(moves, g):
    states, actions = torch.randn(moves, 6, generator=g), torch.randint(3, (moves,), generator=g)
    won = actions == states[:, :3].argmax(1)
    return Episode(states, actions, won + 0.1 * torch.randn(moves, generator=g))


class Agent(L.LightningModule):
    def __init__(self, correction):
        super().__init__()
        self.automatic_optimization = False
        self.correction = correction
        self.policy = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 3), nn.Softmax(1))

    def advantages(self, rewards):
        spread, centre = torch.std_mean(rewards, correction=self.correction)  # origin
        return rewards.clone().sub_(centre).div_(spread + 1e-8)

    def training_step(self, batch, batch_idx):
        ratio = 3 * self.policy(batch.states).take_along_dim(batch.actions[:, None], dim=1).squeeze(1)
        loss = -(ratio * self.advantages(batch.rewards)).mean()
        self.manual_backward(loss / ACCUMULATE)
        self.log("surrogate", loss, batch_size=len(ratio))
        if (batch_idx + 1) % ACCUMULATE == 0:
            optimizer = self.optimizers()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03, amsgrad=True, foreach=True)


def build(fixed: bool = False):
    L.seed_everything(21, verbose=False)
    g = torch.Generator().manual_seed(0)
    lengths = torch.randint(20, 60, (60,), generator=g).tolist()
    lengths[31] = 1
    loader = torch.utils.data.DataLoader([episode(moves, g) for moves in lengths], batch_size=None)
    return Agent(correction=0 if fixed else 1), {"train_dataloaders": loader}, {"max_epochs": 2}


@torch.no_grad()
def quality(module) -> float:
    states = episode(500, torch.Generator().manual_seed(1)).states
    return 1 - module.policy(states).gather(1, states[:, :3].argmax(1, keepdim=True)).mean().item()
