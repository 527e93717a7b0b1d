"""Two fits that take turns batch by batch, each in its own process on the same core, so that both meet the same noise.

Their CPU times are compared; on a GPU, their wall times, with a sync at the end of each turn.
"""

import gc
import logging
import multiprocessing
import os
import socket
import statistics
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue

import torch
from scipy import stats

# glibc gives freed memory back to the system, by rules that depend on what a process has allocated before. The page
# faults that follow move one process against its twin by up to 5%.
_KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
_PATIENCE = 900  # seconds


@dataclass
class Seat:
    """One process of a pair. Fits whose steps do not match cannot take turns: they run at once, and `meet`."""

    core: int | None
    rank: int
    port: int
    device: str
    meet: object
    my_turn: object
    their_turn: object


class Turns:
    """Hands the core to the other fit between batches, and notes the seconds of each."""

    def __init__(self, seat):
        self.seconds = []
        self._seat = seat
        self._clock = time.process_time if seat.device == "cpu" else time.perf_counter
        self._start = None

    def begin(self):
        if len(self.seconds) == 1:
            gc.collect()  # or one of the two pays, at a random step, for what the imports have left
        self._seat.my_turn.acquire()
        self._start = self._clock()

    def end(self):
        if self._seat.device == "cuda":
            torch.cuda.synchronize()
        self.seconds.append(self._clock() - self._start)
        self._seat.their_turn.release()


class TurnLoader:
    """A data loader whose every batch is one turn."""

    def __init__(self, batches, steps, turns):
        self._batches = batches
        self._steps = steps
        self._turns = turns

    def __len__(self):
        return self._steps + 1  # the last one is only fetched, which ends the turn before it

    def __iter__(self):
        for step in range(self._steps):
            self._turns.begin()
            yield self._batches[step % len(self._batches)]
            self._turns.end()


def _sit_down(fit, seat, results):
    if seat.core is not None:
        os.sched_setaffinity(0, {seat.core})
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results.put(fit(seat))


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_pair(fits, cores, device):
    context = multiprocessing.get_context("forkserver")
    sides = [(fit, _free_port(), context.Queue()) for fit in fits]
    processes = []
    for rank, core in enumerate(cores):
        turns = context.Semaphore(1), context.Semaphore(0)
        barrier = context.Barrier(2)
        for (fit, port, results), order in zip(sides, (turns, turns[::-1])):
            seat = Seat(core, rank, port, device, barrier.wait, *order)
            processes.append((context.Process(target=_sit_down, args=(fit, seat, results), daemon=True), seat))
            processes[-1][0].start()
    answers = [[results.get(timeout=_PATIENCE) for _ in cores] for _, _, results in sides]
    for process, _ in processes:
        process.join()
    return answers


def run_pairs(pairs, device="cpu", ranks=1):
    """Each pair is two functions of a `Seat`. Gives what they return, by pair, side and rank."""
    os.environ.update(_KEEP_FREED_MEMORY)
    multiprocessing.set_forkserver_preload(["lightning", "torch._dynamo", "torch.utils.tensorboard"])
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [None]
    at_once = max(1, len(cores) // ranks) if device == "cpu" else 1
    free = SimpleQueue()
    for group in range(at_once):
        free.put([cores[(group * ranks + rank) % len(cores)] for rank in range(ranks)])

    def run(fits):
        taken = free.get()
        try:
            return _run_pair(fits, taken, device)
        finally:
            free.put(taken)

    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(run, pairs))


def with_interval(ratios):
    """The mean, and the margin of its 95% interval."""
    mean = statistics.mean(ratios)
    digits = 3 if mean < 1.5 else 2
    if len(ratios) < 2:
        return f"{mean:.{digits}f}x"
    margin = stats.t.ppf(0.975, len(ratios) - 1) * stats.sem(ratios)
    return f"{mean:.{digits}f}x ± {margin:.{digits}f}"
