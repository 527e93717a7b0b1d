"""One replay of a step, with at most one thing changed."""

from __future__ import annotations

import gc
import sys
from dataclasses import replace
from functools import partial

import torch

from lightning_nanguard.core.enums import Phase
from lightning_nanguard.core.state.iterators import DrawsExhausted
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.replay.mode import Abort, abort_after
from lightning_nanguard.diagnosis.replay.step import Finished, StepReplay
from lightning_nanguard.diagnosis.replay.terms import ReplayOverrides, ReplayResult
from lightning_nanguard.diagnosis.replay.update import UpdateReplay
from lightning_nanguard.diagnosis.tracing.sites import Sites
from lightning_nanguard.diagnosis.tracing.tracer import Tracer
from lightning_nanguard.utils.errors import brief

_NO_MEMORY = "there was not enough memory for a replay"


def replay(
    context: DiagnosisContext, record: StepRecord, overrides: ReplayOverrides | None = None, trace: bool = False
) -> ReplayResult:
    overrides = overrides or ReplayOverrides()
    if record.args is None and overrides.instead is None:
        return ReplayResult(obstacle=record.unreplayable or "the batch was not kept")
    if not context.can_replay:
        return ReplayResult(obstacle="this rank does not have the whole model")
    is_tight = context.shards is not None or context.loop.device.type != "cpu"
    if overrides.update and is_tight and context.fault.phase is Phase.OPTIMIZER and context.fault.names:
        # A whole update needs another copy of the optimizer's state. One bad parameter mostly shows as much.
        result = _within_memory(context, record, replace(overrides, updated=context.fault.names[:1]), trace)
        if result.failed_in:
            return result
        if context.shards and not result.obstacle:  # some optimizers raise unless every weight has a gradient
            overrides = replace(overrides, updated=context.fault.names)
    return _within_memory(context, record, overrides, trace)


def _within_memory(
    context: DiagnosisContext, record: StepRecord, overrides: ReplayOverrides, trace: bool
) -> ReplayResult:
    """If the device cannot hold the activations, as in float32 it may not, they wait on the host for backward."""
    result = _attempt(context, record, overrides, trace)
    if result.obstacle != _NO_MEMORY or context.loop.device.type == "cpu":
        return result
    gc.collect()
    return _attempt(context, record, replace(overrides, offloads=True), trace)


def _attempt(context: DiagnosisContext, record: StepRecord, overrides: ReplayOverrides, trace: bool) -> ReplayResult:
    if context.deadline.signals.urgent:
        return ReplayResult(obstacle="a signal has cut the diagnosis short")
    sites = Sites(context.model, outermost=sys._getframe())
    tracer = Tracer(sites, partial(abort_after, context.deadline), overrides.keep, overrides.editor) if trace else None
    run = (UpdateReplay if overrides.update else StepReplay)(context, record, overrides, tracer)
    try:
        run.start()
    except Finished as finished:
        return run.result(finished.failed_in, finished.provenance)
    except (Abort, DrawsExhausted) as abort:
        return ReplayResult(obstacle=str(abort))
    except (torch.OutOfMemoryError, MemoryError):
        return ReplayResult(obstacle=_NO_MEMORY)
    except Exception as error:
        return ReplayResult(obstacle=f"the replay raised {brief(error)}")
    return run.result(None, None)
