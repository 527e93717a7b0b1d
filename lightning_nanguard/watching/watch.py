"""What the callbacks of one fit share. It makes a step's single read, and tells their listeners."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanguard import batches
from lightning_nanguard.checks.gate import Gate
from lightning_nanguard.checks.stages import Stages
from lightning_nanguard.checks.trend import Trend
from lightning_nanguard.compat import lightning as compat
from lightning_nanguard.failures import brief
from lightning_nanguard.layout import Layout
from lightning_nanguard.patches import Patch
from lightning_nanguard.ranks import Ranks
from lightning_nanguard.records import Finding, keep_capped
from lightning_nanguard.reporting.output import Output
from lightning_nanguard.steps import Reading, Step
from lightning_nanguard.watching.listener import EVENTS, STEP_EVENTS, Listener
from lightning_nanguard.watching.taps import Taps
from lightning_nanguard.watching.watcher import Watcher

if TYPE_CHECKING:
    from lightning_nanguard.guarding.protection import Protection

_LEAD_UP = 10
_TURNS = 4  # updates of one optimizer in a batch that get statistics of their own


class Watch:
    def __init__(self, trainer: Any, watchers: list[Watcher], sound: set[str]) -> None:
        self.trainer, self.ranks, self.layout = trainer, Ranks(trainer), Layout(trainer)
        self.output = Output(trainer, next(filter(None, (getattr(item, "dirpath", None) for item in watchers)), None))
        self.gate, self.trend = Gate(self.ranks, self.output.failures), Trend()
        self.gate.baseline.sound = sound if trainer.ckpt_path else set()
        self.taps = Taps(
            self._add_loss, self._check, partial(self.tell, "before_update"), partial(self.tell, "after_update")
        )
        self.guard: Protection | None = None
        self.first_step = compat.batches_done(trainer)
        self.now = Step(self.first_step - 1, trainer.current_epoch, 0, trainer.global_step)  # the latest step
        self.stage: tuple[int, str] | None = None  # the latest change: its step, and what changed
        self.fields: dict[str, Tensor] = {}  # of the running step's batch
        self.series = 0  # which of a batch's updates the latest reading belongs to
        self.high = False  # whether the trend found that reading high
        self.recent = deque[Reading](maxlen=5)  # this stage's latest usable readings, before the one being told
        self.before_stage = self.recent  # the same of the stage before
        self.started = False  # the first batch has come
        self.validated = False  # validation has run since the last check

        self._stages, self._stage_changes = Stages(), list[str]()
        self._news, self._has_news = list[tuple[int, Finding]](), False
        self._scalars: dict[str, float] = {}
        self._unlogged, self._logged = deque[tuple[int, Reading]](maxlen=_LEAD_UP), False
        self._last_epoch: int | None = None
        self._latest: Reading | None = None
        self._begun, self._losses, self._stepped = False, 0, list[int]()  # of the running batch

        self._undo = ExitStack()
        self._undo.callback(self.taps.remove)
        self._training_step = trainer.strategy.training_step
        self._undo.enter_context(Patch(trainer.strategy, "training_step", self._run_step))
        self._rest_until: float = 0
        self._listeners = [self._undo.enter_context(watcher._listening(self)) for watcher in watchers]
        ordered = sorted(self._listeners, key=lambda listener: listener is self.guard)  # the guard has the last word
        self._methods = self._awake = {
            name: [getattr(item, name) for item in ordered if getattr(type(item), name) is not getattr(Listener, name)]
            for name in EVENTS
        }
        self._resting = self._awake | {
            name: [m for m in self._awake[name] if m.__self__ is self.guard] for name in STEP_EVENTS
        }
        self.plan_rest()

    def plan_rest(self) -> None:
        self._rest_until = min(
            (item.resting_until for item in self._listeners if item is not self.guard), default=math.inf
        )

    @property
    def stage_is_pending(self) -> bool:
        """Whether a stage begins with this step. `stage` names it from the next read on."""
        return bool(self._stage_changes)

    def tell(self, event: str, *args: Any) -> None:
        for method in self._methods[event]:
            try:
                method(*args)
            except Exception:
                if method.__self__ is self.guard:
                    raise
                with self.output.failures.contained(f"the {method.__module__.rpartition('.')[2]} monitor"):
                    raise

    def log(self, values: Mapping[str, float]) -> None:
        """Scalars, which go to the loggers together at the end of the step."""
        self._scalars.update(values)

    def flush_scalars(self) -> None:
        if self._scalars:
            values, self._scalars = self._scalars, {}
            self.output.scalars(values)

    def report(self, listener: Listener, finding: Finding) -> None:
        self._news.append((self._listeners.index(listener), finding))
        if self.ranks.size == 1:
            self.share_findings()
        else:
            self.gate.flags.news = True

    def share_findings(self) -> None:
        """Give every rank the findings of all. A collective."""
        news, self._news, self._has_news = self._news, [], False
        for index, finding in (item for items in self.ranks.gather(news) for item in items):
            own = self._listeners[index].findings
            if all(_identity(finding) != _identity(other) for other in own):
                keep_capped(own, finding)
                if self.guard and own is not self.guard.findings:
                    keep_capped(self.guard.findings, finding)
                self.output.finding(finding, self.now.index)

    def announce_stage(self, changes: list[str]) -> None:
        self._stage_changes += changes
        self.gate.flags.new_stage = self.gate.thorough = True

    def read(self, optimizer: Optimizer | None, scaler: GradScaler | None = None, asked: Any = None) -> Reading:
        """The host read, and the collective, of an update or of a check between steps. The guard judges it."""
        reading = self.gate.read(optimizer, scaler, asked)
        self._has_news |= reading.flags.news
        if reading.flags.new_stage:
            self.trend.reset()
            self.before_stage = deque(replace(r, optimizer=None) for r in self.recent)  # it may have been replaced
            self.recent = deque(maxlen=self.recent.maxlen)
            self.stage = self.now.index, "; ".join(dict.fromkeys(self._stage_changes)) or "a change on another rank"
            self._stage_changes = []
        if self.guard:
            self.guard.judge(reading)
        self.gate.updates = []
        return reading

    def settle(self) -> None:
        """Check everything, and recover if need be, before something relies on the state. A collective."""
        if self.started and not self.taps.armed:
            self.tell("before_settling")
            self._refresh_layout()
            self.read(None)
            if self.guard:
                self.guard.answer()
            self.validated = False

    def batch_start(self, batch_idx: int) -> None:
        if not self.started:
            self._refresh_layout()
            self.settle()
            self.tell("started")
        elif self.validated:
            self.settle()
        self.begin(Step(self.now.index + 1, self.trainer.current_epoch, batch_idx, self.trainer.global_step))

    def begin(self, step: Step) -> None:
        self.now, self._begun, self.taps.armed = step, False, True

    def end(self) -> None:
        self.taps.close()
        self.gate.check_update()

    def batch_end(self) -> None:
        self.end()
        if self._begun:
            self.tell("step_end", self.now)
        if self._has_news:
            self.share_findings()
        reading, self._latest, self.fields = self._latest, None, {}
        if reading is not None and (every := self.trainer.log_every_n_steps):
            step, first, self._logged = compat.logger_step(self.trainer), not self._logged, True
            self._unlogged.append((step, reading))
            if first or self.high or (step + 1) % every == 0:
                self.log_readings(lead_up=self.high)
                self.tell("logging")
        if self._scalars:
            self.flush_scalars()

    def log_readings(self, lead_up: bool) -> None:
        """The latest loss, gradient norm and loss scale and, before trouble, the few that led up to it."""
        for step, reading in list(self._unlogged)[0 if lead_up else -1 :]:
            named = [("loss", reading.loss), ("grad_norm", reading.grad_norm), ("loss_scale", reading.scale)]
            self.output.scalars({name: v for name, v in named if v is not None and math.isfinite(v)}, step)
        self._unlogged.clear()

    def finish(self, together: bool) -> None:
        with self._undo:
            self.taps.close()
            if not together:
                self.ranks.size = 1  # the other ranks may be gone
            self.tell("finish")
            self.share_findings()
            if self.guard:
                self.guard.account.sum_up()
            self.flush_scalars()
            self.output.flush()

    def _run_step(self, *args: Any, **kwargs: Any) -> Any:
        if not self.taps.armed:
            return self._training_step(*args, **kwargs)
        if not self._begun:  # L-BFGS comes here for each evaluation
            self._start_step(args)
        output = self.guard.run_step(self._training_step, args) if self.guard else self._training_step(*args, **kwargs)
        # In manual optimization, the result is the only loss that a plain `loss.backward()` lets us see.
        if not self.taps.needs_hooks or (self.layout.manual and not self._losses):
            loss = output if isinstance(output, Tensor) or not isinstance(output, Mapping) else output.get("loss")
            if isinstance(loss, Tensor):
                self._add_loss(loss) if self.layout.manual else self.taps.before_backward(loss)
        return output

    def _start_step(self, args: tuple[Any, ...]) -> None:
        step = self.now
        if not self.started or self.validated or not self.layout.is_current():
            self._refresh_layout()
        if step.index - self.first_step in (1, 2, 16):  # a user's scaler or optimizer may be made on first use
            self.layout.find_helpers()
        try:
            self.fields = {} if not args or isinstance(args[0], Iterator) else batches.tensors_in(args[0])
        except Exception as error:
            self.output.failures.warn("batch", f"a batch cannot be looked into ({brief(error)}). Training goes on.")
        new_epoch, self._last_epoch = step.epoch != self._last_epoch, step.epoch
        if changes := self._stages.of_batch(self.fields, new_epoch, lambda: self.trainer.is_last_batch):
            self.announce_stage(changes)
        self._begun, self._losses, self._stepped, self.high = True, 0, [], False
        step.args = args
        ordinary = step.index < self._rest_until and not self._stage_changes and not self.layout.scalers
        self._methods = self._resting if ordinary else self._awake
        self.taps.tells_updates = not ordinary or bool(self.guard and self.guard.healer.adopted)
        self.tell("step_start", step)
        if self.guard is None:
            step.args = None
        if not self.ranks.loss_only:
            self.taps.open(self.layout)

    def _refresh_layout(self) -> None:
        if self.ranks.sharded and (self.validated or not self.started):
            for module in self.trainer.lightning_module.modules():
                getattr(module, "reshard", lambda: None)()  # after validation, an FSDP2 root is still gathered
        if self.started and self.layout.is_current():
            return
        old, self.layout = self.layout if self._last_epoch is not None else None, Layout(self.trainer)
        self.started = True
        self.gate.plan(self.layout)
        if old is not None and (changes := self._stages.of_layout(old, self.layout, self.now.index)):
            self.announce_stage(changes)
        self.tell("new_layout", old)

    def _add_loss(self, loss: Tensor) -> None:
        self._losses += 1
        self.gate.add_loss(self.now.index, loss)

    def _check(self, optimizer: Optimizer, scaler: GradScaler | None, asked: Any) -> Reading | None:
        again = self.taps.evaluation > 0
        if again and optimizer.param_groups[0].get("line_search_fn"):  # it may well probe where the loss is infinite
            self.gate.losses.clear()
            return None
        reading = self.read(optimizer, scaler, asked)
        if not again:
            # One optimizer may step several times a batch, on losses that have nothing in common.
            index = self.layout.index_of(optimizer) or 0
            self.series = _TURNS * index + min(self._stepped.count(index), _TURNS - 1)
            self._stepped.append(index)
            usable = not (reading.vetoed or reading.overflow) and math.isfinite(reading.loss or 0.0)
            self.high = usable and self.trend.observe(self.now.index, self.series, reading.loss, reading.grad_norm)
            self._latest = reading
            if not usable or self.high or reading.flags.new_stage or reading.odd_rate or self.trend.growing:
                self._methods, self.taps.tells_updates = self._awake, True
            self.tell("checked", reading)
            if usable:
                self.recent.append(reading)
        if not reading.vetoed:
            self.gate.updating(optimizer, self.now)
        return reading


def _identity(finding: Finding) -> tuple[Any, ...]:
    """Ranks find the same hazard at different steps. A stage change is one of many."""
    return finding.code, finding.severity, finding.place, finding.step if finding.code == "stage-change" else None
