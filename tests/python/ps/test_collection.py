"""plait.torch.EmbeddingBagCollection gives what an nn.EmbeddingBag for each feature gives."""

# ruff: noqa: E402

import copy

import numpy as np
import pytest

import plait
from plait import ps

from .jobs import counter, on_workers, run

torch = pytest.importorskip("torch")
from torch import nn
from torch.nn.functional import embedding_bag
from torch.testing import assert_close
from torch.utils import _pytree

from plait.torch import EmbeddingBag, EmbeddingBagCollection

from .test_embedding import IDS, OPTIMIZER_PAIRS, VOCABULARY

BATCH = 5
FEATURES = {"user": "users", "clicked": "items", "tag": "tags", "seen": "items"}
WIDTHS = {"users": 19, "items": 8, "tags": 1}
MIXED = {"user": "max", "clicked": "sum", "tag": "mean", "seen": "sum"}


class Keyed:
    """The part of TorchRec's KeyedJaggedTensor that the layer reads."""

    def __init__(self, bags, use_offsets=False, dtype=torch.int64):
        self._keys = list(bags)
        self._values = torch.cat([bag[0] for bag in bags.values()]).to(dtype)
        self._lengths = torch.cat([lengths_of(*bag[:2]) for bag in bags.values()]).to(dtype)
        self._offsets = nn.functional.pad(self._lengths.cumsum(0), (1, 0)) if use_offsets else None
        self._weights = None
        if any(len(bag) == 3 for bag in bags.values()):
            self._weights = torch.cat([(*bag, torch.ones(len(bag[0])))[2] for bag in bags.values()])

    def keys(self):
        return self._keys

    def values(self):
        return self._values

    def lengths(self):
        return self._lengths

    def offsets_or_none(self):
        return self._offsets

    def weights_or_none(self):
        return self._weights


def lengths_of(ids, offsets):
    return offsets.diff(append=torch.tensor([len(ids)]))


def draw_bags(random, longest=3):
    """Indices into IDS, and the offsets of bags of which some are empty."""
    lengths = random.integers(longest + 1, size=BATCH)
    indices = random.integers(VOCABULARY, size=lengths.sum())
    return torch.from_numpy(indices), torch.from_numpy(lengths.cumsum() - lengths)


def make_tables(job, prefix="", optimizer=ps.SGD):
    torch.set_num_threads(1)
    return {
        name: job.table(prefix + name, width, optimizer=optimizer(), init=ps.Normal(std=1))
        for name, width in WIDTHS.items()
    }


def collection_of(tables, mode="sum"):
    return EmbeddingBagCollection({name: tables[table] for name, table in FEATURES.items()}, mode)


def train_beside_pytorch(job, kind, mode, weighted, form):
    ours, theirs = OPTIMIZER_PAIRS[kind]
    tables = make_tables(job, f"{kind} {mode} {weighted} {form.__name__} ", ours)
    layer = collection_of(tables, mode)
    modes = mode if isinstance(mode, dict) else dict.fromkeys(FEATURES, mode)
    rows = {name: nn.Parameter(table.pull(IDS, create=False)) for name, table in tables.items()}
    optimizer = theirs(rows.values())
    random = np.random.default_rng(0)
    for step in range(3):
        used = {name: torch.zeros(VOCABULARY, dtype=torch.bool) for name in tables}
        for part in range(2):
            bags, expected, weight_pairs = {}, [], []
            for name, table in FEATURES.items():
                indices, offsets = draw_bags(random, 0 if (name, part) == ("tag", step) else 3)
                bags[name], weights = (IDS[indices], offsets), None
                if name in weighted:
                    weights = torch.rand(len(indices), requires_grad=True)
                    weight_pairs.append((weights.detach().requires_grad_(), weights))
                    bags[name] += (weight_pairs[-1][0],)
                used[table][indices] = True
                options = {"mode": modes[name], "per_sample_weights": weights}
                expected.append(embedding_bag(indices, rows[table], offsets, **options))
            output = layer(form(bags))
            assert_close(output.to_dict(), dict(zip(FEATURES, expected, strict=True)))
            (output.values() - 20).square().mean().backward()
            (torch.cat(expected, 1) - 20).square().mean().backward()
            for own, reference in weight_pairs:
                assert_close(own.grad, reference.grad)
        for name, weight in rows.items():  # SparseAdam moves exactly the rows that were used.
            kept = used[name].nonzero().T
            weight.grad = torch.sparse_coo_tensor(
                kept, weight.grad[kept[0]], weight.shape, check_invariants=True
            )
        job.step()
        optimizer.step()
        optimizer.zero_grad()
    for name, table in tables.items():
        assert_close(table.pull(IDS, create=False), rows[name], rtol=0, atol=2e-6)


