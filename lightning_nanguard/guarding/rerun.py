"""Training once more on the batches of a failed update, as the fit loop would."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

from lightning_nanguard import batches
from lightning_nanguard.compat import lightning as compat
from lightning_nanguard.guarding.window import Window
from lightning_nanguard.patches import override
from lightning_nanguard.steps import Fault, RandomState, Step

if TYPE_CHECKING:
    from lightning_nanguard.watching.watch import Watch


def is_possible(watch: Watch, window: Window, fault: Fault) -> bool:
    """Under manual optimization, the step may have updated an optimizer or a scheduler before it failed."""
    whole = 0 < window.length == len(window.steps) and all(step.args for step in window.steps)
    at_an_update = fault.optimizer is not None and watch.layout.module.automatic_optimization
    return whole and at_an_update and not fault.broken and compat.batch_runner(watch.trainer) is not None


def rerun(watch: Watch, steps: list[Step], rates: list[float]) -> None:
    """The counters, the rates and the random numbers are for a moment as they were then."""
    run, device = compat.batch_runner(watch.trainer), watch.ranks.device
    assert run is not None
    with ExitStack() as undo:
        undo.callback(RandomState.take(device).put, device)
        undo.callback(compat.set_counters(watch.trainer, steps[0].global_step, steps[0].epoch))
        for group, rate in zip(watch.layout.optimizers[0].param_groups, rates):
            override(group, "lr", rate, undo)
        for step in steps:
            assert step.random is not None
            step.random.put(device)
            watch.begin(Step(step.index, step.epoch, step.batch_idx, step.global_step))
            run(batches.clone(step.args), step.batch_idx, step is steps[-1])
            watch.end()
