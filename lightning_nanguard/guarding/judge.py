"""From a reading to the fault that all ranks agree on, if there is one."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from lightning_nanguard.checks import inspection
from lightning_nanguard.checks.overflows import Overflows, Streak
from lightning_nanguard.guarding.window import Window
from lightning_nanguard.steps import Fault, Reading

if TYPE_CHECKING:
    from lightning_nanguard.watching.watch import Watch


class Judge:
    def __init__(self, watch: Watch, window: Window, passive: bool) -> None:
        self._watch, self._window, self._passive = watch, window, passive
        self.overflows = Overflows()
        self.poisoned = False  # a fault was only reported, and has damaged the state
        self._reported = False  # the last reading had a fault that was left as it is

    def fault_in(self, reading: Reading) -> Fault | None:
        watch, steps = self._watch, self._window.steps
        self.poisoned = (self.poisoned or self._reported) and not reading.state_ok
        fault = None
        if inspection.is_suspect(reading) and not self.poisoned:
            fault = self._agreed(inspection.inspect(watch.gate, reading, steps, watch.now, watch.validated))
        self._reported = self._passive and fault is not None
        if fault is None and reading.protected and steps and not self.poisoned:
            streak = self.overflows.observe(reading, steps[0], watch.now.index)
            if streak and streak.collapsed and not streak.told:
                return self._collapse(streak)
        return fault

    def unfinished_streak(self) -> Fault | None:
        """A fit must not end quietly on a scaler that skips every update."""
        streak = self.overflows.unfinished()
        fault = self._collapse(streak) if streak and not streak.told else None
        return fault and replace(fault, final=True)

    def spike(self, reading: Reading, why: str, roll_back: bool) -> Fault:
        fault = inspection.at(self._watch.now, "spike", "forward")
        fault.evidence["spike"], fault.broken = why, roll_back
        fault.optimizer = self._watch.layout.index_of(reading.optimizer)
        fault.witnesses = list(range(self._watch.ranks.size))
        return fault

    def _collapse(self, streak: Streak) -> Fault | None:
        watch, reading, streak.told = self._watch, streak.reading, True
        fault = inspection.at(streak.first, "gradient", "backward")
        fault.names = inspection.bad_gradients(watch.gate, reading)
        fault.optimizer, fault.scale = watch.layout.index_of(reading.optimizer), min(reading.scale or 0.0, 1.0)
        fault.scale_before = streak.scale
        fault.skipped_before = streak.batches - self._window.length
        fault.evidence["loss scale"] = f"fell from {streak.scale:g} to {reading.scale:g} in {streak.length} updates"
        if not self._passive:
            self.overflows.clear()
        return self._agreed(fault)

    def _agreed(self, fault: Fault | None) -> Fault | None:
        watch, window = self._watch, self._window
        if fault is not None and fault.phase in ("forward", "backward") and window.steps:
            step = next((step for step in window.steps if step.index == fault.step), window.steps[-1])
            usual = inspection.bad_fields(window.healthy)
            fault.inputs = [name for name in inspection.bad_fields(step) if name not in usual]
            fault.carried = inspection.bad_carried(window.steps[0], window.carry)
        if fault is not None and watch.taps.evaluation:
            fault.evidence["evaluation"], fault.broken = f"{watch.taps.evaluation + 1} of the optimizer's closure", True
            if fault.phase == "state":
                fault.phase, fault.step = "optimizer", watch.now.index
        if fault is not None and fault.phase == "state" and watch.now.index < watch.first_step:
            fault.evidence["at start"], fault.step = f"of this fit, at step {watch.first_step}", watch.first_step
        return inspection.agree(watch.ranks, fault)
