"""What 2% of bad samples cost: accuracy and time against the same fit on clean data, without the guard.

The digits are shifted by a pixel in each direction to make a data set of 13,500, at batch size 64. The two fits of a
pair share one core, and begin each epoch together.
"""

import argparse
import gc
import itertools
import statistics
import tempfile
import time
from functools import partial
from typing import NamedTuple

import lightning as L
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.turns import run_pairs, with_interval
from benchmarks.workloads import trainer
from lightning_nanguard import NaNGuard

BAD_SHARE = 0.02
EPOCHS = 4
DAMAGE = {"clean": None, "NaN pixels": torch.nan, "blank images, which the model divides by": 0.0}


class Result(NamedTuple):
    accuracy: float
    first: float
    later: float


class Classifier(L.LightningModule):
    def __init__(self, width):
        super().__init__()
        channels = (1, width), (width, 2 * width)
        layers = [nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in channels]
        self.net = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2 * width * 4 * 4, 10))

    def forward(self, images):
        return self.net(images / images.std((1, 2, 3), keepdim=True))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 2e-3)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)]


def shifted(images, labels):
    shifts = list(itertools.product((-1, 0, 1), repeat=2))
    return torch.cat([images.roll(shift, (2, 3)) for shift in shifts]), labels.repeat(len(shifts))


def fit(seed, damage, is_guarded, copies, width, seat):
    """Test accuracy, the CPU seconds of the first epoch, and those of the later ones."""
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float().unsqueeze(1), torch.tensor(digits.target)
    train = shifted(images[:1500].repeat(copies, 1, 1, 1), labels[:1500].repeat(copies))
    test = shifted(images[1500:], labels[1500:])
    L.seed_everything(seed, verbose=False)
    bad = torch.randperm(len(train[0]))[: int(BAD_SHARE * len(train[0]))]
    if damage is not None:
        train[0][bad] = damage
    guards = [NaNGuard()] if is_guarded else []
    model = Classifier(width)
    epoch_ends = []

    def end_epoch():
        if not epoch_ends[1:]:
            gc.collect()
        seat.meet()
        epoch_ends.append(time.process_time())

    with tempfile.TemporaryDirectory() as folder:
        clock = LambdaCallback(on_train_epoch_start=lambda *_: end_epoch(), on_train_end=lambda *_: end_epoch())
        fitting = trainer([*guards, clock], "cpu", max_epochs=EPOCHS, logger=TensorBoardLogger(folder))
        fitting.fit(model, DataLoader(TensorDataset(*train), 64, shuffle=True))
    for guard in guards:
        assert [sample.index for sample in guard.bad_samples] == ([] if damage is None else sorted(bad.tolist()))
    with torch.no_grad():
        accuracy = (model.eval()(test[0]).argmax(1) == test[1]).float().mean().item()
    start, first, *_, last = epoch_ends
    return Result(accuracy, first - start, last - first)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--scale", type=int, default=1, help="copies of the data set")
    parser.add_argument("--width", type=int, default=32, help="channels of the first layer")
    args = parser.parse_args()
    size = args.scale, args.width
    print("| data | test accuracy | that of the clean run | first epoch | later epochs |\n|---|---|---|---|---|")
    for name, damage in DAMAGE.items():
        pairs = [
            [partial(fit, seed, None, False, *size), partial(fit, seed, damage, True, *size)]
            for seed in range(args.seeds)
        ]
        results = [(plain, guarded) for (plain,), (guarded,) in run_pairs(pairs)]
        cells = [
            f"{statistics.mean(guarded.accuracy for _, guarded in results):.1%}",
            f"{statistics.mean(plain.accuracy for plain, _ in results):.1%}",
            f"{statistics.mean(guarded.first / plain.first for plain, guarded in results):.1f}x",
            with_interval([guarded.later / plain.later for plain, guarded in results]),
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
