"""The job that Controller.launch() starts: this process as rank 0, and workers under a reaper."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from plait import _core
from plait._context import Context
from plait._errors import ArgumentError, Error, PeerError
from plait.launch._plan import RankPlan
from plait.launch._reaper import Reaper

_POLL_SECONDS = 0.02
_OTHER_JOBS_VARIABLES = ("PLAIT_JOIN", "PLAIT_JOIN_ONLY", "PLAIT_MEMBERS_FILE")
_STARTS_PER_CALL = 3  # Of one rank, in one call of Controller.replace().


class WorkerProcesses:
    """Starts the workers on this host, and joins their job as rank 0.

    The workers write straight to this process's output. They are in another session, so they
    outlive a Ctrl-C that is meant for one wait. If this process dies, they get PeerError from
    serve() and end by themselves.

    A process that replaces a worker has a reaper of its own. It applies on a Unix socket of this
    process, so the first workers need no PLAIT_JOIN, and their children inherit none.
    """

    def __init__(self, command: Sequence[Any], workers: int, timeout: float) -> None:
        if not isinstance(command, list | tuple) or not command:
            raise ArgumentError(f"plait: command must be a list of words, not {command!r}")
        if not isinstance(workers, int) or workers < 1:
            raise ArgumentError(f"plait: workers must be a whole number from 1 up, not {workers!r}")
        self._job = os.urandom(16).hex()
        words = list(map(str, command))
        if words[0].endswith(".py"):
            words.insert(0, sys.executable)
        self._words = words
        self._folder: str | None = None  # A notebook may change its own before a replace().
        with contextlib.suppress(FileNotFoundError):
            self._folder = str(Path.cwd())
        self._environments = {r: _environment(self._job, r, workers) for r in range(1, workers + 1)}
        self._reaper = _start([RankPlan(r, words, env) for r, env in self._environments.items()])
        self._applying: dict[int, Reaper] = {}  # By rank: those that are to replace a worker.
        self._joined: dict[int, Reaper] = {}  # By rank: those that have.
        try:
            with _in_job(self._job):
                self.context = self._join(workers + 1, timeout)
        except BaseException:
            self._reaper.close()
            raise
        self.context.world.timeout = _core.default_timeout()

    def _join(self, size: int, timeout: float) -> Context:
        """Joins on another thread, so that this one can notice a worker that exits first."""
        joined: concurrent.futures.Future[Context] = concurrent.futures.Future()

        def join() -> None:
            try:
                native = _core.Context.open(0, size, timeout, None, join=self._job, join_only=False)
                joined.set_result(Context(native))
            except Exception as error:
                joined.set_exception(error)

        threading.Thread(target=join, name="plait-launch", daemon=True).start()
        while not concurrent.futures.wait([joined], _POLL_SECONDS).done:
            if wait([self._reaper.fileno()], 0) and not joined.done():
                if (ended := self._reaper.next_exit()) is None:
                    raise Error("plait: launch: the workers' parent process died")
                text = f"rank {ended.rank} ended with status {ended.returncode} before it joined"
                raise PeerError(f"plait: launch: {text}", [ended.rank])
        return joined.result()

    def supplier(self) -> Callable[[list[int]], None]:
        """A function for one replace(), which keeps a process applying for each dead worker."""
        failures: collections.Counter[int] = collections.Counter()

        def supply(dead: list[int]) -> None:
            for rank in dead:
                if predecessor := self._joined.pop(rank, None):
                    predecessor.close()
                if rank in self._applying and wait([self._applying[rank].fileno()], 0):
                    with contextlib.closing(self._applying.pop(rank)) as reaper:
                        ended = reaper.next_exit()
                    failures[rank] += 1
                    if failures[rank] == _STARTS_PER_CALL:
                        how = f"with status {ended.returncode}" if ended else "with its parent"
                        raise PeerError(
                            f"plait: replace: rank {rank} ended before it joined, "
                            f"{_STARTS_PER_CALL} times; the last time {how}",
                            [rank],
                        )
                if rank not in self._applying:
                    env = self._environments[rank] | {
                        "PLAIT_JOIN": self._job,
                        "PLAIT_JOIN_ONLY": "1",
                    }
                    self._applying[rank] = _start([RankPlan(rank, self._words, env)], self._folder)

        return supply

    def mark_as_joined(self, ranks: list[int]) -> None:
        self._joined |= {r: self._applying.pop(r) for r in ranks if r in self._applying}

    def end(self, timeout: float) -> None:
        """Kills the workers that have not ended within `timeout` seconds."""
        if self._reaper.closed:
            return
        serving = [self._reaper, *self._joined.values()]
        with contextlib.ExitStack() as stack:
            for reaper in serving:
                stack.callback(reaper.close)
            while self._applying:
                self._applying.popitem()[1].close()
            self.context.close()
            deadline = time.monotonic() + timeout
            while serving and time.monotonic() < deadline:
                if wait([serving[-1].fileno()], _POLL_SECONDS) and not serving[-1].next_exit():
                    serving.pop()


def _start(plans: list[RankPlan], folder: str | None = None) -> Reaper:
    try:
        return Reaper(plans, outlive_launcher=True, folder=folder)
    except OSError as error:
        raise Error(f"plait: cannot run {plans[0].command[0]}: {error.strerror}") from None


def _environment(job: str, rank: int, workers: int) -> dict[str, str]:
    threads = max(1, len(os.sched_getaffinity(0)) // workers)
    return {
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": str(threads),
        **{k: v for k, v in os.environ.items() if k not in _OTHER_JOBS_VARIABLES},
        "PLAIT_JOB": job,
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(workers + 1)),
    }


@contextlib.contextmanager
def _in_job(job: str) -> Iterator[None]:
    before = os.environ.get("PLAIT_JOB")
    os.environ["PLAIT_JOB"] = job
    try:
        yield
    finally:
        if before is None:
            del os.environ["PLAIT_JOB"]
        else:
            os.environ["PLAIT_JOB"] = before
