"""A device type "sim" for a machine without a GPU, in Python only, on torch's PrivateUse1 helper.

Its tensors are plain `torch.Tensor`s with storage, views and addresses. The bytes lie in host memory, and the CPU's
kernels compute them. As CUDA does, it refuses operands on two devices, runs backward on a thread of its own, and has
its own random numbers.

It has no pinned memory. So a non-blocking `copy_` is complete at once, torch refuses `.to("cpu", non_blocking=True)`,
and `_foreach_copy_` counts as no sync: on CUDA a snapshot is queued with it into pinned memory. On a side stream that
op runs as late as it may, when something waits for the stream.

Importing this module registers the device. That must come before the process's first backward pass, and cannot be
undone. Tests get it from the fixtures of tests/device/conftest.py, which run them in a process of their own.
"""

import functools
import inspect
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed import fake_pg
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_ASSERT = "CUDA error: device-side assert triggered\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"
_ASSERTING_ON_INDICES = ("index", "gather", "scatter", "embedding", "nll_loss")
_ASSERTING = (*_ASSERTING_ON_INDICES, "binary_cross_entropy", "multinomial", "bernoulli", "poisson")
_SYNCING = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2")
_METADATA_ONLY = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_")

# These have a composite kernel that would win, or are reached past a dispatch mode, where a fallback is not found.
_BEYOND_THE_FALLBACK = (
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    aten._foreach_norm.Scalar,
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten._copy_from.default,
)

# A part of CUDA's two lists, which are in torch/include/ATen/autocast_mode.h.
_AUTOCAST_DOWN = "linear matmul mm bmm addmm baddbmm einsum conv1d conv2d scaled_dot_product_attention"
_AUTOCAST_UP = "exp expm1 log log1p reciprocal rsqrt softplus layer_norm group_norm nll_loss mse_loss sum"
_AUTOCAST_UP_OVERLOADS = (aten.softmax.int, aten.log_softmax.int, aten.pow.Tensor_Scalar, aten.sum.dim_IntList)


@dataclass
class State:
    """What the device has counted, and the limits of real devices that a test can switch on."""

    syncs: Counter = field(default_factory=Counter)  # by op, and by the line of the package that asked
    ops: Counter = field(default_factory=Counter)
    bytes_held: int = 0
    peak_bytes: int = 0
    capacity: int | None = None  # in bytes
    has_float64: bool = True  # MPS has none
    asserts: bool = False  # whether a bad index is a device-side assert, after which every op fails
    has_asserted: bool = False
    on_side_stream: bool = False
    queued_copies: list = field(default_factory=list)


state = State()
_generator = torch.Generator()


def reset():
    """Start a test afresh. Tensors that are still alive go on counting."""
    vars(state).update(vars(State(bytes_held=state.bytes_held, peak_bytes=state.bytes_held)))
    _generator.manual_seed(1)


def trainer_options():
    return {"accelerator": SimulatedAccelerator(), "strategy": SingleDeviceStrategy(DEVICE), "devices": 1}


