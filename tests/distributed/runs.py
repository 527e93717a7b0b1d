"""Scenarios for test_distributed.py. Each runs on every rank of a real process group, and returns plain values."""

import contextlib
import datetime
import hashlib
import itertools
import json
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_nanguard import NaNGuard, NaNGuardError, start_stage
from lightning_nanguard.integration.hooks import HookRelay
from tests import kit
from tests.helpers.loggers import Recorded
from tests.kit import NAN, At, data

TIMEOUT = datetime.timedelta(seconds=60)
STRATEGY, RANKS, FOLDER = "ddp", 2, "."  # `__main__` sets these


class CpuFSDP(FSDPStrategy):
    """The real one refuses the CPU. There, a full state dict crashes torch, so checkpoints are sharded."""

    def _setup_model(self, model):
        options = {"mixed_precision": self.mixed_precision_config, **self.kwargs}
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def fsdp(**options):
    def is_unit(module, recurse, **_):
        return recurse or type(module) is nn.Linear

    return CpuFSDP(timeout=TIMEOUT, state_dict_type="sharded", auto_wrap_policy=is_unit, **options)


class Net(kit.Validated):
    """Each rank has its own batches. `faults` are the last rank's, unless `rank` says otherwise."""

    def __init__(self, count=12, faults=None, drop=(), rank=-1, **options):
        super().__init__(**options)
        self.plan = count, faults, drop, rank

    def train_dataloader(self):
        count, faults, drop, rank = self.plan
        mine = self.global_rank == rank % self.trainer.world_size
        return kit.loader(kit.without(data(count, faults if mine else None, seed=self.global_rank), *drop))

    def val_dataloader(self):
        return kit.loader(data(1))

    def configure_model(self):
        if STRATEGY == "fsdp2":
            fully_shard(self.body, mesh=self.device_mesh["data_parallel"])
            fully_shard(self, mesh=self.device_mesh["data_parallel"])


def fit(model, *callbacks, ckpt_path=None, strategy=None, **options):
    strategies = {
        "ddp": lambda: DDPStrategy(timeout=TIMEOUT),
        "fsdp1": fsdp,
        "fsdp1-flat": lambda: fsdp(use_orig_params=False),
        "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=RANKS, tensor_parallel_size=1, timeout=TIMEOUT),
    }
    strategy = (strategy or strategies[STRATEGY])()
    defaults = {"devices": RANKS, "use_distributed_sampler": False, "limit_val_batches": 0, "default_root_dir": FOLDER}
    fitted = kit.trainer(*callbacks, strategy=strategy, **defaults | options)
    fitted.fit(model, ckpt_path=ckpt_path)
    return fitted


def digest(fitted):
    """Of this rank's weights and optimizer state. "bad" if any is not finite."""
    optimizers = fitted.optimizers
    values = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
    values += [value for optimizer in optimizers for state in optimizer.state.values() for value in state.values()]
    values = [getattr(value, "_local_tensor", value).detach().double() for value in values]
    if not kit.all_finite([values, list(fitted.lightning_module.buffers())]):
        return "bad"
    return hashlib.sha1(b"".join(value.numpy().tobytes() for value in values)).hexdigest()


def described(guard):
    fields = ("step", "phase", "cause", "action", "rank", "place", "line", "samples", "host")
    return [{name: getattr(incident, name) for name in fields} for incident in guard.incidents]


def against_plain(make, *extra, faults=None, rank=-1, guard=None, **options):
    """A guarded run, and an unguarded one without the batches that it lost."""
    guard = guard or NaNGuard()
    guarded = digest(fit(make(faults=faults, rank=rank), guard, *extra, **options))
    lost, window = set(), options.get("accumulate_grad_batches", 1)
    for incident in guard.incidents:
        start = incident.step // window * window if incident.restored_step is None else incident.restored_step
        lost |= set(range(start, start + incident.lost_steps))
    plain = digest(fit(make(drop=lost), **options))
    return {
        "incidents": described(guard),
        "state": guarded,
        "equals_plain": guarded == plain,
        "warnings": kit.codes(guard, "warning"),
    }


