"""The states of the engine, and the events that move it between them. docs/architecture.md has the same table."""

from __future__ import annotations

from enum import StrEnum, auto


class State(StrEnum):
    """Where the training loop is."""

    IDLE = auto()  # between steps
    RUNNING = auto()  # in a step, with nothing found so far
    UPDATING = auto()  # an optimizer is applying gradients that have passed their check
    FAULTED = auto()  # a check has failed. Updates are skipped until recovery can begin.
    RECOVERING = auto()
    EVALUATING = auto()  # in validation, where weights may be swapped or cast
    STOPPED = auto()


class Event(StrEnum):
    """What the loop, an optimizer or the engine itself reports."""

    BEGIN_STEP = auto()
    CHECK = auto()
    FAULT = auto()
    BEGIN_UPDATE = auto()
    END_UPDATE = auto()
    END_STEP = auto()
    FLUSH = auto()
    RECOVER = auto()
    RESUME = auto()
    BEGIN_EVAL = auto()
    END_EVAL = auto()
    STOP = auto()


TRANSITIONS: dict[tuple[State, Event], State] = {
    (State.IDLE, Event.BEGIN_STEP): State.RUNNING,
    (State.IDLE, Event.FLUSH): State.IDLE,
    (State.IDLE, Event.FAULT): State.FAULTED,
    (State.IDLE, Event.BEGIN_EVAL): State.EVALUATING,
    (State.RUNNING, Event.CHECK): State.RUNNING,
    (State.RUNNING, Event.FAULT): State.FAULTED,
    (State.RUNNING, Event.BEGIN_UPDATE): State.UPDATING,
    (State.RUNNING, Event.END_STEP): State.IDLE,
    (State.UPDATING, Event.CHECK): State.UPDATING,
    (State.UPDATING, Event.FAULT): State.FAULTED,
    (State.UPDATING, Event.END_UPDATE): State.RUNNING,
    (State.FAULTED, Event.CHECK): State.FAULTED,
    (State.FAULTED, Event.BEGIN_UPDATE): State.FAULTED,
    (State.FAULTED, Event.END_UPDATE): State.FAULTED,
    (State.FAULTED, Event.END_STEP): State.FAULTED,
    (State.FAULTED, Event.RECOVER): State.RECOVERING,
    (State.RECOVERING, Event.RESUME): State.IDLE,
    (State.EVALUATING, Event.END_EVAL): State.IDLE,
    **{(state, Event.STOP): State.STOPPED for state in State},
}


class IllegalTransition(RuntimeError):
    """The training loop has called the engine in an order that it does not know."""

    def __init__(self, state: State, event: Event) -> None:
        super().__init__(f"NaNGuard did not expect {event.name} while {state.name}")


class StateMachine:
    """Holds the state, and refuses a move that the table does not have."""

    def __init__(self) -> None:
        self.state = State.IDLE

    @property
    def is_faulted(self) -> bool:
        return self.state is State.FAULTED

    def move(self, event: Event) -> None:
        try:
            self.state = TRANSITIONS[self.state, event]
        except KeyError:
            raise IllegalTransition(self.state, event) from None
