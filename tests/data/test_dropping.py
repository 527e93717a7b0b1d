"""Training on the rest of a batch, and keeping bad samples out of later epochs."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_nanguard import NaNGuard, NaNGuardError
from lightning_nanguard.formats import samples_file
from tests import kit
from tests.data.rows import KINDS, actions, batches_without, fit, indices, rows, shuffled
from tests.helpers.models import Custom, Manual
from tests.kit import Net


class Sizes(L.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen.append((len(batch["x"]), bool(outputs["loss"].isfinite())))


@pytest.mark.parametrize("kind", KINDS)
def test_a_recurring_fault_costs_only_its_samples(kind):
    items, guard, sizes = rows(bad=[11, 26, 29, 50], kind=kind), NaNGuard(), Sizes()
    guarded = fit(Net(), DataLoader(items, 8), guard, sizes)

    assert actions(guard) == ["skip", "drop", "drop"]
    assert [incident.sample_indices for incident in guard.incidents] == [(11,), (26, 29), (50,)]
    assert indices(guard) == [11, 26, 29, 50]
    assert (sizes.seen[3], sizes.seen[6]) == ((6, True), (7, True))
    kit.assert_same(kit.state(guarded), kit.state(kit.fit(Net(), batches_without(items, 8, [26, 29, 50], [1]))))


def test_the_rest_is_trained_on_at_the_rate_of_its_own_step_and_counted_once():
    class Scheduled(Net):
        samples = 0

        def training_step(self, batch, batch_idx):
            self.samples += len(batch["x"])
            return self.loss(batch)

        def configure_optimizers(self):
            optimizer = kit.sgd(self.parameters())
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]

    class Skipping(Scheduled):
        def optimizer_step(self, epoch, batch_idx, *args):
            return super().optimizer_step(epoch, batch_idx, *args) if batch_idx != 1 else args[1]()

    items = rows(bad=[11, 26])
    model, plain = Scheduled(norm=False), Skipping(norm=False)
    fit(model, DataLoader(items, 8), NaNGuard())
    kit.fit(plain, batches_without(items, 8, [11, 26]))
    kit.assert_same(model.state_dict(), plain.state_dict())
    assert model.samples == 63


def test_a_window_keeps_all_but_its_bad_samples():
    items, guard = rows(96, bad=[3, 33, 58], kind="gradient"), NaNGuard()
    guarded = fit(Net(), DataLoader(items, 8), guard, accumulate_grad_batches=4)

    assert [(i.step, i.action, i.sample_indices) for i in guard.incidents] == [
        (0, "skip", (3,)),
        (4, "drop", (33,)),
        (7, "drop", (58,)),
    ]
    plain = kit.fit(Net(), batches_without(items, 8, [33, 58], range(4)), accumulate_grad_batches=4)
    kit.assert_same(kit.state(guarded), kit.state(plain))


@pytest.mark.parametrize("kind", KINDS)
def test_at_batch_size_one_a_window_loses_only_that_sample(kind):
    guard = NaNGuard(sample_id_field="name")
    fit(Net(norm=False), DataLoader(rows(32, [0, 9, 15], kind), 1), guard, accumulate_grad_batches=4)
    assert [(i.action, i.sample_ids, i.lost_steps) for i in guard.incidents] == [
        ("skip", ("row-0",), 4),
        ("drop", ("row-9",), 1),
        ("drop", ("row-15",), 1),
    ]


def test_manual_optimization_drops_before_its_first_update():
    items, guard = rows(bad=[11, 26]), NaNGuard()
    guarded = fit(Manual(""), DataLoader(items, 8), guard)
    assert actions(guard) == ["skip", "drop"]
    kit.assert_same(kit.state(guarded), kit.state(kit.fit(Manual(""), batches_without(items, 8, [26], [1]))))


def test_a_compiled_model_keeps_its_batch_size():
    model, guard, sizes = Net(), NaNGuard(), Sizes()
    model.body = torch.compile(model.body, backend="eager")
    fit(model, DataLoader(rows(bad=[11, 26]), 8), guard, sizes, max_epochs=2)
    assert actions(guard) == ["skip", "drop"]
    assert {size for size, _ in sizes.seen} == {8}


def test_samples_that_only_the_backward_meets_do_not_drain_the_loss_scale():
    guard, bad = NaNGuard(), [21, 50, 77, 90, 118]
    trainer = fit(Net(), shuffled(rows(128, bad, "gradient")), guard, precision="16-mixed", max_epochs=2)
    assert indices(guard) == bad
    assert trainer.precision_plugin.scaler.get_scale() >= 16


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_later_epochs_never_meet_them(workers):
    guard = NaNGuard()
    fit(Net(), shuffled(rows(bad=[5, 30, 41]), **workers), guard, max_epochs=3)
    assert indices(guard) == [5, 30, 41]
    assert {incident.epoch for incident in guard.incidents} == {0}


def test_a_resumed_run_keeps_them_out_from_its_first_batch():
    items, first, second = rows(bad=[5, 30, 41]), NaNGuard(), NaNGuard()
    fit(Net(), shuffled(items), first).save_checkpoint("epoch.ckpt")
    second.dirpath = "resumed"
    fit(Net(), shuffled(items), second, ckpt_path="epoch.ckpt", max_epochs=2)
    assert second.incidents == first.incidents
    assert second.bad_samples == first.bad_samples == samples_file.read("resumed/samples.jsonl")[0].records()


@pytest.mark.parametrize("count", [64, 72])
def test_a_repaired_or_another_data_set_is_not_filtered_after_a_resume(count):
    fit(Net(), DataLoader(rows(bad=[5]), 8), NaNGuard()).save_checkpoint("epoch.ckpt")
    sizes = Sizes()
    fit(Net(), DataLoader(rows(count), 8), NaNGuard(), sizes, ckpt_path="epoch.ckpt", max_epochs=2)
    assert [size for size, _ in sizes.seen] == [8] * (count // 8)


def test_indices_are_not_kept_out_of_the_next_shard():
    class Sharded(Net):
        def train_dataloader(self):
            return DataLoader(rows(16, [self.current_epoch], seed=self.current_epoch), 8)

    guard, sizes = NaNGuard(), Sizes()
    fit(Sharded(), None, guard, sizes, max_epochs=6, reload_dataloaders_every_n_epochs=1)
    assert indices(guard) == list(range(6))
    assert [size for size, _ in sizes.seen][2:] == [7, 8] * 5


def test_groups_of_like_samples_stay_whole():
    class Grouped(Net):
        def training_step(self, batch, batch_idx):
            first, second = batch["group"].view(-1, 2).T
            assert first.equal(second)
            return self.loss(batch)

    guard = NaNGuard()
    items = [item | {"group": index // 2} for index, item in enumerate(rows(bad=[10, 29]))]
    fit(Grouped(), DataLoader(items, 8), guard, max_epochs=2)
    assert actions(guard) == ["skip", "drop"]


def test_samples_that_fail_only_together_are_not_listed():
    class Pairs(Net):
        def loss(self, batch):
            out = self(batch["x"])
            apart = (batch["x"][:, None] - batch["x"]).square().sum(2) + torch.eye(len(out))
            return out.square().mean() - 0.01 * apart.log().mean()

    items, guard = rows(), NaNGuard()
    items[10], items[35] = items[9], items[33]
    fit(Pairs(), DataLoader(items, 8), guard)
    assert (actions(guard), guard.bad_samples) == (["skip", "drop"], [])


def test_many_bad_batches_in_a_row_cause_no_rollback():
    guard = NaNGuard(heal="none", max_lost_share=1)
    fit(Net(), DataLoader(rows(96, range(24, 80, 8), "loss"), 8), guard)
    assert actions(guard) == ["skip"] * 7


def test_too_many_bad_samples_stop_the_run():
    with pytest.raises(NaNGuardError, match=r"\d+ samples failed so far, more than max_lost_share=0.2"):
        fit(Net(), shuffled(rows(64, range(0, 64, 3))), NaNGuard(), max_epochs=5)


def test_a_stream_is_named_by_its_ids_and_held_to_the_same_share(console):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(rows(800, range(1, 800, 3)))

    guard = NaNGuard(sample_id_field="name")
    with pytest.raises(NaNGuardError, match="max_lost_share"):
        fit(Net(), DataLoader(Stream(), 8), guard, max_steps=10)
    assert [(sample.index, sample.id) for sample in guard.bad_samples[:2]] == [(None, "row-1"), (None, "row-4")]
    assert sum("no data-set indices" in message for message in console()) == 1


def test_samples_that_overflow_16_bits_in_most_steps_are_the_models_fault():
    items, guard = rows(240), NaNGuard()
    for item in items[3::8]:
        item["gate"] = torch.tensor(6e4)
    model = Custom(lambda module, out, gate: out.float().square() + 1e-9 * (gate.half() * 2).float())
    with pytest.raises(NaNGuardError, match="steps were lost"):
        fit(model, DataLoader(items, 8), guard)
    assert actions(guard)[:6] == ["skip", "drop", "drop", "drop", "skip", "skip"]


def test_sound_samples_that_saturate_the_model_are_dropped_and_not_listed():
    class Confident(Net):
        def loss(self, batch):
            p = self.head(self.body[0](batch["x"]) * 0 + batch["gate"][:, None]).sigmoid()
            return -(1 - p).log().mean()

    model, guard, items = Confident(lambda parameters: torch.optim.SGD(parameters, 0.0)), NaNGuard(), rows()
    torch.nn.init.constant_(model.head.weight, 1.5)
    for index in (19, 42):
        items[index]["gate"] = torch.tensor(1.6)
    fit(model, DataLoader(items, 8), guard)
    assert (actions(guard), guard.bad_samples) == (["skip", "drop"], [])


def test_finite_samples_get_another_chance_after_a_stop():
    items, sizes = rows(64, range(0, 64, 3), "loss"), Sizes()
    with pytest.raises(NaNGuardError):
        fit(Net(), DataLoader(items, 8), NaNGuard())
    mended, guard = Custom(lambda module, out, gate: out.square()), NaNGuard()
    fit(mended, DataLoader(items, 8), guard, sizes, ckpt_path="nanguard/last-good.ckpt", max_epochs=2)
    assert ({size for size, _ in sizes.seen}, guard.bad_samples) == ({8}, [])


def test_samples_that_older_weights_cope_with_are_not_dropped():
    def beyond_one(module, out, gate):
        return out.square() + 0 * (gate - module.head.bias).log()

    items, guard = rows(240), NaNGuard(max_lost_share=1)
    for item in items:
        item["gate"] = torch.tensor(100.0)
    for item in items[3::8]:
        item["gate"] = torch.tensor(2.0)
    drift = kit.At([12], lambda trainer, module: module.head.bias.fill_(3.0))
    fit(Custom(beyond_one), DataLoader(items, 8), guard, drift)
    assert "drop" not in actions(guard) and "rollback" in actions(guard)
    assert guard.bad_samples == []


@pytest.mark.parametrize("workers", [0, 1])
def test_following_the_sampler_changes_nothing_in_a_healthy_run(workers):
    def run(*callbacks):
        trainer = fit(Net(dropout=0.2), DataLoader(rows(), 8, True, num_workers=workers), *callbacks, max_epochs=2)
        return kit.state(trainer), torch.get_rng_state()

    kit.assert_same(run(NaNGuard()), run())


def test_a_step_that_finds_its_iterator_at_the_end_closes_the_epoch():
    class Drawing(Net):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(rows(24))

    def run(*callbacks):
        return kit.state(fit(Drawing(), DataLoader(Stream(), 8), *callbacks, max_epochs=2))

    kit.assert_same(run(NaNGuard()), run())


def test_ordinary_samples_that_only_16_bits_fail_on_are_not_listed():
    class Wide(Net):
        def loss(self, batch):
            scaled = torch.nn.functional.linear(batch["gate"][:, None], torch.full((1, 1), 5e4))
            return super().loss(batch) + 0 * scaled.float().mean()

    guard, items = NaNGuard(), rows()
    for index in (19, 42):
        items[index]["gate"] = torch.tensor(1.6)
    fit(Wide(), DataLoader(items, 8), guard, precision="16-mixed")
    assert (actions(guard), guard.bad_samples) == (["skip", "drop"], [])