def healthy():
    return against_plain(Net)


def bad_input():
    return against_plain(Net, faults={5: "input"})


def bad_input_on_rank_0():
    return against_plain(Net, faults={5: "input"}, rank=0)


def bad_gradient():
    return against_plain(Net, faults={5: "gradient"})


def bad_first_batch():
    return against_plain(Net, faults={0: "input"})


def bad_loss_with_scaler():
    return against_plain(Net, faults={5: "loss"}, precision="16-mixed")


def mid_accumulation():
    return against_plain(Net, faults={4: "gradient"}, accumulate_grad_batches=3)


def damage_one_rank(trainer, module):
    if trainer.global_rank == trainer.world_size - 1:
        weights = [getattr(p, "_local_tensor", p.data) for p in trainer.optimizers[0].param_groups[0]["params"]]
        max(weights, key=torch.numel).view(-1)[0] = NAN


def damaged_weight():
    return against_plain(Net, At([9], damage_one_rank))


def damaged_before_validation():
    return against_plain(Net, At([7], damage_one_rank), limit_val_batches=1, val_check_interval=4)


def damaged_after_validation():
    return against_plain(Net, At([8], damage_one_rank), limit_val_batches=1, val_check_interval=4)


class Raising(Net):
    def loss(self, batch):
        return -torch.distributions.Normal(self(batch["x"]), 1.0).log_prob(batch["y"]).mean()


class RaisingBeforeSync(Raising):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), sync_dist=True, batch_size=8)
        return loss


class Manual(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class RaisingManual(Manual, Raising):
    pass


class RaisingBetweenCollectives(Raising):
    def training_step(self, batch, batch_idx):
        self.all_gather(batch["y"])
        loss = self.loss(batch)
        self.all_gather(loss)
        return loss


def exception():
    return against_plain(Raising, faults={4: "input"}, accumulate_grad_batches=3)


def exception_on_the_first_step():
    return against_plain(Raising, faults={0: "input"})


def exception_before_a_collective():
    return against_plain(RaisingBeforeSync, faults={5: "input"})


def exception_in_manual_optimization():
    return against_plain(RaisingManual, faults={5: "input"})


def exception_between_collectives():
    fit(RaisingBetweenCollectives(faults={5: "input"}), NaNGuard())


def gathering_loss():
    class Gathering(Net):
        def loss(self, batch):
            return super().loss(batch) + self.all_gather(self(batch["x"]), sync_grads=True).square().mean()

    return against_plain(Gathering, faults={5: "input"})


class Experts(Net):
    """Each rank has a head of its own, which DDP ignores."""

    _ddp_params_and_buffers_to_ignore = ("head.weight", "head.bias")


def weights_of_one_rank():
    return against_plain(Experts, At([9], damage_one_rank))


def overflow_on_one_rank():
    class Overflowing(Experts):
        def on_after_backward(self):
            if self.global_rank == 1 and self.global_step == 5:
                self.head.bias.grad.fill_(kit.INF)

    return against_plain(Overflowing, precision="16-mixed")


def flaky_device():
    calls = itertools.count()

    class Flaky(Net):
        def loss(self, batch):
            glitch = self.global_rank == 1 and next(calls) in (3, 13, 23)
            return super().loss(batch) * (NAN if glitch else 1.0)

    guard = NaNGuard()
    state = digest(fit(Flaky(count=24), guard))
    findings = [(finding.code, finding.place) for finding in guard.findings if finding.severity == "warning"]
    return {
        "incidents": described(guard),
        "state": state,
        "equals_plain": state == digest(fit(Net(count=24))),
        "warnings": findings,
    }


def remedy():
    class Widespread(Net):
        """Too many samples of a batch fail for dropping them to do."""

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"gate": batch["gate"] * batch["gate"].roll(1) * batch["gate"].roll(2)}

    guard = NaNGuard(heal="all")
    state = digest(fit(Widespread(faults=dict.fromkeys(range(4, 12), "gradient")), guard))
    return {"incidents": described(guard), "state": state}


