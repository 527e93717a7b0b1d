"""Dropping samples must not hide a fault of the model."""

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_nanguard import NaNGuard, NaNGuardError
from tests.data.rows import actions
from tests.helpers.entropy import Entropy, confident
from tests.kit import NAN, fit, line_of


def summary(console):
    return " ".join(console()[-1].split())


def test_the_verdict_blames_the_model_and_counts_across_a_resume(console):
    saver = ModelCheckpoint(".", "at", every_n_train_steps=12)
    fit(Entropy(), confident(), NaNGuard(), saver, max_steps=12)
    assert "Verdict Recovered" in summary(console)

    fit(Entropy(), confident(), guard := NaNGuard(), ckpt_path="at.ckpt")
    drops = actions(guard).count("drop")
    assert (
        "Verdict Fault masked: the model, not the data, looks to be at fault (domain-error): "
        f"{drops} samples that are not bad in themselves were dropped from {drops} batches, in steps 2 to 22"
    ) in summary(console)
    assert f"entropy.py:{line_of(Entropy, 'return 1 -')}: stay in log space" in summary(console)


@pytest.mark.parametrize("value", [NAN, 1e4], ids=["not finite", "an outlier"])
def test_as_many_drops_of_bad_samples_blame_no_model(value, console):
    fit(Entropy(), confident(value=value), guard := NaNGuard())
    assert actions(guard).count("drop") == 11
    assert "Verdict Recovered" in summary(console)


@pytest.mark.long
def test_a_stop_for_too_many_sound_samples_does_not_ask_to_repair_the_data():
    with pytest.raises(NaNGuardError, match="look for the fault in the code, not the data"):
        fit(Entropy(), confident(100, every=1, samples=3), NaNGuard())
