"""A rank of run.py's ps sections: `ps_rate.py PLAN FOLDER`. Rank 0 serves and rank 1 works.

Times a pull, a push and a step of one batch. PLAN is the JSON of a Plan.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from harness.job import OVER_TCP
from numpy.typing import NDArray

import plait.ps
from plait.bench._measure import RESULTS_FILE

BATCH = 16_384
DIM = 64
LR = 0.05
TURN_SECONDS = 0.25

Indices = NDArray[np.int64]
Turn = Callable[[], float]  # Gives the median seconds of a batch.


@dataclass
class Plan:
    rounds: int
    key_counts: dict[str, int]  # Plait's tables, by contender.
    skewed: bool = False  # Zipf's law with exponent 1, instead of uniform keys.
    mode: Literal["sync", "async"] = "sync"
    tcp: bool = False
    rpc: bool = False
    table_program: str | None = None


def keys_of(indices: Indices) -> Indices:
    return indices * np.int64(0x5851F42D4C957F2D)


def make_turn(plan: Plan, key_count: int, train: Callable[[Indices], None]) -> Turn:
    random = np.random.default_rng(0)

    def draw() -> Indices:
        if not plan.skewed:
            return keys_of(random.integers(key_count, size=BATCH))
        return keys_of((key_count ** random.random(BATCH)).astype(np.int64) - 1)

    def turn() -> float:
        seconds: list[float] = []
        while sum(seconds) < TURN_SECONDS:
            # Drawn before the clock starts, so that no asynchronous work overlaps the drawing.
            batches = [draw() for _ in range(8)]
            start = time.perf_counter()
            for keys in batches:
                train(keys)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds) / 8

    return turn


def peak_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])


def plait_turn(job: plait.ps.Job, plan: Plan, name: str, overheads: list[float]) -> Turn:
    """Fills a table, and appends the server's peak overhead per key to `overheads` meanwhile."""
    table = job.table(name, DIM, optimizer=plait.ps.RowwiseAdagrad(LR))
    server = job.pids[0]
    key_count, start = plan.key_counts[name], peak_bytes(server)
    for first in range(0, key_count, BATCH):
        end = min(first + BATCH, key_count)
        table.pull(keys_of(np.arange(first, end)))
        if end >= 10**6:
            overheads.append((peak_bytes(server) - start) / end - 4 * (DIM + 1))
    gradients = np.full((BATCH, DIM), 0.01, np.float32)

    def train(keys: Indices) -> None:
        table.pull(keys)
        table.push(keys, gradients)
        job.step()

    return make_turn(plan, key_count, train)


def in_process_turn(program: str, key_count: int, stack: ExitStack) -> Turn:
    command = [program, str(key_count), str(BATCH), str(DIM)]
    process: Any = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )
    first_line = process.stdout.readline()
    assert first_line == "ready\n"

    def turn() -> float:
        print(100, file=process.stdin, flush=True)
        return statistics.median(map(float, process.stdout.readline().split()))

    return turn


def main(plan: Plan, folder: Path) -> None:
    largest = max(plan.key_counts.values())
    if plan.tcp:
        os.environ.update(OVER_TCP)
    with ExitStack() as stack:
        if plan.rpc:
            import ps_rpc

            stack.enter_context(ps_rpc.running(int(os.environ["RANK"]), folder))
        job = stack.enter_context(plait.ps.init(servers=1, mode=plan.mode))
        if job.is_server:
            return job.serve()
        overheads: list[float] = []
        turns = {name: plait_turn(job, plan, name, overheads) for name in plan.key_counts}
        if plan.rpc:
            trainers = ps_rpc.trainers(keys_of(np.arange(largest)), BATCH, DIM, LR)
            turns |= {name: make_turn(plan, largest, train) for name, train in trainers.items()}
        if plan.table_program:
            turns["in-process"] = in_process_turn(plan.table_program, largest, stack)
        for turn in turns.values():
            turn()
        rounds = [{name: turn() for name, turn in turns.items()} for _ in range(plan.rounds)]
        times = {name: [each[name] for each in rounds] for name in turns}
        (folder / RESULTS_FILE).write_text(json.dumps([times, max(overheads)]))


if __name__ == "__main__":
    main(Plan(**json.loads(sys.argv[1])), Path(sys.argv[2]))
