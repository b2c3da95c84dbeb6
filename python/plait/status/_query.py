"""Finds this user's ranks by their status sockets, and reads what each is doing."""

import json
import os
import re
import socket
import struct
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_SOCKET_NAME = re.compile(r" @(plait-status-([0-9a-f]{16})-(\d+)-(\d+))$", re.MULTILINE)
_CREDENTIALS = struct.Struct("iII")
_ANSWER_TIMEOUT_S = 1.0
_MAX_REPORT_BYTES = 1 << 20


@dataclass
class Rank:
    rank: int
    pid: int | None = None
    state: str = "silent"  # Or running, waiting, failed, stopped.
    host: str = ""
    role: str = ""
    groups: list[dict[str, Any]] = field(default_factory=list)
    collectives: int = 0
    # All its pending operations: those that block a thread first, then the longest-waiting.
    waits: list[dict[str, Any]] = field(default_factory=list)

    def awaited(self) -> set[int]:
        return {rank for wait in self.waits for rank in wait["missing"]}


@dataclass
class Job:
    id: str
    size: int
    ranks: list[Rank] = field(default_factory=list)  # Those of this host.
    stragglers: list[int] = field(default_factory=list)  # Awaited, and waiting for nobody.
    deadlocked: list[int] = field(default_factory=list)  # Waiting only for one another.

    def find_stragglers(self) -> None:
        awaited = {rank.rank: rank.awaited() for rank in self.ranks if rank.awaited()}
        self.stragglers = sorted(set().union(*awaited.values()) - awaited.keys())
        self.deadlocked = [] if self.stragglers else sorted(awaited)


def _is_stopped(pid: int | None) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"Tt"
    except OSError:
        return False


def _connect(connection: socket.socket, name: str, rank: Rank) -> bool:
    """Returns whether the rank is alive and belongs to this user."""
    connection.setblocking(False)
    try:
        connection.connect("\0" + name)
    except BlockingIOError:  # Its backlog is full: it has long stopped accepting.
        return True
    except OSError:
        return False
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    rank.pid = pid or None
    return bool(uid == os.geteuid())


def _read_report(connection: socket.socket, rank: Rank, deadline: float) -> None:
    if _is_stopped(rank.pid):
        rank.state = "stopped"
        return
    with suppress(OSError, ValueError, KeyError):
        connection.settimeout(max(deadline - time.monotonic(), 0))
        report = json.loads(connection.recv(_MAX_REPORT_BYTES))
        rank.waits = report["waits"]
        rank.host, rank.role = report.get("host", ""), report.get("role", "")  # Once it has joined.
        rank.groups, rank.collectives = report.get("groups", []), report.get("collectives", 0)
        failed = any(group["error"] for group in rank.groups)
        rank.state = "waiting" if rank.waits else "failed" if failed else "running"


def query_jobs() -> list[Job]:
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    jobs: dict[str, Job] = {}
    with ExitStack() as stack:
        # Connect to all before reading from any, so that the reports describe the same moment.
        asked = []
        for name, job_id, number, size in sorted(set(_SOCKET_NAME.findall(sockets))):
            connection = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            rank = Rank(int(number))
            if _connect(connection, name, rank):
                jobs.setdefault(job_id, Job(job_id, int(size))).ranks.append(rank)
                asked.append((connection, rank))
        deadline = time.monotonic() + _ANSWER_TIMEOUT_S
        for connection, rank in asked:
            _read_report(connection, rank, deadline)
    for job in jobs.values():
        job.ranks.sort(key=lambda rank: rank.rank)
        job.find_stragglers()
    return list(jobs.values())
