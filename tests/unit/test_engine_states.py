"""The engine's table of states."""

import pytest

from lightning_nanguard.engine.states import TRANSITIONS, Event, IllegalTransition, State, StateMachine


@pytest.mark.parametrize(
    ("events", "states"),
    [
        ("BEGIN_STEP CHECK BEGIN_UPDATE END_UPDATE END_STEP", "RUNNING RUNNING UPDATING RUNNING IDLE"),
        ("BEGIN_STEP FAULT BEGIN_UPDATE END_UPDATE END_STEP", "RUNNING FAULTED FAULTED FAULTED FAULTED"),
        ("BEGIN_STEP BEGIN_UPDATE CHECK FAULT RECOVER RESUME", "RUNNING UPDATING UPDATING FAULTED RECOVERING IDLE"),
        ("FLUSH BEGIN_EVAL END_EVAL FAULT RECOVER STOP", "IDLE EVALUATING IDLE FAULTED RECOVERING STOPPED"),
    ],
)
def test_the_ways_through(events, states):
    machine = StateMachine()
    for event, state in zip(events.split(), states.split(), strict=True):
        machine.move(Event[event])
        assert (machine.state.name, machine.is_faulted) == (state, state == "FAULTED")


def test_only_recovery_or_a_stop_leads_out_of_a_fault():
    targets = {target for (state, _), target in TRANSITIONS.items() if state is State.FAULTED}
    assert targets == {State.FAULTED, State.RECOVERING, State.STOPPED}


def test_a_stop_is_always_possible_and_final():
    assert {TRANSITIONS[state, Event.STOP] for state in State} == {State.STOPPED}
    assert [event for state, event in TRANSITIONS if state is State.STOPPED] == [Event.STOP]


def test_an_unknown_move_is_refused_and_changes_nothing():
    machine = StateMachine()
    machine.move(Event.FAULT)
    with pytest.raises(IllegalTransition, match="did not expect BEGIN_STEP while FAULTED"):
        machine.move(Event.BEGIN_STEP)
    assert machine.state is State.FAULTED
