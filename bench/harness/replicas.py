"""Starts, kills and follows the ranks of healing_rank.py, and torchft's lighthouse.

All run on virtual hosts, since torchft's servers listen on every interface.
"""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from harness import BenchError
from harness.build import REPOSITORY
from harness.namespaces import Host, Hosts

_WAIT_SECONDS = 180
_POLL_SECONDS = 0.05
_LIGHTHOUSE = """
import json, sys
from torchft.coordination import LighthouseServer
server = LighthouseServer(**json.loads(sys.argv[1]))
sys.stdin.read()
"""


@dataclass(frozen=True)
class Torchft:
    """The defaults are those of the command `torchft_lighthouse` and of the Manager."""

    heartbeat_timeout_ms: int = 5000
    join_timeout_ms: int = 60_000
    quorum_tick_ms: int = 100
    async_quorum: bool = True
    transport: str = "HTTP"  # Or "PGTransport".


class Event(NamedTuple):
    kind: str  # "start", "state" (the state was read) or "step" (a step was finished).
    pid: int
    time: float  # Of time.monotonic(), which all processes share.
    bytes: int = 0  # For "start": the size of the state.
    step: int = 0
    members: int = 0  # The ranks that finished the step together.
    batches: int = 0  # The batches that went into it.
    began: float | None = None  # When this rank began its first forward pass with those members.
    checksum: float = 0


class Replicas:
    """The processes of one job. `torchft` is None for Plait."""

    def __init__(
        self, python: Path, torchft: Torchft | None, plan: Mapping[str, object], folder: Path
    ) -> None:
        self.events: list[Event] = []
        self.ranks: dict[int, subprocess.Popen[bytes]] = {}
        self._python = python
        self._torchft = torchft
        self._plan = {**plan, "torchft": None}
        self._folder = folder
        self._running: list[subprocess.Popen[bytes]] = []
        (folder / "events").touch()
        self._offset = 0

    def start_lighthouse(self, host: Host, address: str) -> None:
        assert self._torchft is not None
        settings = asdict(self._torchft)
        self._plan["torchft"] = settings | {"lighthouse": f"http://{address}"}
        options = {name: value for name, value in settings.items() if name.endswith("_ms")}
        options |= {"bind": address, "min_replicas": 1}
        self._start(host, ["-c", _LIGHTHOUSE, json.dumps(options)], {})

    def start(self, rank: int, host: Host, variables: Mapping[str, str]) -> int:
        """Returns the process's id."""
        words = [REPOSITORY / "bench/healing_rank.py", json.dumps(self._plan)]
        words.append(self._folder / "events")
        self.ranks[rank] = self._start(host, words, {"RANK": str(rank), **variables})
        return self.ranks[rank].pid

    def _start(
        self, host: Host, words: Sequence[object], variables: Mapping[str, str]
    ) -> subprocess.Popen[bytes]:
        env = {name: text for name, text in os.environ.items() if not name.startswith("TORCHFT_")}
        env |= {"TORCHFT_USE_OTEL": "false", "no_proxy": "*", "GLOO_SOCKET_IFNAME": "eth0"}
        env |= {"RUST_LOG": "error", "OMP_NUM_THREADS": "1", **variables}
        with (self._folder / "log").open("ab") as log:
            command = host.command([self._python, *words])
            process = subprocess.Popen(
                command, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log
            )
        self._running.append(process)
        return process

    def kill(self, rank: int) -> float:
        """Returns the time just before the signal."""
        process = self.ranks.pop(rank)
        self._running.remove(process)
        now = time.monotonic()
        process.kill()
        process.communicate()
        return now

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while True:
            self.read_events()
            if any(process.poll() is not None for process in self._running):
                raise self._failure(f"a process ended while the benchmark waited for {what}")
            if condition():
                return
            if time.monotonic() > deadline:
                raise self._failure(f"gave up waiting for {what} after {_WAIT_SECONDS} s")
            time.sleep(_POLL_SECONDS)

    def wait_for_steps(self, count: int) -> None:
        """Waits until all ranks have finished `count` more steps together, with equal weights."""
        pids = {process.pid for process in self.ranks.values()}
        self.read_events()
        first = len(self.events)

        def common_steps() -> list[list[float]]:
            checksums: dict[int, list[float]] = {}
            for event in self.events[first:]:
                if event.kind == "step" and event.pid in pids and event.members == len(pids):
                    checksums.setdefault(event.step, []).append(event.checksum)
            return [each for each in checksums.values() if len(each) == len(pids)]

        self.wait_until(lambda: len(common_steps()) >= count, f"steps of {len(pids)} ranks")
        if any(value != each[0] for each in common_steps() for value in each):
            raise self._failure("the ranks' weights differ")

    def read_events(self) -> None:
        with (self._folder / "events").open("rb") as file:
            file.seek(self._offset)
            *lines, _unfinished = file.read().split(b"\n")
        self._offset += sum(len(line) + 1 for line in lines)
        self.events += [Event(**json.loads(line)) for line in lines]

    def _failure(self, what: str) -> BenchError:
        log = (self._folder / "log").read_text(errors="replace")[-4000:]
        return BenchError(f"{self._torchft or 'Plait'}: {what}\n{log}")

    def close(self) -> None:
        for process in self._running:
            process.kill()
        for process in self._running:
            process.communicate()


@contextmanager
def job(hosts: Hosts, python: Path, torchft: Torchft | None, **plan: object) -> Iterator[Replicas]:
    """A job with no ranks yet. `plan` has healing_rank.py's `optimizer` and `shards`."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="plait-bench-"))
        replicas = Replicas(python, torchft, plan, Path(folder))
        stack.callback(replicas.close)
        if torchft:
            ip = "127.0.0.1" if len(hosts) == 1 else hosts[0].ip
            replicas.start_lighthouse(hosts[0], f"{ip}:29510")
        yield replicas
