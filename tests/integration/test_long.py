"""Long runs: a soak with many faults, and healthy models on which the defaults must stay silent."""

import copy
import gc
import math
import os
import random
from collections import deque
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanguard import NaNGuard
from tests import kit
from tests.kit import At, Net, data

pytestmark = pytest.mark.long


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def random_faults(seed, steps):
    """By step. One step in 50 has one, so some come in a row, on a snapshot or right after a rollback.

    At most three in any 1,000 steps damage the weights, since more can be a reason to stop the run.
    """
    draw = random.Random(seed)
    faults, damaged = {}, []
    for step in sorted(draw.sample(range(steps), steps // 50)):
        may_damage = sum(earlier > step - 1000 for earlier in damaged) < 3
        faults[step] = draw.choices(["input", "loss", "gradient", "weight"], [3, 3, 3, may_damage])[0]
        if faults[step] == "weight":
            damaged.append(step)
    return faults


def test_a_soak_has_flat_memory_and_bounded_disk():
    seed = int(os.environ.get("SOAK_SEED", 0))
    steps = int(os.environ.get("SOAK_STEPS", 50_000))
    faults = random_faults(seed, steps)
    damaged = {step for step, kind in faults.items() if kind == "weight"}
    good = data(50)
    bad = {kind: data(1, {0: kind})[0] for kind in ("input", "loss", "gradient")}
    batches = [bad.get(faults.get(step), good[step % 50]) for step in range(steps)]
    memory = []
    measure = At(range(steps // 5 - 1, steps, steps // 5), lambda *_: memory.append(resident_megabytes()))

    guard = NaNGuard()
    fitted = kit.fit(Net(), batches, guard, At(damaged, kit.poison), measure, logger=TensorBoardLogger("logs"))

    disk = sum(path.stat().st_size for path in Path().rglob("*") if path.is_file()) / 2**20
    print(
        f"seed {seed}, {len(faults)} faults; resident MiB: {[round(each, 1) for each in memory]}; disk {disk:.1f} MiB"
    )
    # A bad batch that meets damaged weights goes with their rollback.
    expected = [step for step in faults if step in damaged or step - 1 not in damaged]
    assert [incident.step for incident in guard.incidents] == expected
    assert {incident.step for incident in guard.incidents if incident.action == "rollback"} == damaged
    assert kit.all_finite(kit.state(fitted))
    assert memory[-1] - memory[0] < 8
    assert disk < 12  # each fault adds a line to the journal, and the status and the latest curves to the event file
    assert len(list(Path().rglob("incident-*"))) == len(set(faults.values()))


def digits():
    pixels, labels = load_digits(return_X_y=True)
    return DataLoader(TensorDataset(torch.tensor(pixels).float() / 8 - 1, torch.tensor(labels)), 32, shuffle=True)


class ImageClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((1, 8), (8, 16))]
        self.net = nn.Sequential(
            *blocks[0], *blocks[1], nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(256, 10)
        )

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0].view(-1, 1, 8, 8)), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.trainer.max_steps)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class GAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.G = nn.Sequential(nn.Linear(16, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 64), nn.Tanh())
        self.D = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))

    def training_step(self, batch):
        real, noise = batch[0], torch.randn(len(batch[0]), 16)
        losses = (
            lambda: F.softplus(-self.D(self.G(noise))).mean(),
            lambda: F.softplus(-self.D(real)).mean() + F.softplus(self.D(self.G(noise).detach())).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses):
            self.toggle_optimizer(optimizer)
            self.manual_backward(loss())
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 1e-3, betas=(0.5, 0.999)) for net in (self.G, self.D)]