@contextmanager
def first_of_two_ranks():
    """Yields the options of a trainer under DDP. The other rank is torch's fake one, so collectives can be counted."""
    dist.Backend.register_backend("sim-peer", fake_pg._create_fake_pg, extended_api=True, devices=["cpu", "sim"])
    dist.init_process_group("sim-peer", rank=0, world_size=2, store=dist.HashStore())
    strategy = _DDP(parallel_devices=[DEVICE, DEVICE], cluster_environment=_LaunchedAlready())
    try:
        yield {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
    finally:
        dist.destroy_process_group()


def host_view(tensor):
    """The same bytes as a CPU tensor. A write through it is one that the dispatcher does not see on the device."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return _point(torch.empty(0, dtype=tensor.dtype), tensor.untyped_storage().memory, like=tensor)


class SimulatedAccelerator(Accelerator):
    """What Lightning needs to know of the device."""

    setup_device = teardown = lambda *_: None
    parse_devices = staticmethod(lambda devices: 1)
    get_parallel_devices = staticmethod(lambda devices: [DEVICE])
    auto_device_count = staticmethod(lambda: 1)
    is_available = staticmethod(lambda: True)
    name = staticmethod(lambda: "sim")


class _DDP(DDPStrategy):
    def _setup_model(self, model):
        """Without Lightning's stream of CUDA's, and without an average of the gradients, which the fake rank lacks."""
        wrapper = DistributedDataParallel(model)
        wrapper.register_comm_hook(None, noop_hook)
        return wrapper


class _LaunchedAlready(LightningEnvironment):
    creates_processes_externally = True


class _Stream:
    def __init__(self, device=None, is_main=False):
        self.is_main = is_main

    def wait_stream(self, other):
        if not other.is_main:
            _finish_copies()


class _Event:
    def __init__(self, enable_timing=False):
        pass

    record = synchronize = lambda *_: None
    elapsed_time = staticmethod(lambda other: 0.0)


@contextmanager
def _using(stream):
    state.on_side_stream = not stream.is_main
    try:
        yield
    finally:
        state.on_side_stream = False


@torch.no_grad()
def _finish_copies(device=None):
    while state.queued_copies:
        _copy_all(*state.queued_copies.pop(0))


class _DeviceModule:
    """Becomes `torch.sim`, the counterpart of `torch.cuda`."""

    is_initialized = is_available = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    manual_seed_all = staticmethod(_generator.manual_seed)
    get_rng_state = staticmethod(lambda device=None: _generator.get_state())
    set_rng_state = staticmethod(lambda value, device=None: _generator.set_state(value))
    Stream, Event = _Stream, _Event
    stream = staticmethod(_using)
    current_stream = staticmethod(lambda device=None: _Stream(is_main=True))
    synchronize = staticmethod(_finish_copies)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


# Memory


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def _allocate(memory):
    """A storage of the device over a storage of the host, which counts for as long as it lives."""
    size = memory.nbytes()
    if state.capacity is not None and state.bytes_held + size > state.capacity:
        raise torch.OutOfMemoryError("sim out of memory")
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, size)
    storage.memory = memory
    state.bytes_held += size
    state.peak_bytes = max(state.peak_bytes, state.bytes_held)
    weakref.finalize(memory, _free, size)
    return storage


def _free(size):
    state.bytes_held -= size


def _point(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)


def _adopt(tensor):
    """The result of a CPU kernel, as a tensor of the device."""
    if tensor.dtype == torch.float64 and not state.has_float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
    empty = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _point(empty, _allocate(tensor.untyped_storage()), like=tensor)


def _clone_storage(storage, original=torch.UntypedStorage.clone):
    """For `copy.deepcopy`. The helper registers no allocator."""
    if storage.device.type == "sim" and storage.nbytes():
        return _allocate(storage.memory.clone())
    return original(storage)


# Ops


def _run(op, *args, **kwargs):
    """The kernel of every op."""
    name = op.__name__.split(".")[0]
    if name in _METADATA_ONLY:
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    if state.has_asserted:
        raise torch.AcceleratorError(_ASSERT)
    if name == "_copy_from":
        return _copy(*args)
    if not torch._C._should_allow_numbers_as_tensors(name):
        args = _wrap_numbers(op, args)
    operands = _tensors_in([*args, *kwargs.values()])
    _refuse_mixed_devices(name, operands)
    if name in _SYNCING:
        _count_sync(name)
    if not name.startswith("empty"):
        state.ops[name] += 1
    return _run_on_host(op, name, [tensor for tensor in operands if _is_on_device(tensor)], args, kwargs)


def _copy(source, target, non_blocking=False):
    if _is_on_device(source) != _is_on_device(target) and not non_blocking:
        _count_sync("copy")
    state.ops["copy"] += 1
    into, out_of = (host_view(tensor) if _is_on_device(tensor) else tensor for tensor in (target, source))
    into.copy_(out_of)
    return target


def _copy_all(targets, sources, non_blocking=False):
    if state.on_side_stream:
        state.queued_copies.append((targets, sources))
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)


def _tensors_in(arguments):
    lists = [value if type(value) in (list, tuple) else [value] for value in arguments]
    return [item for items in lists for item in items if isinstance(item, torch.Tensor)]


def _map(function, value):
    """Over the arguments or the results of an op. torch's `tree_map` takes longer than most kernels."""
    if type(value) in (list, tuple):
        return type(value)([_map(function, item) for item in value])
    if type(value) is dict:
        return {key: _map(function, item) for key, item in value.items()}
    return function(value)


def _wrap_numbers(op, args):
    """A number that torch had wrapped in a tensor reaches a Python kernel as a number again."""
    wrapped = []
    for value, argument in zip(args, op._schema.arguments):
        was_wrapped = isinstance(argument.type, torch.TensorType) and isinstance(value, int | float)
        wrapped.append(torch.tensor(value) if was_wrapped else value)
    return wrapped


def _refuse_mixed_devices(name, operands):
    """As on CUDA, indices may stay on the host, and for most ops so may a tensor without dimensions."""
    takes_indices = name.startswith(("index", "_index_put"))
    takes_scalars = not name.startswith("_fused") and name != "cat"
    for tensor in operands:
        may_stay = (takes_indices and not tensor.is_floating_point()) or (takes_scalars and tensor.ndim == 0)
        if not _is_on_device(tensor) and not may_stay:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found sim:0 and cpu ({name})")


def _count_sync(name):
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("lightning_nanguard"):
        frame = frame.f_back
    place = f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "elsewhere"
    state.syncs[f"{name} at {place}"] += 1


def _run_on_host(op, name, operands, args, kwargs):
    views = {id(tensor): host_view(tensor) for tensor in operands}
    if name == "resize_":  # a storage that was made from a pointer cannot grow
        views = {key: view.clone() for key, view in views.items()}
    originals = {id(views[id(tensor)]): tensor for tensor in operands}

    def to_host(value):
        return torch.device("cpu") if isinstance(value, torch.device) else views.get(id(value), value)

    def to_device(value):
        if id(value) in originals:
            return originals[id(value)]
        return _adopt(value) if isinstance(value, torch.Tensor) else value

    args, kwargs = _map(to_host, (args, kwargs))
    with _own_random_numbers(op), _asserting(name):
        result = op(*args, **kwargs)
    for tensor in operands:
        view = views[id(tensor)]
        if view.shape != tensor.shape:  # an `out=` argument that was resized
            _point(tensor, _allocate(view.untyped_storage()), like=view)
    return _map(to_device, result)


@contextmanager
def _own_random_numbers(op):
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    of_the_host = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_the_host)


