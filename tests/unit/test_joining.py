"""Joined tensors have the norm of their parts, whatever has become of those since they were grouped."""

import math

import pytest
import torch

from lightning_nanguard.utils import norms
from lightning_nanguard.utils.joining import Joiner


def many():
    torch.manual_seed(0)
    shapes = [(3, 4), (5, 4), (7,), (), (100, 100)]
    return [torch.randn(shape) for shape in shapes for _ in range(10)]


def freed():
    tensor = torch.ones(3, 4)
    tensor.untyped_storage().resize_(0)
    return tensor


def test_small_tensors_of_like_shape_become_one_and_large_ones_stay():
    values = many()
    joined = Joiner().joined(values)
    assert [tensor.numel() for tensor in joined] == [320, 70, 10] + [10_000] * 10
    assert norms.total_norm(joined).item() == pytest.approx(norms.total_norm(values).item())


@pytest.mark.parametrize(
    "replace",
    [
        lambda: torch.full((2, 9), 50.0),
        lambda: torch.full((3, 4), 50.0, dtype=torch.float16),
        lambda: torch.full((3, 4), 50.0).to_sparse(),
        lambda: torch.nn.Parameter(torch.full((3, 4), 50.0)),
        lambda: torch.empty(0, 4),
        freed,
    ],
)
@pytest.mark.parametrize("position", [0, 35])
def test_a_tensor_may_change_its_form_between_calls(replace, position):
    values, joiner = many(), Joiner()
    joiner.joined(values)
    values[position] = replace()
    assert norms.total_norm(joiner.joined(values)).item() == pytest.approx(norms.total_norm(values).item())


def test_a_nan_in_any_one_shows():
    values, joiner = many(), Joiner()
    for index in range(50):
        spoiled = [*values[:index], values[index] * math.nan, *values[index + 1 :]]
        assert norms.total_norm(joiner.joined(spoiled)).isnan()
