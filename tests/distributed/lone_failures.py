"""Scenarios in which something fails on rank 1 alone, while rank 0 goes on to a collective."""

import warnings
from unittest import mock

import pytest
import torch.distributed as dist

from lightning_nanguard import NaNGuard
from lightning_nanguard.core.world import RankFailed, World
from lightning_nanguard.recovery.remedies.gradients import NeutraliseGradient
from tests import kit
from tests.data.test_update_exceptions import Whitening, normalised
from tests.distributed import runs


def fail_on_rank_1():
    if dist.get_rank() == 1:
        raise MemoryError("only rank 1 fails")


class Recurring(runs.Net):
    """Its fault recurs, and `NeutraliseGradient` cures it."""

    def train_dataloader(self):
        return kit.loader(kit.data(8, {3: "gradient", 4: "gradient"}, samples=slice(4)))


def in_a_remedy(method):
    """`attach` must get through the trial, which rank 0 runs."""
    guard = NaNGuard(heal="all", max_lost_share=0.4)
    original = getattr(NeutraliseGradient, method)

    def failing(*args):
        fail_on_rank_1()
        return original(*args)

    with mock.patch.object(NeutraliseGradient, method, failing), warnings.catch_warnings(record=True) as said:
        state = runs.digest(runs.fit(Recurring(), guard))
    warned = [str(each.message).split(" failed")[0] for each in said if "only rank 1" in str(each.message)]
    return {"remedies": [each.remedy for each in guard.incidents if each.remedy], "state": state, "warned": warned}


def in_nested_work():
    """Gives what each rank has reached."""
    world = World("cpu", dist.get_rank(), dist.get_world_size())
    reached = []

    def work():
        with pytest.raises(MemoryError if world.rank else RankFailed, match="only rank 1"):
            world.together(lambda: (fail_on_rank_1(), world.on_any_rank(True)))
        reached.append(world.all_gather_object(world.rank))
        fail_on_rank_1()
        try:
            world.together(lambda: world.on_any_rank(True))
        except Exception:
            reached.append("an inner handler")
        reached.append("the end")

    with pytest.raises(MemoryError if world.rank else RankFailed, match="only rank 1"):
        world.together(work)
    return [*reached, world.together(lambda: world.all_gather_object(world.rank))]


def in_the_optimizer():
    """Only rank 1's optimizer meets a NaN, as one may that keeps a state of its own on each rank."""

    def decompose(state, gradient):
        is_bad = dist.get_rank() == 1 and model.trainer.fit_loop.total_batch_idx == 6
        normalised(state, gradient * (not is_bad))

    model = runs.Net(optimizer=lambda parameters: Whitening(parameters, decompose))
    state = runs.digest(runs.fit(model, guard := NaNGuard()))
    return {"incidents": kit.brief(guard), "state": state}
