"""What to do about a failing op. It follows from the op's operand, from where that came, and from what was tried."""

from __future__ import annotations

from lightning_nanguard.core.enums import MechanismKind, Trait, TriggerKind
from lightning_nanguard.diagnosis import sentences
from lightning_nanguard.diagnosis.evidence import Evidence
from lightning_nanguard.diagnosis.tracing.lineage import Change
from lightning_nanguard.diagnosis.tracing.mechanisms import BAD_MATRIX, BadOperand
from lightning_nanguard.diagnosis.tracing.offence import Offence
from lightning_nanguard.diagnosis.tracing.provenance import short
from lightning_nanguard.diagnosis.tracing.sites import is_installed
from lightning_nanguard.diagnosis.triggers import Suspect

_NEAR = 1e-3  # a value this near an op's domain is there by rounding, and no sign of a fault before the op


def for_op(evidence: Evidence) -> str:
    """A value on the edge of an op's domain is for the op to handle. One far outside it is wrong where it is made."""
    offence = evidence.offence
    suspect = evidence.suspect
    is_accident = suspect is not None and suspect.trait is not None and not suspect.is_common
    at_source = [for_trigger(evidence), None if is_accident else _for_lineage(evidence)]
    if suspect is not None and suspect.trait is None:  # a swap says less than the value's own way does
        at_source.reverse()
    last = [for_samples(evidence), _in_float64(evidence)]
    if _is_in_library(evidence):
        return _for_library(evidence, at_source)
    is_wrong = is_accident and suspect is not None and suspect.trait in (Trait.HUGE, Trait.NEGATIVE)
    if is_wrong and _saturates(evidence):
        at_source.append(_for_lineage(evidence))
    if is_wrong or (offence and _is_far(offence.operand) and any(at_source)):
        return joined([*at_source, *last]) + _caveat(evidence)
    if evidence.provenance.mechanism is BAD_MATRIX and evidence.in_float64 is False:
        return joined(["build the matrix so that it is valid by construction, as L @ L.T is", _at_op(evidence), *last])
    tried = evidence.tried
    if _saturates(evidence) or (tried and (tried.distorts or not tried.cures)) or _is_plainly_wrong(suspect):
        return joined([*at_source, _at_op(evidence), *last]) or _untested(evidence)
    return joined([_at_op(evidence) or _untested(evidence), *at_source, *last])


def _is_plainly_wrong(suspect: Suspect | None) -> bool:
    """A number that is 0, or a parameter that is 0 throughout."""
    if suspect is None or suspect.trait is not Trait.ZERO:
        return False
    return suspect.is_number or (suspect.is_whole and suspect.trigger.kind is TriggerKind.PARAMETER)


def for_samples(evidence: Evidence) -> str | None:
    return "correct the samples named, or leave them out" if evidence.samples and not evidence.suspect else None


def for_trigger(evidence: Evidence) -> str | None:
    return for_suspect(evidence.suspect) if evidence.suspect else None


def for_refused(offence: Offence) -> str | None:
    """For a value that a check has refused."""
    turn = offence.lineage.turn
    if turn is None:
        return None
    if turn.change is Change.ROUNDED:
        return f"add a small constant after {sentences.named(turn)}, or bound its input, so that it cannot round so"
    return f"keep {sentences.named(turn)} from giving values such as {turn.result:.4g}"


def for_suspect(suspect: Suspect) -> str | None:
    if suspect.trigger.kind is TriggerKind.FIELD:
        return _for_field(suspect)
    if suspect.trigger.kind is TriggerKind.PARAMETER:
        return _for_parameter(suspect)
    if suspect.trigger.kind is TriggerKind.OPTIMIZER_STATE:
        return f"check how {suspect.label} came to hold {suspect.value:.4g}, above all after a resume"
    line = suspect.writers.later or suspect.writers.at_start
    where = f" ({short(line)})" if line else ""
    if suspect.is_number:
        return f"keep {suspect.label} from being 0{where}"
    if suspect.trait is Trait.CONSTANT:
        return f"if {suspect.label} should vary, correct it where it is written{where}"
    return f"if {suspect.label} should not hold {suspect.value:.4g}, correct it where it is written{where}"


def joined(options: list[str | None]) -> str:
    return "; or ".join(filter(None, options))


def _for_field(suspect: Suspect) -> str | None:
    if suspect.trait is None:
        return f"correct {suspect.label} in such samples, or leave them out"
    if suspect.trait is Trait.HUGE and suspect.is_common:
        return f"normalise {suspect.label}"
    if suspect.trait is Trait.HUGE:
        return f"clip, mask or leave out the outliers and fill values of {suspect.label}, such as {suspect.value:.4g}"
    if suspect.trait is Trait.NEGATIVE and suspect.is_common:
        return f"much of {suspect.label} is negative: make it positive before this op, or keep its sign out of the op"
    if suspect.trait is Trait.NEGATIVE:
        return f"correct the samples in which {suspect.label} is negative, or leave them out"
    if suspect.trait is Trait.CONSTANT:
        return f"leave out the constant part of {suspect.label}, or add a little noise to it"
    if suspect.is_common:
        return None
    return f"if {suspect.label} should not hold {suspect.value:.4g}, correct such samples or leave them out"


