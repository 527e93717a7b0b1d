"""What an incident's folder needs of a failed step."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from lightning_nanguard.core import batches
from lightning_nanguard.core.diagnosis import Diagnosis
from lightning_nanguard.core.enums import Phase
from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.core.optimizer_index import state_of
from lightning_nanguard.core.setup import attribute_nodes, numbers_in, plain, schedulers_of
from lightning_nanguard.core.state.nodes import Attributes
from lightning_nanguard.core.state.places import Place, Role
from lightning_nanguard.core.state.saved import SavedState
from lightning_nanguard.core.steps import StepRecord
from lightning_nanguard.diagnosis.context import DiagnosisContext
from lightning_nanguard.formats import values as stored_values
from lightning_nanguard.formats.saved_step import SavedDelivery, SavedPart, SavedStep

_LARGE = 2**16  # elements. A constant buffer of more is stored with the frozen weights.


def saved_step(context: DiagnosisContext, diagnosis: Diagnosis) -> SavedStep:
    """Of the context's last step."""
    model = context.model
    fault = context.fault
    record = context.records[-1] if context.records else None
    before = record.state if record and fault.phase.is_in_model else None
    before = before or SavedState.capture(context.tracker.walk())
    values = before.values()
    in_update = fault.phase is Phase.OPTIMIZER
    optimizer_state = state_of(context.optimizer) if in_update else {}
    constants = _constants(context, before)
    verdict = context.verdicts.get(record.position) if record else None
    buffers = {name: values.get(name, buffer) for name, buffer in model.buffers().items()}
    unmoved = {name for name, weight in model.parameters.items() if not _is_trained(weight, name, model)}
    return SavedStep(
        fault=fault,
        history=context.history,
        settings=context.loop.settings,
        record=record,
        weights={name: context.weights.get(name, weight).detach() for name, weight in model.parameters.items()},
        buffers=buffers,
        trainable=model.trainable,
        evaluating=_evaluating(model, record.state if record and record.state else before),
        attributes=_attributes(before),
        idle_gradients=model.idle_gradients(),
        groups=[
            [{**group, "params": list(map(model.name, group["params"]))} for group in optimizer.param_groups]
            for optimizer in model.optimizers.main
        ],
        optimizer_state={
            model.name(weight): entry for weight, entry in optimizer_state.items() if isinstance(entry, dict)
        },
        last_good=context.last_good if in_update else None,
        allowed=set(context.allowed),
        sample_id_field=context.sample_id_field,
        device=context.loop.device,
        device_type=context.loop.device.type,
        unmoved=unmoved | {name for name in constants & buffers.keys() if buffers[name].numel() > _LARGE},
        constants=constants,
        optimizers=context.loop.setup.optimizers,
        schedule_positions=[_schedule_position(optimizer, model) for optimizer in model.optimizers.main],
        delivery=_delivery(context, record),
        unsaved_fields=stored_values.unsaved(record.batch) if record else (),
        failing_start=diagnosis.failing_start,
        is_resumed=context.loop.setup.is_resumed,
        failed_by_chance=bool(verdict and verdict.blame and verdict.blame.is_by_chance),
        hooks_were_at_fault=bool(record and record.evaluation and record.evaluation.afterwards),
    )


def _is_trained(weight: Tensor, name: str, model: ModelIndex) -> bool:
    return name in model.trainable and (id(weight) in model.optimizers.optimized or model.topology.manual)


def _constants(context: DiagnosisContext, before: SavedState) -> set[str]:
    """The attributes, buffers and parameters that neither the run nor a checkpoint is known to have changed."""
    model = context.model
    setup = context.loop.setup
    history = context.tracker.history

    def is_unchanged(place: Place) -> bool:
        return not history.follows_batches(place) and not history.was_set_by_hook_since(place, -1)

    places = [node.place.attribute(key) for node in attribute_nodes(before.inventory) for key in node.keys]
    places += [found.place for found in before.inventory.tensors if found.place.role is Role.BUFFER]
    paths = {place.path for place in places if is_unchanged(place) and not model.is_running_statistic(place.path)}
    paths -= {path for path, value in numbers_in(before.inventory).items() if setup.numbers.get(path, value) != value}
    paths &= _attributes(before).keys() | model.buffer_owners.keys()
    is_untrained = context.fault.step == 0 and not setup.is_resumed
    return paths | {name for name in model.parameters if is_untrained or name not in model.trainable}


def _schedule_position(optimizer: Any, model: ModelIndex) -> int | None:
    schedulers = schedulers_of(optimizer, model.topology.schedulers)
    position = plain(getattr(schedulers[0], "last_epoch", None)) if schedulers else None
    return position if isinstance(position, int) else None


def _delivery(context: DiagnosisContext, record: StepRecord | None) -> SavedDelivery | None:
    """The batch is kept a second time only if hooks of the user's have had it since."""
    if record is None or record.delivery is None:
        return None
    delivery = record.delivery
    return SavedDelivery(
        parts=[
            SavedPart(part.loader.name, part.loader.path, part.loader.size, part.indices) for part in delivery.parts
        ],
        batch=delivery.batch if delivery.rng else None,
        rng=delivery.rng,
        had_data_module=bool(context.loop.other_state()),
    )


def _attributes(before: SavedState) -> dict[str, Any]:
    """The numbers and the tensors of the user's modules and their helper objects."""

    def as_it_was(tensor: Tensor) -> Tensor:
        return before.tensor_copies.get(id(tensor), tensor)

    with_tensors = {found.place.slot for found in before.inventory.tensors if found.place.role is Role.ATTRIBUTE}
    numbers = numbers_in(before.inventory)
    attributes = {}
    for node in attribute_nodes(before.inventory):
        for key, value in zip(node.keys, node.members):
            path = node.place.attribute(key).path
            if key not in node.ignored and (path in numbers or path in with_tensors):
                attributes[path] = batches.map_tensors(value, as_it_was)
    return attributes


def _evaluating(model: ModelIndex, state: SavedState) -> list[str]:
    """As in the step: by now, validation may have begun."""
    nodes = {id(node.container): node for node in state.inventory.nodes if isinstance(node, Attributes)}
    evaluating = []
    for name, module in model.modules.items():
        node = nodes.get(id(vars(module)))
        then = dict(zip(node.keys, node.members)) if node else {}
        if not then.get("training", module.training):
            evaluating.append(name)
    return evaluating
