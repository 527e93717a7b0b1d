"""A run's counts and its verdict as text, for the end of a fit and for `nanguard show`."""

from __future__ import annotations

from collections import Counter

from lightning_nanguard.core.status import Status
from lightning_nanguard.core.verdict import counted_warnings, judge
from lightning_nanguard.reporting import text


def lines(status: Status, now: float) -> list[str]:
    return [counts(status), *text.wrapped("Verdict", str(judge(status, now)))]


def counts(status: Status) -> str:
    parts = []
    if status.causes:
        causes = ", ".join(f"{count} {cause}" for cause, count in Counter(status.causes).most_common())
        parts.append(f"{text.plural(status.incidents, 'incident')} ({causes})")
        parts += [text.plural(status.lost_steps, "step") + " lost", text.plural(status.rollbacks, "rollback")]
    if status.warnings:
        parts.append(counted_warnings(status))
    nothing = "no incidents" if status.is_guarded else "monitors only"
    return text.printable(f"NaNGuard summary: {', '.join(parts) or nothing}")
