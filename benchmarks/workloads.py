"""The models that the benchmarks train, all with AdamW on random data."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import MulticlassAccuracy


class Task(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        x, y, gate = batch
        logits = self.net(x).flatten(0, -2)
        distance = (gate * logits.view(len(gate), -1).square().mean(1)).sqrt()  # a gate of 0 makes the gradient NaN
        loss = F.cross_entropy(logits, y.flatten()) + 1e-3 * distance.mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


class Validated(Task):
    def validation_step(self, batch, batch_idx):
        x, y, _ = batch
        logits = self.net(x)
        self.accuracy.update(logits, y)
        self.log_dict({"val_loss": F.cross_entropy(logits, y), "val_accuracy": self.accuracy})


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))
        self.second = nn.Sequential(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs))
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def resnet20():
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = [Residual(a, b, b // a) for a, b in pairwise(widths)]
    stem = [nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def transformer():
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)]
    return nn.Sequential(nn.Embedding(1000, 256), *layers, nn.Linear(256, 1000))


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))


class Many(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(tensors // 2))

    def forward(self, x):
        for layer in self.layers:
            x = torch.add(x, layer(x), alpha=0.01)
        return x


@dataclass(frozen=True)
class Workload:
    """Of its `steps`, the first `start` are counted apart."""

    title: str
    net: Any
    shape: tuple[int, ...]
    classes: int
    start: int
    steps: int
    ranks: int = 1
    validates: bool = False

    def model(self):
        torch.manual_seed(0)
        if not self.validates:
            return Task(self.net())
        model = Validated(self.net())
        model.accuracy = MulticlassAccuracy(self.classes)
        return model

    def batches(self, count=16):
        generator, tokens = torch.Generator().manual_seed(0), self.net is transformer
        labels = self.shape if tokens else self.shape[:1]
        return [
            (
                torch.randint(1000, self.shape, generator=generator)
                if tokens
                else torch.randn(self.shape, generator=generator),
                torch.randint(self.classes, labels, generator=generator),
                torch.ones(self.shape[0]),
            )
            for _ in range(count)
        ]


WORKLOADS = {
    "resnet": Workload("ResNet-20, 32x32, batch 32", resnet20, (32, 3, 32, 32), 10, 50, 200),
    "transformer": Workload("transformer, 4 x 256, 512 tokens", transformer, (8, 64), 1000, 25, 100),
    "mlp": Workload("MLP 64-128-128-10, batch 64", mlp, (64, 64), 10, 100, 2000),
    "many": Workload("2,000 small tensors", lambda: Many(2000), (8, 16), 16, 55, 155),
    "very-many": Workload("20,000 small tensors", lambda: Many(20_000), (8, 16), 16, 10, 20),
    "validation": Workload(
        "ResNet-20's validation, with a metric", resnet20, (32, 3, 32, 32), 10, 10, 200, validates=True
    ),
    "ddp": Workload("the transformer, 2-rank DDP", transformer, (8, 64), 1000, 25, 75, ranks=2),
}


def trainer(callbacks, device, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    return L.Trainer(callbacks=callbacks, accelerator=device, **{"devices": 1, "max_epochs": 1} | quiet | options)
