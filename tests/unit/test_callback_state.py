"""The guard's memory in a checkpoint."""

import json
from collections import Counter

import pytest

from lightning_nanguard.core.diagnosis import Signature
from lightning_nanguard.core.enums import Cause, MechanismKind, Phase, Tolerance, UpdateTerm
from lightning_nanguard.core.sound_drops import SoundDrops
from lightning_nanguard.core.tally import Tally
from lightning_nanguard.formats.callback_state import (
    GuardMemory,
    SavedRemedy,
    decode_memory,
    encode_memory,
    guard_memory_in,
)
from lightning_nanguard.records import FormatError


def round_trip(memory):
    return decode_memory(json.loads(json.dumps(encode_memory(memory))))


def test_the_stored_form():
    memory = GuardMemory(
        Tally(Counter({"bad-input": 2}), 3, 7, 1, 5, {"overflow": SoundDrops("overflow", 4, 9, samples=5, batches=2)}),
        [SavedRemedy("lower-rate", {"factor": 0.3}, Signature(cause=Cause.DIVERGENCE))],
        {"mask": Tolerance.INFINITY, "gaps": Tolerance.ANYTHING},
        ["crf.*"],
    )
    assert encode_memory(memory) == {
        "counts": {
            "causes": {"bad-input": 2},
            "skipped": 3,
            "lost": 7,
            "rollbacks": 1,
            "dropped": 5,
            "sound_drops": [{"cause": "overflow", "first_step": 4, "last_step": 9, "samples": 5, "batches": 2}],
        },
        "allowed": {"mask": "inf", "gaps": "any"},
        "allow_non_finite": ["crf.*"],
        "bad_samples": [],
        "stopped_with": [],
        "remedies": [{"name": "lower-rate", "settings": {"factor": 0.3}, "fault": "('divergence',)"}],
    }
    assert round_trip(memory) == memory


@pytest.mark.parametrize(
    "signature",
    [
        Signature(Phase.OPTIMIZER, Cause.OPTIMIZER_STATE, UpdateTerm.EPSILON),
        Signature(Phase.OPTIMIZER, Cause.UNKNOWN),
        Signature(Phase.BACKWARD, Cause.NOT_REPRODUCED),
        Signature(Phase.FORWARD, place="heads.it's", op="exp", dtype="float16"),
        Signature(Phase.VALIDATION),
    ],
)
def test_a_remedys_fault_comes_back(signature):
    assert round_trip(GuardMemory(remedies=[SavedRemedy("any", {}, signature)])).remedies[0].fault == signature


def test_a_remedys_fault_is_stored_without_its_file_and_line():
    signature = Signature(Phase.FORWARD, op="log", mechanism=MechanismKind.DOMAIN, line=("model.py", 12))
    memory = round_trip(GuardMemory(remedies=[SavedRemedy("any", {}, signature)]))
    assert memory.remedies[0].fault == Signature(Phase.FORWARD, op="log")


def test_missing_keys_are_an_empty_memory():
    assert decode_memory({}) == GuardMemory()


def test_the_memory_is_found_among_a_checkpoints_callbacks():
    ours = {"version": 1, "incidents": [], "memory": {"counts": {"lost": 4}}}
    assert guard_memory_in({"callbacks": {"Other": {"memory": 1}, "Subclass": ours}}, "a.ckpt").tally.lost_steps == 4
    assert guard_memory_in({"state_dict": {}}, "a.ckpt") is None
    with pytest.raises(FormatError, match=r"a\.ckpt"):
        guard_memory_in({"callbacks": {"NaNGuard": ours | {"version": 99}}}, "a.ckpt")
