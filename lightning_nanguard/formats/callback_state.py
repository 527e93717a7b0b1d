"""What the guard keeps in a checkpoint beside its records: the `memory` of its state."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_nanguard.core.bad_samples import BadSamples
from lightning_nanguard.core.diagnosis import Signature
from lightning_nanguard.core.enums import Cause, Phase, Tolerance, UpdateTerm
from lightning_nanguard.core.setup import OptimizerSetup
from lightning_nanguard.core.sound_drops import SoundDrops
from lightning_nanguard.core.tally import Tally
from lightning_nanguard.formats import optimizer_setup, samples_file
from lightning_nanguard.records import check_version


@dataclass(frozen=True)
class SavedRemedy:
    """A remedy in force, and the fault that it is meant to cure."""

    name: str
    settings: Mapping[str, Any]
    fault: Signature


@dataclass
class GuardMemory:
    """The guard's progress.

    Attributes:
        allow_non_finite: It is there for `nanguard check` alone: a resume takes its own.
        stopped_with: How the user's code had set up the optimizers, if the guard has stopped this run.
    """

    tally: Tally = field(default_factory=Tally)
    remedies: list[SavedRemedy] = field(default_factory=list)
    allowed: dict[str, Tolerance] = field(default_factory=dict)
    allow_non_finite: list[str] = field(default_factory=list)
    bad_samples: BadSamples = field(default_factory=BadSamples)
    stopped_with: list[OptimizerSetup] = field(default_factory=list)


def encode_memory(memory: GuardMemory) -> dict[str, Any]:
    tally = memory.tally
    return {
        "counts": {
            "causes": dict(tally.causes),
            "skipped": tally.skipped_steps,
            "lost": tally.lost_steps,
            "rollbacks": tally.rollbacks,
            "dropped": tally.dropped_samples,
            "sound_drops": list(map(asdict, tally.sound_drops.values())),
        },
        "allowed": {name: tolerance.value for name, tolerance in memory.allowed.items()},
        "allow_non_finite": list(memory.allow_non_finite),
        "bad_samples": list(map(samples_file.encode, memory.bad_samples)),
        "stopped_with": optimizer_setup.encode(memory.stopped_with),
        "remedies": [
            {"name": remedy.name, "settings": dict(remedy.settings), "fault": _encode_signature(remedy.fault)}
            for remedy in memory.remedies
        ],
    }


def decode_memory(data: Mapping[str, Any]) -> GuardMemory:
    counts = data.get("counts", {})
    return GuardMemory(
        tally=Tally(
            causes=Counter(counts.get("causes", {})),
            skipped_steps=counts.get("skipped", 0),
            lost_steps=counts.get("lost", 0),
            rollbacks=counts.get("rollbacks", 0),
            dropped_samples=counts.get("dropped", 0),
            sound_drops={each["cause"]: SoundDrops(**each) for each in counts.get("sound_drops", ())},
        ),
        remedies=[
            SavedRemedy(remedy["name"], remedy["settings"], _decode_signature(remedy["fault"]))
            for remedy in data.get("remedies", ())
        ],
        allowed={name: Tolerance(value) for name, value in data.get("allowed", {}).items()},
        allow_non_finite=list(data.get("allow_non_finite", ())),
        bad_samples=BadSamples(map(samples_file.decode, data.get("bad_samples", ()))),
        stopped_with=optimizer_setup.decode(data.get("stopped_with", ())),
    )


def guard_memory_in(checkpoint: Mapping[str, Any], path: str) -> GuardMemory | None:
    """None if the run had no guard."""
    callbacks = checkpoint.get("callbacks")
    for state in callbacks.values() if isinstance(callbacks, Mapping) else ():
        if isinstance(state, Mapping) and "incidents" in state and "memory" in state:
            check_version(state, path)
            return decode_memory(state["memory"])
    return None


def _encode_signature(signature: Signature) -> str:
    """The text of a tuple, in one of three shapes. The longest has room for a file and a line, which stay empty."""
    if signature.phase is None:
        return repr((Cause.DIVERGENCE.value,))
    if signature.phase is Phase.OPTIMIZER and signature.cause is not None:
        return repr((signature.phase.value, signature.cause.value, signature.term and signature.term.value))
    not_reproduced = signature.cause is Cause.NOT_REPRODUCED
    return repr((signature.phase.value, signature.place, signature.op, None, None, signature.dtype, not_reproduced))


def _decode_signature(text: str) -> Signature:
    match ast.literal_eval(text):
        case (phase, cause, term):
            return Signature(Phase(phase), Cause(cause), term and UpdateTerm(term))
        case (phase, _, _, _, _, _, True):
            return Signature(Phase(phase), Cause.NOT_REPRODUCED)
        case (phase, place, op, _, _, dtype, _):
            return Signature(Phase(phase), place=place, op=op, dtype=dtype)
    return Signature(cause=Cause.DIVERGENCE)
