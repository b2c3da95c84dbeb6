"""The embedding layers do with CUDA tensors what they do with CPU tensors."""

# ruff: noqa: E402

from functools import partial

import numpy as np
import pytest

from .jobs import counter, on_workers

torch = pytest.importorskip("torch")
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from plait.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, TableOptimizer

from .test_collection import BATCH, FEATURES, MIXED, Keyed, draw_bags

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")

ALL_IDS = torch.arange(30)


def numbered(job, name):
    """A table whose rows differ, and do not depend on its name."""
    table = counter(job, name)
    table.push(ALL_IDS, torch.linspace(-1, 1, 60).view(30, 2))
    job.step()
    return table


def assert_same_on_both_devices(job, name, make_layer, call, *inputs):
    """Compares the outputs, the gradients of inputs that are weights, and the trained rows."""

    def train(device):
        table = numbered(job, f"{name} on {device}")
        moved = tree_map(lambda tensor: tensor.to(device, copy=True), inputs)
        weights = [t.requires_grad_() for t in tree_leaves(moved) if t.is_floating_point()]
        output = call(make_layer(table).to(device), *moved)
        assert output.device.type == device
        output.square().sum().backward()
        job.step()
        return output, [each.grad for each in weights], table.pull(ALL_IDS)

    assert_close(train("cuda"), train("cpu"), check_device=False, msg=lambda why: f"{name}: {why}")


@on_workers()
def test_cuda_ids_in_embedding_and_embedding_bag(job):
    grid, bags = torch.randint(4, (BATCH, 3)), draw_bags(np.random.default_rng(0))
    cases = [
        (Embedding, [grid]),
        (partial(Embedding, padding_idx=0), [grid]),
        (partial(EmbeddingBag, mode="sum", padding_idx=0), [grid]),
        (partial(EmbeddingBag, mode="sum"), [*bags, torch.rand(len(bags[0]))]),
        (partial(EmbeddingBag, mode="mean"), bags),
        (partial(EmbeddingBag, mode="max"), bags),
    ]
    for index, (make_layer, inputs) in enumerate(cases):
        assert_same_on_both_devices(job, f"case {index}", make_layer, nn.Module.__call__, *inputs)


@on_workers()
def test_cuda_features_in_a_collection(job):
    def make_layer(table):
        return EmbeddingBagCollection(dict.fromkeys(FEATURES, table), MIXED)

    def as_dict(layer, features):
        layer.prefetch(features)
        return layer(features).values()

    def as_keyed(layer, features):
        with torch.device(features["user"][0].device):
            keyed = Keyed(dict(reversed(features.items())))
        return layer(keyed).values()

    random = np.random.default_rng(0)
    grids = {name: torch.randint(30, (BATCH, 3)) for name in FEATURES}
    bags = {name: draw_bags(random) for name in FEATURES}
    weighted = bags | {"seen": (*bags["seen"], torch.rand(len(bags["seen"][0])))}
    for name, call, features in [
        ("grids", as_dict, grids),
        ("bags", as_dict, bags),
        ("mixed forms", as_dict, weighted | {"user": grids["user"]}),
        ("keyed", as_keyed, weighted),
    ]:
        assert_same_on_both_devices(job, name, make_layer, call, features)


@on_workers()
def test_a_cuda_model_is_unscaled_and_clipped_with_its_table(job):
    def train(device):
        torch.manual_seed(0)
        table = numbered(job, device)
        model = nn.Sequential(EmbeddingBag(table), nn.Linear(2, 1)).to(device)
        optimizers = torch.optim.SGD(model.parameters(), 0.1), TableOptimizer(model)
        scaler, norms = torch.amp.GradScaler(device), []
        for factor in (1, torch.inf, 1):
            model.zero_grad()
            scaler.scale(model(ALL_IDS.view(10, 3).to(device)).sum() * factor).backward()
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1))
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        return norms[::2], scaler.get_scale(), model[1].weight, table.pull(ALL_IDS)

    assert_close(train("cuda"), train("cpu"), check_device=False)
