"""`replay`: an incident again, from its folder, on code and data that the user may have mended."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from lightning_nanguard.core import batches
from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Cause, Phase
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
from lightning_nanguard.integration import saved_batch
from lightning_nanguard.integration.cli_config import Project
from lightning_nanguard.integration.idle_trainer import attached_trainer
from lightning_nanguard.integration.loop import LightningLoop
from lightning_nanguard.records import Experiment, Incident
from lightning_nanguard.reporting import text
from lightning_nanguard.reporting.incidents import to_incident
from lightning_nanguard.utils.errors import brief

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule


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
    with attached_trainer(module, settings, saved.fault.split, data) as trainer:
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
