"""Scenarios for test_deepspeed.py, with the real DeepSpeed on the CPU. As those of tests/distributed/runs.py."""

import hashlib
import os
import sys
from unittest import mock

import torch
import torchmetrics
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from lightning_nanguard import NaNGuard, NaNGuardError
from tests import kit
from tests.distributed import runs
from tests.helpers.loggers import Recorded
from tests.kit import NAN, At

os.environ.update(DS_ACCELERATOR="cpu", TORCH_EXTENSIONS_DIR=os.getcwd(), TRITON_CACHE_DIR=os.getcwd())

import deepspeed

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # or it compiles an extension
torch._dynamo.config.disable = True  # or it compiles its norm


class CpuDeepSpeed(DeepSpeedStrategy):
    """The real one refuses the CPU."""

    setup_environment = DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()
        self._set_node_environment_variables()
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False, timeout=runs.TIMEOUT)

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        self.config["zero_force_ds_cpu_optimizer"] = False
        options = {"config": self.config, "lr_scheduler": lr_scheduler, "dist_init_required": False}
        return deepspeed.initialize(model=model, model_parameters=trainable, optimizer=optimizer, **options)[:2]


class Net(runs.Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.error = torchmetrics.MeanSquaredError()

    def forward(self, x):
        out = super().forward(x)
        self.error.update(out.detach(), x[:, 0])
        return out


def fit(model, setup, *callbacks, **options):
    """`setup` is the stage and the precision, as in "2-bf16", and may end in "-offload"."""
    stage, precision, *offload = setup.split("-")
    sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "sub_group_size": 20}
    strategy = CpuDeepSpeed(
        stage=int(stage),
        logging_batch_size_per_gpu=8,
        offload_optimizer=bool(offload),
        initial_scale_power=4,
        hysteresis=1,
        **sizes,
    )
    with mock.patch.object(type(deepspeed.get_accelerator()), "is_fp16_supported", lambda _: True):
        return runs.fit(model, *callbacks, strategy=lambda: strategy, precision=f"{precision}-true", **options)


def masters(trainer):
    zero = trainer.strategy.model.optimizer
    return getattr(zero, "fp32_partitioned_groups_flat", None) or zero.single_partition_of_fp32_groups


def digest(fitted):
    """Of this rank's weights in both precisions, optimizer state, buffers and metric. "bad" if any is not finite."""
    module = fitted.lightning_module
    state = fitted.strategy.model.optimizer.optimizer.state
    values = [*masters(fitted), *(value for master in masters(fitted) for value in state[master].values())]
    values += [getattr(weight, "ds_tensor", weight) for weight in module.parameters()]
    values = [value.detach().double() for value in (*values, *module.buffers())]
    if not kit.all_finite([values, module.error.sum_squared_error]):
        return "bad"
    return hashlib.sha1(b"".join(value.numpy().tobytes() for value in values)).hexdigest()


def damage_a_master(trainer, module):
    if trainer.global_rank == 1:
        masters(trainer)[0].data[0] = NAN


def against_plain(setup, *extra, faults=None, window=1):
    guard, options = NaNGuard(), {"accumulate_grad_batches": window}
    guarded = digest(fit(Net(faults=faults), setup, guard, *extra, **options))
    lost = set()
    for incident in guard.incidents:
        start = incident.step // window * window if incident.restored_step is None else incident.restored_step
        lost |= set(range(start, start + incident.lost_steps))
    return {
        "incidents": [(each.step, each.phase, each.action) for each in guard.incidents],
        "is_exact": guarded == digest(fit(Net(drop=lost), setup, **options)) != "bad",
        "warnings": kit.codes(guard, "warning"),
    }


def healthy(setup):
    return against_plain(setup)


def bad_batches(setup):
    return against_plain(setup, faults={3: "input", 7: "gradient"})


def mid_accumulation(setup):
    return against_plain(setup, faults={4: "loss"}, window=3)


def damaged_weight(setup):
    return against_plain(setup, At([9], damage_a_master))


def stop_and_resume(setup):
    try:
        fit(Net(count=30, faults=dict.fromkeys(range(4, 30), "gradient")), setup, NaNGuard())
    except NaNGuardError as error:
        checkpoint = f"{runs.FOLDER}/nanguard/last-good.ckpt"
        resumed = fit(Net(count=30), setup, NaNGuard(), ckpt_path=checkpoint)
        return {"action": error.incident.action, "steps": resumed.global_step, "finite": digest(resumed) != "bad"}
    return None


def own_skips(stage):
    """In float16 DeepSpeed skips by itself: once, and from step 8 on for good."""
    guard, logger = NaNGuard(), Recorded()
    model = Net(count=60, faults=dict.fromkeys([3, *range(8, 60)], "gradient"))
    try:
        fit(model, f"{stage}-16", guard, logger=logger)
    except NaNGuardError:
        skips = logger.values["scaler/0/skipped"]
        return {"first_incident": guard.incidents[0].step, "counted": skips[:5]}
    return None
