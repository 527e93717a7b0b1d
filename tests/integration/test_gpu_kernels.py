"""Ways of a GPU's kernels that a diagnosis must not mistake for a fault. Stand-ins follow the rules of their source."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_nanguard import NaNGuard
from tests import kit
from tests.kit import INF, Net, data


class Sign(torch.autograd.Function):
    """As a Triton kernel does, it fills an empty tensor past the dispatcher."""

    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        result.numpy()[:] = x.numpy() / abs(x.numpy())
        return result


class WithKernel(Net):
    def forward(self, x):
        return super().forward(Sign.apply(x))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_custom_kernel_is_blamed_for_the_nan_that_it_makes_and_not_for_one_that_it_passes_on():
    batches = data(4, {1: "input"})
    batches[3]["x"][5, 1] = 0.0
    kit.fit(WithKernel(), batches, guard := NaNGuard())
    passed_on, made = guard.incidents
    assert (passed_on.cause, passed_on.place, passed_on.samples) == ("bad-input", "x", (3,))
    assert (made.line, made.samples) == (kit.line_of(Sign.forward, "empty_like"), (5,))
    assert "custom kernel" in made.explanation and made.cause != "corrupt-state"


def padded_attention(query, key, value, *_, **__):
    """CUDA's memory-efficient kernel pads its logsumexp with infinities, to a multiple of 32."""
    scores = query.float() @ key.float().mT
    logsumexp = F.pad(scores.logsumexp(-1), (0, -query.shape[2] % 32), value=INF)
    return (scores.softmax(-1) @ value.float()).to(query.dtype), logsumexp, torch.tensor(0), torch.tensor(0)


def padded_attention_backward(gradient, query, key, value, bias, output, logsumexp, *_, **__):
    dtype = query.dtype
    gradient, query, key, value, output = (each.float() for each in (gradient, query, key, value, output))
    weights = (query @ key.mT - logsumexp[..., : query.shape[2], None]).exp()
    of_scores = weights * (gradient @ value.mT - (gradient * output).sum(-1, keepdim=True))
    return *(each.to(dtype) for each in (of_scores @ key, of_scores.mT @ query, weights.mT @ gradient)), None


class Attending(Net):
    def __init__(self):
        super().__init__(lambda weights: torch.optim.SGD(weights, lr=0.0))
        self.operands = nn.ParameterList(3 * torch.randn(1, 1, 31, 4) for _ in range(3))

    def loss(self, batch):
        output, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(*self.operands, None, True)
        return output.float().sum() * (60000 if self.global_step == 1 else 1)


def test_the_padding_of_attention_is_no_origin():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", padded_attention, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", padded_attention_backward, "CPU")
        kit.fit(Attending(), data(2), guard := NaNGuard(), precision="16-true")
    assert guard.incidents[0].cause == "precision-overflow" and "behind" not in guard.incidents[0].evidence