def _for_parameter(suspect: Suspect) -> str:
    name = suspect.label
    line = suspect.writers.later or suspect.writers.at_start
    where = f" (it is set at {short(line)})" if line else ""
    if suspect.trait is Trait.NEGATIVE:
        return f"keep {name} positive, as by learning its logarithm or passing it through softplus{where}"
    if suspect.trait is Trait.HUGE:
        return f"find where {name} got such values: its initialisation, a checkpoint, or unbounded training{where}"
    if suspect.trait is Trait.CONSTANT or (suspect.trait is Trait.ZERO and suspect.is_whole):
        return f"initialise {name} with random values, unless it is meant to be all {suspect.value:g}{where}"
    if suspect.trait is Trait.ZERO:
        return f"give the elements of {name} that are exactly 0 a small value{where}"
    return f"keep {name} away from {suspect.value:.4g}{where}"


def _for_lineage(evidence: Evidence) -> str | None:
    offence = evidence.offence
    if offence is None:
        return None
    if offence.operand.trait is Trait.HUGE:
        return _for_growth(evidence)
    turn = offence.lineage.turn
    if turn is None:
        return None
    if _saturates(evidence):
        return (
            "stay in log space (logsigmoid, log_softmax, logsumexp, a loss on logits), so that "
            f"{sentences.named(turn)} cannot round to {turn.result:g}"
        )
    if turn.change is Change.ROUNDED and turn.given is not None and not turn.result:
        return f"scale the values up before {sentences.named(turn)}"
    if turn.change is Change.BY_NUMBER:
        return f"keep the Python number in {sentences.named(turn)} from being 0, or skip this computation when it is"
    if turn.change is Change.MADE and _is_far(offence.operand):
        return f"keep the result of {sentences.named(turn)} {offence.operand.domain}, as nothing does now"
    if evidence.tried and not evidence.tried.cures:
        return f"keep {sentences.named(turn)} from giving {turn.result:.4g}"
    return None


def _saturates(evidence: Evidence) -> bool:
    """Whether an op such as a sigmoid or an exponential has rounded the value to its limit."""
    turn = evidence.offence.lineage.turn if evidence.offence else None
    return turn is not None and turn.change is Change.ROUNDED and abs(turn.given or 0) > 2


def _for_growth(evidence: Evidence) -> str:
    assert evidence.offence is not None
    maker = sentences.maker(evidence.offence.lineage, evidence.offence.operation.site)
    where = f" at or before {sentences.named(maker)}" if maker else " before this op"
    return (
        f"keep the value bounded, by normalising or scaling it{where}; or use a form of this formula that never "
        "computes the huge intermediate"
    )


def _at_op(evidence: Evidence) -> str | None:
    """None unless a replay has shown that it works, or the op has an argument for the case."""
    option = evidence.provenance.mechanism.option
    tried = evidence.tried
    if option:
        return f"pass {option}"
    if tried is None or not tried.cures:
        return None
    fix = tried.nudge.advice
    site = tried.nudge.target.site
    if tried.distorts:
        return f"{fix}, though that changes sound results too"
    if site.user and site.library and site.called and site.called not in (tried.nudge.target.op or ""):
        fix += f" (that op is inside {site.called}, so use its own option for this, or change what you pass to it)"
    if evidence.kind is MechanismKind.DIVISION and not evidence.provenance.culprit.node:
        fix += ", or rewrite the formula without that division"
    return fix


def _untested(evidence: Evidence) -> str:
    if evidence.tried:
        return "follow the op's operands back: a change to this op alone was not enough"
    if evidence.kind is MechanismKind.DIVISION and evidence.provenance.mechanism.operand is None:
        return "keep the Python number that this line divides by from being 0"
    general = {
        MechanismKind.EMPTY: "handle the case in which there is nothing to reduce",
        MechanismKind.DIVISION: "keep what this op divides by away from 0",
        MechanismKind.OVERFLOW: "bound or rescale this op's input",
    }
    return general.get(evidence.kind, "keep this op's input where the op and its gradient are finite") + " (not tested)"


def _caveat(evidence: Evidence) -> str:
    return (
        ". A clamp at this op is finite too, but hides such values" if evidence.tried and evidence.tried.cures else ""
    )


def _in_float64(evidence: Evidence) -> str | None:
    return "compute this part in float64" if evidence.in_float64 else None


def _is_far(operand: BadOperand) -> bool:
    if operand.trait is Trait.HUGE:
        return True
    domain = operand.domain
    return domain is not None and not domain.low - _NEAR <= operand.value <= domain.high + _NEAR


def _is_in_library(evidence: Evidence) -> bool:
    line = evidence.provenance.site.line
    return line is not None and is_installed(line[0])


def _for_library(evidence: Evidence, at_source: list[str | None]) -> str:
    """What the user owns comes first: the data, the precision and the hyperparameters."""
    is_in_data = evidence.suspect is None or evidence.suspect.trigger.kind is TriggerKind.FIELD
    owned = [
        for_trigger(evidence) if is_in_data else None,
        for_samples(evidence),
        "lower the learning rate, since older weights are finite on this batch" if evidence.with_last_good else None,
        "train with precision='64-true'" if evidence.in_float64 else None,
    ]
    inside = _at_op(evidence) or next(filter(None, at_source), None) or _untested(evidence)
    library = f"line is in an installed package, so look for an option of its own, or ask its authors, to {inside}"
    return f"{joined(owned)}. The {library}" if any(owned) else f"the {library}"
