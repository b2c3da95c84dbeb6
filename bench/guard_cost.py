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
from plait.torch._adapter import adapter

STEPS_PER_ROUND = 160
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


def cpu_seconds_of_plaits_threads() -> float:
    tasks = Path("/proc/self/task").iterdir()
    ours = (task for task in tasks if (task / "comm").read_text().startswith("plait-"))
    return sum(int((task / "schedstat").read_text().split()[0]) for task in ours) / 1e9


def time_ddp(rounds: int, folder: Path) -> None:
    """One model on Gloo takes steps that the guard sees and steps that it does not, in turn.

    Its thread ticks during both, and steps differ by more than it costs. So "spent" adds up, for
    each guarded step, the time in the guard's check and the CPU time of that thread.
    """
    api = turns.join(folder)
    trainer, checked = (Trainer(api.groups["gloo"], "cpu") for _ in range(2))
    with debug_detail():  # In PyTorch 2.16, DDP's constructor crashes on such a group.
        checked.model._update_process_group(dist.new_group(backend="gloo"))  # type: ignore[no-untyped-call]
    detail = {"Gloo": trainer.time_step, "DETAIL": checked.time_step}
    times = turns.time_in_turns(api, detail, rounds, STEPS_PER_ROUND // 8)

    plait.torch.guard()
    verify, in_check, spent = _guard.verify, [], []

    def timed_verify() -> None:
        start = time.perf_counter()
        verify()
        in_check.append(time.perf_counter() - start)

    def guarded() -> float:
        before = cpu_seconds_of_plaits_threads()
        seconds = trainer.time_step()
        spent.append(in_check[-1] + cpu_seconds_of_plaits_threads() - before)
        return seconds

    def unguarded() -> float:
        adapter.suspend_guard(True)
        seconds = trainer.time_step()
        adapter.suspend_guard(False)
        return seconds

    _guard.verify = timed_verify
    times |= turns.time_in_turns(
        api, {"guard": guarded, "off": unguarded}, rounds * STEPS_PER_ROUND, 1
    )
    turns.finish(api, folder, times | {"spent": api.maximum(spent[1:])})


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
