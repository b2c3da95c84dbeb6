"""Runs a job for `plait run`: decides when its ranks are signalled, and what its outcome was."""

import contextlib
import os
import signal
import sys
import time
from multiprocessing.connection import wait

from plait.launch._exits import Exit, first_failure
from plait.launch._output import OutputForwarder
from plait.launch._plan import Job, plan_ranks
from plait.launch._reaper import Reaper
from plait.launch._signals import FORWARDED, TERMINATING, SignalQueue, suspend_self

_NOT_RUNNABLE, _NOT_FOUND = 126, 127  # As in a shell.
_LAST_OUTPUT_S = 5.0  # How long a job that was told to end waits for the reader of its output.


class _Supervisor:
    """Follows the ranks from their start until the reaper ends."""

    def __init__(self, job: Job, reaper: Reaper, output: OutputForwarder) -> None:
        self.exits: list[Exit] = []  # Those before the launcher began to stop ranks, oldest first.
        self.stopped: list[int] = []  # The ranks that ended after that.
        self.ending_signal: signal.Signals | None = None
        self._job, self._reaper, self._output = job, reaper, output
        self._stopping = False
        self._next: tuple[float, signal.Signals] | None = None  # When to escalate, and to what.

    def run(self, signals: SignalQueue) -> None:
        while True:
            timeout_s = max(0, self._next[0] - time.monotonic()) if self._next else None
            ready = wait([signals.fileno(), self._reaper.fileno()], timeout_s)
            if signals.fileno() in ready:
                for number in signals.take():
                    self._on_signal(number)
                if self._output.error and not self._stopping:
                    self._stop(signal.SIGTERM, self._job.terminate_grace_s)
            elif ready:
                if (ended := self._reaper.next_exit()) is None:
                    return
                self._on_exit(ended)
            elif self._next and self._next[1] == signal.SIGTERM:
                self._stop(signal.SIGTERM, self._job.terminate_grace_s)
            else:
                self._kill()

    def _on_exit(self, ended: Exit) -> None:
        if self._stopping:
            self.stopped.append(ended.rank)
            return
        self.exits.append(ended)
        if ended.returncode == 0 or len(self.exits) == self._job.ranks:
            return
        if self._job.keep_going:
            self._output.note(f"{ended}; the others keep going")
        elif self._next is None:
            self._next = time.monotonic() + self._job.failure_grace_s, signal.SIGTERM

    def _on_signal(self, number: signal.Signals) -> None:
        if number in FORWARDED:
            self._reaper.signal_ranks(number)
        elif number not in TERMINATING:
            self._reaper.signal_groups(signal.SIGSTOP)  # Their session ignores SIGTSTP.
            suspend_self()
            self._reaper.signal_groups(signal.SIGCONT)
        elif self.ending_signal is None:
            self.ending_signal = number
            self._stop(number, self._job.signal_grace_s)
        elif number == signal.SIGINT:  # A second Ctrl-C. `timeout` sends other signals twice.
            self._kill()

    def _stop(self, number: signal.Signals, grace_s: float) -> None:
        self._stopping = True
        self._reaper.signal_groups(number)
        self._reaper.signal_groups(signal.SIGCONT)  # A stopped rank handles no signal.
        self._next = time.monotonic() + grace_s, signal.SIGKILL

    def _kill(self) -> None:
        self._reaper.signal_ranks(signal.SIGKILL)
        self._next = None


def _supervise(job: Job) -> tuple[_Supervisor, OutputForwarder]:
    """Returns once every process has gone and its output is written."""
    plans = plan_ranks(job)
    with contextlib.closing(SignalQueue()) as signals:
        output = OutputForwarder(on_error=signals.wake)
        try:
            with contextlib.ExitStack() as ours:
                outputs = []
                for rank in range(job.ranks if job.prefix else 0):
                    outputs.append(output.add_rank(f"[{rank:{len(str(job.ranks - 1))}}] "))
                    for fd in outputs[-1]:
                        ours.callback(os.close, fd)
                reaper = Reaper(plans, outputs)
            with contextlib.closing(reaper):
                output.start()
                supervisor = _Supervisor(job, reaper, output)
                supervisor.run(signals)
        except BaseException:
            output.finish(_LAST_OUTPUT_S)
            raise
    output.finish(_LAST_OUTPUT_S if supervisor.ending_signal else None)
    return supervisor, output


def _report(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"plait: {message}\n"))


def _describe(failure: Exit, job: Job, supervisor: _Supervisor) -> str:
    if job.ranks == 1:
        return str(failure)
    finished = [ended.rank for ended in supervisor.exits if ended.returncode == 0]
    failed = [ended.rank for ended in supervisor.exits if ended.returncode and ended != failure]
    outcomes = {"also failed": failed, "finished": finished, "stopped": supervisor.stopped}
    others = "; ".join(
        f"{outcome}: {'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, sorted(ranks)))}"
        for outcome, ranks in outcomes.items()
        if ranks
    )
    return f"first failure: {failure}; {others}"


def run_job(job: Job) -> int:
    """Returns the exit status, having said on standard error what went wrong, if anything."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    try:
        supervisor, output = _supervise(job)
    except OSError as error:
        _report(f"cannot run {os.fspath(job.command[0])!r}: {error.strerror}")
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
    if len(supervisor.exits) + len(supervisor.stopped) < job.ranks and not supervisor.ending_signal:
        _report("the ranks were killed because their parent process died")
        return 1
    if failure := first_failure(supervisor.exits, output.stderr_tails()):
        _report(_describe(failure, job, supervisor))
        return failure.status
    if supervisor.ending_signal:
        return 128 + supervisor.ending_signal
    if isinstance(output.error, BrokenPipeError):
        return 128 + signal.SIGPIPE
    if output.error:
        _report(f"cannot write the ranks' output: {output.error.strerror}")
        return 1
    return 0
