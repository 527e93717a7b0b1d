"""The samples of a batch."""

import math
from collections import UserDict, deque
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate
from torch_geometric.data import Batch, Data, HeteroData

from lightning_nanguard.core import batches, containers
from lightning_nanguard.core.samples import SampleView
from tests.unit.test_batches import HOLDERS


def values(sample, *shape):
    """Numbers that show whose they are."""
    return sample + torch.arange(1, math.prod(shape) + 1).reshape(shape) / 1024


def stacked(samples, *shape):
    return torch.stack([values(sample, *shape) for sample in samples])


def names(samples):
    return [f"s{sample}" for sample in samples]


def graph(sample):
    nodes = torch.arange(2 + sample % 3)
    edges = torch.stack([nodes, nodes.roll(1)])
    return Data(x=values(sample, len(nodes), 2), edge_index=edges, y=values(sample, 1), name=f"s{sample}")


def hetero_graph(sample):
    data = HeteroData(user={"x": graph(sample).x})
    data["user", "knows", "user"].edge_index = graph(sample).edge_index
    return data


def detection(samples):
    images = tuple(values(sample, 3, 4 + sample % 2, 5) for sample in samples)
    return images, tuple({"boxes": values(sample, sample % 3 + 1, 4), "id": torch.tensor(sample)} for sample in samples)


def frame(samples):
    return pd.DataFrame({"name": names(samples), "age": [sample + 0.5 for sample in samples]}, index=names(samples))


def with_shared(samples):
    x = stacked(samples, 4, 5)
    shared = {"mask": torch.ones(4, 4).tril(), "columns": pd.Index(list("abcde")), "scale": 0.5, "shape": x.shape}
    return {"x": x, "y": torch.tensor(samples), **shared}


COLLATES = {
    "tensor": lambda samples: stacked(samples, 7),
    "pair": lambda samples: [stacked(samples, 7), stacked(samples, 1)],
    "optional": lambda samples: (stacked(samples, 7, 1), None, stacked(samples, 6, 1)),
    "default": lambda samples: default_collate([(values(s, 7), f"s{s}", [s, s + 1], ["a", f"s{s}"]) for s in samples]),
    "detection": detection,
    "uncollated": lambda samples: [{"x": values(sample, 7), "y": sample} for sample in samples],
    "graphs": lambda samples: Batch.from_data_list([graph(sample) for sample in samples]),
    "followed": lambda samples: Batch.from_data_list([graph(sample) for sample in samples], follow_batch=["x"]),
    "hetero": lambda samples: (Batch.from_data_list([hetero_graph(sample) for sample in samples]), names(samples)),
    "nested tensordict": lambda samples: TensorDict(
        {"next": {"x": stacked(samples, 7)}, "name": NonTensorStack(*map(NonTensorData, names(samples)))},
        [len(samples)],
    ),
    "lazy": lambda samples: lazy_stack([TensorDict({"x": values(sample, 7)}) for sample in samples]),
    "packed": lambda samples: (pack_sequence([graph(s).x for s in samples], False), torch.tensor(samples)),
    "token lists": lambda samples: {"tokens": [[sample + 0.5] * 7 for sample in samples]},
    "numpy": lambda samples: UserDict(x=stacked(samples, 7).numpy(), name=np.array(names(samples))),
    "pandas": lambda samples: {"table": frame(samples), "age": frame(samples)["age"], "key": frame(samples).index},
    "floats": lambda samples: SimpleNamespace(weights=[sample + 0.5 for sample in samples], x=stacked(samples, 7)),
    "shared": with_shared,
    **{name: lambda samples, wrap=wrap: wrap(stacked(samples, 7)) for name, wrap in HOLDERS.items()},
}
each_collate = pytest.mark.parametrize("collate", COLLATES.values(), ids=COLLATES)


