"""`replay`: an incident again, from its folder, on code and data that the user may have mended."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from lightning_nanguard.core import batches
from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Cause, Phase, Split
from lightning_nanguard.core.loop import StepSettings
from lightning_nanguard.core.new_settings import Edit
from lightning_nanguard.core.setup import OptimizerSetup
from lightning_nanguard.core.state.tracker import StateTracker
from lightning_nanguard.diagnosis import fidelity
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.diagnosis.diagnose import diagnose
from lightning_nanguard.diagnosis.edited_model import Differences, EditedModel
from lightning_nanguard.diagnosis.verification import Answer, Verification, Verifier, with_state
from lightning_nanguard.formats import incident_folder
from lightning_nanguard.formats.saved_step import SavedStep
from lightning_nanguard.integration import compat, saved_batch
from lightning_nanguard.integration.cli_config import Project, without_banner
from lightning_nanguard.integration.loop import LightningLoop
from lightning_nanguard.integration.namespaces import is_a, namespace_of
from lightning_nanguard.records import Experiment, Incident
from lightning_nanguard.reporting import text
from lightning_nanguard.reporting.incidents import to_incident
from lightning_nanguard.utils.errors import brief
from lightning_nanguard.utils.rng import RNGState

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

_STAGES = {Split.TRAIN: "training", Split.VALIDATION: "validating", Split.TEST: "testing", Split.PREDICT: "predicting"}
_SETUP_STAGES = {Split.TEST: "test", Split.PREDICT: "predict"}  # as `setup` is told them. All others are "fit".


def replay(folder: str | os.PathLike[str], module: LightningModule, *, data: Any = None) -> Incident:
    """Run the step of a saved incident on `module`, and diagnose it afresh.

    The result's `verdict` is "fixed", "still fails" or "cannot tell". Its cause is `not-reproduced` if the step is
    finite.

    Args:
        module: A new instance of the model, on the device to replay on. It is loaded with the state of the failed
            step, and keeps it. Settings that you have changed, and parameters that you have added, stay as they are.
        data: The data module, loader or data set, to test a fix of the data: the samples are loaded again by index.
    """
    return _replay(incident_folder.read_step(os.fspath(folder), module.device), module, data, {})


def replay_project(folder: str, project: Project) -> Incident:
    """On the kind of device that the step failed on, if this machine has one."""
    saved = incident_folder.read_step(folder, None)
    project.module.to(saved.device)
    settings = dict(project.settings)
    if (saved.device_type, settings.get("precision"), saved.settings.precision) == ("cpu", "16-mixed", "bf16-mixed"):
        del settings["precision"]  # Lightning has made the one of the other
    return _replay(saved, project.module, project.datamodule or project.module, settings)


def _replay(saved: SavedStep, module: Any, data: Any, new_settings: Mapping[str, Any]) -> Incident:
    settings = replace(saved.settings, **new_settings)
    with _attached_trainer(module, settings, saved.fault.split, data) as trainer:
        loop = LightningLoop(trainer)
        fresh = StateTracker(loop.topology)
        has_new_precision = settings.precision != saved.settings.precision
        model = EditedModel(saved, fresh.model, fresh.inventory, keeps_dtype=has_new_precision)
        model.load()
        model.differences.edits += _trainer_edits(saved.settings, loop.settings, new_settings)
        setups = _add_optimizers(trainer, loop, saved, model)
        record = saved.record
        if record and record.args and has_new_precision:
            record = replace(record, args=(_in_new_precision(trainer, record.batch), *record.args[1:]))
        good = saved.last_good
        context = DiagnosisContext(
            loop=loop,
            tracker=StateTracker(loop.topology),
            fault=saved.fault,
            records=(record,) if record else (),
            history=saved.history,
            last_good=good
            and replace(good, weights=model.renamed(good.weights), optimizer_state=model.renamed(good.optimizer_state)),
            allowed=saved.allowed,
            sample_id_field=saved.sample_id_field,
            code_is_unchanged=False,
        )
        verification = Verifier(context, saved, model, setups).verify(list(saved_batch.sources(saved, trainer, data)))
        return _rendered(context, verification, model.differences)


def _rendered(context: DiagnosisContext, verification: Verification, differences: Differences) -> Incident:
    doubt = verification.reason if verification.answer is Answer.CANNOT_TELL else None
    if verification.is_finite:
        diagnosis = replace(
            Diagnosis.without_replay(context.fault, context.history),
            cause=Cause.NOT_REPRODUCED,
            explanation=f"{verification.answer.value.capitalize()}: {verification.reason}.",
            experiments=(Experiment(fidelity.AGAIN, "finite", True),),
            unfaithful=doubt,
        )
    else:
        records = [verification.record] if verification.record else context.records
        diagnosis = diagnose(replace(context, records=tuple(with_state(context, record) for record in records)))
        diagnosis = replace(diagnosis, incomplete=doubt) if diagnosis.cause is Cause.UNKNOWN and doubt else diagnosis
    changes = list(map(str, differences.edits))
    for verb, names in (("added", differences.added), ("removed", differences.removed)):
        changes += [f"{verb} {text.listed(names)}"] if names else []
    notes = {"verdict": verification.reason} | ({"changed": "; ".join(changes)} if changes else {})
    return replace(to_incident(diagnosis.with_notes(notes)), verdict=verification.answer.value)


@contextmanager
def _attached_trainer(module: Any, settings: StepSettings, split: Split, data: Any) -> Iterator[Any]:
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


def _trainer_edits(old: StepSettings, new: StepSettings, given: Mapping[str, Any]) -> list[Edit]:
    pairs = {key: (getattr(old, key), getattr(new, key)) for key in given if getattr(old, key) != given[key]}
    return [Edit("the trainer", key, then, now) for key, (then, now) in pairs.items() if now not in (then, None)]


def _add_optimizers(trainer: Any, loop: LightningLoop, saved: SavedStep, model: EditedModel) -> list[OptimizerSetup]:
    module = trainer.lightning_module
    if module.automatic_optimization and saved.fault.phase is not Phase.OPTIMIZER:
        trainer.optimizers = [torch.optim.SGD(module.parameters())]  # nothing is updated
        return []
    try:
        trainer.strategy.setup_optimizers(trainer)
    except Exception as error:
        message = f"this incident needs the module's optimizers, and building them raised {brief(error)}"
        raise ValueError(message) from error
    index = StateTracker(loop.topology).model
    setups = [OptimizerSetup.of(optimizer, index.topology.schedulers) for optimizer in index.optimizers.main]
    model.load_optimizers(index, setups)
    return setups


def _in_new_precision(trainer: Any, batch: Any) -> Any:
    widened = batches.map_tensors(batch, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor)
    return trainer.precision_plugin.convert_input(widened)
