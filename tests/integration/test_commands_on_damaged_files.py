"""`nanguard show` and `nanguard check` on files that are damaged, huge or sharded."""

import io
import json
import pickle
import random
import shutil
import sys
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.fabric.utilities.data import AttributeDict

from lightning_nanguard.cli import main
from lightning_nanguard.formats import checkpoint_file, json_lines
from tests.formats.stored import INCIDENTS, V1
from tests.kit import INF, NAN

LINE = json.dumps(INCIDENTS[0]) + "\n"
JUNK = [None, -1, 1.5, True, "text", [], [None], [[1]], {}, {"a": None}, [{"op": 1}]]


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def run(capsys, *args):
    status = main(list(map(str, args)))
    return status, *capsys.readouterr()


def test_no_value_in_any_field_costs_more_than_its_line(capsys):
    entries = [json.loads(line) for line in (V1 / "run/nanguard/journal.jsonl").read_text().splitlines()]
    changed = [entry | {key: junk} for entry in (entries[0], entries[-1]) for key in entry for junk in JUNK]
    finding = next(entry for entry in entries if entry["kind"] == "finding")
    changed += [finding | {key: junk} for key in finding for junk in JUNK]
    write("journal.jsonl", LINE + "\n".join(map(json.dumps, changed)))
    for flags in ([], ["--json"]):
        status, out, err = run(capsys, "show", ".", *flags)
        assert status == 0 and "bad-input" in out and "damaged lines" in err


@pytest.mark.parametrize(
    "contents",
    [
        pytest.param({"journal.jsonl": LINE + "[" * 100_000}, id="nesting"),
        pytest.param({"journal.jsonl": "\0" * 300 + LINE}, id="zeros after a crash"),
        pytest.param({"journal.jsonl": LINE.encode("utf-8-sig").replace(b"\n", b"\r\n")}, id="saved on Windows"),
        pytest.param({"journal.jsonl": LINE.encode("utf-16")}, id="redirected in PowerShell"),
        pytest.param({"a/incident.json": json.dumps(INCIDENTS[0], indent=2)}, id="formatted"),
        pytest.param({"journal.jsonl.first": LINE}, id="first part only"),
        pytest.param({"a/journal.jsonl": "\0" * 300, "b/journal.jsonl": LINE}, id="empty neighbour"),
        pytest.param({"a/journal.jsonl": "a,b", "b/journal.jsonl": LINE}, id="foreign neighbour"),
        pytest.param({"a/journal.jsonl": '{"version": 99}', "b/journal.jsonl": LINE}, id="later neighbour"),
    ],
)
def test_the_good_records_are_shown(contents, capsys):
    for path, content in contents.items():
        write(path, content)
    status, out, _ = run(capsys, "show", ".")
    assert status == 0 and "1 incident (1 bad-input)" in out


def test_a_journal_that_cannot_be_read_is_named_beside_its_neighbours(capsys, monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_BYTES", len(LINE))
    write("a/journal.jsonl", LINE * 2)
    write("b/journal.jsonl", LINE)
    status, out, err = run(capsys, "show", ".", "--json")
    assert status == 0 and len(json.loads(out)["incidents"]) == 1 and "a/journal.jsonl is larger than" in err
    assert run(capsys, "show", "a")[0] == 2


def test_a_journal_of_nothing_but_damaged_lines_is_not_called_free_of_incidents(capsys):
    write("journal.jsonl", LINE[:50])
    assert run(capsys, "show", ".")[1].endswith("No record could be read.\n")


def test_a_name_that_the_terminal_cannot_take_is_spelt_out(monkeypatch):
    write("journal.jsonl", json.dumps(INCIDENTS[0] | {"place": "größe"}))
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["show", "."]) == 0 and rb"gr\xf6\xdfe" in terminal.buffer.getvalue()


def test_the_work_of_show_is_linear(capsys):
    def lines_run(count):
        entry = {"version": 1, "kind": "incident", "epoch": 0, "symptom": "loss", "phase": "forward"}
        entries = [entry | {"step": step, "repeat_of": step - 1 if step % 2 else None} for step in range(count)]
        write("journal.jsonl", "\n".join(map(json.dumps, entries)))
        lines = 0

        def trace(*_):
            nonlocal lines
            lines += 1
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            assert main(["show", "journal.jsonl"]) == 0
        finally:
            sys.settrace(previous)
        return lines

    _, few, many = map(lines_run, (2, 50, 500))
    assert many < 10.2 * few


def test_check_gives_a_verdict_or_one_line_for_any_damage(capsys):
    original, draws, statuses = (V1 / "last-good.ckpt").read_bytes(), random.Random(0), set()
    for _ in range(60):
        content = bytearray(original[: draws.choice([None, None, None, draws.randrange(len(original))])])
        for _ in range(draws.choice([1, 5])):
            content[draws.randrange(len(content))] = draws.randrange(256)
        write("damaged.ckpt", content)
        status, out, err = run(capsys, "check", "damaged.ckpt")
        assert len((out + err).splitlines()) == 1 and "damaged.ckpt" in out + err
        statuses.add(status)
    assert {0, 2} <= statuses


