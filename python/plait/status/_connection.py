"""Talks to ranks through their status sockets. docs/formats.md gives the packets."""

import json
import os
import re
import socket
import struct
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import groupby
from pathlib import Path

from plait.status._model import Job, Json, has_fields

_SOCKET_NAME = re.compile(r" @plait-status-([0-9a-f]{16})-(\d+)-(\d+)$", re.MULTILINE)
_CREDENTIALS = struct.Struct("iII")
_REQUEST = struct.Struct("<BQIiI")  # The topic, token, page, first rank and size of the bitmap.
_RANKS_IN_REQUEST = 1024
_MAX_PACKET_BYTES = 1 << 20
_STOP_CHECK_S = 0.2
_REQUEST_TIMEOUT_S = 12.0  # A rank settles a request within 10 s.
_MAX_RELAYS = 3
_STATES = ("answered", "stopped", "silent", "dead", "left", "unreachable")


class Topic(IntEnum):
    REPORT = 0
    STACKS = 1
    TRACE = 2


@dataclass(frozen=True)
class Question:
    topic: Topic
    token: int = 0
    page: int = 0


@dataclass
class Answer:
    rank: int
    state: str
    host: str = ""
    pid: int | None = None
    content: Json = field(default_factory=dict)  # Empty unless the rank has answered.


def list_sockets() -> list[tuple[str, int, int]]:
    """The job's id, the rank and the job's size, for each status socket on this host."""
    found = _SOCKET_NAME.findall(Path("/proc/net/unix").read_text(errors="replace"))
    return sorted({(job, int(rank), int(size)) for job, rank, size in found})


def _parse(text: bytes) -> Json:
    """Empty unless the text is a JSON object."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}


class Connection:
    """A connection to one rank of this host. No method raises if that rank is stopped or gone."""

    def __init__(self, job: Job, rank: int) -> None:
        self.pid: int | None = None
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self.is_alive = self._connect(f"\0plait-status-{job.id}-{rank}-{job.size}")

    def _connect(self, name: str) -> bool:
        """Returns whether the rank is alive and belongs to this user."""
        try:
            self._socket.connect(name)
        except BlockingIOError:  # Its backlog is full: it has long stopped accepting.
            return True
        except OSError:
            return False
        raw = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, _ = _CREDENTIALS.unpack(raw)
        self.pid = pid or None
        return bool(uid == os.geteuid())

    def close(self) -> None:
        self._socket.close()

    def is_stopped(self) -> bool:
        try:
            stat = Path(f"/proc/{self.pid}/stat").read_bytes()
        except OSError:
            return False
        return stat.rpartition(b")")[2].split()[0] in b"Tt"

    def _send(self, packet: bytes) -> None:
        if self.is_alive:
            self._socket.setblocking(False)
            with suppress(OSError):
                self._socket.send(packet)

    def _receive(self, deadline: float) -> bytes:
        """Empty if the rank is gone or stopped, or if the deadline passes."""
        while self.is_alive:
            left = deadline - time.monotonic()
            self._socket.settimeout(min(max(left, 0), _STOP_CHECK_S))
            try:
                return self._socket.recv(_MAX_PACKET_BYTES)
            except TimeoutError:
                if self.is_stopped():
                    break
            except OSError:
                break
        return b""

    def read_report(self, deadline: float) -> Json:
        """The packet that a rank sends first. Empty if none comes."""
        return _parse(self._receive(deadline))

    def request(self, question: Question, ranks: Collection[int]) -> None:
        first = min(ranks)
        bits = sum(1 << (rank - first) for rank in ranks)
        bitmap = bits.to_bytes((bits.bit_length() + 7) // 8, "little")
        head = _REQUEST.pack(question.topic, question.token, question.page, first, len(bitmap))
        self._send(head + bitmap)

    def read_answers(self, ranks: Collection[int], deadline: float) -> Iterator[Answer]:
        """The answers to the request for `ranks`. It ends early if this rank stops or goes."""
        missing = set(ranks)
        if not self.read_report(deadline):
            return
        while missing:
            line, _, content = self._receive(deadline).partition(b"\n")
            head = {"host": "", "pid": None, **_parse(line)}
            is_valid = has_fields(head, rank=int, state=str, host=str, pid=int | None)
            if not is_valid or head["rank"] not in missing or head["state"] not in _STATES:
                return
            self._send(b"\0")  # There is room for more.
            missing.remove(head["rank"])
            yield Answer(head["rank"], head["state"], head["host"], head["pid"], _parse(content))


def _ask_through_relays(job: Job, question: Question, ranks: set[int]) -> Iterator[Answer]:
    """Has a rank of this host ask `ranks`. If that rank fails, the next one asks the rest."""
    relays = [rank for rank in job.ranks if rank.local and rank.has_answered and rank.host]
    for relay in relays[:_MAX_RELAYS]:
        with closing(Connection(job, relay.rank)) as connection:
            connection.request(question, ranks)
            deadline = time.monotonic() + _REQUEST_TIMEOUT_S
            for answer in connection.read_answers(ranks, deadline):
                ranks.remove(answer.rank)
                yield answer
        if not ranks:
            return


def ask(job: Job, question: Question, ranks: Collection[int]) -> Iterator[Answer]:
    """Yields at most one answer for each of `ranks`, on whichever host they are."""
    local = {rank.rank for rank in job.ranks if rank.local}.intersection(ranks)
    with ExitStack() as stack:
        connections = {rank: stack.enter_context(closing(Connection(job, rank))) for rank in local}
        for rank, connection in connections.items():
            connection.request(question, [rank])
        deadline = time.monotonic() + _REQUEST_TIMEOUT_S
        others = sorted(set(ranks) - local)
        for _, batch in groupby(others, lambda rank: rank // _RANKS_IN_REQUEST):
            yield from _ask_through_relays(job, question, set(batch))
        for rank, connection in connections.items():
            yield from connection.read_answers([rank], deadline)