@contextmanager
def _asserting(name):
    try:
        yield
    except (IndexError, RuntimeError):
        if not (state.asserts and name.startswith(_ASSERTING)):
            raise
        state.has_asserted = True
        raise torch.AcceleratorError(_ASSERT) from None


def _autocast(op, dtype, /, *args, **kwargs):
    """`dtype` is None for that of the autocast region."""

    def cast(value):
        if _is_on_device(value) and value.is_floating_point() and value.dtype != torch.float64:
            return value.to(dtype or torch.get_autocast_dtype("sim"))
        return value

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*_map(cast, args), **_map(cast, kwargs))


def _register():
    """Returns the libraries, whose kernels last only while they do."""
    _setup_privateuseone_for_python_backend("sim", _DeviceModule())
    fallbacks, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallbacks.fallback(_run, "PrivateUse1")
    for op in _BEYOND_THE_FALLBACK:
        kernels.impl(op, functools.partial(_run, op), "PrivateUse1")
    kernels.impl(aten._foreach_copy_.default, _copy_all, "PrivateUse1")

    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    casts = {getattr(aten, name).default: None for name in _AUTOCAST_DOWN.split()}
    casts |= {getattr(aten, name).default: torch.float32 for name in _AUTOCAST_UP.split()}
    casts |= dict.fromkeys(_AUTOCAST_UP_OVERLOADS, torch.float32)
    for op, dtype in casts.items():
        kernels.impl(op, functools.partial(_autocast, op, dtype), "AutocastPrivateUse1")

    torch.UntypedStorage.clone = _clone_storage
    return fallbacks, kernels


_libraries = _register()
DEVICE = torch.device("sim", 0)
