"""The interface of a remedy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import ClassVar

from torch import nn
from torch.optim import Optimizer

from lightning_nanguard.layout import Layout
from lightning_nanguard.records import Incident
from lightning_nanguard.steps import Fault, History


@dataclass
class Case:
    """What a remedy is proposed for."""

    incident: Incident
    fault: Fault
    history: History
    layout: Layout
    in_force: list[Remedy]
    can_retry: bool = False


@dataclass
class Remedy:
    """Its fields are plain values, and are all that a checkpoint needs to bring it back.

    Whatever it changes, it registers the way back on the `undo` stack that it is given.
    """

    name: ClassVar[str]
    level: ClassVar[str] = "all"
    once: ClassVar[bool] = False  # it acts on one incident, and does not stay in force
    tried_by_replay: ClassVar[bool] = False
    fix: ClassVar[str]  # the permanent change to make in the user's code

    @classmethod
    def propose(cls, case: Case) -> Iterator[Remedy]:
        """The versions of this remedy that fit the case, the smallest first."""
        raise NotImplementedError

    @property
    def change(self) -> str:
        raise NotImplementedError

    def replaces(self, other: Remedy) -> bool:
        return False

    def attach(self, layout: Layout, undo: ExitStack) -> None:
        """Called when it is adopted, and again after each change of the model."""

    def before_step(self, layout: Layout) -> None:
        pass

    def around_update(self, layout: Layout, optimizer: Optimizer, undo: ExitStack) -> None:
        """Called after the gradients have been checked. `undo` runs when the optimizer has stepped."""

    def around_validation(self, layout: Layout, undo: ExitStack) -> None:
        pass


def widening(place: str, layout: Layout) -> Iterator[str]:
    """A module, then each module around it that can be called, and last the whole LightningModule, as ""."""
    while place:
        module = layout.modules.get(place)
        if module is not None and type(module).forward is not nn.Module.forward:
            yield place
        place = place.rpartition(".")[0]
    yield ""
