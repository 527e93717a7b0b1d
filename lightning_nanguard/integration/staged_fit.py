"""One fit under `ProgressiveResizing`: it enters each stage when it is due, and resizes the batches."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from lightning_nanguard.integration import compat, restage, run_length
from lightning_nanguard.integration.batch_size import BatchSizes
from lightning_nanguard.integration.hooks import HookRelay
from lightning_nanguard.integration.run_length import Length, Span
from lightning_nanguard.stages import resize
from lightning_nanguard.stages.fields import Fields
from lightning_nanguard.stages.plan import Ramp, Size, Stage, Unit
from lightning_nanguard.stages.warm_up import scale_rate
from lightning_nanguard.utils.patches import MethodPatch


@dataclass
class Progress:
    """How far a run has come through its stages.

    Attributes:
        stage: The one in force; -1 before the first.
        began: Its first batch.
        ramp: The share of it that had passed before the latest batch, if its size ramps.
        span: That of the schedulers, once they have been rebuilt.
    """

    stage: int = -1
    began: int = 0
    ramp: float = 0.0
    span: Span | None = None


class StagedFit:
    """A stage is entered when its first batch reaches the device, which is also the case after a resume in mid-epoch.

    Args:
        undo: Takes its patches off the trainer.
    """

    def __init__(
        self, trainer: Any, unit: Unit, stages: list[Stage], fields: Fields, resizes_validation: bool, undo: ExitStack
    ) -> None:
        self._trainer = trainer
        self._unit = unit
        self._stages = stages
        self._fields = fields
        self._resizes_validation = resizes_validation
        self._undo = undo
        self._progress = Progress()
        self._rate_hooks = undo.enter_context(ExitStack())
        self._epoch: int | None = None  # of the latest batch
        self._epoch_length: float | None = None  # when the stage or the fit began
        self._follows_length = False
        self._batch_sizes = None
        if any(stage.batch_size for stage in stages):
            self._batch_sizes = BatchSizes(trainer, self._batch_size_in, undo)

    def start(self, progress: Progress) -> None:
        """Make the model and the optimizers as they were at `progress`, which is then kept up to date."""
        trainer = self._trainer
        for stage in self._stages:
            for name in (*stage.freeze, *stage.unfreeze):
                restage.find(trainer.lightning_module, name)
        self._progress = progress
        progress.stage = max(progress.stage, self._stage_at(0))
        passed = self._stages[: progress.stage + 1]
        self._set_trainable(passed)
        has_own_length = self._batch_sizes or any(stage.restarts_schedule for stage in self._stages)
        if progress.span or (progress.began and any(stage.changes_optimizers for stage in passed)):
            self._note_rebuild(restage.rebuild(trainer, progress.span or Span(None, None, None)))
        elif has_own_length or any(stage.changes_optimizers for stage in passed):
            self._note_rebuild(restage.restart_schedules(trainer, self._left()))
            self._refuse_schedule_of_another_length()
        self._undo.enter_context(MethodPatch(trainer.strategy, "batch_to_device", self._transfer))

    def _transfer(self, transfer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        batch = transfer(*args, **kwargs)
        trainer = self._trainer
        if trainer.training:
            if self._epoch is None and batch is not None:
                self._try_all_stages(batch)
            self._advance()
        elif not self._resizes_validation or trainer.state.fn != "fit":
            return batch
        size = self._size()
        return batch if size is None or batch is None else self._resized(batch, size)

    def _resized(self, batch: Any, size: Size | Ramp) -> Any:
        loader = self._trainer.train_dataloader if self._trainer.training else self._trainer.val_dataloaders
        return resize.batch(batch, size, self._fields, getattr(loader, "batch_size", None))

    def _try_all_stages(self, batch: Any) -> None:
        """A wrong name must not wait for the stage that first uses it."""
        for size in {stage.size for stage in self._stages} - {None}:
            self._resized(batch, size)
        if self._batch_sizes:
            self._batch_sizes.batches_in(self._stages[-1].start)

    def _advance(self) -> None:
        trainer = self._trainer
        progress = self._progress
        done = compat.batches_done(trainer)
        self._epoch_length = self._epoch_length or trainer.num_training_batches
        due = self._stage_at(trainer.current_epoch if self._unit == Unit.EPOCH else done)
        if due > progress.stage:
            self._enter(due)
            progress.began = done
        elif self._follows_length and trainer.current_epoch != self._epoch and self._schedule_would_miss_its_end():
            self._announce("a schedule of another length")
            self._note_rebuild(restage.continue_schedules(trainer, self._left()))
        self._epoch = trainer.current_epoch
        if progress.stage < 0:
            return
        stage = self._stages[progress.stage]
        progress.ramp = self._share_of_stage(done) if stage.ramp_by else 0.0
        self._rate_hooks.close()
        if (factor := stage.rate_factor(done - progress.began)) != 1:
            for optimizer in trainer.optimizers:
                scale_rate(optimizer, factor, self._rate_hooks)

    def _enter(self, index: int) -> None:
        trainer = self._trainer
        entered = self._stages[self._progress.stage + 1 : index + 1]
        self._announce(f"stage {index} of ProgressiveResizing")
        self._progress.stage = index
        self._set_trainable(entered)
        if restage.span_of(trainer) is None:
            is_outdated = trainer.num_training_batches != self._epoch_length and bool(trainer.lr_scheduler_configs)
        else:
            is_outdated = self._follows_length and self._schedule_would_miss_its_end()
        self._epoch_length = trainer.num_training_batches
        if any(stage.restarts_schedule for stage in entered):
            self._note_rebuild(restage.restart_schedules(trainer, self._left()))
        elif is_outdated or any(stage.changes_optimizers for stage in entered):
            self._note_rebuild(restage.continue_schedules(trainer, self._left()))

    def _announce(self, change: str) -> None:
        relay = HookRelay.of(self._trainer)
        if relay and relay.session:
            relay.session.engine.flush()
            relay.session.fit.observer.announce_stage([change])

    def _set_trainable(self, stages: list[Stage]) -> None:
        for stage in stages:
            restage.set_trainable(self._trainer.lightning_module, stage.freeze, stage.unfreeze)

    def _note_rebuild(self, read: set[str]) -> None:
        span = restage.span_of(self._trainer)
        self._progress.span = span if self._trainer.lr_scheduler_configs else None
        self._follows_length = restage.follows_length(self._trainer, read)

    def _schedule_would_miss_its_end(self) -> bool:
        """As it does when the user's own loader changes its length, or a resumed run is given more epochs."""
        span = restage.span_of(self._trainer)
        left = self._left().updates
        if span is None or span.ends_at is None or left is None:
            return False
        return span.ends_at != run_length.updates_done(self._trainer) + left

    def _refuse_schedule_of_another_length(self) -> None:
        span = self._progress.span
        if self._batch_sizes is None or self._follows_length or span is None or span.updates is None:
            return
        for config in self._trainer.lr_scheduler_configs:
            total = getattr(config.scheduler, "total_steps", None)
            if config.interval == "step" and config.frequency == 1 and total and abs(total - span.updates) > 1:
                raise ValueError(
                    f"{type(config.scheduler).__name__} is built for {total} updates, and with the stages' batch sizes "
                    f"there are {span.updates}. Give it total_steps=self.trainer.estimated_stepping_batches"
                )

    def _left(self) -> Length:
        """Until the next fresh schedule, or the end of the run."""
        later = self._stages[self._progress.stage + 1 :]
        end = next((stage.start for stage in later if stage.restarts_schedule), None)
        if self._unit == Unit.STEP:
            return run_length.remaining(self._trainer, end_batch=end)
        batches_in = self._batch_sizes.batches_in if self._batch_sizes else None
        return run_length.remaining(self._trainer, batches_in, end_epoch=end)

    def _size(self) -> Size | Ramp:
        progress = self._progress
        if progress.stage < 0:
            return None
        stage = self._stages[progress.stage]
        if stage.ramp_by is None:
            return stage.size
        return Ramp(stage.size, self._stages[progress.stage + 1].size, progress.ramp, stage.ramp_by)

    def _share_of_stage(self, batches_done: int) -> float:
        trainer = self._trainer
        stage, following = self._stages[self._progress.stage : self._progress.stage + 2]
        now: float = batches_done
        if self._unit == Unit.EPOCH:
            length = trainer.num_training_batches
            in_epoch = trainer.fit_loop.epoch_loop.batch_progress.current.processed
            now = trainer.current_epoch + (in_epoch / length if math.isfinite(length) else 0)
        return (now - stage.start) / (following.start - stage.start) + 1e-9  # a third times 3 must not round down

    def _stage_at(self, now: int) -> int:
        return sum(stage.start <= now for stage in self._stages) - 1

    def _batch_size_in(self, epoch: int) -> int | None:
        index = self._stage_at(epoch)
        return self._stages[index].batch_size if index >= 0 else None
