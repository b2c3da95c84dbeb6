"""Starts and drives the ranks of a C++ benchmark program. native/main.cc lists their commands."""

import os
import select
import socket
import struct
import subprocess
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from harness import BenchError
from harness.build import Program
from plait.launch._cores import read_nodes, read_quota

_REPLY_SECONDS = 120
_EXIT_SECONDS = 10
_NOBODY = 65534

OVER_TCP = {"PLAIT_SHM": "0", "PLAIT_TRANSPORT": "tcp", "PLAIT_IFNAME": "lo"}


def physical_cores() -> list[int]:
    """One hardware thread of each core, a NUMA node at a time."""
    return [min(core) for node in read_nodes(os.sched_getaffinity(0)) for core in node]


def is_oversubscribed(ranks: int) -> bool:
    return ranks > min(len(physical_cores()), read_quota() or ranks)


def _launch(program: Program, ranks: int, address: str, tcp: bool) -> list[subprocess.Popen[bytes]]:
    command = [str(program.path), address]
    if program.library == "plait":
        env = {**os.environ, "WORLD_SIZE": str(ranks), "PLAIT_JOB": address}
        env |= OVER_TCP if tcp else {}
        return [subprocess.Popen(command, env=env | {"RANK": str(rank)}) for rank in range(ranks)]

    # The ranks bind themselves, the same way for every library.
    launcher = [f"{program.mpi_prefix}/bin/mpiexec", "-n", str(ranks), "--bind-to", "none"]
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL}
    if program.library == "mpich":
        launcher += ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    else:
        launcher += ["--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl"]
        launcher += ["self,tcp", "--mca", "btl_tcp_if_include", "lo"] if tcp else ["self,sm"]
        launcher += ["--mca", "mpi_yield_when_idle", str(int(is_oversubscribed(ranks)))]
        if os.geteuid() == 0 and "OMPI_ALLOW_RUN_AS_ROOT" not in os.environ:
            # Open MPI asks not to be run as root.
            options |= {"user": _NOBODY, "group": _NOBODY, "extra_groups": [], "cwd": "/"}
            options["env"] = {**os.environ, "HOME": "/nonexistent", "TMPDIR": "/tmp"}
    try:
        return [subprocess.Popen([*launcher, *command], **options)]
    except PermissionError as error:
        hint = (
            ". Under root, Open MPI runs as the user nobody, who must be able to read it and "
            "--build-dir; or set OMPI_ALLOW_RUN_AS_ROOT=1 and OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"
        )
        raise BenchError(f"{error}{hint if 'user' in options else ''}") from None


@dataclass(frozen=True)
class Case:
    op: str
    size_bytes: int
    dtype: str = "float32"
    mode: str = "plain"  # Or "shared", on the library's own buffers, or "keyed".

    def __str__(self) -> str:
        return f"{self.op} {self.dtype} {self.size_bytes} {self.mode}"


class Job:
    """The constructor launches the ranks, and start() initialises the library in them."""

    def __init__(self, program: Program, ranks: int, *, tcp: bool = False) -> None:
        self.library = program.library
        self.ranks = ranks
        self.pids = [0] * ranks
        self._connections: dict[int, socket.socket] = {}
        self._activity = "starting"
        address = f"plait-bench-{os.urandom(12).hex()}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{address}")
            listener.listen(ranks)
            self._processes = _launch(program, ranks, address, tcp)
            try:
                for _ in range(ranks):
                    self._accept(listener)
            except BaseException:
                self.close(timeout_s=0)
                raise

    def _accept(self, listener: socket.socket) -> None:
        self._await(listener)
        connection, _ = listener.accept()
        (rank,) = self._read(connection)
        self._connections[rank] = connection
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pids[rank] = struct.unpack("iII", credentials)[0]

    def _failure(self, what: str) -> BenchError:
        return BenchError(f"{self.library} on {self.ranks} ranks {what} in: {self._activity}")

    def _await(self, source: socket.socket, on_poll: Callable[[], None] | None = None) -> None:
        deadline = time.monotonic() + _REPLY_SECONDS
        while not select.select([source], [], [], 0.02 if on_poll else 1)[0]:
            if any(process.poll() is not None for process in self._processes):
                raise self._failure("failed")
            if time.monotonic() > deadline:
                raise self._failure(f"gave no reply for {_REPLY_SECONDS} s")
            if on_poll:
                on_poll()

    def _read(
        self, connection: socket.socket, on_poll: Callable[[], None] | None = None
    ) -> list[int]:
        line = b""
        while not line.endswith(b"\n"):
            self._await(connection, on_poll)
            if not (piece := connection.recv(1 << 16)):
                raise self._failure("failed")
            line += piece
        return [int(word) for word in line.split()]

    def send(self, command: str, ranks: Iterable[int]) -> None:
        for rank in ranks:
            try:
                self._connections[rank].sendall(f"{command}\n".encode())
            except ConnectionError:
                raise self._failure("failed") from None

    def replies(self, on_poll: Callable[[], None] | None = None) -> list[list[int]]:
        return [self._read(self._connections[rank], on_poll) for rank in range(self.ranks)]

    def request(self, command: str, on_poll: Callable[[], None] | None = None) -> list[list[int]]:
        self.send(command, range(self.ranks))
        return self.replies(on_poll)

    def start(self) -> None:
        """Gives each rank a core of its own, or leaves all to the scheduler."""
        cpus = [-1] * self.ranks if is_oversubscribed(self.ranks) else physical_cores()
        for rank in range(self.ranks):
            self.send(f"start {cpus[rank]}", [rank])
        self.replies()

    def prepare(self, case: Case) -> tuple[int, list[int]]:
        """Returns the case's index, and the bytes of each rank's buffers."""
        self._activity = str(case)
        replies = self.request(f"prepare {case}")
        return replies[0][0], [buffer_bytes for _, buffer_bytes in replies]

    def time(self, index: int, calls: int) -> list[float]:
        """The slowest rank's seconds in each call."""
        return [
            max(call) / 1e9 for call in zip(*self.request(f"time {index} {calls}"), strict=True)
        ]

    def close(self, timeout_s: float = _EXIT_SECONDS) -> None:
        for connection in self._connections.values():
            connection.close()
        deadline = time.monotonic() + timeout_s
        for process in self._processes:
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.terminate()  # Unlike SIGKILL, this lets mpiexec end its ranks.
                try:
                    process.wait(_EXIT_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(timeout_s=1 if error_type else _EXIT_SECONDS)
