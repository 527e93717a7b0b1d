"""Weights, buffers and averages that were bad before a step began.

A hook may send mail or write files, so one runs again only if the weights were seen to be good before it and bad after.
"""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from lightning_nanguard.core.diagnosis import Diagnosis, Origin
from lightning_nanguard.core.enums import Cause, Phase
from lightning_nanguard.core.steps import HookCall, StepRecord
from lightning_nanguard.diagnosis import advice, sentences
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.evidence import Evidence, Explanation
from lightning_nanguard.diagnosis.replay.terms import ReplayOverrides
from lightning_nanguard.diagnosis.tracing import offence as offences
from lightning_nanguard.diagnosis.tracing.definitions import writers_of
from lightning_nanguard.diagnosis.tracing.provenance import describe, source_line
from lightning_nanguard.diagnosis.trials import Trials
from lightning_nanguard.diagnosis.triggers import position_of
from lightning_nanguard.diagnosis.update_state import mended
from lightning_nanguard.records import Experiment
from lightning_nanguard.utils import tensors

_VALIDATION_CODE = (
    "on_validation_start",
    "on_validation_epoch_start",
    "validation_step",
    "on_validation_epoch_end",
    "on_validation_end",
)
_CODE_BETWEEN_STEPS = (
    "on_train_batch_end",
    "on_train_batch_start",
    "on_train_epoch_end",
    "on_train_epoch_start",
    "optimizer_step",
)
_GARBAGE = 1e15  # no initialisation gives so large a value
_NAMED = 4  # suspects


def explain(context: DiagnosisContext, diagnosis: Diagnosis) -> Diagnosis:
    fault = context.fault
    diagnosis = replace(diagnosis, cause=Cause.CORRUPT_STATE)
    if fault.before_training:
        return _from_the_start(context, diagnosis)
    hook = context.guilty_hook
    writer = "Validation" if fault.phase is Phase.VALIDATION else "Code that ran between two steps"
    text = f"{hook.name if hook else writer} damaged {fault.description}."
    if hook and (replayed := _replayed(context, replace(diagnosis, explanation=text), hook)):
        return replayed
    return replace(diagnosis, explanation=text + _float16_hint(context), advice=_where_to_look(context))


def _from_the_start(context: DiagnosisContext, diagnosis: Diagnosis) -> Diagnosis:
    fault = context.fault
    name = fault.names[0]
    text = f"Non-finite before training began: {fault.description}."
    tensor = context.model.weights_and_buffers().get(name)
    if tensor is not None and tensors.is_dense(tensor) and (position := position_of(~tensor.isfinite().cpu())):
        text += f" The values of {name} lie {'' if position.startswith('at') else 'in '}{position}."
    if fault.step:
        fix = "resume from an earlier checkpoint; `nanguard check FOLDER` names the newest good one"
        return replace(diagnosis, explanation=text, advice=fix)
    line = writers_of(context.model, name).at_start
    fix = "check the checkpoint, pretrained file or initialisation that it came from"
    if line:
        text += " The line shown is the last that sets it while the model is built."
        fix = "check the values that this line gives it, and any checkpoint or file that is loaded into it"
    if _largest(tensor) > _GARBAGE:
        fix += "; its finite values are wild too, as in memory from torch.empty that was never initialised"
    return replace(diagnosis, origin=Origin(source=line and source_line(line)), explanation=text, advice=fix)


def _replayed(context: DiagnosisContext, diagnosis: Diagnosis, hook: HookCall) -> Diagnosis | None:
    """Run the hook on the present state, with the damaged elements taken from the last good one."""
    if hook.run is None or context.last_good is None:
        return None
    named = context.model.weights_and_buffers()
    good = context.last_good.weights
    weights = {name: mended(named[name], good.get(name)) for name in context.fault.names if name in named}
    trials = Trials(context, StepRecord(hook.position), ReplayOverrides(weights=weights, instead=hook.run))
    traced = trials.run(trace=True).provenance
    if traced is None:
        return None
    found, offence = offences.followed_back(traced)  # and no experiments, since each would run the hook again
    origin = found.origin(context.model)
    path = tuple(replace(hop, phase=context.fault.phase.value) for hop in origin.path)
    diagnosis = replace(
        diagnosis,
        origin=replace(origin, path=path, module_class=None),
        experiments=(Experiment(f"{hook.name} again", "does the same damage", False),),
    )
    cause = f"It passes on {describe(found.culprit)}." if found.culprit.source else sentences.birth(found)
    fix = advice.for_op(Evidence(context.fault, context.history, found, offence=offence))
    if found.culprit.op == "cast":
        fix = "cast a copy, and leave the model itself in its own dtype"
    text = f"{diagnosis.explanation} {cause}"
    return Explanation(Cause.CORRUPT_STATE, text, fix, source=sentences.source(offence)).applied_to(diagnosis)


def _float16_hint(context: DiagnosisContext) -> str:
    largest = _largest(context.good_weights.get(context.fault.names[0]))
    if largest <= 3e4:
        return ""
    return f" It had reached {largest:.5g}, and a cast to float16 makes inf of anything past 65504."


def _largest(tensor: Tensor | None) -> float:
    """The size of its largest finite element."""
    span = None if tensor is None else tensors.finite_range(tensor)
    return max(map(abs, span)) if span else 0.0


def _where_to_look(context: DiagnosisContext) -> str:
    fix = "look at the code that writes or casts this tensor"
    if context.guilty_hook:
        return f"{fix} in {context.guilty_hook.name}"
    in_validation = context.fault.phase is Phase.VALIDATION
    suspects = context.loop.user_hooks(_VALIDATION_CODE if in_validation else _CODE_BETWEEN_STEPS)
    return f"{fix}; it may be in {', '.join(suspects[:_NAMED])}" if suspects else fix
