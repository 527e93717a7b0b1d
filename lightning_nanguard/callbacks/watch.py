"""The one callback that gets Lightning's hooks. It makes a step's single read, and tells the listeners.

It is first among the trainer's callbacks for the length of a fit, so that the others see a recovered state.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanguard import batches
from lightning_nanguard.callbacks.base import Callback, Watcher
from lightning_nanguard.callbacks.listener import Listener
from lightning_nanguard.callbacks.taps import Taps
from lightning_nanguard.checks.gate import Gate
from lightning_nanguard.checks.stages import Stages
from lightning_nanguard.checks.trend import Trend
from lightning_nanguard.compat import lightning as compat
from lightning_nanguard.layout import Layout
from lightning_nanguard.patches import Patch
from lightning_nanguard.ranks import Ranks
from lightning_nanguard.records import Finding
from lightning_nanguard.reporting.output import Output
from lightning_nanguard.steps import Reading, Step

if TYPE_CHECKING:
    from lightning_nanguard.callbacks.protection import Protection

_EVENTS = [name for name in vars(Listener) if not name.startswith("_") and name not in ("find", "remember")]
_PER_STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)
_MOST_FINDINGS = 1000


class Watch(Callback):
    layout: Layout
    on_before_zero_grad = None  # type: ignore[assignment]  # Lightning passes over such a hook at no cost

    def __init__(self) -> None:
        self.guard: Protection | None = None
        self._undo: ExitStack | None = None  # set while training runs

    @classmethod
    def of(cls, trainer: Any) -> Watch | None:
        return next((callback for callback in trainer.callbacks if isinstance(callback, cls)), None)

    @classmethod
    def join(cls, trainer: Any) -> None:
        """Lightning is iterating over the old list, so it gets a new one."""
        if cls.of(trainer) is None:
            trainer.callbacks = [cls(), *trainer.callbacks]

    @property
    def running(self) -> bool:
        return self._undo is not None

    @property
    def stage_is_pending(self) -> bool:
        """Whether a stage begins with this step. `stage` names it from the next read on."""
        return bool(self._stage_changes)

    def log(self, values: Mapping[str, float]) -> None:
        """Scalars, which go to the loggers together at the end of the step."""
        self._scalars.update(values)

    def report(self, listener: Listener, finding: Finding) -> None:
        self._news.append((self._listeners.index(listener), finding))
        if self.ranks.size == 1:
            self.share_findings()
        else:
            self.gate.flags["news"] = True

    def share_findings(self) -> None:
        """Give every rank the findings of all. A collective."""
        news, self._news, self._has_news = self._news, [], False
        for index, finding in (item for items in self.ranks.gather(news) for item in items):
            kept = self._listeners[index].findings
            key = finding.code, finding.severity, finding.place
            repeatable = finding.code == "stage-change"
            if any(key == (f.code, f.severity, f.place) and (f.step == finding.step or not repeatable) for f in kept):
                continue
            for findings in {id(f): f for f in (kept, self.guard.findings if self.guard else kept)}.values():
                findings.append(finding)
                del findings[_MOST_FINDINGS // 2 : -_MOST_FINDINGS // 2]
            self.output.finding(finding)

    def announce_stage(self, changes: list[str]) -> None:
        self._stage_changes += changes
        self.gate.flags["new_stage"] = self.gate.thorough = True

    def tell(self, event: str, *args: Any) -> None:
        for method in self._methods[event]:
            try:
                method(*args)
            except Exception:
                owner = type(method.__self__)  # type: ignore[attr-defined]
                if owner is type(self.guard):
                    raise
                with self.output.failures.contained(f"the {owner.__module__.rpartition('.')[2]} monitor"):
                    raise

    def read(self, optimizer: Optimizer | None, scaler: GradScaler | None = None, asked: Any = None) -> Reading:
        """The host read, and the collective, of an update or of a check between steps."""
        reading = self.gate.read(optimizer, scaler, asked)
        self._has_news |= reading.news
        if reading.new_stage:
            self.trend.reset()
            self.stage = self.now.index, "; ".join(dict.fromkeys(self._stage_changes)) or "a change on another rank"
            self._stage_changes = []
        return reading

    def refresh_layout(self) -> None:
        if self.ranks.sharded:
            for module in self.trainer.lightning_module.modules() if self.validated else ():
                getattr(module, "reshard", lambda: None)()  # after validation, an FSDP2 root is still gathered
        old = getattr(self, "layout", None)
        if old is None or not old.is_current():
            self.layout = Layout(self.trainer)
            self.gate.plan(self.layout)
            if old is not None and (changes := self._stages.of_layout(old, self.layout, self.now.index)):
                self.announce_stage(changes)
            self.tell("new_layout", old)

    def begin(self, step: Step) -> None:
        self.now, self._begun, self.taps.armed = step, False, True

    def end(self) -> None:
        self.taps.close()
        self.gate.check_update()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.running:  # a tuner has started the loop again
            return
        self.trainer, self.ranks = trainer, Ranks(trainer)
        self._watchers = [callback for callback in trainer.callbacks if isinstance(callback, Watcher)]  # type: ignore[attr-defined]
        dirpath = next(filter(None, (getattr(watcher, "dirpath", None) for watcher in self._watchers)), None)
        self.output, self.gate, self.trend, self._stages = Output(trainer, dirpath), Gate(self.ranks), Trend(), Stages()
        self.first_step = compat.batches_done(trainer)
        self.now = Step(self.first_step - 1, trainer.current_epoch, 0, trainer.global_step)  # the latest step
        self.stage: tuple[int, str] | None = None  # the latest change: its step, and what changed
        self.fields: dict[str, Tensor] = {}  # of the running step's batch
        self.high = self.validated = self._begun = self._has_news = False
        self._stage_changes: list[str] = []
        self._news: list[tuple[int, Finding]] = []
        self._scalars: dict[str, float] = {}
        self._last_epoch: int | None = None
        self._latest: Reading | None = None

        self._undo = ExitStack()
        self.taps = Taps(self._add_loss, self._check, self._before_update, self._after_update)
        self._undo.callback(self.taps.remove)
        self._listeners: list[Listener] = []
        for watcher in self._watchers:
            watcher._listener = watcher._listen(self)
            self._listeners.append(watcher._listener)
            unused = (hook for hook in _PER_STEP_HOOKS if getattr(type(watcher), hook) is getattr(Callback, hook))
            for hook in (hook for hook in unused if hook not in vars(watcher)):
                self._undo.enter_context(Patch(watcher, hook, None))
        ordered = sorted(self._listeners, key=lambda listener: listener is self.guard)  # the guard has the last word
        self._methods: dict[str, list[Callable[..., None]]] = {
            name: [getattr(item, name) for item in ordered if getattr(type(item), name) is not getattr(Listener, name)]
            for name in _EVENTS
        }
        self._training_step = trainer.strategy.training_step
        self._undo.enter_context(Patch(trainer.strategy, "training_step", self._run_step))

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self.validated:
            self.settle()
        self.begin(Step(self.now.index + 1, trainer.current_epoch, batch_idx, trainer.global_step))

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        if self.taps.layout:
            self.taps.before_backward(loss)

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.taps.layout:
            self.tell("after_backward")

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self.taps.layout:
            self.taps.before_optimizer_step(compat.raw(optimizer))

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any) -> None:
        self.end()
        if self._begun:
            self.tell("step_end", self.now)
        if self._has_news:
            self.share_findings()
        reading, self._latest, self.fields = self._latest, None, {}
        if reading is not None:
            every, step = trainer.log_every_n_steps, compat.logger_step(trainer)  # type: ignore[attr-defined]
            if every and ((step + 1) % every == 0 or self.high or self.now.index == self.first_step):
                self._log_reading(reading)
        self.flush_scalars()

    def flush_scalars(self) -> None:
        if self._scalars:
            values, self._scalars = self._scalars, {}
            self.output.scalars(values)

    def settle(self) -> None:
        """Check everything, and recover if need be, before something relies on the state. A collective."""
        if self.running and not self.taps.armed and hasattr(self, "layout"):
            if self.guard:
                self.guard.after_validation()
            self.refresh_layout()
            if self.guard:
                self.guard.settle()
            self.validated = False

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.settle()
        if self.running and self.guard and hasattr(self, "layout"):
            self.guard.before_validation()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """The check waits until the module and the other callbacks have put back what they swapped or cast."""
        if self.running and hasattr(self, "layout"):
            self.validated = True
            if self.guard:
                self.guard.validation_ended()

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.taps.close()  # a module can end an epoch from `on_train_batch_start`
        self.settle()
        self.tell("epoch_end")
        self.flush_scalars()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.settle()
        if self.guard:
            self.guard.training_ended()
        elif hasattr(self, "layout"):
            self.read(None)  # what the monitors still wait for
        self._finish(together=True)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        try:
            if self.running and self.guard:
                self.guard.interrupted()
        finally:
            self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        self._finish(together=False)
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]

    def _finish(self, together: bool) -> None:
        if self._undo is None:
            return
        with self._undo:
            self._undo = None
            self.taps.close()
            if not together:
                self.ranks.size = 1  # the other ranks may be gone
            self.tell("finish")
            self.share_findings()
            self.flush_scalars()
            if self.guard:
                self.guard.sum_up()
            self.output.flush()
            for watcher in self._watchers:
                watcher._leave(self.trainer)

    def _run_step(self, *args: Any, **kwargs: Any) -> Any:
        if not self.taps.armed:
            return self._training_step(*args, **kwargs)
        if not self._begun:  # L-BFGS comes here for each evaluation
            self._begun = True
            self._start_step(args)
        losses = self._losses
        output = self.guard.run_step(self._training_step, args) if self.guard else self._training_step(*args, **kwargs)
        if self._losses == losses and (self.ranks.loss_only or not self.layout.module.automatic_optimization):
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if isinstance(loss, Tensor):  # the only loss that a plain `loss.backward()` lets us see
                self.gate.add_loss(self.now.index, loss)
        return output

    def _start_step(self, args: tuple[Any, ...]) -> None:
        step = self.now
        self.refresh_layout()
        if step.index - self.first_step in (1, 2, 16):  # a user's scaler may be made on first use
            self.layout.find_scalers()
        self.fields = {} if not args or isinstance(args[0], Iterator) else batches.tensors_in(args[0])
        new_epoch, self._last_epoch = step.epoch != self._last_epoch, step.epoch
        if changes := self._stages.of_batch(self.fields, new_epoch, self.trainer.is_last_batch):
            self.announce_stage(changes)
        self.high, self._losses = False, 0
        step.args = args
        self.tell("step_start", step)
        if not self.ranks.loss_only:
            self.taps.open(self.layout)

    def _add_loss(self, loss: Tensor) -> None:
        self._losses += 1
        self.gate.add_loss(self.now.index, loss)

    def _check(self, optimizer: Optimizer, scaler: GradScaler | None, asked: Any) -> Reading | None:
        again = self.taps.evaluation > 0
        if again and optimizer.param_groups[0].get("line_search_fn"):  # it may well probe where the loss is infinite
            self.gate.losses.clear()
            return None
        reading = self.read(optimizer, scaler, asked)
        if self.guard:
            self.guard.judge(reading)
        self.gate.updates = []
        if not again:
            usable = not (reading.vetoed or reading.overflow) and math.isfinite(reading.loss or 0.0)
            index = self.layout.index_of(optimizer) or 0
            self.high = usable and self.trend.observe(self.now.index, index, reading.loss, reading.grad_norm)
            self._latest = reading
            self.tell("checked", reading)
        if not reading.vetoed:
            self.gate.updating(optimizer, self.now)
        return reading

    def _before_update(self, reading: Reading) -> None:
        self.tell("before_update", reading)

    def _after_update(self, reading: Reading) -> None:
        self.tell("after_update", reading)

    def _log_reading(self, reading: Reading) -> None:
        values = {"loss": reading.loss, "grad_norm": reading.grad_norm, "loss_scale": reading.scale}
        self.log({name: value for name, value in values.items() if value is not None and math.isfinite(value)})
        if self.guard:
            self.guard.log_counts()
