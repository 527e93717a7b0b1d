"""A trainer that never runs, for the steps of a saved incident to find what they ask of theirs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from importlib import import_module
from typing import Any

import torch

from lightning_nanguard.core.enums import Split
from lightning_nanguard.core.loop import StepSettings
from lightning_nanguard.integration import compat
from lightning_nanguard.integration.cli_config import without_banner
from lightning_nanguard.integration.namespaces import is_a, namespace_of
from lightning_nanguard.utils.rng import RNGState

_STAGES = {Split.TRAIN: "training", Split.VALIDATION: "validating", Split.TEST: "testing", Split.PREDICT: "predicting"}
_SETUP_STAGES = {Split.TEST: "test", Split.PREDICT: "predict"}  # as `setup` is told them. All others are "fit".


@contextmanager
def attached_trainer(module: Any, settings: StepSettings, split: Split, data: Any) -> Iterator[Any]:
    """With `data`, the module is also set up as a fit would do it."""
    trainer = _idle_trainer(module, settings)
    with ExitStack() as undo:
        undo.callback(RNGState.capture(module.device).restore, module.device)
        stage = _SETUP_STAGES.get(split, "fit")
        compat.enter_stage(trainer, stage, _STAGES[split])
        undo.callback(setattr, module, "trainer", None)
        module.trainer = trainer
        trainer.strategy.connect(module)
        is_datamodule = is_a(data, "LightningDataModule")
        compat.attach_datamodule(trainer, data if is_datamodule else None)
        if is_datamodule:
            undo.callback(setattr, data, "trainer", None)
            data.setup(stage)
        if is_datamodule or data is module:
            module.setup(stage)
            module.configure_model()
            module.to(trainer.strategy.root_device)
        trainer.precision_plugin.convert_module(module)
        yield trainer


def _idle_trainer(module: Any, settings: StepSettings) -> Any:
    pl = import_module(namespace_of(module))
    device_type = module.device.type
    own_settings: dict[str, Any] = {}  # of a library's subclass of Trainer, which its steps may read
    with suppress(RuntimeError, TypeError):  # the module has no trainer
        own_settings = vars(module.trainer)
    options = asdict(settings)
    batches_per_epoch = options.pop("num_training_batches")
    if settings.precision == "16-mixed":  # which the Trainer would turn into bf16 on the CPU
        del options["precision"]
        options["plugins"] = [pl.plugins.MixedPrecision("16-mixed", device_type, torch.amp.GradScaler(device_type))]

    class IdleTrainer(pl.Trainer):  # type: ignore[name-defined]
        """Steps and schedulers ask for the length of the run, which needs the data loader."""

        num_training_batches = batches_per_epoch
        estimated_stepping_batches = _planned_updates(settings)

    with without_banner():
        strategy = pl.strategies.SingleDeviceStrategy(module.device)
        trainer = IdleTrainer(strategy=strategy, accelerator="cpu", barebones=True, **options)
    for name, value in own_settings.items():
        if not name.startswith("_") and name not in vars(trainer) and not hasattr(IdleTrainer, name):
            setattr(trainer, name, value)
    return trainer


def _planned_updates(settings: StepSettings) -> int:
    limits = [settings.max_steps] if settings.max_steps > 0 else []
    if (settings.max_epochs or 0) > 0 and math.isfinite(settings.num_training_batches):
        per_epoch = math.ceil(settings.num_training_batches / settings.accumulate_grad_batches)
        limits.append(per_epoch * (settings.max_epochs or 0))
    return min(limits, default=10**6)
