"""The callbacks' state of format version 1, in checkpoints and in pickles."""

import json
import pickle

import lightning as L
import pytest
import torch

import lightning_nanguard as ng
from lightning_nanguard.cli import main
from tests import kit, scoring
from tests.formats.stored import V1, assert_records, assert_state, callback_states, project
from tests.helpers.loggers import Recorded

ARGUMENTS = {  # of the callbacks that were stored
    "NaNGuard": {
        "on_nan": "recover",
        "heal": "all",
        "monitors": False,
        "dirpath": "scratch",
        "snapshot_every_n_steps": 7,
        "snapshot_depth": 3,
        "max_lost_share": 0.5,
        "save_every_n_minutes": 90,
        "diagnosis_seconds": 100,
        "save_data": False,
        "sample_id_field": "meta.id",
    },
    "PrecisionMonitor": {"every_n_steps": 9},
    "GradScalerMonitor": {},
    "OptimizerMonitor": {"every_n_steps": 4},
    "StageMonitor": {},
    "DivergenceMonitor": {"on_spike": "skip"},
    "ProgressiveResizing": {"stages": project.STAGES, "fields": ["image"], "masks": ["mask"]},
}
REMEDIES = json.loads((V1 / "remedies.json").read_text())
every_callback = pytest.mark.parametrize("name", ARGUMENTS)
every_moment = pytest.mark.parametrize("moment", ["mid-fit", "after-fit"])


def make(name, **changes):
    return getattr(ng, name)(**ARGUMENTS[name] | changes)


def fit(model, batches, *callbacks, ckpt_path=None, **options):
    fitted = kit.trainer(*callbacks, plugins=project.half_precision(), **options)
    fitted.fit(model, batches, ckpt_path=ckpt_path)
    return fitted


def resume(model, batches, *callbacks, **options):
    return fit(model, batches, *callbacks, ckpt_path=V1 / "healed.ckpt", max_epochs=2, **options)


def unpickled(moment, name):
    return pickle.loads((V1 / "pickles" / moment / f"{name}.pickle").read_bytes())


def assert_restored(callback, stored):
    assert_state(callback, stored)
    for records in {"incidents", "findings"} & stored.keys():
        assert_records(getattr(callback, records), stored[records])


@every_callback
def test_load_state_dict_keeps_every_field(name):
    callback = make(name)
    callback.load_state_dict(callback_states("healed.ckpt")[name])
    assert_restored(callback, callback_states("healed.ckpt")[name])


def test_a_resume_goes_on_from_every_callbacks_state():
    callbacks = {name: make(name) for name in ARGUMENTS}
    model, logger, stored = project.Model(eps=1e-4), Recorded(), callback_states("healed.ckpt")
    freeze = kit.At([99], lambda _, module: module.spare.requires_grad_(False))
    batches = project.loader(40, project.singular_from(0, 40) | {2: "spike"})
    fitted = resume(model, batches, *callbacks.values(), freeze, logger=logger, log_every_n_steps=1)
    guard = callbacks["NaNGuard"]

    # The remedy meets a singular gradient in every batch, and the spike stands out from the stored trend alone.
    assert fitted.global_step == 120
    assert_records(guard.incidents[:3], stored["NaNGuard"]["incidents"])
    assert [(incident.step, incident.cause) for incident in guard.incidents[3:]] == [(82, "loss-spike")]
    assert_records(guard.findings[:5], stored["NaNGuard"]["findings"])
    before = torch.load(V1 / "healed.ckpt", weights_only=True)["state_dict"]
    assert model.head.weight.isfinite().all()
    assert not torch.equal(model.head.weight, before["head.weight"])

    # The second stage is in force.
    assert set(model.sizes_seen) == {((6, 5), (6, 5))}
    assert torch.equal(model.stem.weight, before["stem.weight"])

    # The counts go on.
    totals = {"incidents": 4, "lost_steps": 12, "remedies": 1, "cause/loss-spike": 2, "divergence/spikes": 2}
    assert {tag: logger.values[tag][-1] for tag in totals} == totals
    assert logger.values["stage"][-1] == 3
    assert logger.values["scaler/0/skipped"][0] >= 10


