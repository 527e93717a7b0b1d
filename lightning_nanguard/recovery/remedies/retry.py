"""Train again on a batch whose failure did not reproduce."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from lightning_nanguard.recovery.remedies.base import Case, Remedy


@dataclass
class Retry(Remedy):
    """The guard runs the batch again, since that takes the whole training loop."""

    name = "retry"
    level = "safe"
    once = True
    fix = "if it recurs, run on another device"

    @classmethod
    def propose(cls, case: Case) -> Iterator[Remedy]:
        if case.can_retry and case.incident.cause == "not-reproduced" and "unfaithful" not in case.incident.evidence:
            yield cls()

    @property
    def change(self) -> str:
        return "trained on the same batch again"