@pytest.mark.parametrize("key", ["optimizer_states", "callbacks", "global_step"])
def test_check_takes_any_value_beside_the_weights(key, capsys):
    for junk in [*JUNK, {"NaNGuard": {"version": 1, "incidents": [], "memory": 3}}, [{"param_groups": [1]}]]:
        torch.save({"state_dict": {"weight": torch.ones(2)}, key: junk}, "file")
        _, out, err = run(capsys, "check", "file")
        assert out.startswith("file: good") or err.startswith("nanguard: file is damaged")


def test_check_reads_what_is_shared_once_and_refuses_deep_nesting(capsys):
    shared = deep = [torch.tensor(NAN).expand(10**6, 10**6)]
    for _ in range(40):
        shared = [shared, shared]
    for _ in range(100):
        deep = [deep]
    torch.save({"weight": shared}, "shared")
    torch.save({"weight": deep}, "deep")
    assert run(capsys, "check", "shared")[0] == 1
    assert "more than 64 deep" in run(capsys, "check", "deep")[2]


def test_check_refuses_what_is_too_large_before_it_loads(capsys, monkeypatch):
    with (
        zipfile.ZipFile(V1 / "last-good.ckpt") as plain,
        zipfile.ZipFile("packed", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert run(capsys, "check", "packed")[0] == 0
    monkeypatch.setattr(checkpoint_file, "MAX_UNPACKED_BYTES", 100)
    assert "compressed archive of more than" in run(capsys, "check", "packed")[2]
    monkeypatch.setattr(checkpoint_file, "MAX_STRUCTURE_BYTES", 100)
    assert "beside its tensors" in run(capsys, "check", V1 / "last-good.ckpt")[2]


class Setting:
    """Loading it would leave a file."""

    def __reduce__(self):
        return write, ("loaded", "")


@pytest.mark.parametrize("other", [None, AttributeDict(size=np.ones(2), inner=Namespace(a=1))])
def test_check_reads_the_tensors_of_a_checkpoint_whose_hyperparameters_are_objects(other, capsys):
    checkpoint = {"pytorch-lightning_version": "2.6", "hyper_parameters": {"loss": Setting(), "other": other}}
    torch.save(checkpoint | {"state_dict": {"weight": torch.tensor([NAN, 1])}}, "file")
    assert "BAD: weight (1 NaN of 2)" in run(capsys, "check", "file")[1]
    torch.save(checkpoint | {"state_dict": {"bias": torch.ones(2), "weight": Setting()}}, "file")
    assert "not safe to load" in run(capsys, "check", "file")[2]
    assert not Path("loaded").exists()


def save_sharded(folder, step, weight=1.0, moment=1.0):
    """In Lightning's layout."""
    weights = {"head.weight": torch.tensor([weight, 2.0]), "mask": torch.tensor([0, -INF])}
    state = {"head.weight": {"exp_avg": torch.tensor([moment, 0.0])}}
    saved = {"model": weights, "optimizer_0": {"state": state, "param_groups": [{"lr": 0.1}]}}
    dcp.save(saved, checkpoint_id=folder)
    torch.save({"global_step": step}, f"{folder}/meta.pt")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_check_reads_sharded_checkpoints(capsys):
    for step, options in enumerate([{}, {}, {"weight": NAN}, {"moment": INF}, {}, {}, {}]):
        save_sharded(f"saved/{step}.ckpt", step, **options)
    Path("saved/4.ckpt/.metadata").unlink()
    shard = next(Path("saved/5.ckpt").glob("*.distcp"))
    shard.write_bytes(shard.read_bytes()[:-10])
    write("saved/6.ckpt/.metadata", pickle.dumps(Setting()))

    status, out, _ = run(capsys, "check", "saved")
    expected = ["good (global step 0)", "good", "BAD: head.weight (1 NaN of 2)", "head.weight.exp_avg (1 inf of 2)"]
    expected += [".metadata is missing", "is cut short", "is damaged", "saved/1.ckpt"]
    assert [part for part, line in zip(expected, out.splitlines(), strict=True) if part not in line] == []
    assert status == 1 and not Path("loaded").exists()
    assert [run(capsys, "check", f"saved/{step}.ckpt")[0] for step in (1, 2, 4)] == [0, 1, 2]


def test_check_shows_its_progress_on_a_large_folder(capsys):
    for number in range(12):
        shutil.copy(V1 / "last-good.ckpt", f"{number}.ckpt")
    status, out, err = run(capsys, "check", ".")
    assert status == 0 and out.count(": good") == 12 and "checking 12 of 12" in err
