"""Holding signals back while the model is in no state to be saved."""

from __future__ import annotations

import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

# Timers, children and terminals send these as a matter of routine. Any other asks the job to save or to end.
_ROUTINE = {getattr(signal, name, None) for name in ("SIGALRM", "SIGVTALRM", "SIGPROF", "SIGCHLD", "SIGWINCH")}
_ALL = signal.valid_signals()


class HeldSignals:
    """The signals that have arrived and wait for their handlers."""

    def __init__(self) -> None:
        self.numbers: list[int] = []

    @property
    def urgent(self) -> bool:
        return not _ROUTINE.issuperset(self.numbers)


@contextmanager
def signals_held(let_through: Collection[int] = ()) -> Iterator[HeldSignals]:
    """Run Python's signal handlers when the block ends, so that none finds a half-restored model."""
    held = HeldSignals()
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # handlers run on no other
        handlers = {number: signal.getsignal(number) for number in _ALL if number not in let_through}
        handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    for number in handlers:
        signal.signal(number, lambda number, _: held.numbers.append(number))
    try:
        yield held
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in dict.fromkeys(held.numbers):
            signal.raise_signal(pending)


def plain_interrupt() -> list[int]:
    """Ctrl-C, unless the user handles it. It then only raises, which unwinds a replay like any exception."""
    return [signal.SIGINT] if signal.getsignal(signal.SIGINT) is signal.default_int_handler else []
