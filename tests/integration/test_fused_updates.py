"""A fused optimizer's update is one op over the lists of all parameters. Its diagnosis must stay within bounds."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_nanguard import NaNGuard
from lightning_nanguard.diagnosis import context
from tests import kit
from tests.kit import Net, data


class Many(Net):
    """The first gradients of `late` are 0, at step 1, so that Adam without an epsilon divides 0 by 0."""

    def __init__(self, count):
        super().__init__(lambda weights: torch.optim.Adam(weights, eps=0.0, fused=True), norm=False)
        self.late = nn.ParameterList(torch.ones(3) for _ in range(count))

    def loss(self, batch):
        return super().loss(batch) + (0 * torch.cat(list(self.late)).sum() if self.global_step == 1 else 0)


@pytest.fixture
def diagnose(monkeypatch):
    """Gives the incident and the host reads of a run, on a clock in which each read takes a second."""
    clock, item = SimpleNamespace(reads=0, monotonic=lambda: clock.reads), torch.Tensor.item

    def counted(tensor):
        clock.reads += 1
        return item(tensor)

    def run(count, seconds):
        clock.reads = 0
        kit.fit(Many(count), data(4), guard := NaNGuard(diagnosis_seconds=seconds))
        return guard.incidents[0], clock.reads

    monkeypatch.setattr(torch.Tensor, "item", counted)
    monkeypatch.setattr(context, "time", clock)
    return run


def test_the_reads_grow_with_the_parameters_and_end_at_the_deadline(diagnose):
    (_, few), (incident, many) = diagnose(10, 1e6), diagnose(20, 1e6)
    assert incident.op == "fused_adam" and many < 2 * few

    _, without = diagnose(20, 1e-9)
    allowed = (many - without) // 2
    incident, reads = diagnose(20, allowed)
    assert "diagnosis_seconds ran out" in incident.evidence["partial"]
    assert reads - without < 1.2 * allowed
