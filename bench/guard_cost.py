"""A rank of run.py's guard section: `guard_cost.py calls|ddp|report ARGUMENT FOLDER`."""

import json
import random
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist
import turns
from ddp_step import Trainer

import plait.torch
from plait.bench._measure import RESULTS_FILE
from plait.torch import _guard

STEPS_PER_ROUND = 32
MISMATCHES = 30


@contextmanager
def debug_detail() -> Iterator[None]:
    """Groups that are made meanwhile get the checks of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    yield
    dist.set_debug_level(dist.DebugLevel.OFF)


def time_calls(contender: str, folder: Path) -> None:
    """The mean over long runs of calls, which so includes the comparing. The guard's kernels cannot
    be removed, so each contender has a job of its own."""
    api = turns.join(folder)
    if contender == "DETAIL":
        with debug_detail():
            group = turns.fake_group()
    else:
        group = turns.fake_group()
    if contender == "guard":
        plait.torch.guard()
    x, calls = torch.ones(8), 200 if contender == "DETAIL" else 10_000

    def time_run() -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(x, group=group)
        plait.torch.verify_calls()
        return (time.perf_counter() - start) / calls

    (seconds,) = turns.time_in_turns(api, {contender: time_run}, 1, 9)[contender]
    turns.finish(api, folder, seconds)


def time_ddp(rounds: int, folder: Path) -> None:
    """One model on Gloo takes steps with and without the guard in turn."""
    api = turns.join(folder)
    trainer = Trainer(api.groups["gloo"], "cpu")
    with debug_detail():
        group = dist.new_group(backend="gloo")
    checked = Trainer(group, "cpu")

    def second_step(trainer: Trainer) -> float:
        trainer.time_step()
        return trainer.time_step()

    def guarded() -> float:
        plait.torch.guard()
        seconds = second_step(trainer)
        _guard._stop()
        return seconds

    contenders = {
        "guard": guarded,
        "off": lambda: second_step(trainer),
        "DETAIL": lambda: second_step(checked),
    }
    turns.finish(api, folder, turns.time_in_turns(api, contenders, rounds, STEPS_PER_ROUND))


def time_reports(folder: Path) -> None:
    """From the last rank's call, which hangs in Gloo, until the last rank has raised."""
    context = plait.init()
    rank, size = context.world.rank, context.world.size
    plait.torch.guard()
    delays = []
    for attempt in range(MISMATCHES):
        dist.init_process_group("gloo", f"file://{folder}/{attempt}", rank=rank, world_size=size)
        time.sleep(random.uniform(0, 0.1))
        called = time.monotonic()
        with suppress(dist.DistBackendError):
            dist.barrier() if rank == 1 else dist.all_reduce(torch.ones(8))
        moments = torch.tensor([called, time.monotonic()], dtype=torch.float64)
        context.world.all_reduce(moments, op="max")
        delays.append(float(moments[1] - moments[0]))
        dist.destroy_process_group()
    if rank == 0:
        (folder / RESULTS_FILE).write_text(json.dumps([statistics.median(delays), max(delays)]))


if __name__ == "__main__":
    part, argument, results = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    if part == "calls":
        time_calls(argument, results)
    elif part == "ddp":
        time_ddp(int(argument), results)
    else:
        time_reports(results)
