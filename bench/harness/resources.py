"""The sections on memory and on idle CPU time, both read from outside the ranks."""

import ctypes
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.build import REPOSITORY
from harness.job import Case, Job
from harness.rows import Row
from harness.session import MIB, Session
from plait.bench._measure import collect
from plait.bench._plan import OPS

_WAIT_SECONDS = 1.5


def _pss_bytes(pid: int) -> int:
    """0 for a process that has died, which its job then reports."""
    try:
        match = re.search(r"^Pss: +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return int(match[1]) * 1024 if match else 0


def _peak_growth_bytes(job: Job, case: Case, baselines: Sequence[int]) -> int:
    """Also samples during the calls, to catch memory that is freed when they end."""
    index, buffer_bytes = job.prepare(case)
    growths = []

    def sample() -> None:
        for pid, baseline, own in zip(job.pids, baselines, buffer_bytes, strict=True):
            growths.append(_pss_bytes(pid) - baseline - own)

    calls = job.ranks - 1 if case.op == "send_recv" else 1  # One peer in each call.
    job.request(f"time {index} {calls}", on_poll=sample)
    sample()
    job.request("release")
    return max(growths)


def memory(session: Session) -> Iterator[Row]:
    """One job runs every operation, so each figure includes what the earlier ones left."""
    for ranks in session.ranks or [8]:
        with Job(session.program("plait"), ranks) as job:
            baselines = [_pss_bytes(pid) for pid in job.pids]
            job.start()
            for op, size in session.cells(OPS, [25 * MIB, 256 * MIB]):
                growth = _peak_growth_bytes(job, Case(op, size), baselines)
                yield Row(op, ranks, size, [growth / MIB], at_most=16)


def wide_host(session: Session) -> Iterator[Row]:
    for ranks in session.ranks or [64]:
        for name, values in collect([str(REPOSITORY / "bench/wide_host.py")], ranks).items():
            yield Row(f"{name}: rank 0", ranks, 0, values[:1])
            yield Row(f"{name}: any other", ranks, 0, [max(values[1:])])
            yield Row(f"{name}: the host", ranks, 0, [sum(values)])


def _cpu_seconds(pid: int) -> float:
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def waiting(session: Session) -> Iterator[Row]:
    """The others make a call that rank 0 joins late. The figure is for the busiest of them."""
    for ranks in session.ranks or [2]:
        with Job(session.program("plait"), ranks) as job:
            job.start()
            for op, size in session.cells(["barrier", "all_reduce", "send_recv"], [MIB]):
                index, _ = job.prepare(Case(op, size))
                job.time(index, 1)
                before = {pid: _cpu_seconds(pid) for pid in job.pids[1:]}
                job.send(f"call {index}", range(1, ranks))
                time.sleep(_WAIT_SECONDS)
                used = max(_cpu_seconds(pid) - seconds for pid, seconds in before.items())
                job.send(f"call {index}", [0])
                job.replies()
                yield Row(op, ranks, size, [100 * used / _WAIT_SECONDS], at_most=1)
