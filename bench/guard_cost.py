"""A rank of run.py's guard section: `guard_cost.py calls|ddp|report ROUNDS FOLDER`."""

import json
import random
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import turns
from ddp_step import Trainer

import plait.torch
from plait.bench._measure import RESULTS_FILE
from plait.torch import _guard

STEPS_PER_ROUND = 32
MISMATCHES_PER_ROUND = 6


@contextmanager
def debug_detail() -> Iterator[None]:
    """Groups that are made meanwhile get the checks of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    yield
    dist.set_debug_level(dist.DebugLevel.OFF)


def time_calls(rounds: int, folder: Path) -> None:
    """The mean over long runs of calls, which so includes the comparing.

    Without the BackendSelect key a call goes past the guard's kernels, as if they were not there.
    DETAIL refuses the fake backend, and so runs on Gloo.
    """
    api = turns.join(folder)
    fake, x = turns.fake_group(), torch.ones(8)
    with debug_detail():
        checked = dist.new_group(backend="gloo")

    def time_run(group: dist.ProcessGroup, calls: int, *, guarded: bool = True) -> float:
        dist.barrier()
        keys = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
        with nullcontext() if guarded else torch._C._ExcludeDispatchKeyGuard(keys):
            start = time.perf_counter()
            for _ in range(calls):
                dist.all_reduce(x, group=group)
            plait.torch.verify_calls()
            return (time.perf_counter() - start) / calls

    on_gloo = {"Gloo": api.groups["gloo"], "DETAIL": checked}
    runs = {name: partial(time_run, group, 20) for name, group in on_gloo.items()}
    times = turns.time_in_turns(api, runs, rounds, 5)
    plait.torch.guard()
    runs = {}
    for name, group in (("fake", fake), ("Plait", api.groups["plait"])):
        runs[name] = partial(time_run, group, 2000, guarded=False)
        runs[f"guarded {name}"] = partial(time_run, group, 2000)
    turns.finish(api, folder, times | turns.time_in_turns(api, runs, rounds, 25))


def time_ddp(rounds: int, folder: Path) -> None:
    """One model on Gloo takes steps with and without the guard in turn."""
    api = turns.join(folder)
    trainer = Trainer(api.groups["gloo"], "cpu")
    with debug_detail():
        checked = Trainer(dist.new_group(backend="gloo"), "cpu")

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


def time_reports(rounds: int, folder: Path) -> None:
    """From the last rank's call, which hangs in Gloo, until the last rank has raised."""
    context = plait.init()
    rank, size = context.world.rank, context.world.size
    plait.torch.guard()
    delays = []
    for attempt in range(rounds * MISMATCHES_PER_ROUND):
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
    part, count, results = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    {"calls": time_calls, "ddp": time_ddp, "report": time_reports}[part](count, results)
