"""The cost of a healthy step, beside other ways to catch a NaN.

A cell is the mean over several pairs of fits that take turns, with its 95% interval. The guard looks closely at the
start of a run, so the first steps are counted apart: what they cost beyond the later ones is given in plain steps.
"""

import argparse
import os
import statistics
import tempfile
from functools import partial

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from benchmarks.turns import TurnLoader, Turns, run_pairs, with_interval
from benchmarks.workloads import WORKLOADS, trainer
from lightning_nanguard import NaNGuard

VARIANTS = {
    "none": "no guard (noise)",
    "guard": "`NaNGuard()`",
    "isfinite": "`isfinite` per parameter",
    "anomaly": "`detect_anomaly`",
    "debugger": "`DebugUnderflowOverflow`",
}


class PerParameterCheck(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        for name, parameter in module.named_parameters():
            if parameter.grad is not None and not torch.isfinite(parameter.grad).all():
                raise FloatingPointError(name)


def fit(name, variant, steps, seat):
    """The seconds of each step."""
    workload = WORKLOADS[name]
    model = workload.model()
    options = {"detect_anomaly": variant == "anomaly", "num_sanity_val_steps": 0}
    if variant == "debugger":
        from transformers.debug_utils import DebugUnderflowOverflow

        DebugUnderflowOverflow(model.net)
    if workload.ranks > 1:
        place = {"MASTER_PORT": seat.port, "LOCAL_RANK": seat.rank, "WORLD_SIZE": workload.ranks}
        os.environ.update({key: str(value) for key, value in place.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        options |= {"strategy": "ddp", "devices": workload.ranks, "use_distributed_sampler": False}
    callbacks = {"guard": [NaNGuard()], "isfinite": [PerParameterCheck()]}.get(variant, [])
    turns = Turns(seat)
    loaders = [TurnLoader(workload.batches(), steps, turns)]
    if workload.validates:
        callbacks.append(EarlyStopping("val_loss"))
        loaders.insert(0, DataLoader(workload.batches(1), batch_size=None))
    with tempfile.TemporaryDirectory() as folder:
        trainer(callbacks, seat.device, logger=TensorBoardLogger(folder), **options).fit(model, *loaders)
    return turns.seconds


def compare(plain_ranks, other_ranks, start):
    """The seconds of a plain step, the ratio after the first `start` steps, and the further cost of those, in steps."""
    plain, other = ([statistics.mean(step) for step in zip(*ranks)] for ranks in (plain_ranks, other_ranks))
    seconds = statistics.mean(plain[start:])
    ratio = sum(other[start:]) / sum(plain[start:])
    return seconds, ratio, (sum(other[:start]) - ratio * sum(plain[:start])) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--variant", default="guard", choices=VARIANTS)
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--share", type=float, default=1.0, help="of the usual number of steps")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"| workload ({device}) | step | steps | {VARIANTS[args.variant]} | its start, in steps |")
    print("|---" * 5 + "|")
    for name in args.workloads:
        workload = WORKLOADS[name]
        if device == "cuda" and workload.ranks > torch.cuda.device_count():
            continue
        start = max(2, int(workload.start * args.share))
        steps = max(8, int(workload.steps * args.share))
        pair = [partial(fit, name, variant, steps) for variant in ("none", args.variant)]
        answers = run_pairs([pair] * args.pairs, device, workload.ranks)
        seconds, ratios, starts = zip(*(compare(*sides, start) for sides in answers))
        milliseconds = float(format(1000 * statistics.mean(seconds), ".3g"))
        cells = [f"{milliseconds:g} ms", f"{start} to {steps}", with_interval(ratios), f"{statistics.mean(starts):.1f}"]
        print(f"| {workload.title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
