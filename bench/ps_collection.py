"""A rank of run.py's ps-collection section: `ps_collection.py PLAN FOLDER`. Rank 0 serves.

Rank 1 times Plait's layers on the workload of ps_tables.py, and gives each peer its turns. PLAN is
the JSON of a Plan.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ps_tables
import torch
from ps_tables import DIM, LR, TABLES, Contender, Load
from torch import Tensor

import plait.ps
import plait.torch
from plait.bench._measure import RESULTS_FILE


@dataclass
class Plan:
    rounds: int
    rows: int  # Of each table.
    loads: list[Load]
    small_load: Load
    peers: dict[str, str]  # The Python that runs each.
    cpus: list[int]  # For the peers.


def filled_tables(job: plait.ps.Job, rows: int) -> list[plait.ps.Table]:
    optimizer = plait.ps.RowwiseAdagrad(LR)
    tables = [job.table(f"feature {index}", DIM, optimizer=optimizer) for index in range(TABLES)]
    for table in tables:
        for keys in torch.arange(rows).split(16_384):
            table.pull(keys)
    return tables


def wait_for_updates(tables: Sequence[plait.ps.Table]) -> None:
    """A server may answer step() before it updates, but ends all updates before it counts rows."""
    len(tables[0])


def collection(
    job: plait.ps.Job, tables: Sequence[plait.ps.Table], train: bool = True
) -> Contender:
    by_name = {table.name: table for table in tables}
    layer = plait.torch.EmbeddingBagCollection(by_name, mode="sum")

    def prepare(ids: Tensor, load: Load) -> Any:
        offsets = ps_tables.offsets_of(load)
        features = {name: (own, offsets) for name, own in zip(by_name, ids, strict=True)}
        return features, ps_tables.gradient(load.batch, TABLES * DIM)

    def step(inputs: Any) -> None:
        features, gradients = inputs
        values = layer(features).values()
        if train:
            values.backward(gradients)
            job.step()

    return Contender(prepare, step, partial(wait_for_updates, tables))


def bags(job: plait.ps.Job, tables: Sequence[plait.ps.Table], train: bool = True) -> Contender:
    layers = [plait.torch.EmbeddingBag(table, mode="sum") for table in tables]
    contender = ps_tables.separate_bags(layers, job.step if train else None)
    return contender._replace(finish=partial(wait_for_updates, tables))


def start_peer(name: str, plan: Plan, stack: ExitStack) -> Callable[[Load], float]:
    command = [plan.peers[name], ps_tables.__file__, name, str(plan.rows)]
    process: Any = stack.enter_context(
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # The launcher has bound this rank to one core, and given it one thread.
            env=os.environ | {"OMP_NUM_THREADS": str(ps_tables.THREADS)},
            preexec_fn=partial(os.sched_setaffinity, 0, plan.cpus),
        )
    )

    def turn(load: Load) -> float:
        print(json.dumps(load), file=process.stdin, flush=True)
        return float(process.stdout.readline() or sys.exit(f"{name} has failed"))

    return turn


def in_turns(
    turns: Mapping[str, Callable[[Load], float]], load: Load, rounds: int
) -> dict[str, list[float]]:
    """One more round at the start is not counted."""
    found = [{name: turn(load) for name, turn in turns.items()} for _ in range(1 + rounds)]
    return {name: [each[name] for each in found[1:]] for name in turns}


def main(plan: Plan, folder: Path) -> None:
    def turn_of(contender: Contender) -> Callable[[Load], float]:
        return partial(ps_tables.take_turn, contender, rows=plan.rows)

    with ExitStack() as stack:
        job = stack.enter_context(plait.ps.init(servers=1))
        if job.is_server:
            return job.serve()
        peers = {name: start_peer(name, plan, stack) for name in plan.peers}
        tables = filled_tables(job, plan.rows)
        turns = {
            "collection": turn_of(collection(job, tables)),
            "EmbeddingBag": turn_of(bags(job, tables)),
            **peers,
        }
        large = [in_turns(turns, Load(*load), plan.rounds) for load in plan.loads]
        small = {}
        for name, train in (("forward", False), ("step", True)):
            turns = {
                "collection": turn_of(collection(job, tables, train)),
                "one table": turn_of(bags(job, tables[:1], train)),
            }
            small[name] = in_turns(turns, Load(*plan.small_load), plan.rounds)
        (folder / RESULTS_FILE).write_text(json.dumps([large, small]))


if __name__ == "__main__":
    main(Plan(**json.loads(sys.argv[1])), Path(sys.argv[2]))