def reordered(bags):
    extra = torch.arange(7), torch.arange(BATCH)
    return Keyed({"extra": extra, **dict(reversed(bags.items()))}, use_offsets=True)


@pytest.mark.parametrize(("servers", "mode"), [(1, "async"), (3, "sync")])
def test_training_equals_that_of_pytorch(servers, mode):
    def work(job):
        for kind in OPTIMIZER_PAIRS:
            for pooling in ("sum", "mean", "max"):
                train_beside_pytorch(job, kind, pooling, [], dict)
        for form in (dict, Keyed, reordered):
            train_beside_pytorch(job, "adagrad", "sum", list(FEATURES), form)
            train_beside_pytorch(job, "adagrad", "sum", ["tag"], form)
            train_beside_pytorch(job, "adagrad", MIXED, [], form)
            train_beside_pytorch(job, "adagrad", MIXED, ["seen"], form)

    run(work, servers, mode=mode)


@on_workers(servers=2)
def test_every_form_of_input_and_of_output(job):
    tables = make_tables(job)
    layer = collection_of(tables, "mean")
    grid = {name: torch.randint(50, (BATCH, 3)) for name in FEATURES}
    pairs = {name: (ids.flatten(), torch.arange(0, 3 * BATCH, 3)) for name, ids in grid.items()}
    jagged = torch.nested.nested_tensor(list(grid["tag"]), layout=torch.jagged)
    expected = {name: EmbeddingBag(tables[FEATURES[name]])(ids) for name, ids in grid.items()}
    for features in (
        grid,
        {"ignored": None, **pairs},
        {name: [ids.int(), offsets.int()] for name, (ids, offsets) in pairs.items()},
        {name: (ids, None) for name, ids in grid.items()},
        {**grid, "user": pairs["user"], "tag": jagged},
        Keyed(pairs, dtype=torch.int32),
    ):
        assert_close(layer(features).to_dict(), expected)
    nested = layer(dict.fromkeys(FEATURES, jagged))
    assert_close(nested["tag"], expected["tag"])
    single = layer({name: ids[:, 0] for name, ids in grid.items()})
    assert_close(single["seen"], tables["items"].pull(grid["seen"][:, 0]))
    uneven = layer({**grid, "seen": grid["seen"][:, 0], "tag": grid["tag"][:, :0]})
    assert_close(uneven["seen"], single["seen"])
    assert not uneven["tag"].any()
    assert layer({name: ids[:0] for name, ids in grid.items()}).values().shape == (0, 36)

    output = layer(grid)
    assert output.keys() == list(output) == list(FEATURES)
    assert (output.length_per_key(), output.offset_per_key()) == (
        [19, 8, 1, 8],
        [0, 19, 27, 28, 36],
    )
    assert_close(_pytree.tree_map(torch.neg, output)["tag"], -expected["tag"])
    with torch.no_grad():
        output["user"]
    assert output["user"].grad_fn is output["seen"].grad_fn is not None
    with pytest.raises(KeyError, match="no feature is named 'users'"):
        output["users"]


