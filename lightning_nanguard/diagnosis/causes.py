"""One rule per cause, for a value that was born in forward or backward. The first rule that holds decides."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lightning_nanguard import tensors
from lightning_nanguard.diagnosis import advice
from lightning_nanguard.diagnosis.mechanisms import Mechanism
from lightning_nanguard.diagnosis.origin import Origin
from lightning_nanguard.diagnosis.scene import Scene

_STEEP_OPS = ("div", "reciprocal", "pow", "rsqrt")  # what a slope that grows without bound is computed with
_EXTREMES = ("min", "max", "amin", "amax", "logsumexp", "topk")


@dataclass(frozen=True)
class Verdict:
    cause: str
    explanation: str
    advice: str


@dataclass
class Evidence:
    """An origin, and whether each experiment was finite: None if it was not run."""

    scene: Scene
    origin: Origin
    half: set[torch.dtype]
    fp32: bool | None = None
    bf16: bool | None = None
    unscaled: bool | None = None
    last_good: bool | None = None
    samples: list[int] | None = None

    @property
    def mechanism(self) -> Mechanism:
        """Of the origin; in backward, of the overflow behind it if there is one."""
        event, behind = self.origin.event, self.origin.behind
        if event.node and behind and behind.mechanism and behind.mechanism.kind == "overflow":
            return behind.mechanism
        return event.mechanism or Mechanism("", "passes on a non-finite value")

    @property
    def sentence(self) -> str:
        event = self.origin.event
        detail = (event.mechanism or self.mechanism).detail
        return f"In the backward of {self.origin.op}, {event.op} {detail}." if event.node else f"{event.op} {detail}."


def bad_input(e: Evidence) -> Verdict | None:
    event = e.origin.event
    if event.source != "input":
        return None
    field = f"The batch field {event.op}" if event.op else "The batch"
    said = (
        f"{field} holds {'NaN' if event.nan else 'inf'} in {event.count} of {math.prod(event.shape)} entries, and the "
        "model uses it."
    )
    return Verdict(
        "bad-input", said, "clean or drop these samples where they are loaded, or mask them before any arithmetic"
    )


def stale_gradient(e: Evidence) -> Verdict | None:
    event = e.origin.event
    if event.source != "gradient":
        return None
    said = (
        f"{event.op} is frozen or in no optimizer, yet still has a non-finite .grad, which nothing clears or checks. "
        "Clipping over all parameters spreads it to the healthy gradients."
    )
    return Verdict(
        "stale-gradient", said, "call zero_grad(set_to_none=True) on the module when you freeze or drop parameters"
    )


def corrupt_state(e: Evidence) -> Verdict | None:
    event = e.origin.event
    if not event.source:
        return None
    said = f"{event.op} held {event.count} non-finite values before the step began, and they reach the result."
    return Verdict("corrupt-state", said, "find the code that last wrote this tensor, and check or reset it there")


def divergence(e: Evidence) -> Verdict | None:
    history = e.scene.history
    overflows_anyway = e.mechanism.kind == "overflow" and not e.fp32
    if history.onset is None or e.last_good is False or not (history.steep or overflows_anyway):
        return None
    return diverged(e.scene)


def diverged(scene: Scene) -> Verdict:
    history = scene.history
    parts = [f"Training has been diverging since step {history.onset}: {history.facts.get('growth', 'values grew')}"]
    if history.first_layer:
        parts.append(f"{history.first_layer} grew first")
    parts += [history.facts["rate"]] if "rate" in history.facts else []
    rate = f" well below {max(history.rates_at_onset):.3g}" if history.rates_at_onset else " lower"
    fix = f"keep the learning rate{rate}, warm up for longer, or clip the gradients"
    if history.onset is not None and scene.fault.step - history.onset <= 3:
        fix += f"; it came abruptly, so look for outliers in the batch of step {history.onset} too"
    return Verdict("divergence", "; ".join(parts) + ".", fix)


def precision(e: Evidence) -> Verdict | None:
    if not e.fp32:
        return None
    dtype = " and ".join(sorted(map(tensors.dtype_name, e.half)))
    where = f"run {e.origin.site.module or 'this code'} in float32"
    if e.mechanism.kind != "overflow":
        said = f"{e.sentence} In float32 it is finite: a small value, or a difference from 1, rounds to 0 in {dtype}."
        return Verdict(
            "precision-underflow", said, f"{where}: call .float() on its input before the sigmoid, clamp or epsilon"
        )
    if e.unscaled:
        said = (
            f"{e.sentence} The gradients carry a loss scale of {e.scene.fault.scale:g}, and no scaler checks this "
            "update."
        )
        return Verdict(
            "precision-overflow", said, "step this optimizer through the scaler, so that it unscales and skips"
        )
    fix = f"{where}, or scale the values down before this op" + (", or train in bf16" if e.bf16 else "")
    return Verdict("precision-overflow", e.sentence, fix + (". Look at the samples named, too" if e.samples else ""))


def singular_gradient(e: Evidence) -> Verdict | None:
    event, behind, op = e.origin.event, e.origin.behind, e.origin.op
    if not event.node or (e.mechanism.kind == "overflow" and (behind or event.op not in _STEEP_OPS)):
        return None
    if behind:
        said = (
            f"The loss is finite because a mask or a `where` drops a non-finite value, but the backward of {op} still "
            "meets it, and 0 times NaN or inf is NaN."
        )
        return Verdict("singular-gradient", said, "replace the masked values before this op, not its result after it")
    said = f"The forward pass is finite, but {op} has no finite slope at its input: its backward {_clause(e)}."
    return Verdict(
        "singular-gradient",
        said,
        advice.for_op(op, "keep this op's input away from the point where its slope is infinite"),
    )


def overflow(e: Evidence) -> Verdict | None:
    if e.mechanism.kind != "overflow":
        return None
    if e.origin.event.dtype == torch.float16 and e.fp32 is None:
        return Verdict("unknown", f"{e.sentence} The replay in float32 did not run.", "try this step in float32")
    if "evaluation" in e.scene.fault.evidence:
        said = f"{e.sentence} The optimizer had moved the weights there, and was evaluating its closure again."
        return Verdict("overflow", said, "give L-BFGS line_search_fn='strong_wolfe', or a lower learning rate")
    fix = advice.for_op(e.origin.event.op if e.origin.event.op == "exp" else None, "bound or rescale this op's input")
    return Verdict(
        "overflow", e.sentence, fix + (". Look for outliers or fill values in the samples named" if e.samples else "")
    )


def empty_reduction(e: Evidence) -> Verdict | None:
    picked = next((event for event in e.origin.chain if event.op in _EXTREMES), None)
    if e.origin.event.deliberate and picked:
        said = f"{picked.op} returns the mask's infinity, because a row is masked throughout."
        return Verdict("empty-reduction", said, "leave out the rows that have no valid entry")
    if e.mechanism.kind != "empty":
        return None
    fix = advice.for_op(e.origin.op if e.origin.op != "div" else "mean", "handle the case in which nothing is selected")
    return Verdict("empty-reduction", e.sentence, fix)


def division_by_zero(e: Evidence) -> Verdict | None:
    if e.mechanism.kind != "division":
        return None
    return Verdict("division-by-zero", e.sentence, advice.for_op(e.origin.op, "use a larger epsilon"))


def domain_error(e: Evidence) -> Verdict | None:
    if e.mechanism.kind != "domain":
        return None
    return Verdict(
        "domain-error", e.sentence, advice.for_op(e.origin.op, "keep this op's input finite and inside its domain")
    )


def bad_constant(e: Evidence) -> Verdict | None:
    if e.mechanism.kind != "constant":
        return None
    return Verdict(
        "bad-constant", e.sentence, "check how this number is computed; if it is a mask, keep it from the loss"
    )


def _clause(e: Evidence) -> str:
    return (
        e.mechanism.detail
        if e.mechanism.kind == "division"
        else f"calls {e.origin.event.op}, and that {e.mechanism.detail}"
    )


RULES: list[Callable[[Evidence], Verdict | None]] = [
    bad_input,
    stale_gradient,
    corrupt_state,
    divergence,
    precision,
    singular_gradient,
    overflow,
    empty_reduction,
    division_by_zero,
    domain_error,
    bad_constant,
]


def judge(evidence: Evidence) -> Verdict:
    verdicts = (rule(evidence) for rule in RULES)
    return next(filter(None, verdicts), Verdict("unknown", evidence.sentence, "look at this op's operands"))
