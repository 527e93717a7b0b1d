"""The end of a fit whose device refuses all work, as after a device-side assert."""

from __future__ import annotations

from dataclasses import replace

from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Action, Phase, StopReason, Symptom
from lightning_nanguard.core.fault import Fault, History
from lightning_nanguard.core.outcome import Outcome
from lightning_nanguard.core.steps import Raised
from lightning_nanguard.engine.fault_handler import FaultHandler
from lightning_nanguard.engine.fit import Fit
from lightning_nanguard.engine.guard_parts import GuardParts
from lightning_nanguard.recovery.evacuation import Evacuation
from lightning_nanguard.recovery.snapshots import Snapshot

_EXPLANATION = (
    "A kernel has failed, and this process can no longer use the device, so nothing could be replayed. Kernels assert "
    "on an index that is out of range (indexing, embedding, gather, scatter, the targets of a loss), such as one that "
    "was computed from a NaN."
)
_ADVICE = "run again with CUDA_LAUNCH_BLOCKING=1, so that the traceback names the line"


def report_lost_device(fit: Fit, guard: GuardParts, handler: FaultHandler, error: Exception) -> None:
    """Journal it and, on a rank that is alone, write `last-good.ckpt` from the host's snapshot."""
    world = fit.world
    position = guard.steps.current.position if guard.steps.records else fit.loop.position()
    fault = Fault.at(position, Symptom.EXCEPTION, Phase.FORWARD, raised=Raised.of(error))
    fault = fault.seen_here(world)
    diagnosis = replace(Diagnosis.without_replay(fault, History()), explanation=_EXPLANATION, advice=_ADVICE)

    outcome = Outcome(Action.STOP, StopReason.DEVICE_LOST, is_intact=False)
    checkpoint = None
    if world.size == 1:
        with fit.reporter.writing():
            if saved := _save_from_snapshot(fit, guard):
                snapshot, checkpoint = saved
                undone = guard.policy.progress - snapshot.progress
                outcome = replace(outcome, skipped=guard.steps.length, undone=undone, restored_step=snapshot.step)
    handler.report(diagnosis, outcome)
    fit.reporter.incident_of_this_rank(guard.records.incidents[-1])
    fit.reporter.say(str(guard.ledger.stop_error(fault, outcome, position.step + 1, checkpoint)))


def _save_from_snapshot(fit: Fit, guard: GuardParts) -> tuple[Snapshot, str] | None:
    for snapshot, values in guard.snapshots.readable_without_device():
        assert snapshot.contents is not None
        if snapshot.contents.model_index.shapes == fit.model.shapes:
            evacuation = Evacuation(fit.tracker, snapshot.contents, values)
            return snapshot, fit.loop.save_edited(fit.reporter.folder, evacuation.on_host)
    return None
