"""One way to fit and to measure, on the simulated device and on a GPU."""

import gc
import warnings
from contextlib import contextmanager

import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils._pytree import tree_map_only

from tests import kit


def on_host(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu().clone(), value)


def told(guard):
    return [(incident.cause, incident.op, incident.action) for incident in guard.incidents]


class Device:
    """`type` is torch's name for it. A subclass also has `rng_state()`, `counting_syncs()` and `peak_bytes(run)`."""

    type: str

    def fit(self, model, batches, *callbacks, precision="32-true", **options):
        """As `kit.fit`. `batches` may be a data loader."""
        if precision == "16-mixed":
            options["plugins"] = [MixedPrecision(precision, self.type, self.scaler())]
        elif precision == "bf16-mixed":
            options["plugins"] = [MixedPrecision(precision, self.type)]
        else:
            options["precision"] = precision
        fitting = kit.trainer(*callbacks, **self.trainer_options() | options)
        fitting.fit(model, kit.loader(batches) if isinstance(batches, list) else batches)
        return fitting

    def scaler(self):
        return torch.amp.GradScaler(self.type, init_scale=256.0)

    def switch_on_asserts(self):
        """A real device always has them."""


class Simulated(Device):
    """Making one registers the device with torch for good."""

    type = "sim"

    def __init__(self):
        from tests.helpers import simulated_device

        simulated_device.reset()
        self.state = simulated_device.state
        self.trainer_options = simulated_device.trainer_options
        self.first_of_two_ranks = simulated_device.first_of_two_ranks

    def rng_state(self):
        return torch.sim.get_rng_state()

    def switch_on_asserts(self):
        self.state.asserts = True

    @contextmanager
    def counting_syncs(self):
        """Yields a list that afterwards has a description of each sync."""
        syncs, before = [], self.state.syncs.copy()
        yield syncs
        syncs += (self.state.syncs - before).elements()

    def peak_bytes(self, run):
        gc.collect()
        before = self.state.peak_bytes = self.state.bytes_held
        run()
        return self.state.peak_bytes - before


class Cuda(Device):
    type = "cuda"

    def trainer_options(self):
        return {"accelerator": "cuda", "devices": 1}

    def rng_state(self):
        return torch.cuda.get_rng_state()

    @contextmanager
    def counting_syncs(self):
        syncs = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".*synchronizing CUDA operation")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield syncs
            finally:
                torch.cuda.set_sync_debug_mode("default")
        syncs += [f"{w.filename}:{w.lineno}" for w in caught if "synchronizing CUDA operation" in str(w.message)]

    def peak_bytes(self, run):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
