"""The cost of a healthy step, beside other ways to catch a NaN.

Two fits take turns batch by batch, each in its own process on the same core, so that both meet the same noise. Their
CPU times are compared; on a GPU, their wall times, with a sync at the end of each turn.
"""

import argparse
import logging
import multiprocessing
import os
import socket
import tempfile
import time
import warnings

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from benchmarks.workloads import WORKLOADS, trainer
from lightning_nanguard import NaNGuard

WARM_UP = 3  # steps left out, in which torch allocates and the optimizer builds its state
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


class Turns:
    """The data loader, which hands the core to the other fit between batches."""

    def __init__(self, batches, steps, mine, theirs, device):
        self.batches, self.steps, self.mine, self.theirs, self.device = batches, steps, mine, theirs, device
        self.seconds = 0.0

    def __len__(self):
        return self.steps + 1  # the last one is only fetched, which ends the turn before it

    def __iter__(self):
        clock = time.process_time if self.device == "cpu" else time.perf_counter
        for step in range(self.steps):
            self.mine.acquire()
            start = clock()
            yield self.batches[step % len(self.batches)]
            if self.device == "cuda":
                torch.cuda.synchronize()
            self.seconds += (clock() - start) * (step >= WARM_UP)
            self.theirs.release()


def fit(name, variant, steps, device, rank, port, mine, theirs, results):
    workload = WORKLOADS[name]
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[-1 - rank % len(cores)]})
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    model, options = workload.model(), {"detect_anomaly": variant == "anomaly"}
    if variant == "debugger":
        from transformers.debug_utils import DebugUnderflowOverflow

        DebugUnderflowOverflow(model.net)
    if workload.ranks > 1:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "LOCAL_RANK": rank, "WORLD_SIZE": workload.ranks}
        os.environ.update({key: str(value) for key, value in place.items()}, GLOO_SOCKET_IFNAME="lo")
        options |= {"strategy": "ddp", "devices": workload.ranks, "use_distributed_sampler": False}
    callbacks = {"guard": [NaNGuard()], "isfinite": [PerParameterCheck()]}.get(variant, [])
    turns = Turns(workload.batches(), steps, mine, theirs, device)
    with tempfile.TemporaryDirectory() as folder:
        trainer(callbacks, device, logger=TensorBoardLogger(folder), **options).fit(model, turns)
    results.put(turns.seconds)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def compare(name, variant, steps, device):
    """The seconds of a plain step, and the variant's time as a multiple of it."""
    context = multiprocessing.get_context("spawn")
    ranks, results, ports, processes = (
        WORKLOADS[name].ranks,
        [context.Queue(), context.Queue()],
        [free_port(), free_port()],
        [],
    )
    turns = [(context.Semaphore(1), context.Semaphore(0)) for _ in range(ranks)]
    for rank in range(ranks):
        for side, kind in enumerate(("none", variant)):
            args = (
                name,
                kind,
                steps,
                device,
                rank,
                ports[side],
                turns[rank][side],
                turns[rank][1 - side],
                results[side],
            )
            processes.append(context.Process(target=fit, args=args, daemon=True))
            processes[-1].start()
    plain, other = (sum(queue.get(timeout=900) for _ in range(ranks)) for queue in results)
    for process in processes:
        process.join()
    return plain / ranks / (steps - WARM_UP), other / plain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
    parser.add_argument("--share", type=float, default=1.0, help="of the usual number of steps")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"| workload ({device}) | step | " + " | ".join(VARIANTS[variant] for variant in args.variants) + " |")
    print("|---" * (2 + len(args.variants)) + "|")
    for name in args.workloads:
        workload = WORKLOADS[name]
        if device == "cuda" and workload.ranks > torch.cuda.device_count():
            continue
        # The other tools have no periodic work, so that a few steps show their cost.
        steps = {
            v: max(8, int(workload.steps * args.share / (1 if v in ("none", "guard") else 10))) for v in args.variants
        }
        rows = [compare(name, variant, steps[variant], device) for variant in args.variants]
        cells = " | ".join(f"{ratio:.3f}x" if ratio < 1.2 else f"{ratio:.2f}x" for _, ratio in rows)
        print(f"| {workload.title} | {float(format(1000 * rows[0][0], '.3g')):g} ms | {cells} |", flush=True)


if __name__ == "__main__":
    main()
