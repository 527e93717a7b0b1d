"""Tensors that are not what they seem: wrapper subclasses, freed views, and expired outputs of CUDA graphs."""

import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils._pytree import tree_map_only

from lightning_nanguard import NaNGuard
from lightning_nanguard.integration.hooks import HookRelay
from lightning_nanguard.utils.rng import RNGState
from tests import kit
from tests.kit import NAN, At, Net, data


class Quantized(torch.Tensor):
    """As torchao's classes, it implements a few ops and raises for all others."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes = codes
        self.scale = scale

    @classmethod
    def of(cls, values):
        scale = values.abs().amax().view(1) / 127 + 1e-12
        return cls((values / scale).round().to(torch.int8), scale)

    def expanded(self):
        return self.codes * self.scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, *_):
        return cls(**inner)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scale)
        if op is torch.ops.aten.mul.Tensor:
            return op(*tree_map_only(cls, cls.expanded, args))
        raise NotImplementedError(op)


class QuantizedMomentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            kept = self.state[parameter].setdefault("momentum", Quantized.of(torch.zeros_like(parameter)))
            new = Quantized.of(0.9 * kept.expanded() + parameter.grad)
            kept.codes.copy_(new.codes)
            kept.scale.copy_(new.scale)
            parameter.data -= 0.05 * kept.expanded()


class WithFrozenGain(Net):
    def __init__(self):
        super().__init__(QuantizedMomentum)
        self.gain = nn.Parameter(Quantized.of(torch.rand(4) + 1), requires_grad=False)

    def forward(self, x):
        return super().forward(x * self.gain)


def contents(fitted):
    module = fitted.lightning_module
    wrapped = [module.gain, *(entry["momentum"] for entry in fitted.optimizers[0].state.values())]
    return [[each.codes, each.scale] for each in wrapped], [each.detach() for each in module.head.parameters()]


@pytest.mark.parametrize(
    ("damage", "place"),
    [(kit.poison, "head.weight"), (lambda _, module: module.gain.scale.fill_(NAN), "gain")],
    ids=["plain-weight", "scale-of-a-wrapper"],
)
def test_wrappers_are_checked_and_rolled_back_by_their_parts(damage, place):
    guard, batches = NaNGuard(), data(12)
    guarded = contents(kit.fit(WithFrozenGain(), batches, guard, At([9], damage)))
    assert [(each.action, each.place, each.restored_step) for each in guard.incidents] == [("rollback", place, 8)]
    kit.assert_same(guarded, contents(kit.fit(WithFrozenGain(), kit.without(batches, 8, 9, 10))))


class Graphed(Net):
    """Keeps an output, whose memory it refuses from the next step on. Only CUDA builds have the graphs' own switch."""

    last = None

    def training_step(self, batch, batch_idx):
        if self.last is not None:
            self.seen = self.last.tolist()
            torch._C._set_throw_on_mutable_data_ptr(self.last)
        self.earlier = self.last
        self.last = batch["y"] * 2
        return super().training_step(batch, batch_idx)


def test_an_expired_output_is_passed_over_and_a_skip_gives_its_values_back():
    batches, model, guard = data(8, {6: "loss"}), Graphed(), NaNGuard(diagnosis_seconds=0)
    kit.fit(model, batches, guard)
    assert kit.brief(guard) == [(6, "forward", "skip")]
    assert model.seen == (batches[5]["y"] * 2).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_view_whose_memory_was_freed_is_passed_over(dtype):
    """As in a model that offloads some of its layers, and empties their storage meanwhile."""

    class Offloading(Net):
        def on_train_start(self):
            flat = torch.ones(16, dtype=dtype)
            self.register_buffer("table", flat[4:8], persistent=False)
            self.spare = nn.Parameter(flat[8:], requires_grad=False)
            flat.untyped_storage().resize_(0)

        def on_train_end(self):
            del self.table, self.spare

    kit.fit(Offloading(), data(8, {2: "loss"}), guard := NaNGuard(), At([5], kit.poison))
    assert [(each.cause, each.action) for each in guard.incidents] == [
        ("domain-error", "skip"),
        ("corrupt-state", "rollback"),
    ]


class SingleDeviceXLAStrategy(SingleDeviceStrategy):
    """Stands in for the real one. It trains on the CPU, and torch has no module for the device, as for XLA."""

    __module__ = "lightning.pytorch.strategies.single_xla"


def test_a_fit_under_xla_has_its_loss_checked():
    def on_xla(trainer, module):
        HookRelay.of(trainer).session.loop.device = torch.device("xla", 0)

    guard = NaNGuard(monitors=False)
    fitted = kit.fit(Net(), data(4, {3: "loss"}), guard, At([0], on_xla), strategy=SingleDeviceXLAStrategy())
    assert fitted.global_step == 4 and kit.brief(guard) == [(3, "forward", "report")]


def test_a_device_whose_generator_torch_cannot_read_keeps_the_hosts():
    xla = torch.device("xla")
    state, drawn = RNGState.capture(xla), torch.rand(3)
    state.restore(xla)
    assert state.accelerator is None and torch.rand(3).equal(drawn)