@on_workers()
def test_wrong_arguments_name_the_feature_and_store_no_row(job):
    table = counter(job)
    for arguments, message in [
        (([table],), "takes a dict of tables"),
        (({"a": 10},), "feature 'a' takes a table"),
        (({"a": table}, "min"), "mode of feature 'a' must be one of"),
        (({"a": table, "b": table}, {"a": "sum"}), "mode of feature 'b'"),
        (({"a": table}, {"a": "sum", "c": "sum"}), "mode names 'c'"),
    ]:
        with pytest.raises(plait.ArgumentError, match=message):
            EmbeddingBagCollection(*arguments)

    layer = EmbeddingBagCollection({"a": table, "b": table}, {"a": "sum", "b": "mean"})
    ids, offsets = torch.arange(4), torch.tensor([0, 2])
    good = ids, offsets
    short, falling = Keyed({"a": good, "b": good}), Keyed({"b": good, "a": good})
    short._lengths[0] = 1
    falling._lengths[:2] = torch.tensor([5, -1])
    for features, message in [
        ([ids], "dict by name or a KeyedJaggedTensor, not list"),
        ({"a": good}, "lacks the feature 'b'"),
        (Keyed({"a": good}), "lacks the feature 'b'"),
        (short, "2 keys and 8 values, which its 4 lengths"),
        (falling, "offsets of feature 'b'"),
        ({"a": good, "b": None}, "feature 'b' must be a tensor of ids"),
        ({"a": good, "b": (ids.float(), offsets)}, "ids of feature 'b' must be a tensor of int64"),
        ({"a": good, "b": (ids, [0, 2])}, "offsets of feature 'b' must be a tensor"),
        ({"a": good, "b": (ids.view(2, 2), offsets)}, "feature 'b' has offsets"),
        ({"a": good, "b": ids.view(2, 2, 1)}, "feature 'b' must have 1 or 2 dimensions"),
        ({"a": good, "b": (ids, torch.tensor([0, 2, 4]))}, "'b' has 3 bags, but 'a' has 2"),
        ({"a": good, "b": (ids, torch.tensor([0, 5]))}, "offsets of feature 'b'"),
        ({"a": good, "b": (ids, torch.tensor([1, 2]))}, "offsets of feature 'b'"),
        ({"a": (*good, torch.ones(3)), "b": (*good, torch.ones(5))}, "weights of feature 'a'"),
        ({"a": good, "b": (*good, torch.rand(4))}, "'b' has weights, which need mode \"sum\""),
    ]:
        with pytest.raises(plait.ArgumentError, match=message):
            layer(features)
    with pytest.raises(plait.ArgumentError, match="no feature or table 'c'"):
        layer.freeze("c")
    assert len(table) == 0


@on_workers()
def test_a_prefetch_serves_the_call_with_equal_features(job):
    table = counter(job)
    layer = EmbeddingBagCollection({"a": table})
    ids = torch.tensor([1, 2])
    for step in range(3):
        output = layer({"a": ids.clone()})
        assert output["a"].tolist() == [[-step] * 2] * 2
        layer.prefetch({"a": ids})
        assert layer({"a": ids[:1] + 8})["a"].tolist() == [[0, 0]]
        output["a"].sum().backward()
        job.step()
    assert table.evict(min_count=4) == 1
    assert table.evict(min_count=5) == 2


@on_workers()
def test_frozen_features_and_tables_neither_train_nor_store(job):
    users, items = counter(job, "users"), counter(job, "items", dim=1)
    layer = EmbeddingBagCollection({"clicked": items, "user": users, "seen": items})
    weights = torch.ones(1, 1, requires_grad=True)
    features = {"clicked": torch.tensor([1]), "user": torch.tensor([1])}
    features["seen"] = torch.tensor([[2]]), None, weights

    def train():
        values = layer(features).values()
        values.sum().backward()
        job.step()
        return values[0].tolist(), len(users), len(items)

    layer.freeze("seen", users)
    assert train() == ([0, 0, 0, 0], 0, 1)
    layer.unfreeze(items)
    assert train() == ([-1, 0, 0, 0], 0, 2)
    layer.requires_grad_(False)
    assert train() == train() == ([-2, 0, 0, -1], 0, 2)
    assert weights.grad.item() == -2


def test_layers_serve_a_checkpoint(tmp_path):
    @run
    def _(job):
        tables, random = make_tables(job), np.random.default_rng(0)
        bags = {name: draw_bags(random) for name in FEATURES}
        bags["seen"] += (torch.rand(len(bags["seen"][0])),)
        live = collection_of(tables, MIXED)
        live(bags).values().sum().backward()
        job.step()
        job.save(tmp_path)
        served = ps.open(tmp_path)
        for features in (bags, reordered(bags)):
            output = copy.deepcopy(collection_of(served, MIXED))(features).values()
            assert_close(output, live(bags).values())
            assert not output.requires_grad
        partly = collection_of({**tables, "items": served["items"]}, MIXED)
        assert_close(partly(bags).values(), output)
        assert_close(EmbeddingBag(served["tags"])(*bags["tag"]), live(bags)["tag"])
