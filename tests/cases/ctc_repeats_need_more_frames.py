"""A digit recogniser is trained with CTC and NAdam on dataclass batches. The corpus was filtered so that no clip has
fewer frames than labels, yet one batch has an infinite loss and NaN gradients. A clipped recording of "3 3 3 3" keeps
five frames; CTC needs a blank between repeats, which makes seven, so no alignment exists."""
from dataclasses import dataclass

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "kind": "fault",
    "step": 19,
    "phase": "forward",
    "causes": ["empty-reduction"],
    "outcome": "finish",
}
SYMBOLS = 6


@dataclass
class Utterances:
    frames: torch.Tensor
    frame_counts: torch.Tensor
    labels: torch.Tensor
    speakers: list[str]


def recordings(n, seed):
    g = torch.Generator().manual_seed(seed)
    labels = torch.randint(1, SYMBOLS, (n, 4), generator=g)
    spoken = torch.stack([labels, labels, torch.zeros_like(labels)], dim=2).flatten(1)
    return list(zip(F.one_hot(spoken, SYMBOLS) + 0.2 * torch.randn(n, 12, SYMBOLS, generator=g), labels))


def collate(clips):
    frames, labels = zip(*clips)
    counts = torch.tensor([len(clip) for clip in frames])
    padded = nn.utils.rnn.pad_sequence(frames, batch_first=True)
    return Utterances(padded, counts, torch.stack(labels), [f"speaker{i % 3}" for i in range(len(clips))])


class Recogniser(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.acoustic = nn.Sequential(nn.Conv1d(SYMBOLS, 24, 3, padding=1), nn.SiLU(), nn.Conv1d(24, SYMBOLS, 1))

    def transcript_loss(self, batch):
        log_probs = self.acoustic(batch.frames.mT).permute(2, 0, 1).log_softmax(2)
        label_counts = (batch.labels > 0).sum(1)
        return F.ctc_loss(log_probs, batch.labels, batch.frame_counts, label_counts)  # origin

    def training_step(self, batch, batch_idx):
        return self.transcript_loss(batch)

    def configure_optimizers(self):
        return torch.optim.NAdam(self.parameters(), lr=0.02)


def frames_needed(labels, count_repeats):
    return len(labels) + count_repeats * int((labels[1:] == labels[:-1]).sum())


def build(fixed: bool = False):
    L.seed_everything(8, verbose=False)
    clips = recordings(320, seed=0)
    clips[155] = (clips[155][0][:5], torch.tensor([3, 3, 3, 3]))
    clips = [(frames, labels) for frames, labels in clips if len(frames) >= frames_needed(labels, fixed)]
    loader = torch.utils.data.DataLoader(clips, batch_size=8, collate_fn=collate)
    return Recogniser(), {"train_dataloaders": loader}, {"max_epochs": 2, "gradient_clip_val": 5.0}


@torch.no_grad()
def quality(module) -> float:
    return module.transcript_loss(collate(recordings(100, seed=1))).item()