def test_a_resume_that_forbids_the_remedy_meets_its_fault_again():
    guard = make("NaNGuard", heal="none", on_nan="stop")
    others = [make(name) for name in ARGUMENTS if name != "NaNGuard"]
    with pytest.raises(ng.NaNGuardError, match="singular-gradient"):
        resume(project.Model(eps=1e-4), project.loader(40, project.singular_from(0, 40)), guard, *others)


def test_the_checkpoint_of_a_stop_resumes():
    guard = ng.NaNGuard()
    fitted = kit.trainer(guard, max_steps=8, max_epochs=2)
    fitted.fit(project.Model(), project.loader(8), ckpt_path=V1 / "last-good.ckpt")
    assert fitted.global_step == 8
    assert kit.brief(guard) == [(5, "forward", "stop")]
    assert_records(guard.incidents, callback_states("last-good.ckpt")["NaNGuard"]["incidents"])


@pytest.mark.parametrize("name", ["healed.ckpt", "last-good.ckpt"])
def test_check_knows_the_infinity_that_the_guard_allowed(name):
    assert main(["check", str(V1 / name)]) == 0
    checkpoint = torch.load(V1 / name, weights_only=True)
    checkpoint["state_dict"]["banned"][1] = kit.NAN
    torch.save(checkpoint, "damaged.ckpt")
    assert main(["check", "damaged.ckpt"]) == 1


class SaveAtTheStart(L.Callback):
    def on_train_start(self, trainer, module):
        trainer.save_checkpoint("start.ckpt")


@pytest.mark.parametrize("remedy", REMEDIES)
def test_a_stored_remedy_prevents_its_fault(remedy):
    case = scoring.load(kit.ROOT / "tests" / "cases" / f"{REMEDIES[remedy]['case']}.py")
    assert scoring.run(case, SaveAtTheStart(), max_steps=1).error is None
    checkpoint = torch.load("start.ckpt", weights_only=True)
    # Lightning 2.5 cannot resume BaseFinetuning from before its first epoch, so the other callbacks start afresh.
    checkpoint["callbacks"] = {"NaNGuard": REMEDIES[remedy]["state"]}
    torch.save(checkpoint, "start.ckpt")

    guard = ng.NaNGuard(heal="all", monitors=False)
    run = scoring.run(case, guard, ckpt_path="start.ckpt")
    assert run.error is None
    assert run.trainer.global_step > case.EXPECT["step"]
    assert guard.incidents == []
    assert_state(guard, {"memory": {"remedies": REMEDIES[remedy]["state"]["memory"]["remedies"]}})


@every_moment
@every_callback
def test_a_pickle_keeps_its_state_and_its_arguments(moment, name):
    callback = unpickled(moment, name)
    assert type(callback) is getattr(ng, name)
    assert_restored(callback, json.loads((V1 / "pickles" / moment / "states.json").read_text())[name])
    if name != "ProgressiveResizing":  # whose arguments are no attributes; the fit below shows them
        assert {key: getattr(callback, key) for key in ARGUMENTS[name]} == ARGUMENTS[name]


@every_moment
def test_unpickled_callbacks_train_as_new_ones_do(moment):
    def run(callbacks):
        model, batches = project.Model(eps=1e-4), project.loader(46, {3: "input", 35: "spike"})
        fitted = fit(model, batches, *callbacks)
        incidents = [(i.step, i.cause, i.action, i.sample_ids) for i in callbacks[0].incidents]
        assert incidents[0] == (3, "bad-input", "skip", ("scan-14",))
        assert model.sizes_seen[-1] == ((6, 5), (6, 5))
        return kit.state(fitted), incidents, kit.codes(callbacks[0])

    kit.assert_same(run([unpickled(moment, name) for name in ARGUMENTS]), run([make(name) for name in ARGUMENTS]))


def test_a_pickled_error_keeps_its_incident():
    error = pickle.loads((V1 / "pickles" / "NaNGuardError.pickle").read_bytes())
    assert type(error) is ng.NaNGuardError
    assert "scratch/last-good.ckpt" in str(error)
    assert_records([error.incident], callback_states("last-good.ckpt")["NaNGuard"]["incidents"])
