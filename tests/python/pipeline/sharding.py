"""A small language model in stages, and the ways to shard it."""

import functools
from collections import OrderedDict

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import plait.torch
from pytorch import jobs

WORDS, WIDTH, LENGTH = 10, 6, 4


def on_torch_ranks(size, backend="plait", killed=()):
    """Runs the decorated `body()` at once in a default process group, in float64."""
    if backend == "plait":
        plait.torch.build_adapter()

    def launch(body):
        def main():
            torch.set_default_dtype(torch.float64)
            torch.manual_seed(0)
            return body()

        return jobs.run(size, main, backend, killed)

    return launch


@functools.cache
def mesh_of(device="cpu", **sizes):
    return init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


class Block(nn.Module):
    reentrant = None  # Unless it is None, the block is checkpointed.

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)

    def forward(self, x):
        if self.reentrant is None or not x.requires_grad:
            return self.compute(x)
        return checkpoint(self.compute, x, use_reentrant=self.reentrant)

    def compute(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def language_model(blocks, tied=False):
    layers = {"embedding": nn.Embedding(WORDS, WIDTH)}
    layers |= {f"block{index}": Block() for index in range(blocks)}
    model = nn.Sequential(OrderedDict(layers, head=nn.Linear(WIDTH, WORDS, bias=False)))
    if tied:
        model.head.weight = model.embedding.weight
    return model


def cut(model, count):
    """Stages with equally many blocks, which keep the model's names."""
    each = (len(model) - 2) // count
    bounds = [0, *range(1 + each, len(model) - 1, each), len(model)]
    return [model[bounds[index] : bounds[index + 1]] for index in range(count)]


def parallelize(stage, mesh, style="plain"):
    """With "plain" only blocks are split. "sequence" splits every layer, and passes DTensors on."""
    for name, layer in stage.named_children():
        if style == "plain":
            if isinstance(layer, Block):
                parallelize_module(
                    layer, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()}
                )
        elif name == "embedding":
            rows = {"input_layouts": Replicate(), "output_layouts": Shard(1)}
            parallelize_module(layer, mesh, RowwiseParallel(**rows, use_local_output=False))
        elif name == "head":
            columns = ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
            parallelize_module(layer, mesh, columns)
        else:
            plan = {
                "norm": SequenceParallel(),
                "up": ColwiseParallel(input_layouts=Shard(1)),
                "down": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
            }
            parallelize_module(layer, mesh, plan)
    return stage


def shard(stage, mesh, where="both", **options):
    """`where` is "stage", "layers", "both", or "blocks", which leaves the other layers plain."""
    for layer in stage:
        if (isinstance(layer, Block) and where != "stage") or where == "layers":
            fully_shard(layer, mesh=mesh, **options)
    return fully_shard(stage, mesh=mesh, **options) if where in ("stage", "both") else stage


def tokens(rows, masked=0.0):
    ids, labels = torch.randint(WORDS, (2, rows, LENGTH))
    return ids, labels.masked_fill(torch.rand(rows, LENGTH) < masked, -100)


def summed_loss(logits, labels):
    total = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return total, (labels != -100).sum()


def mean_loss(logits, labels):
    return cross_entropy(logits.flatten(0, 1), labels.flatten())


def expect(reference, batches):
    """One process's loss on all the batches together. Its gradients are added to the model's."""
    ids, labels = (torch.cat(each) for each in zip(*batches, strict=True))
    loss = mean_loss(reference(ids), labels)
    loss.backward()
    return loss.detach()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_gradients(stages, reference, **tolerance):
    tolerance = tolerance or {"rtol": 1e-9, "atol": 1e-12}
    for stage in stages:
        actual = {name: whole(each.grad) for name, each in stage.named_parameters()}
        expected = {name: reference.get_parameter(name).grad for name in actual}
        torch.testing.assert_close(actual, expected, check_device=False, **tolerance)
