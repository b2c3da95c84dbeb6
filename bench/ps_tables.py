"""The workload of run.py's ps-collection section, and its peers: `ps_tables.py PEER ROWS`.

A peer reads a Load's JSON from each line of its input, takes a turn, and prints the seconds of a
step. This file imports no Plait, since FBGEMM runs on another PyTorch.
"""

import functools
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

TABLES = 26
DIM = 64
LR = 0.05
THREADS = 2
TURN_SECONDS = 0.5


class Load(NamedTuple):
    batch: int
    bag: int  # Ids in each bag.
    steps: int  # In a row, under one clock.


class Contender(NamedTuple):
    # Turns ids of the shape [tables, batch * bag] into the library's best input, off the clock.
    prepare: Callable[[Tensor, Load], Any]
    step: Callable[[Any], object]  # Forward, backward from a given gradient, and update.
    finish: Callable[[], object] = lambda: None  # Waits for work that `step` has deferred.


def take_turn(contender: Contender, load: Load, rows: int) -> float:
    """The median seconds of a step. Every step gets fresh, uniform ids."""
    seconds: list[float] = []
    while sum(seconds) < TURN_SECONDS:
        ids = torch.randint(rows, (load.steps, TABLES, load.batch * load.bag))
        inputs = [contender.prepare(each, load) for each in ids]
        start = time.perf_counter()
        for each in inputs:
            contender.step(each)
        contender.finish()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) / load.steps


@functools.cache
def gradient(*shape: int) -> Tensor:
    return torch.randn(shape) / 100


def offsets_of(load: Load) -> Tensor:
    return torch.arange(load.batch) * load.bag


def separate_bags(layers: Sequence[nn.Module], update: Callable[[], object] | None) -> Contender:
    """Each layer gets its own gradient, so nothing is joined. Without `update`, forward only."""

    def prepare(ids: Tensor, load: Load) -> Any:
        return (
            ids[: len(layers)].unbind(),
            offsets_of(load),
            gradient(len(layers), load.batch, DIM).unbind(),
        )

    def step(inputs: Any) -> None:
        ids, offsets, gradients = inputs
        outputs = [layer(own, offsets) for layer, own in zip(layers, ids, strict=True)]
        if update:
            torch.autograd.backward(outputs, gradients)
            update()

    return Contender(prepare, step)


def pytorch_bags(rows: int) -> Contender:
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    layers = nn.ModuleList(
        nn.EmbeddingBag(rows, DIM, mode="sum", sparse=True) for _ in range(TABLES)
    )
    optimizer = torch.optim.Adagrad(layers.parameters(), lr=LR)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return separate_bags(list(layers), update)


def fbgemm_tables(rows: int) -> Contender:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    layer = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, DIM, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)] * TABLES,
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LR,
        bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
        device="cpu",
    )

    def prepare(ids: Tensor, load: Load) -> Any:
        offsets = torch.arange(TABLES * load.batch + 1) * load.bag
        return ids.flatten(), offsets, gradient(load.batch, TABLES * DIM)

    def step(inputs: Any) -> None:
        ids, offsets, gradients = inputs
        layer(ids, offsets).backward(gradients)  # The backward pass also updates.

    return Contender(prepare, step)


PEERS = {"nn.EmbeddingBag": pytorch_bags, "FBGEMM": fbgemm_tables}


def main(peer: str, rows: int) -> None:
    torch.set_num_threads(THREADS)
    contender = PEERS[peer](rows)
    for line in sys.stdin:
        print(take_turn(contender, Load(*json.loads(line)), rows), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
