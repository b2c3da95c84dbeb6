"""The sections on slow links between hosts, which are network namespaces."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest import mock

from harness import BenchError, SkipSectionError, pytorch, wire
from harness.build import REPOSITORY
from harness.namespaces import Hosts, Link, UnavailableError
from harness.rows import Row, speed_ups
from harness.session import MIB, Session
from plait.bench._measure import RESULTS_FILE
from plait.bench._plan import OPS, Plan, Result

_LARGE = 25 * MIB
_JOB_SECONDS = 1800
GIGABIT = Link(1e9, 0)
# By name: the link, and the share of it that a call must reach.
LINKS = {
    "1G": (GIGABIT, 0.9),
    "1G-2ms": (Link(1e9, 0.002), 0.9),
    "400M-40ms": (Link(400e6, 0.04), 0.75),
}
LAYOUTS = {"2x1": (2, 1), "2x2": (2, 2), "3x1": (3, 1), "3x2": (3, 2)}  # Hosts, and ranks on each.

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


@contextmanager
def virtual_hosts(count: int, link: Link | None = None) -> Iterator[Hosts]:
    pytorch.require_torch()
    try:
        with Hosts(count, link=link) as hosts:
            yield hosts
    except UnavailableError as error:
        raise SkipSectionError(f"it needs network namespaces: {error}") from None


def _goodput(hosts: Hosts) -> float:
    command = hosts[0].command([sys.executable, "-c", _RECEIVER])
    with subprocess.Popen(command, stdout=subprocess.PIPE) as receiver:
        assert receiver.stdout is not None
        try:
            receiver.stdout.readline()
            sender = hosts[1].command([sys.executable, "-c", _SENDER])
            subprocess.run(sender, check=True, timeout=_JOB_SECONDS)
            return float(receiver.stdout.readline())
        finally:
            receiver.kill()


def _collect(hosts: Hosts, per_host: int, python_arguments: Sequence[str]) -> Any:
    """As plait.bench._measure.collect(), with `per_host` ranks on each of the hosts."""
    ranks = len(hosts) * per_host
    env = os.environ | {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(per_host)}
    env |= {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory(prefix="plait-bench-") as folder, ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            command = hosts[rank // per_host].command([sys.executable, *python_arguments, folder])
            process = stack.enter_context(subprocess.Popen(command, env=env | {"RANK": str(rank)}))
            stack.callback(process.kill)
            processes.append(process)
        if any(process.wait(_JOB_SECONDS) for process in processes):
            raise BenchError("a rank on the shaped link failed")
        return json.loads(Path(folder, RESULTS_FILE).read_text())


def _time_calls(
    layout: str, link: Link, cases: Sequence[Any], size_bytes: int, calls: int
) -> list[dict[str, list[float]]]:
    count, per_host = LAYOUTS[layout]
    plan = {"cases": cases, "size_bytes": size_bytes, "calls": calls, "round_trip": link.round_trip}
    with virtual_hosts(count, link) as hosts:
        script = str(REPOSITORY / "bench/link_calls.py")
        return list(_collect(hosts, per_host, [script, json.dumps(plan)]))


def shaped_link(session: Session) -> Iterator[Row]:
    """Each host must send the array once, so the link's goodput bounds the call from below."""
    plan = Plan(4, ["all_reduce"], ["float32"], [_LARGE], session.rounds, use_torch=True)
    with virtual_hosts(2, GIGABIT) as hosts:
        times: dict[str, Sequence[float]] = {"link": [_LARGE / _goodput(hosts)] * session.rounds}
        found = _collect(hosts, 2, ["-m", "plait.bench._rank", json.dumps(asdict(plan))])
    times |= {result.library: result.round_seconds for result in (Result(**each) for each in found)}
    for peer, target in (("link", 0.9), ("gloo", 1.3)):
        ratios = speed_ups(times, "plait", [peer])
        yield Row(f"against {peer}", 4, _LARGE, ratios, at_least=target, round_seconds=times)


def _payload_rate(link: Link) -> float:
    return link.bits_per_second / 8 * wire.PAYLOAD_BYTES / wire.MTU


def _crossing_share(op: str, dtype: str, hosts: int, per_host: int) -> float:
    """The bytes through the busiest direction of any host's link, over those of the array."""
    foreign = (hosts - 1) / hosts
    # Narrow types are rounded once, so a host's partial sums take three bytes instead of two.
    partial_sums = foreign * (1.5 if dtype != "float32" and per_host > 1 else 1)
    shares = {
        "all_reduce": partial_sums + foreign,
        "reduce": partial_sums + foreign,
        "reduce_scatter": partial_sums,
        "broadcast": 1,
        "send_recv": 1,
        "all_to_all": foreign * per_host,
    }
    return shares.get(op, foreign)


def every_call(session: Session, *, links: Sequence[str], layouts: Sequence[str]) -> Iterator[Row]:
    """Only reductions depend on the type, and float16 crosses as bfloat16 does."""
    size = (session.sizes or [24 * MIB])[0]
    cases = [
        (op, dtype, ["plait", "gloo"])
        for op in session.ops or [op for op in OPS if op != "barrier"]
        for dtype in (["float32", "bfloat16"] if "reduce" in op else ["float32"])
    ]
    for name in links:
        link, target = LINKS[name]
        for layout in layouts:
            hosts, per_host = LAYOUTS[layout]
            found = _time_calls(layout, link, cases, size, min(session.rounds, 3))
            for (op, dtype, _), times in zip(cases, found, strict=True):
                bound = size * _crossing_share(op, dtype, hosts, per_host) / _payload_rate(link)
                times["link"] = [bound] * len(times["plait"])
                for peer, wanted in (("link", target), ("gloo", 1)):
                    label = f"{name} {layout} {op} {dtype}, against {peer}"
                    ratios = speed_ups(times, "plait", [peer])
                    yield Row(label, hosts * per_host, size, ratios, wanted, round_seconds=times)


def encryption(session: Session) -> Iterator[Row]:
    """The share is of the link's payload without TLS, whose records take another 0.14%."""
    size = (session.sizes or [_LARGE])[0]
    cases = [(op, "float32", ["plait"]) for op in ("all_reduce", "broadcast", "send_recv")]
    for layout in ("2x1", "2x2"):
        found = {}
        for name, tls in (("clear", "0"), ("tls", "1")):
            with mock.patch.dict(os.environ, PLAIT_TLS=tls, PLAIT_SECRET=secrets.token_hex()):
                found[name] = _time_calls(layout, GIGABIT, cases, size, session.rounds)
        hosts, per_host = LAYOUTS[layout]
        for index, (op, _, _) in enumerate(cases):
            times = {name: each[index]["plait"] for name, each in found.items()}
            times["link"] = [size / _payload_rate(GIGABIT)] * session.rounds
            for peer, target in (("link", 0.9), ("clear", None)):
                ratios = speed_ups(times, "tls", [peer])
                label = f"{layout} {op}, against {peer}"
                yield Row(label, hosts * per_host, size, ratios, target, round_seconds=times)


def compression(session: Session) -> Iterator[Row]:
    size = (session.sizes or [_LARGE])[0]
    case = ("all_reduce", "float32", ["gloo", "plait", "bfloat16", "int8"])
    for layout in ("2x1", "2x2"):
        (times,) = _time_calls(layout, GIGABIT, [case], size, session.rounds)
        hosts, per_host = LAYOUTS[layout]
        for compress, target in (("bfloat16", None), ("int8", 3)):
            ratios = speed_ups(times, compress, ["gloo"])
            label = f"{layout} {compress}"
            yield Row(label, hosts * per_host, size, ratios, target, round_seconds=times)
