"""Cuts an nn.Sequential into stages that take about equally long."""

import itertools
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from plait._checks import as_integer
from plait._errors import ArgumentError
from plait.torch._pipeline.agreement import require_agreement
from plait.torch._pipeline.batches import map_tensors, tensors_in
from plait.torch._pipeline.joining import AnyGroup, join
from plait.torch._placeholder import dense

# An attribute of a stage: for each weight that it shares with another stage, it maps the weight's
# name in the model to its name in the stage. Unlike a mark on the weight, it survives copies and
# moves to a device.
TIES = "_plait_ties"

_REPEATS = 4


def split_sequential(
    model: nn.Sequential, stages: int, example: Any, *, group: AnyGroup = None
) -> list[nn.Sequential]:
    """Cuts `model` into `stages` runs of layers, so that the slowest is as fast as it can be.

    Every rank calls it and gets the same cuts: rank 0 times each layer's forward and backward pass
    on `example`, a typical micro-batch. The stages hold the model's own layers under their own
    names. Pipeline ties the weights that they share.

    Example:
        >>> stage = plait.torch.split_sequential(model, world_size, inputs[:4])[rank]
    """
    if not isinstance(model, nn.Sequential):
        raise ArgumentError(f"plait: model must be an nn.Sequential, not {type(model).__name__}")
    if not 1 <= as_integer("stages", stages) <= len(model):
        raise ArgumentError(f"plait: {len(model)} layers cannot make {stages} stages")
    cuts = _agree_on_cuts(model, stages, example, group)
    layers = list(model._modules.items())
    parts = [nn.Sequential(OrderedDict(layers[a:b])) for a, b in itertools.pairwise(cuts)]

    uses = Counter(id(parameter) for part in parts for parameter in dense(part.parameters()))
    ties = {id(p): name for name, p in model.named_parameters() if uses[id(p)] > 1}
    for part in parts:
        shared = {ties[id(p)]: name for name, p in part.named_parameters() if id(p) in ties}
        setattr(part, TIES, shared)
    return parts


def _agree_on_cuts(model: nn.Sequential, stages: int, example: Any, group: AnyGroup) -> list[int]:
    ranks, release = join(group, "split of a model")
    try:
        outcome: list[int] | str = []
        cause = None
        if ranks.rank == 0:
            try:
                outcome = best_cuts(_measure(model, example), stages)
            except Exception as error:
                outcome, cause = f"{type(error).__name__}: {error}", error
        request = f"{len(model)} layers into {stages} stages"
        cuts: list[int] | str = require_agreement(ranks, "what to split", request, outcome)[0]
    finally:
        release()
    if isinstance(cuts, str):
        raise ArgumentError(f"plait: the model failed on the example: {cuts}") from cause
    return cuts


def best_cuts(costs: Sequence[float], parts: int) -> list[int]:
    """The bounds of `parts` runs, none empty, whose largest sum is the least possible."""
    sums = [0.0, *itertools.accumulate(costs)]
    # For each end: the least largest sum of the runs so far, and their bounds.
    best = {0: (0.0, [0])}
    for _ in range(parts):
        best = {
            end: min(
                (max(largest, sums[end] - sums[start]), [*bounds, end])
                for start, (largest, bounds) in best.items()
                if start < end
            )
            for end in range(min(best) + 1, len(sums))
        }
    return best[len(costs)][1]


def _measure(model: nn.Sequential, example: Any) -> list[float]:
    """Leaves the gradients, the buffers and the random state as they were."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    devices = {p.device for p in model.parameters() if p.is_cuda}
    costs = []
    try:
        with torch.random.fork_rng(devices=list(devices)), torch.enable_grad():
            for layer in model:
                least = math.inf
                for _ in range(_REPEATS):
                    seconds, output = _time_layer(layer, example, devices)
                    least = min(least, seconds)
                costs.append(least)
                example = map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), output)
    finally:
        for buffer, content in saved:
            buffer.detach().copy_(content)
    return costs


def _time_layer(layer: nn.Module, value: Any, devices: set[torch.device]) -> tuple[float, Any]:
    def now() -> float:
        for device in devices:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    wanted = [x for x in (*tensors_in(value), *layer.parameters()) if x.requires_grad]
    value = map_tensors(Tensor.clone, value)
    start = now()
    output = layer(value)
    ends = [x for x in tensors_in(output) if x.requires_grad]
    if ends and wanted:
        torch.autograd.grad(ends, wanted, [torch.ones_like(x) for x in ends], allow_unused=True)
    return now() - start, output