def contents(value):
    if isinstance(value, pd.DataFrame):
        return value.to_numpy().tolist()
    if hasattr(type(value), "tolist") and not batches.tensors_in(value).keys() - {""}:
        return value.tolist()
    items = containers.children(value)
    if items is None:
        return value
    return {key: contents(child) for key, child in items if not str(key).startswith("_")}


@each_collate
@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_a_selection_is_what_the_loader_would_have_made(collate, count):
    samples = list(range(10, 10 + count))
    batch = collate(samples)
    view = SampleView.of(batch, count)
    for rows in ([1], [1, 0, 1], list(range(1, count))):
        selected = view.select(rows)
        assert type(selected) is type(batch)
        assert contents(selected) == contents(collate([samples[row] for row in rows]))
    assert contents(batch) == contents(collate(samples))


@each_collate
def test_samples_are_replaced_in_every_field(collate):
    batch = collate([10, 11, 12, 13, 14, 15])
    view = SampleView.of(batch)
    donor = SampleView.of(collate([200, 201, 202]), 3)
    assert view.count == 6
    assert contents(view.replace({0: 2, 4: 0}, donor)) == contents(collate([202, 11, 12, 13, 200, 15]))
    assert contents(view.replace({1: 2}, view)) == contents(collate([10, 12, 12, 13, 14, 15]))
    assert contents(batch) == contents(collate([10, 11, 12, 13, 14, 15]))


@each_collate
def test_a_sample_has_the_same_numbers_in_any_batch(collate):
    first = SampleView.of(collate([10, 11, 12]), 3).numbers_of(2)
    second = SampleView.of(collate([12, 13]), 2).numbers_of(0)
    assert first
    assert contents(first) == contents(second)


@each_collate
def test_marked_elements_are_traced_to_their_sample(collate):
    batch = collate([10, 11, 12, 13, 14])
    view = SampleView.of(batch, 5)
    marks = {path: (tensor > 13) & (tensor < 14) for path, tensor in batches.numbers_in(batch).items()}
    assert {tuple(view.rows_of(path, mask)) for path, mask in marks.items() if mask.any()} == {(3,)}


def test_fields_of_graphs():
    graphs = [graph(sample) for sample in range(4)]
    graphs[2].x[1, 0] = math.nan
    batch = Batch.from_data_list(graphs)
    batch.x.requires_grad_()
    view = SampleView.of(batch)
    assert [view.non_finite_rows(path) for path in ("x", "y", "ptr", "absent")] == [[2], [], None, None]
    assert view.rows_of("edge_index", batch.edge_index == 2) == [1]
    assert view.position_in("x", 2) == "[1, 0]"
    assert view.ids("name", [2]) == ("s2",)
    x = view.select([0, 3]).x
    assert x.requires_grad
    assert x.is_leaf


def test_a_field_added_to_joined_graphs_would_be_lost():
    batch = COLLATES["graphs"]([1, 2, 3])
    batch.noise = torch.ones_like(batch.x)
    assert SampleView.of(batch) is None


OWNERS = torch.tensor([0, 0, 1, 1, 1, 2, 2])
INSEPARABLE = {
    "atoms": {"x": values(0, 7, 2), "edges": torch.tensor([[0, 5], [1, 6]]), "owner": OWNERS, "y": values(0, 3)},
    "points": (values(0, 7, 2), OWNERS, values(0, 3)),
    "one graph": Data(x=values(0, 7, 2), edge_index=torch.tensor([[0, 5], [1, 6]]), seeds=torch.arange(3)),
    "lengths": (values(0, 7, 3), torch.tensor([2, 3, 2])),
    "offsets": (torch.arange(20, 27), torch.tensor([0, 2, 5]), values(0, 3)),
    "pointer": {"x": values(0, 7, 2), "starts": [0, 2, 5, 7], "y": values(0, 3)},
    "boxes": (values(0, 3, 1, 8, 8), torch.cat([OWNERS[:, None], values(0, 7, 4)], dim=1)),
    "pairs": (values(0, 3, 5), torch.tensor([[0, 2], [1, 2]])),
    "flattened": (values(0, 6, 5), values(0, 3)),
    "unknown container": (deque("abc"), values(0, 3)),
    "scalar": torch.tensor(1.0),
}


