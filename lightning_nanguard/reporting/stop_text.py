"""Why the guard stopped a run, and the way on, in words."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lightning_nanguard.core.enums import Split, StopReason
from lightning_nanguard.core.fault import Fault
from lightning_nanguard.core.outcome import Outcome
from lightning_nanguard.records import Incident
from lightning_nanguard.reporting import text

_SUGGESTED = 3  # names in the hint at `allow_non_finite`


@dataclass(frozen=True)
class RunTotals:
    """The figures that a stop's message gives. They include the incident that stops the run."""

    steps: int
    lost_steps: int
    max_lost_share: float
    bad_samples: int = 0
    sound_samples: int = 0  # those of them that are not bad in themselves


def stop_message(
    fault: Fault, outcome: Outcome, totals: RunTotals, checkpoint: str | None, first_of_its_kind: Incident
) -> str:
    assert outcome.stop_reason is not None
    when = f"at step {totals.steps - 1}" if totals.steps and not fault.before_training else "before its first step"
    if fault.split is not Split.TRAIN and fault.step:
        when = f"at step {fault.step}"  # as its report counts
    lines = [
        f"NaNGuard stopped the run {when}: {why_stopped(outcome.stop_reason, fault, totals)}.",
        _way_on(checkpoint, outcome.is_intact),
    ]
    if better := outcome.better:
        on_nan = 'on_nan="recover", ' if outcome.stop_reason is StopReason.ASKED_TO else ""
        lines.append(f'NaNGuard({on_nan}heal="{better.level.argument}") has a remedy for this: it {better.change}.')
    if fault.may_be_deliberate:
        names = ", ".join(f'"{name}"' for name in fault.names[:_SUGGESTED])
        more = ", ..." if len(fault.names) > _SUGGESTED else ""
        lines.append(f"If these values are non-finite on purpose, pass NaNGuard(allow_non_finite=[{names}{more}]).")
    return "\n".join([*map(text.printable, lines), text.report(replace(first_of_its_kind, done=None))])


def why_stopped(reason: StopReason, fault: Fault, totals: RunTotals) -> str:
    match reason:
        case StopReason.ASKED_TO:
            return "on_nan is 'stop'"
        case StopReason.TOO_MANY_LOST:
            return _too_many_lost(totals) + ("; repair the data, or raise that share" if fault.lies_in_data else "")
        case StopReason.TOO_MANY_BAD_SAMPLES:
            return _too_many_samples(totals)
        case StopReason.CHECK_FAILED:
            return "a check in the model's own code refuses a sample"
        case StopReason.ROLLBACKS_FAILED:
            return "the fault returned after each of 3 rollbacks"
        case StopReason.EVERY_STEP_FAILS:
            return "every step fails, on a healthy batch too, and neither a rollback nor a remedy helps"
        case StopReason.NO_GOOD_STATE:
            return "there is no good state to return to"
        case StopReason.NOTHING_LEARNED:
            return "every update of this fit was skipped or undone, so the model has learned nothing from it"
        case StopReason.DEVICE_LOST:
            return "the device refuses all work"
        case StopReason.RANKS_OUT_OF_STEP:
            return "one rank raised, and the others wait in a collective of the model's"


def _too_many_lost(totals: RunTotals) -> str:
    lost = f"{totals.lost_steps} of the last {totals.steps} steps were lost"
    limit = f"more than max_lost_share={totals.max_lost_share:g} allows"
    if totals.lost_steps > totals.max_lost_share * totals.steps:
        return f"{lost}, {limit}"
    return f"{lost}, and of the most recent ones {limit}"


def _too_many_samples(totals: RunTotals) -> str:
    failed = f"{text.plural(totals.bad_samples, 'sample')} failed so far"
    count = f"{failed}, more than max_lost_share={totals.max_lost_share:g} allows"
    if 2 * totals.sound_samples > totals.bad_samples:
        return f"{count}; most are not bad in themselves, so look for the fault in the code, not the data"
    return f"{count}; repair the data, or raise that share"


def _way_on(checkpoint: str | None, is_intact: bool) -> str:
    if checkpoint and not is_intact:
        return f"The last good state is saved. In a new process, resume with ckpt_path={checkpoint!r}."
    if checkpoint:
        return f"The last good state is restored and saved. Resume with trainer.fit(model, ckpt_path={checkpoint!r})."
    if is_intact:
        return "The model holds the last good state, but it could not be saved: call trainer.save_checkpoint(path)."
    return "No checkpoint was written. Resume from an earlier one; `nanguard check FOLDER` names the newest good one."