def stop_and_resume():
    try:
        fit(Net(count=30, faults=dict.fromkeys(range(4, 30), "input")), NaNGuard(heal="none"))
    except NaNGuardError as error:
        stopped = error.incident.step
    resumed = fit(Net(count=30), NaNGuard(save_every_n_minutes=1e-3), ckpt_path=f"{FOLDER}/nanguard/last-good.ckpt")
    return {"stopped": stopped, "steps": resumed.global_step, "finite": digest(resumed) != "bad"}


def checkpoints():
    saver = ModelCheckpoint(f"{FOLDER}/saved", every_n_train_steps=1, save_top_k=-1)
    fit(Net(), NaNGuard(save_every_n_minutes=1e-9), At([6], damage_one_rank), saver)
    files = [*Path(FOLDER).rglob("*.ckpt")]
    return {
        "files": len(files),
        "finite": all(kit.all_finite(torch.load(f, weights_only=True)["state_dict"]) for f in files),
    }


def stages():
    def grow(trainer, module):
        torch.manual_seed(trainer.global_rank)
        module.drop = nn.Linear(8, 8)
        with torch.enable_grad():
            start_stage(trainer, freeze=["body.0"])

    guard = NaNGuard()
    state = digest(fit(Net(), guard, At([3], grow), At([8], damage_one_rank)))
    careless, model = NaNGuard(), Net()
    model.body.requires_grad_(False)
    fit(model, careless, At([3], lambda _, module: module.body.requires_grad_(True)))
    return {
        "state": state,
        "incidents": described(guard),
        "warnings": [kit.codes(g, "warning") for g in (guard, careless)],
    }


def finding_on_one_rank():
    class Loud(Net):
        def forward(self, x):
            return super().forward(x * (20000 if self.global_rank else 1))

    fit(Loud(norm=False), guard := NaNGuard(), precision="16-mixed")
    return {"warnings": kit.codes(guard, "warning")}


def failing_logger_on_rank_1():
    class Failing(Recorded):
        def log_metrics(self, metrics, step=None):
            if dist.get_rank() == 1 and any(tag.startswith("nanguard/") for tag in metrics):
                raise OSError("only rank 1 fails")

    fit(Net(count=4), NaNGuard(), logger=Failing(), log_every_n_steps=1)


def cost():
    counts, held = Counter(), []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            counts[op.namespace] += 1
            return op(*args, **(kwargs or {}))

    def run(*callbacks):
        counts.clear()
        with contextlib.ExitStack() as stack:
            window = [At([3], lambda *_: stack.enter_context(Counting())), At([43], lambda *_: stack.close())]
            fit(Net(count=48), *callbacks, *window, accumulate_grad_batches=2)
        return counts["c10d"]

    def measure(trainer, module):
        snapshot = HookRelay.of(trainer).session.engine.protection.parts.snapshots.kept[-1]
        held.append(snapshot.stores[0].bytes_held / (3 * 4 * sum(p.numel() for p in module.parameters())))

    wide = Net()
    wide.drop = nn.Sequential(*[nn.Linear(8, 8) for _ in range(40)])
    fit(wide, NaNGuard(), At([11], measure))
    extra = run(NaNGuard(snapshot_every_n_steps=4)) - run()
    return {"extra_collectives": extra, "updates": 20, "snapshots": 10, "share_held": held[0]}


def spawn():
    guard = NaNGuard()
    model = kit.Net()
    kit.fit(model, data(12, {5: "input"}), guard, strategy="ddp_spawn", devices=2, use_distributed_sampler=False)
    print(json.dumps({"incidents": described(guard), "finite": kit.all_finite(model.state_dict())}))
