"""What a fault costs: the time until training goes on, the diagnosis within it, and the peak memory."""

import argparse
import logging
import multiprocessing
import statistics
import tempfile
import time
import warnings
from dataclasses import replace

import lightning as L
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.workloads import WORKLOADS, trainer
from lightning_nanguard import NaNGuard

FAULT, REPEAT, DAMAGE = 10, 14, 18
clock = time.perf_counter if torch.cuda.is_available() else time.process_time


class Timed:
    """A data loader that notes how long each batch was worked on and, on request, its peak of tensor memory."""

    def __init__(self, batches, profiled=()):
        self.batches, self.profiled, self.seconds, self.peaks = batches, profiled, [], {}

    def __len__(self):
        return len(self.batches) + 1

    def __iter__(self):
        for step, batch in enumerate(self.batches):
            start = clock()
            if step not in self.profiled:
                yield batch
            elif torch.cuda.is_available():
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
                yield batch
                self.peaks[step] = torch.cuda.max_memory_allocated() - before
            else:
                with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
                    yield batch
                self.peaks[step] = peak_of(profiler)
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.seconds.append(clock() - start)


def peak_of(profiler):
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


class Damage(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == DAMAGE - 1:
            next(module.parameters()).detach().view(-1)[0].fill_(torch.nan)


def run(workload, hidden, profiled=(), **arguments):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    batches, model, guard = workload.batches(22), workload.model(), NaNGuard(**arguments)
    for step in (FAULT, REPEAT):
        batches[step][2][5] = 0
    if hidden:  # the origin no longer shows the sample, which then has to be found by bisection
        step = model.training_step
        model.training_step = lambda batch, batch_idx: step(batch, batch_idx) / batch[2].prod()
    data = Timed(batches, profiled)
    with tempfile.TemporaryDirectory() as folder:
        trainer([guard, Damage()], "auto", logger=False, default_root_dir=folder).fit(model, data)
    assert [incident.action for incident in guard.incidents] == ["skip", "skip" if arguments else "drop", "rollback"]
    assert not arguments or guard.incidents[0].cause == "unknown"
    assert arguments or guard.incidents[0].samples == (5,)
    state = 4 * sum(p.numel() * p.element_size() for p in model.parameters())  # with gradients and two moments
    return data.seconds, {step: state + peak for step, peak in data.peaks.items()}


def measure(workload):
    times = {
        "diagnosed": run(workload, False)[0],
        "bisected": run(workload, True)[0],
        "blind": run(workload, False, diagnosis_seconds=0)[0],
    }
    step = statistics.median(times["blind"])
    extra = [
        times["blind"][FAULT],
        times["blind"][DAMAGE],
        times["diagnosed"][FAULT],
        times["bisected"][FAULT],
        times["diagnosed"][REPEAT],
    ]
    peaks = run(workload, False, profiled=(FAULT - 1, FAULT))[1]
    cells = [
        f"{1000 * step:,.1f} ms",
        *(f"{seconds / step - 1:.1f}" for seconds in extra),
        f"{peaks[FAULT] / peaks[FAULT - 1]:.2f}x",
    ]
    print(f"| {workload.title} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["resnet", "transformer", "mlp"], choices=WORKLOADS)
    parser.add_argument("--scale", type=int, default=1, help="times the usual batch size")
    args = parser.parse_args()
    print("| workload | step | skip | rollback | diagnosis | with bisection | repeat | peak memory |")
    print("|---" * 8 + "|", flush=True)
    for name in args.workloads:
        size, *rest = WORKLOADS[name].shape
        workload = replace(WORKLOADS[name], shape=(args.scale * size, *rest))
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(workload,))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
