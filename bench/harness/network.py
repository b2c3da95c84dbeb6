"""The sections about many hosts: TCP on loopback, a shaped link, and the start of a large job."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from unittest import mock

from harness import BenchError, pytorch
from harness.job import OVER_TCP, Case
from harness.namespaces import Hosts, UnavailableError
from harness.rows import Row, speed_ups
from harness.session import MIB, SIZES, Session
from plait.bench._measure import RESULTS_FILE
from plait.bench._plan import Plan, Result
from plait.launch import run_ranks

_LARGE = 25 * MIB
_LINK_SECONDS = 300

# One TCP stream. The receiver prints its bytes per second, leaving out the first part.
_RECEIVER = """
import socket, time
server = socket.create_server(("", 5001))
print(flush=True)
connection, _ = server.accept()
buffer = bytearray(25 << 20)
connection.recv_into(buffer, 0, socket.MSG_WAITALL)
start = time.perf_counter()
size = sum(connection.recv_into(buffer, 0, socket.MSG_WAITALL) for _ in range(4))
print(size / (time.perf_counter() - start))
"""
_SENDER = 'import socket; socket.create_connection(("host0", 5001)).sendall(bytes(125 << 20))'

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


def _goodput(hosts: Hosts) -> float:
    command = hosts[0].command([sys.executable, "-c", _RECEIVER])
    with subprocess.Popen(command, stdout=subprocess.PIPE) as receiver:
        assert receiver.stdout is not None
        try:
            receiver.stdout.readline()
            sender = hosts[1].command([sys.executable, "-c", _SENDER])
            subprocess.run(sender, check=True, timeout=_LINK_SECONDS)
            return float(receiver.stdout.readline())
        finally:
            receiver.kill()


def _measure_on(hosts: Hosts, plan: Plan) -> dict[str, Sequence[float]]:
    per_host = plan.ranks // len(hosts)
    env = os.environ | {"WORLD_SIZE": str(plan.ranks), "LOCAL_WORLD_SIZE": str(per_host)}
    env |= {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory(prefix="plait-bench-") as folder, ExitStack() as stack:
        words = [sys.executable, "-m", "plait.bench._rank", json.dumps(asdict(plan)), folder]
        processes = []
        for rank in range(plan.ranks):
            command = hosts[rank // per_host].command(words)
            process = stack.enter_context(subprocess.Popen(command, env=env | {"RANK": str(rank)}))
            stack.callback(process.kill)
            processes.append(process)
        if any(process.wait(_LINK_SECONDS) for process in processes):
            raise BenchError("a rank on the shaped link failed")
        found = json.loads(Path(folder, RESULTS_FILE).read_text())
    return {result.library: result.round_seconds for result in (Result(**each) for each in found)}


def shaped_link(session: Session) -> Iterator[Row]:
    """Each host must send the array once, so the link's goodput bounds the call from below."""
    pytorch.require_torch()
    try:
        with Hosts(2) as hosts:
            hosts.shape("1gbit")
            bound = [_LARGE / _goodput(hosts)] * session.rounds
            plan = Plan(4, ["all_reduce"], ["float32"], [_LARGE], session.rounds, use_torch=True)
            times = {**_measure_on(hosts, plan), "link": bound}
    except UnavailableError as error:
        print(f"bench: no shaped link: {error}", file=sys.stderr)
        return
    for peer, target in (("link", 0.9), ("gloo", 1.3)):
        ratios = speed_ups(times, "plait", [peer])
        yield Row(f"against {peer}", 4, _LARGE, ratios, at_least=target, round_seconds=times)


def large_start(session: Session) -> Iterator[Row]:
    for ranks in session.ranks or [64]:
        for name, env in (("shared memory", {}), ("tcp", OVER_TCP)):
            start = time.perf_counter()
            if run_ranks([sys.executable, "-c", _ONE_REDUCTION], ranks, env=env):
                raise BenchError(f"{ranks} ranks failed to start")
            yield Row(name, ranks, 8, [time.perf_counter() - start], at_most=10)