@pytest.mark.parametrize("batch", INSEPARABLE.values(), ids=INSEPARABLE)
@pytest.mark.parametrize("count", [3, None])
def test_samples_that_cannot_be_told_apart(batch, count):
    assert SampleView.of(batch, count) is None


@pytest.mark.parametrize("batch", INSEPARABLE.values(), ids=INSEPARABLE)
def test_a_lone_sample_is_the_whole_batch(batch):
    view = SampleView.of(batch, 1)
    path, tensor = next(iter(batches.numbers_in(batch).items()))
    assert contents(view.select([0])) == contents(batch)
    assert view.rows_of(path, torch.ones_like(tensor, dtype=torch.bool)) == [0]
    assert path in view.numbers_of(0)


def test_positions_in_the_batch_never_point_outside_it():
    view = SampleView.of({"x": values(0, 8, 2), "partner": torch.arange(8).roll(1)})
    with pytest.raises(ValueError, match="positions"):
        view.select(range(7))
    assert view.replace({0: 1}, view)["partner"].max() < 8


def test_only_the_count_shows_that_time_comes_first():
    batch = (stacked([1, 2, 3], 5, 2).transpose(0, 1), torch.tensor([11, 12, 13]))
    x, y = SampleView.of(batch, 3).select([2, 0])
    assert torch.equal(x.transpose(0, 1), stacked([3, 1], 5, 2))
    assert y.tolist() == [13, 11]
    assert SampleView.of(batch) is None
    assert SampleView.of(batch, 4) is None


def test_what_does_not_fit_is_refused():
    view = SampleView.of({"x": values(0, 3, 2)})
    for donor in ({"x": values(0, 3, 4)}, {"z": values(0, 3, 2)}):
        with pytest.raises(ValueError, match="differ"):
            view.replace({0: 0}, SampleView.of(donor))
    for rows in ([], [3], [-1]):
        with pytest.raises(ValueError, match="sample"):
            view.select(rows)


@pytest.mark.parametrize(
    ("shape", "index", "text"),
    [
        ((64,), 57, "column 57"),
        ((64,), [3, 9], "columns 3, 9"),
        ((64,), slice(7, 10), "columns 7 to 9"),
        ((64,), slice(None), "all 64 elements"),
        ((4, 12), (slice(None), slice(7, 10)), "[:, 7:10]"),
        ((1,), 0, None),
    ],
)
def test_the_position_in_a_sample(shape, index, text):
    x = torch.zeros(3, *shape)
    x[1][index] = math.inf
    view = SampleView.of({"x": x})
    assert view.non_finite_rows("x") == [1]
    assert [view.position_in("x", row) for row in (0, 1)] == [None, text]


def test_a_frame_names_its_columns_and_gives_ids_by_position():
    table = pd.DataFrame({"id": [7, 8], "size": [1.0, 2.0], "age": [3.0, math.nan]}, index=[1, 0])
    view = SampleView.of({"table": table, "id": table["id"], "split": "ab"})
    assert view.position_in("table", 1) == "column 'age'"
    assert view.ids("id", [1]) == (8,)
    with pytest.raises(TypeError):
        view.ids("split", [1])


@pytest.mark.parametrize(
    ("kind", "field", "expected"), [("detection", "1.*.id", 11), ("nested tensordict", "name", "s11")]
)
def test_ids(kind, field, expected):
    assert SampleView.of(COLLATES[kind]([10, 11]), 2).ids(field, [1]) == (expected,)


def test_a_namespace_inside_a_namespace_has_samples_too():
    batch = SimpleNamespace(inputs=SimpleNamespace(image=torch.rand(4, 3)), label=torch.rand(4))
    assert SampleView.of(batch).select([0, 2]).inputs.image.shape == (2, 3)
