"""What the guard costs where a step has no sync of its own: in bf16, with a fused optimizer.

There the host runs ahead of the device, until the guard's one read of each update makes it wait. So unlike
overhead.py, this waits for the device only at the end. Each figure is the best of a few fits that take turns.
"""

import argparse
import logging
import tempfile
import time
import warnings

import lightning as L
import torch
from torch import nn

from benchmarks.workloads import Task, trainer
from lightning_nanguard import NaNGuard

WARM_UP = 60  # steps left out, in which kernels are chosen and the snapshots get their memory
TOKENS = 8, 512
VOCABULARY = 8192
MODELS = {"small": (256, 4), "large": (1024, 12)}  # width, layers
VARIANTS = {
    "no guard": lambda: [],
    "one host read alone": lambda: [HostRead()],
    "the check alone": lambda: [NaNGuard(monitors=False, snapshot_every_n_steps=10**9)],
    "`NaNGuard()`": lambda: [NaNGuard()],
}


class Fused(Task):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)


class HostRead(L.Callback):
    """Waits for the device where the guard does, and computes nothing."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        optimizer.param_groups[0]["params"][0].grad.view(-1)[0].item()


class Clock(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == WARM_UP:
            self.start = self.now(module)

    def on_train_epoch_end(self, trainer, module):
        self.seconds = self.now(module) - self.start

    @staticmethod
    def now(module):
        torch.get_device_module(module.device).synchronize()
        return time.perf_counter()


def seconds_per_step(width, layers, callbacks, steps, device, tokens=TOKENS):
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True, norm_first=True) for _ in range(layers)]
    model = Fused(nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.Linear(width, VOCABULARY)))
    text = torch.randint(VOCABULARY, tokens, device=device)
    batch, clock = (text, text.roll(1), torch.ones(len(text), device=device)), Clock()
    with tempfile.TemporaryDirectory() as folder:
        fitting = trainer([*callbacks, clock], device, precision="bf16-mixed", logger=False, default_root_dir=folder)
        fitting.fit(model, iter([batch] * (WARM_UP + steps)))
    return clock.seconds / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(f"| transformer on {torch.cuda.get_device_name()} | " + " | ".join(VARIANTS) + " |")
    print("|---" * (1 + len(VARIANTS)) + "|")
    for width, layers in MODELS.values():
        rounds = [
            [seconds_per_step(width, layers, make(), args.steps, "cuda") for make in VARIANTS.values()]
            for _ in range(args.rounds)
        ]
        plain, *guarded = map(min, zip(*rounds))
        cells = " | ".join(f"{seconds / plain:.3f}x" for seconds in guarded)
        print(f"| {layers} x {width} | {1000 * plain:.1f} ms | {cells} |", flush=True)


if __name__ == "__main__":
    main()
