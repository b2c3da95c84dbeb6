"""The job that Controller.launch() starts: this process as rank 0, and workers under a reaper."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

from plait import _core
from plait._context import Context
from plait._errors import ArgumentError, Error, PeerError
from plait.launch._plan import RankPlan
from plait.launch._reaper import Reaper

_POLL_SECONDS = 0.02


class WorkerProcesses:
    """Starts the workers on this host, and joins their job as rank 0.

    The workers write straight to this process's output. They are in another session, so they
    outlive a Ctrl-C that is meant for one wait. If this process dies, they get PeerError from
    serve() and end by themselves.
    """

    def __init__(self, command: Sequence[Any], workers: int, timeout: float) -> None:
        if not isinstance(command, list | tuple) or not command:
            raise ArgumentError(f"plait: command must be a list of words, not {command!r}")
        if not isinstance(workers, int) or workers < 1:
            raise ArgumentError(f"plait: workers must be a whole number from 1 up, not {workers!r}")
        job = os.urandom(16).hex()
        words = list(map(str, command))
        if words[0].endswith(".py"):
            words.insert(0, sys.executable)
        plans = [RankPlan(r, words, _environment(job, r, workers)) for r in range(1, workers + 1)]
        try:
            self._reaper = Reaper(plans, outlive_launcher=True)
        except OSError as error:
            raise Error(f"plait: cannot run {command[0]}: {error.strerror}") from None
        try:
            with _in_job(job):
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
                joined.set_result(Context(_core.Context.open(0, size, timeout, None, join="")))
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

    def end(self, timeout: float) -> None:
        """Kills the workers that have not ended within `timeout` seconds."""
        if self._reaper.closed:
            return
        with contextlib.closing(self._reaper):
            self.context.close()
            deadline = time.monotonic() + timeout
            while time.monotonic() < deadline:
                if wait([self._reaper.fileno()], _POLL_SECONDS) and not self._reaper.next_exit():
                    return


def _environment(job: str, rank: int, workers: int) -> dict[str, str]:
    threads = max(1, len(os.sched_getaffinity(0)) // workers)
    return {
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": str(threads),
        **os.environ,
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
