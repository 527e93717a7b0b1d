"""Scenarios for test_saving.py."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.connectors import signal_connector

from lightning_nanguard import NaNGuard, NaNGuardError
from lightning_nanguard.detection.checkpoints import scan
from tests import kit
from tests.distributed import runs
from tests.distributed.runs import Manual, Net
from tests.helpers import stores  # noqa: F401 (registers the protocol)


def stopped_twice(where):
    """The second stop replaces the checkpoint of the first."""
    folder = f"bucket://{where}/betas=[0.9,0.99]" if where.startswith("remote") else runs.FOLDER
    for step in (2, 5):
        options = {"plugins": [AsyncCheckpointIO()]} if where == "async" else {}
        if where in ("async", "remote-file"):
            options["strategy"] = ModelParallelStrategy(runs.RANKS, 1, save_distributed_checkpoint=False)
        with suppress(NaNGuardError):
            _fit(Net(faults={step: "input"}), NaNGuard(on_nan="stop", dirpath=folder), **options)
    return scan(f"{folder}/last-good.ckpt").verdict if dist.get_rank() == 0 else None


def damaged_shard():
    fitted = runs.fit(Net(count=3), kit.At([2], runs.damage_one_rank))
    fitted.save_checkpoint(f"{runs.FOLDER}/damaged.ckpt")
    return scan(f"{runs.FOLDER}/damaged.ckpt").verdict


def saved_by_hand():
    """After every batch, also right after the damage. Then the run resumes from one."""

    def save(trainer, module, name=None):
        trainer.save_checkpoint(f"{runs.FOLDER}/{name or trainer.global_step}.ckpt")

    callbacks = kit.At([9], runs.damage_one_rank), kit.At(range(12), save)
    result = runs.against_plain(Net, *callbacks, faults={5: "gradient"}, limit_val_batches=1, val_check_interval=4)
    verdicts = {scan(str(path)).verdict.partition(" (")[0] for path in Path(runs.FOLDER).glob("*.ckpt")}
    resumed = runs.fit(Net(), guard := NaNGuard(), ckpt_path=f"{runs.FOLDER}/10.ckpt")
    save(resumed, None, "after-the-fit")
    return result | {"verdicts": sorted(verdicts), "resumed": [runs.digest(resumed) != "bad", len(guard.incidents)]}


def stopped_under_manual_optimization():
    """Whether the run that resumes from `last-good.ckpt` has the shards and the moments of three good steps."""

    def shards(fitted):
        (optimizer,) = fitted.optimizers
        held = [weight for weight in optimizer.param_groups[0]["params"] if weight.numel()]
        return [[weight.tolist(), optimizer.state[weight]["exp_avg_sq"].tolist()] for weight in held]

    with suppress(NaNGuardError):
        runs.fit(Manual(faults={3: "input"}), NaNGuard(on_nan="stop", dirpath=runs.FOLDER))
    resumed = runs.fit(Manual(), ckpt_path=f"{runs.FOLDER}/last-good.ckpt", max_steps=1)
    return shards(resumed) == shards(runs.fit(Manual(count=3)))


def requeue(late):
    """Rank 1 gets the signal in the forward pass of its bad batch, and rank 0 `late` steps after that."""
    rank, signalled, requeues = os.environ["LOCAL_RANK"], [], []

    class Interrupted(Net):
        def loss(self, batch):
            loss = super().loss(batch)
            if self.global_step == 5 + (0 if self.global_rank else int(late)) and not signalled:
                signalled.append(signal.raise_signal(signal.SIGUSR1))
            return loss

    def scontrol(command):
        (path,) = Path(runs.FOLDER).glob("hpc_ckpt_*")
        checkpoint = torch.load(path, weights_only=True)
        incidents = checkpoint["callbacks"]["NaNGuard"]["incidents"]
        requeues.append([checkpoint["global_step"], kit.all_finite(checkpoint["state_dict"]), len(incidents)])
        return 0

    slurm = {"NTASKS": "2", "NTASKS_PER_NODE": "2", "PROCID": rank, "LOCALID": rank, "NODEID": "0", "JOB_ID": "7"}
    environment = mock.patch.dict(os.environ, {f"SLURM_{name}": value for name, value in slurm.items()})
    with environment, mock.patch.object(signal_connector, "call", scontrol):
        runs.fit(Interrupted(faults={5: "input"}), NaNGuard(), plugins=[SLURMEnvironment()])
    return requeues


def _fit(model, guard, strategy=None, **options):
    if strategy is None:
        return runs.fit(model, guard, **options)
    options |= {"devices": runs.RANKS, "use_distributed_sampler": False, "limit_val_batches": 0}
    return kit.trainer(guard, strategy=strategy, **options).fit(model)
