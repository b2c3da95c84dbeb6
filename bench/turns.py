"""What the ranks of the PyTorch benchmarks share: their groups, and timing in turns."""

import json
import os
import statistics
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch.distributed as dist

from plait.bench._apis import TorchApi
from plait.bench._measure import RESULTS_FILE


def join(folder: Path) -> TorchApi:
    return TorchApi(folder, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


def fake_group() -> Any:
    """A group of PyTorch's `fake` backend, whose calls return at once and reach no other rank."""
    import_module("torch.testing._internal.distributed.fake_pg")
    return dist.new_group(backend="fake")


def time_in_turns(
    api: TorchApi, contenders: Mapping[str, Callable[[], float]], rounds: int, calls: int
) -> dict[str, list[float]]:
    """For each round, the median over `calls` of the slowest rank's seconds.

    A contender times itself. Within a round they alternate call by call, so that all see the same
    noise. One more round at the start is not counted.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(calls):
            for name, contender in contenders.items():
                seconds[name].append(contender())
        for name in contenders:
            times[name].append(statistics.median(api.maximum(seconds[name])))
    return {name: values[1:] for name, values in times.items()}


def finish(api: TorchApi, folder: Path, results: object) -> None:
    if api.rank == 0:
        (folder / RESULTS_FILE).write_text(json.dumps(results))
    api.close()
