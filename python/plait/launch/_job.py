"""Runs a job for `plait run`: decides when its ranks are signalled, and what its outcome was."""

import contextlib
import os
import signal
import sys
import time
from functools import partial
from multiprocessing.connection import wait

from plait._text import name_ranks
from plait.launch._exits import Exit, first_failure
from plait.launch._members import MembersFile
from plait.launch._output import OutputForwarder
from plait.launch._plan import MEMBERS_VARIABLE, Job, plan_ranks
from plait.launch._reaper import Reaper
from plait.launch._reaper_main import start_status
from plait.launch._restarts import Restarter
from plait.launch._signals import FORWARDED, TERMINATING, SignalQueue, suspend_self

_LAST_OUTPUT_S = 5.0  # How long a job that was told to end waits for the reader of its output.


class _Supervisor:
    """Follows the ranks from their start until the reaper ends."""

    def __init__(
        self, job: Job, reaper: Reaper, output: OutputForwarder, restarter: Restarter | None
    ) -> None:
        self.restarter = restarter  # With one, it keeps the exits, and the next two stay empty.
        self.exits: list[Exit] = []  # Those before the launcher began to stop ranks, oldest first.
        self.stopped: list[int] = []  # The ranks that ended after that.
        self.ending_signal: signal.Signals | None = None
        self._job, self._reaper, self._output = job, reaper, output
        self._stopping = False
        self._next: tuple[float, signal.Signals] | None = None  # When to escalate, and to what.

    def run(self, signals: SignalQueue) -> None:
        while True:
            times = [self._next[0]] if self._next else []
            if self.restarter:
                times += self.restarter.due_times()
            timeout_s = max(0, min(times) - time.monotonic()) if times else None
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
            elif self._next and self._next[0] <= time.monotonic():
                if self._next[1] == signal.SIGTERM:
                    self._stop(signal.SIGTERM, self._job.terminate_grace_s)
                else:
                    self._kill()
            elif self.restarter:
                self.restarter.advance()

    @property
    def saw_all_exits(self) -> bool:
        if self.restarter:
            return self.restarter.is_idle
        return len(self.exits) + len(self.stopped) == self._job.ranks

    def _on_exit(self, ended: Exit) -> None:
        if self.restarter:
            self.restarter.on_exit(ended)
            if self.restarter.has_failed and not self._stopping:
                self._stop_after_grace()
            return
        if self._stopping:
            self.stopped.append(ended.rank)
            return
        self.exits.append(ended)
        if ended.returncode == 0 or len(self.exits) == self._job.ranks:
            return
        if self._job.keep_going:
            self._output.note(f"{ended}; the others keep going")
        else:
            self._stop_after_grace()

    def _stop_after_grace(self) -> None:
        if self._next is None:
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
        if self.restarter:
            self.restarter.cancel()
        if self.restarter and number == signal.SIGTERM:
            self.restarter.terminate()
        else:
            self._reaper.signal_groups(number)
        self._reaper.signal_groups(signal.SIGCONT)  # A stopped rank handles no signal.
        self._next = time.monotonic() + grace_s, signal.SIGKILL

    def _kill(self) -> None:
        self._reaper.signal_ranks(signal.SIGKILL)
        self._next = None


def _open_outputs(
    job: Job, output: OutputForwarder, rank: int, ours: contextlib.ExitStack
) -> tuple[int, int] | None:
    """Makes the pipes for one run of a rank, if it needs any. `ours` closes this side's copies."""
    if not job.prefix:
        return None
    pair = output.add_rank(rank, f"[{rank:{len(str(job.ranks - 1))}}] ")
    for fd in pair:
        ours.callback(os.close, fd)
    return pair


def _supervise(job: Job) -> tuple[_Supervisor, OutputForwarder]:
    """Returns once every process has gone and its output is written."""
    plans = plan_ranks(job)
    with contextlib.closing(SignalQueue()) as signals, contextlib.ExitStack() as files:
        members = []
        if job.restart:
            for plan in plans:
                members.append(files.enter_context(contextlib.closing(MembersFile())))
                plan.env[MEMBERS_VARIABLE] = members[-1].path
                plan.env["TORCHELASTIC_MAX_RESTARTS"] = str(job.restart.limit)
        output = OutputForwarder(on_error=signals.wake)
        open_outputs = partial(_open_outputs, job, output)
        try:
            with contextlib.ExitStack() as ours:
                pairs = [open_outputs(plan.rank, ours) for plan in plans]
                outputs = [pair for pair in pairs if pair]
                reaper = Reaper(plans, outputs, may_restart=job.restart is not None)
            with contextlib.closing(reaper):
                output.start()
                restarter = None
                if job.restart:
                    restarter = Restarter(job, plans, members, reaper, output, open_outputs)
                supervisor = _Supervisor(job, reaper, output, restarter)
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
        f"{outcome}: {name_ranks(sorted(ranks))}" for outcome, ranks in outcomes.items() if ranks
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
        return start_status(error)
    if not supervisor.saw_all_exits and not supervisor.ending_signal:
        _report("the ranks were killed because their parent process died")
        return 1
    if supervisor.restarter and supervisor.restarter.has_failed:
        message, status = supervisor.restarter.describe_failure()
        _report(message)
        return status
    for member, status in supervisor.restarter.late_failures() if supervisor.restarter else []:
        _report(f"the job has finished, but {member} before the end of its program")
        if status != 0:
            return status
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
