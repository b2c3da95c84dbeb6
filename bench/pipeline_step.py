"""A rank of run.py's pipeline sections: `pipeline_step.py ROUNDS WORKLOAD FOLDER`.

Times a step on two ranks in Plait, and in torch.distributed.pipelining on both backends. The
"limit" is the ideal for 1F1B: both ranks run their stage's passes without exchanging any message.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.nn.functional import mse_loss

from plait.bench._apis import TorchApi
from plait.bench._measure import RESULTS_FILE
from plait.torch import Pipeline

RANKS = 2
WARM_UP_STEPS = 3

# The stages of rank 0 and of rank 1.
ONE, LOOPED, V = [[0], [1]], [[0, 2], [1, 3]], [[0, 3], [1, 2]]
Placement = list[list[int]]


class Workload(NamedTuple):
    microbatches: int
    rows: int  # Of a micro-batch.
    layers: int  # Of a rank.
    width: int
    steps_per_round: int
    ours: dict[str, Placement]
    theirs: dict[str, Placement]  # By the name of PyTorch's class, less "Schedule".


WORKLOADS = {
    "wide": Workload(16, 64, 4, 512, 16, {"1f1b": ONE}, {"1F1B": ONE}),
    "narrow": Workload(16, 4, 1, 16, 40, {"1f1b": ONE}, {"1F1B": ONE}),
    "short": Workload(
        microbatches=4,
        rows=64,
        layers=4,
        width=512,
        steps_per_round=24,
        ours={"1f1b": ONE, "zero-bubble": ONE, "zero-bubble-v": V},
        theirs={
            "1F1B": ONE,
            "GPipe": ONE,
            "Interleaved1F1B": LOOPED,
            "LoopedBFS": LOOPED,
            "InterleavedZeroBubble": LOOPED,
            "ZBVZeroBubble": V,
            "DualPipeV": V,
        },
    ),
}


class Contender(NamedTuple):
    model: nn.Sequential  # Whole, although the rank trains only its stages.
    step: Callable[[], object]


def make_model(workload: Workload) -> nn.Sequential:
    torch.manual_seed(0)
    width, count = workload.width, RANKS * workload.layers
    pairs = [(nn.Linear(width, width), nn.ReLU()) for _ in range(count)]
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


def own_stages(model: nn.Sequential, placement: Placement) -> dict[int, nn.Module]:
    size = len(model) // (RANKS * len(placement[0]))
    return {stage: model[stage * size : (stage + 1) * size] for stage in placement[dist.get_rank()]}


def with_plait(workload: Workload, schedule: str, inputs: Tensor, targets: Tensor) -> Contender:
    model = make_model(workload)
    stages = list(own_stages(model, workload.ours[schedule]).values())
    pipe = Pipeline(stages, workload.microbatches, mse_loss, schedule)
    return Contender(model, lambda: pipe.step(inputs, targets))


def with_torch(
    workload: Workload, name: str, inputs: Tensor, targets: Tensor, group: dist.ProcessGroup
) -> Contender:
    model = make_model(workload)
    own = own_stages(model, workload.theirs[name])
    count, cpu = RANKS * len(own), torch.device("cpu")
    stages = [pipelining.PipelineStage(own[i], i, count, cpu, group=group) for i in own]
    kind = getattr(pipelining, f"Schedule{name}")
    schedule = kind(stages if len(stages) > 1 else stages[0], workload.microbatches, mse_loss)
    arguments = [inputs] if 0 in own else []
    options: dict[str, Any] = {"target": targets} if count - 1 in own else {}
    return Contender(model, lambda: schedule.step(*arguments, **options, return_outputs=False))


def without_messages(workload: Workload, inputs: Tensor, targets: Tensor) -> Contender:
    model = make_model(workload)
    ((index, stage),) = own_stages(model, ONE).items()
    count = workload.microbatches
    parts = list(zip(inputs.chunk(count), targets.chunk(count), strict=True))

    def step() -> None:
        for x, y in parts:
            if index == 1:
                torch.autograd.backward(mse_loss(stage(x.detach().requires_grad_()), y))
            else:
                torch.autograd.backward(stage(x), y)

    return Contender(model, step)


def check_gradients(model: nn.Module, reference: nn.Module) -> None:
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    found = [(ours.grad, theirs.grad) for ours, theirs in pairs if ours.grad is not None]
    assert len(found) * RANKS == len(list(model.parameters()))
    torch.testing.assert_close(*zip(*found, strict=True), rtol=1e-4, atol=1e-7)


def main(rounds: int, workload: Workload, folder: Path) -> None:
    torch.set_num_threads(1)
    api = TorchApi(folder, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    torch.manual_seed(2)
    inputs, targets = torch.randn(2, workload.microbatches * workload.rows, workload.width)
    contenders = {name: with_plait(workload, name, inputs, targets) for name in workload.ours}
    for backend, group in api.groups.items():
        for name in workload.theirs:
            contenders[f"{name} on {backend}"] = with_torch(workload, name, inputs, targets, group)
    contenders["limit"] = without_messages(workload, inputs, targets)

    def time_step(name: str) -> float:
        contenders[name].model.zero_grad()
        dist.barrier()
        start = time.perf_counter()
        contenders[name].step()
        seconds = time.perf_counter() - start
        # The second stage cannot start before the first has done one micro-batch.
        return seconds * (1 + 1 / workload.microbatches) if name == "limit" else seconds

    names = list(contenders)
    for name in names * WARM_UP_STEPS:
        time_step(name)
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        turns = [[time_step(name) for name in names] for _ in range(workload.steps_per_round)]
        for name, seconds in zip(names, zip(*turns, strict=True), strict=True):
            times[name].append(statistics.median(api.maximum(seconds)))

    reference = make_model(workload)
    torch.autograd.backward(mse_loss(reference(inputs), targets))
    for name in names[:-1]:
        check_gradients(contenders[name].model, reference)
    if api.rank == 0:
        (folder / RESULTS_FILE).write_text(json.dumps(times))
    api.close()


if __name__ == "__main__":
    main(int(sys.argv[1]), WORKLOADS[sys.argv[2]], Path(sys.argv[3]))
