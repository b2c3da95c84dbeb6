"""The sections on TCP over loopback, and on the start of a large job."""

import os
import secrets
import sys
import time
from collections.abc import Iterator
from unittest import mock

from harness import BenchError, pytorch
from harness.job import OVER_TCP, Case
from harness.rows import Row, speed_ups
from harness.session import MIB, SIZES, Session
from plait.launch import run_ranks

_LARGE = 25 * MIB

_ONE_REDUCTION = """
import numpy, plait
world = plait.init().world
total = numpy.ones(1)
world.all_reduce(total)
assert total[0] == world.size
"""


def against_open_mpi(session: Session) -> Iterator[Row]:
    for ranks in session.ranks or [2]:
        with session.jobs(["plait", "openmpi"], ranks, tcp=True) as jobs:
            for op, size in session.cells(["all_reduce"], SIZES):
                times = session.time_in_turns(
                    {name: (job, Case(op, size)) for name, job in jobs.items()}
                )
                ratios = speed_ups(times, "plait", ["openmpi"])
                target = 1 if (op, ranks) == ("all_reduce", 2) else None
                yield Row(op, ranks, size, ratios, at_least=target, round_seconds=times)


def against_gloo(session: Session) -> Iterator[Row]:
    with mock.patch.dict(os.environ, OVER_TCP):
        cells = pytorch.measure_cells(session, ["float32"], [8, MIB, _LARGE])
    for cell, times in cells.items():
        target = 1.5 if cell == ("all_reduce", 2, _LARGE) else None
        yield Row(*cell, speed_ups(times, "plait", ["gloo"]), at_least=target, round_seconds=times)


def encrypted(session: Session) -> Iterator[Row]:
    """Loopback has no limit of its own, so this shows what encrypting costs the cores."""
    with mock.patch.dict(os.environ, OVER_TCP, PLAIT_TLS="1", PLAIT_SECRET=secrets.token_hex()):
        cells = pytorch.measure_cells(session, ["float32"], [8, MIB, _LARGE])
    for cell, times in cells.items():
        yield Row(*cell, speed_ups(times, "plait", ["gloo"]), round_seconds=times)


def large_start(session: Session) -> Iterator[Row]:
    for ranks in session.ranks or [64]:
        for name, env in (("shared memory", {}), ("tcp", OVER_TCP)):
            start = time.perf_counter()
            if run_ranks([sys.executable, "-c", _ONE_REDUCTION], ranks, env=env):
                raise BenchError(f"{ranks} ranks failed to start")
            yield Row(name, ranks, 8, [time.perf_counter() - start], at_most=10)
