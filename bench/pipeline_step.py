"""A rank of run.py's pipeline section: `pipeline_step.py ROUNDS WORKLOAD FOLDER`.

Times a 1F1B step of two stages in Plait, and in torch.distributed.pipelining on both backends. The
"limit" is the ideal: both ranks run their stage's passes without exchanging any message.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import mse_loss

from plait.bench._apis import TorchApi
from plait.bench._measure import RESULTS_FILE
from plait.torch import Pipeline

MICROBATCHES = 16
WARM_UP_STEPS = 3


class Workload(NamedTuple):
    rows: int  # Of a micro-batch.
    layers: int  # Of a stage.
    width: int
    steps_per_round: int


WORKLOADS = {"wide": Workload(64, 4, 512, 6), "narrow": Workload(4, 1, 16, 40)}

Step = Callable[[], object]


def make_stage(workload: Workload, rank: int) -> nn.Module:
    torch.manual_seed(rank)
    width = workload.width
    pairs = [(nn.Linear(width, width), nn.ReLU()) for _ in range(workload.layers)]
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


def with_plait(stage: nn.Module, inputs: Tensor, targets: Tensor) -> Step:
    pipe = Pipeline(stage, microbatches=MICROBATCHES, loss_fn=mse_loss, schedule="1f1b")
    return lambda: pipe.step(inputs, targets)


def with_torch(stage: nn.Module, inputs: Tensor, targets: Tensor, group: dist.ProcessGroup) -> Step:
    rank = dist.get_rank()
    wrapped = PipelineStage(stage, rank, 2, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(wrapped, MICROBATCHES, loss_fn=mse_loss)
    if rank == 0:
        return lambda: schedule.step(inputs)
    return lambda: schedule.step(target=targets, return_outputs=False)


def without_messages(stage: nn.Module, inputs: Tensor, targets: Tensor) -> Step:
    is_last = dist.get_rank() == 1
    parts = list(zip(inputs.chunk(MICROBATCHES), targets.chunk(MICROBATCHES), strict=True))

    def step() -> None:
        for x, y in parts:
            if is_last:
                torch.autograd.backward(mse_loss(stage(x.detach().requires_grad_()), y))
            else:
                torch.autograd.backward(stage(x), y)

    return step


def main(rounds: int, workload: Workload, folder: Path) -> None:
    torch.set_num_threads(1)
    api = TorchApi(folder, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    torch.manual_seed(2)
    inputs, targets = torch.randn(2, MICROBATCHES * workload.rows, workload.width)
    names = ["plait", "torch on gloo", "torch on plait", "limit"]
    stages = {name: make_stage(workload, api.rank) for name in names}
    steps = {
        "plait": with_plait(stages["plait"], inputs, targets),
        "limit": without_messages(stages["limit"], inputs, targets),
    }
    for backend, group in api.groups.items():
        name = f"torch on {backend}"
        steps[name] = with_torch(stages[name], inputs, targets, group)

    def time_step(name: str) -> float:
        stages[name].zero_grad()
        dist.barrier()
        start = time.perf_counter()
        steps[name]()
        seconds = time.perf_counter() - start
        # The second stage cannot start before the first has done one micro-batch.
        return seconds * (MICROBATCHES + 1) / MICROBATCHES if name == "limit" else seconds

    for name in names * WARM_UP_STEPS:
        time_step(name)
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        turns = [[time_step(name) for name in names] for _ in range(workload.steps_per_round)]
        for name, seconds in zip(names, zip(*turns, strict=True), strict=True):
            times[name].append(statistics.median(api.maximum(seconds)))

    ours, *others = ([p.grad for p in stages[name].parameters()] for name in names[:3])
    for theirs in others:
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-7)
    if api.rank == 0:
        (folder / RESULTS_FILE).write_text(json.dumps(times))
    api.close()


if __name__ == "__main__":
    main(int(sys.argv[1]), WORKLOADS[sys.argv[2]], Path(sys.argv[3]))