class LanguageModel(L.LightningModule):
    """It learns the bytes of a source file, with a warm-up and a cosine."""

    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(128, 48), nn.Parameter(torch.zeros(32, 48))
        layer = nn.TransformerEncoderLayer(48, 4, 96, 0.0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, 2, nn.LayerNorm(48), enable_nested_tensor=False)
        self.head = nn.Linear(48, 128)

    def training_step(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(32)
        hidden = self.blocks(self.embed(tokens[:, :-1]) + self.position, mask, is_causal=True)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())

    def configure_optimizers(self):
        optimizer, steps = torch.optim.AdamW(self.parameters(), 1e-2), self.trainer.max_steps
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 200, (1 + math.cos(math.pi * step / steps)) / 2)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class QLearning(L.LightningModule):
    """DQN in a corridor with a reward at its end. It acts in each step, and its loss rises as the values spread."""

    length = 12

    def __init__(self):
        super().__init__()
        self.online = nn.Sequential(nn.Linear(self.length, 32), nn.ReLU(), nn.Linear(32, 2))
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.memory, self.cell, self.goals = deque(maxlen=2000), 0, []

    def values(self, net, cells):
        return net(F.one_hot(cells, self.length).float())

    def act(self):
        explores = random.random() < max(0.1, 1 - self.global_step / 1500)
        action = random.randrange(2) if explores else int(self.values(self.online, torch.tensor(self.cell)).argmax())
        following = max(0, self.cell + 2 * action - 1)
        is_goal = following == self.length - 1
        self.memory.append((self.cell, action, following, int(is_goal)))
        self.cell = 0 if is_goal else following
        self.goals += [self.global_step] * is_goal

    def training_step(self, _):
        self.act()
        cells, actions, following, is_goal = torch.tensor(random.choices(self.memory, k=32)).T
        wanted = torch.where(is_goal > 0, 10.0, 0.95 * self.values(self.target, following).amax(1))
        return F.mse_loss(self.values(self.online, cells).gather(1, actions[:, None])[:, 0], wanted)

    def on_train_batch_end(self, *_):
        if self.global_step % 100 == 0:
            self.target.load_state_dict(self.online.state_dict())

    def configure_optimizers(self):
        return torch.optim.Adam(self.online.parameters(), 3e-3)


def assert_silent(model, loader, steps, console, **options):
    fitted = kit.trainer(guard := NaNGuard(), max_epochs=-1, max_steps=steps, **options)
    fitted.fit(model, loader)
    assert fitted.global_step == steps and not guard.incidents and not console()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize(("model", "steps"), [(ImageClassifier, 1500), (GAN, 6000)])
def test_no_warning_on_a_healthy_run(model, steps, precision, console):
    L.seed_everything(0)
    assert_silent(model(), digits(), steps, console, precision=precision)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_no_warning_on_a_language_model_with_a_warm_up(precision, console):
    L.seed_everything(0)
    text = torch.tensor(list(Path(random.__file__).read_bytes())).clamp(max=127)
    loader = DataLoader(text.unfold(0, 33, 7), 8, shuffle=True)
    assert_silent(LanguageModel(), loader, 1500, console, precision=precision, gradient_clip_val=1.0)


def test_reinforcement_learning_is_silent_and_bit_identical(console):
    L.seed_everything(0)
    assert_silent(guarded := QLearning(), DataLoader(range(3000)), 3000, console)
    L.seed_everything(0)
    kit.trainer().fit(plain := QLearning(), DataLoader(range(3000)))
    kit.assert_same(dict(guarded.state_dict()), dict(plain.state_dict()))
    assert guarded.goals == plain.goals
    assert sum(step > 2500 for step in guarded.goals) > 20


@pytest.mark.pretrained
def test_no_warning_when_fine_tuning_a_pretrained_transformer(console):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

    name = "sentence-transformers/all-MiniLM-L6-v2"

    class FineTuning(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForSequenceClassification.from_pretrained(name).train()
            self.model.bert.embeddings.requires_grad_(False)

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=5e-5)
            return [optimizer], [
                {"scheduler": get_linear_schedule_with_warmup(optimizer, 100, 1000), "interval": "step"}
            ]

    def collate(rows):
        texts, labels = zip(*rows)
        return {
            **tokenizer(list(texts), padding=True, truncation=True, max_length=24, return_tensors="pt"),
            "labels": torch.tensor(labels),
        }

    L.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    # Is this line of a docstring from torch.nn or from torch.optim?
    sources = [[str(getattr(package, key).__doc__) for key in dir(package)] for package in (nn, torch.optim)]
    lines = [
        sorted({line.strip() for text in texts for line in text.splitlines() if len(line) > 40}) for texts in sources
    ]
    rows = [(line, label) for label, own in enumerate(lines) for line in random.sample(own, min(len(own), 400))]
    assert_silent(
        FineTuning(), DataLoader(rows, 4, shuffle=True, collate_fn=collate), 1000, console, gradient_clip_val=1.0
    )
