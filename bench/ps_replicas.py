"""A rank of run.py's ps-replicas section: `ps_replicas.py PLAN FOLDER`. The last rank works.

Without kills there are 5 ranks, and the worker takes turns in two jobs of 2 servers, one with
replicas and one without. With kills there are 3 ranks under --restart, and the worker kills the
servers in turn. PLAN is the JSON of a Plan.
"""

import itertools
import json
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import ps_rate

import plait
import plait.ps
from plait.bench._measure import RESULTS_FILE

SERVERS = 2
FILL_LIMIT_SECONDS = 300


@dataclass
class Plan:
    rounds: int
    keys: int  # Of the single table.
    rows: int = 0  # Of each of the collection's tables.
    loads: list[list[int]] = field(default_factory=list)  # The collection's; see ps_tables.Load.
    kills: int = 0
    calm_seconds: float = 1  # Of training before each kill.


def turns_of(job: plait.ps.Job, plan: Plan) -> list[Callable[[], float]]:
    """The single table's turn, and the collection's with each load."""
    import ps_collection  # Only the worker needs PyTorch.
    from ps_tables import Load, take_turn

    single = ps_rate.plait_turn(job, ps_rate.Plan(plan.rounds, {"one": plan.keys}), "one", [])
    collection = ps_collection.collection(job, ps_collection.filled_tables(job, plan.rows))
    return [
        single,
        *(partial(take_turn, collection, Load(*load), plan.rows) for load in plan.loads),
    ]


def compare_rates(plan: Plan, folder: Path) -> None:
    context = plait.init()
    rank, worker = context.world.rank, context.world.size - 1
    with ExitStack() as stack:
        jobs = {}
        for name, replicas in (("1 copy", 1), ("2 copies", 2)):
            ranks = [*range(SERVERS * (replicas - 1), SERVERS * replicas), worker]
            if rank in ranks:
                group = context.world.subgroup(ranks)
                jobs[name] = stack.enter_context(
                    plait.ps.init(servers=SERVERS, replicas=replicas, group=group)
                )
        if rank != worker:
            return next(iter(jobs.values())).serve()
        results = []
        for turns in zip(*(turns_of(job, plan) for job in jobs.values()), strict=True):
            rounds = [[turn() for turn in turns] for _ in range(1 + plan.rounds)]
            results.append(dict(zip(jobs, zip(*rounds[1:], strict=True), strict=True)))
        (folder / RESULTS_FILE).write_text(json.dumps(results))


def note_of(rank: int, folder: Path) -> Path:
    """Holds the process id of that rank's latest server, and when it began to serve."""
    return folder / f"server{rank}.json"


def kill_and_heal(
    job: plait.ps.Job, step: Callable[[], float], note: Path, calm_seconds: float
) -> dict[str, float]:
    """`step` trains one batch, and returns the time at its end."""
    victim, _ = json.loads(note.read_text())
    kills: list[float] = []

    def kill() -> None:
        kills.append(time.monotonic())
        os.kill(victim, signal.SIGKILL)

    ends = [step()]
    # From another thread, so that it comes at any point of a step.
    threading.Timer(calm_seconds * random.uniform(1, 1.1), kill).start()
    reached = []
    for copies in (1, 2):
        while job.copies() != copies:
            ends.append(step())
            if ends[-1] - ends[0] > FILL_LIMIT_SECONDS:
                sys.exit(f"rows have not got to {copies} copies in {FILL_LIMIT_SECONDS} s")
        reached.append(time.monotonic())
        ends.append(step())
    noticed, filled = reached
    killed, (_, joined) = kills[0], json.loads(note.read_text())

    def longest_pause(start: float, end: float) -> float:
        return max(b - a for a, b in itertools.pairwise(ends) if b > start and a < end)

    def rate(start: float, end: float) -> float:
        first, last = np.interp([start, end], ends, range(len(ends)))
        return (last - first) / (end - start)

    return {
        "first pause": longest_pause(killed, noticed),
        "pause": longest_pause(killed, filled),
        "restart": joined - killed,
        "fill": filled - joined,
        "rate": rate(joined, filled) / rate(ends[0], killed),
    }


def kill_servers(plan: Plan, folder: Path) -> None:
    with plait.ps.init(servers=SERVERS, replicas=2) as job:
        if job.is_server:
            note = json.dumps([os.getpid(), time.monotonic()])
            note_of(int(os.environ["RANK"]), folder).write_text(note)
            return job.serve()
        table = job.table("one", ps_rate.DIM, optimizer=plait.ps.RowwiseAdagrad(ps_rate.LR))
        for first in range(0, plan.keys, ps_rate.BATCH):
            table.pull(ps_rate.keys_of(np.arange(first, min(first + ps_rate.BATCH, plan.keys))))
        generator = np.random.default_rng(0)
        gradients = np.full((ps_rate.BATCH, ps_rate.DIM), 0.01, np.float32)

        def step() -> float:
            keys = ps_rate.keys_of(generator.integers(plan.keys, size=ps_rate.BATCH))
            table.pull(keys)
            table.push(keys, gradients)
            job.step()
            return time.monotonic()

        notes = (note_of(kill % SERVERS, folder) for kill in range(plan.kills))
        results = [kill_and_heal(job, step, note, plan.calm_seconds) for note in notes]
        (folder / RESULTS_FILE).write_text(json.dumps(results))


if __name__ == "__main__":
    plan = Plan(**json.loads(sys.argv[1]))
    (kill_servers if plan.kills else compare_rates)(plan, Path(sys.argv[2]))
