"""DDP runs in which ranks differ in what they hold, or in the collectives that they make."""

from functools import partial

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_nanguard import NaNGuard
from tests import kit
from tests.distributed import runs
from tests.distributed.runs import Net, Raising, against_plain, damage_one_rank
from tests.helpers.loggers import Recorded
from tests.kit import At


class SplitByParameter(torch.optim.Optimizer):
    """Each rank keeps the momentum of every other parameter, as distributed Muon does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    def step(self, closure):
        closure()
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            owner = index % dist.get_world_size()
            if owner == dist.get_rank():
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                parameter.data -= 0.05 * momentum.lerp_(parameter.grad, 0.1)
            dist.broadcast(parameter.data, owner)


class SplitByElement(SplitByParameter):
    """All ranks have the same names and shapes in their state, and other values."""

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            own = torch.arange(parameter.numel()).view_as(parameter) % dist.get_world_size() == dist.get_rank()
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            update = momentum.lerp_(parameter.grad * own, 0.1).clone()
            dist.all_reduce(update)
            parameter.data -= 0.05 * update


def state_split_by_hand(how):
    optimizer = {"parameter": SplitByParameter, "element": SplitByElement}[how]
    return against_plain(lambda **options: Net(optimizer=optimizer, **options), At([9], damage_one_rank))


class Compressed(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.drop = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 8))

    def on_train_start(self):
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        self.trainer.strategy.model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


def hook_with_state(action):
    if action == "skip":
        return against_plain(Compressed, faults={5: "input"})
    return against_plain(Compressed, At([9], damage_one_rank))


class Gathering(Net):
    """Makes the call of SyncBatchNorm, which itself refuses the CPU, and some others."""

    def forward(self, x):
        mean = x.mean(0)
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        gather(means := mean.new_empty(2 * len(mean)), mean, dist.group.WORLD, async_op=False)
        dist.all_gather(tensor_list=[torch.empty_like(mean) for _ in range(2)], tensor=mean)
        dist.all_reduce(ranks := torch.ones(()), async_op=True).wait()
        dist.all_to_all_single(torch.empty_like(mean), mean)
        return super().forward((x - means.view(2, -1).mean(0)) / (ranks - 1))


def collectives_in_a_replay():
    return against_plain(Gathering, faults={5: "loss"})


class SyncingNowAndThen(Raising):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if batch["id"][0] == 40:  # the bad batch is the first that does
            self.log("loss", loss, sync_dist=True, batch_size=8)
        return loss


def exception_on_a_step_with_a_collective():
    return against_plain(SyncingNowAndThen, faults={5: "input"})


def exception_before_a_collective_of_a_subgroup():
    group = dist.new_group(timeout=runs.TIMEOUT)

    class InSubgroup(Raising):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            dist.all_reduce(loss.detach().clone(), group=group)
            return loss

    return against_plain(InSubgroup, faults={5: "input"})


def exception_with_a_static_graph():
    class WithUnusedLayer(Raising):
        def __init__(self, **options):
            super().__init__(**options)
            self.unused = nn.Linear(2, 2)

    strategy = partial(DDPStrategy, timeout=runs.TIMEOUT, static_graph=True)
    return against_plain(WithUnusedLayer, faults={5: "input"}, strategy=strategy)


def broadcast_for_a_bad_input():
    """In model sizes."""
    sent, broadcast, model = [], dist.broadcast, Compressed(faults={5: "input"})
    dist.broadcast = lambda tensor, *args, **options: sent.append(tensor.nbytes) or broadcast(tensor, *args, **options)
    try:
        runs.fit(model, NaNGuard())
    finally:
        dist.broadcast = broadcast
    return sum(sent) / sum(weight.nbytes for weight in model.parameters())


class TensorParallel(Net):
    """Both ranks get the same batches."""

    def __init__(self, **options):
        super().__init__(norm=False, **options)
        self.drop = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))

    def train_dataloader(self):
        count, faults, drop, _ = self.plan
        return kit.loader(kit.without(kit.data(count, faults), *drop))

    def configure_model(self):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(self.drop, self.device_mesh["tensor_parallel"], plan)


def tensor_parallel():
    strategy = partial(ModelParallelStrategy, data_parallel_size=1, tensor_parallel_size=2, timeout=runs.TIMEOUT)
    result = against_plain(TensorParallel, At([9], damage_one_rank), faults={2: "gradient"}, strategy=strategy)
    runs.fit(TensorParallel(count=1), NaNGuard(), strategy=strategy, logger=(logger := Recorded()), log_every_n_steps=1)
    whole = TensorParallel()
    whole.loss(kit.data(1)[0]).backward()
    true_norm = torch.cat([weight.grad.flatten() for weight in whole.parameters()]).norm().item()
    return result | {"logged_norms": logger.values.get("grad_norm"), "true_norm": true_norm}
