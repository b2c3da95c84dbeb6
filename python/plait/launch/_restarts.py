"""`plait run --restart`: replaces ranks that die, and ends those that a finished job leaves out."""

import contextlib
import enum
import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from plait.launch._exits import Exit, first_failure
from plait.launch._members import MembersFile
from plait.launch._output import OutputForwarder
from plait.launch._plan import Job, RankPlan
from plait.launch._rank_processes import ProcessTree
from plait.launch._reaper import Reaper
from plait.launch._reaper_main import KILL_TIMEOUT_S, LINGER_S, start_status

_KILLED = (128 + signal.SIGKILL, 128 + signal.SIGTERM)
_LEFTOVER_POLL_S = 0.02
_FINISH_POLL_S = 0.5


class _Phase(enum.Enum):
    RUNNING = enum.auto()
    FINISHED = enum.auto()  # A rank has exited with 0.
    FAILED = enum.auto()  # The limit was reached.
    CANCELLED = enum.auto()  # The launcher is stopping the ranks for a reason of its own.


@dataclass
class _Failure:
    exit: Exit
    at: float
    stderr_tail: Callable[[], bytes]


@dataclass
class _Restart:
    """A dead rank, until its leftover processes have gone and its delay is over."""

    pid: int
    died_at: float
    start_at: float
    look_at: float
    terminated: set[int] = field(default_factory=set)


@dataclass
class _Rank:
    plan: RankPlan
    members: MembersFile
    started_at: float | None  # None while it does not run.
    restarts: int = 0
    early_failures: int = 0  # In a row.
    first_failure: _Failure | None = None  # Of those.
    restart: _Restart | None = None
    stopped_s: float = 0  # For how long it has been seen stopped, since the job finished.
    outlived: set[int] = field(default_factory=set)  # Ranks that failed while it was stopped.
    dismissed: bool = False  # Killed because the job has finished.
    # Its latest run that failed in the job, and the pid under which the job knew that.
    last_failure: tuple[Exit, int] | None = None


class Restarter:
    """Give it each exit, and call `advance` at the earliest of its `due_times`."""

    def __init__(
        self,
        job: Job,
        plans: Sequence[RankPlan],
        members: Sequence[MembersFile],
        reaper: Reaper,
        output: OutputForwarder,
        open_outputs: Callable[[int, contextlib.ExitStack], tuple[int, int] | None],
    ) -> None:
        assert job.restart
        self._policy, self._keep_going = job.restart, job.keep_going
        self._reaper, self._output, self._open_outputs = reaper, output, open_outputs
        now = time.monotonic()
        self._ranks = [_Rank(plan, file, now) for plan, file in zip(plans, members, strict=True)]
        self._phase = _Phase.RUNNING
        self._last_members: set[int] = set()  # The pids of the finished job; empty if unknown.
        self._review_at: float | None = None
        self._exhausted: _Rank | None = None  # The first to reach the limit.
        self._causes: list[_Failure] = []

    @property
    def has_failed(self) -> bool:
        return self._phase is _Phase.FAILED

    @property
    def is_idle(self) -> bool:
        """No rank runs, and none will."""
        return all(rank.started_at is None and not rank.restart for rank in self._ranks)

    def due_times(self) -> list[float]:
        times = [rank.restart.look_at for rank in self._ranks if rank.restart]
        return times if self._review_at is None else [*times, self._review_at]

    def advance(self) -> None:
        tree, now = ProcessTree(self._reaper.pid), time.monotonic()
        for rank in self._ranks:
            if rank.restart and rank.restart.look_at <= now:
                self._advance_restart(rank, rank.restart, tree)
        if self._review_at is not None and self._review_at <= now:
            self._dismiss_outsiders(tree)
            self._review_at = now + _FINISH_POLL_S

    def cancel(self) -> None:
        self._review_at = None
        if self._phase is not _Phase.FAILED:
            self._end_restarts(_Phase.CANCELLED)

    def terminate(self) -> None:
        """Sends SIGTERM, but not to a member's children, which it needs to finish its step."""
        tree = ProcessTree(self._reaper.pid)
        for rank in self._ranks:
            pids = {process.pid for process in tree.of_rank(rank.plan)}
            member = pids.intersection(rank.members.read()[:1])
            if not member:
                self._reaper.signal_groups(signal.SIGTERM, only=rank.plan.rank)
                continue
            for pid in pids - {child.pid for child in tree.descendants(member.pop())}:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGTERM)

    def on_exit(self, ended: Exit) -> None:
        rank = self._ranks[ended.rank]
        if ended.status != 0 and not rank.dismissed and (members := rank.members.read()):
            rank.last_failure = ended, members[0]
        if self._phase is _Phase.RUNNING and ended.returncode != 0:
            self._on_failure(rank, ended)
            if ended.status not in _KILLED:
                self._end_abandoned(ended.rank)
        elif self._phase is _Phase.RUNNING:
            self._review_at = time.monotonic()
            self._end_restarts(_Phase.FINISHED)
        elif self._phase is _Phase.FINISHED and ended.returncode != 0 and not rank.dismissed:
            self._output.note(f"{ended} after the job had finished, and is not restarted")
        if ended.returncode == 0 and not self._last_members:
            self._last_members = set(rank.members.read())
        rank.started_at = None

    def late_failures(self) -> list[tuple[Exit, int]]:
        """The ranks that were in the job until its end and then failed, as in saving the model.

        Each comes with the launcher's status for that: 0 if it was killed, else the rank's own.
        """
        failures = (rank.last_failure for rank in self._ranks if rank.last_failure)
        exits = [ended for ended, pid in failures if pid in self._last_members]
        return [(ended, 0 if ended.status in _KILLED else ended.status) for ended in exits]

    def describe_failure(self) -> tuple[str, int]:
        """The last line and the exit status of a job that `has_failed`."""
        tails = {cause.exit.rank: cause.stderr_tail() for cause in self._causes}
        first = first_failure([cause.exit for cause in self._causes], tails)
        assert first
        assert self._exhausted
        return f"{self._describe_limit(self._exhausted)}; first failure: {first}", first.status

    def _describe_limit(self, rank: _Rank) -> str:
        return (
            f"gave up on rank {rank.plan.rank}, which failed early {rank.early_failures} times in "
            f"a row (--max-restarts is {self._policy.limit})"
        )

    def _end_restarts(self, phase: _Phase) -> None:
        self._phase = phase
        for rank in self._ranks:
            rank.restart = None
        self._reaper.end_restarts()

    def _ran_long(self, rank: _Rank, killed: bool) -> bool:
        if rank.started_at is None:
            return False
        ran_s = time.monotonic() - rank.started_at
        if killed:
            return ran_s >= self._policy.long_killed_run_s
        # Else a newcomer whose job has gone for good would time out and start again for ever.
        only_waited = rank.plan.env.get("PLAIT_JOIN_ONLY") == "1" and not rank.members.read()
        return ran_s >= self._policy.long_run_s and not only_waited

    def _on_failure(self, rank: _Rank, ended: Exit) -> None:
        now, delay_s = time.monotonic(), 0.0
        if self._ran_long(rank, killed=ended.status in _KILLED):
            rank.early_failures, rank.first_failure = 0, None
        else:
            doublings = min(rank.early_failures, 32)
            delay_s = min(self._policy.first_delay_s * 2**doublings, self._policy.max_delay_s)
            rank.early_failures += 1
            if not rank.first_failure:
                tail = self._output.stderr_tail_reader(ended.rank)
                rank.first_failure = _Failure(ended, now, tail)
        rank.started_at = None
        if rank.early_failures > self._policy.limit:
            self._give_up(rank)
            return
        rank.restart = _Restart(ended.pid, died_at=now, start_at=now + delay_s, look_at=now)
        if self._policy.announce:
            self._output.note(f"{ended}; restarting it" + f" in {delay_s:g} s" * (delay_s > 0))

    def _end_abandoned(self, failed: int) -> None:
        """Kills a stopped rank once all others have failed, since no new job starts beside it."""
        tree = ProcessTree(self._reaper.pid)
        for rank in self._ranks:
            member = set(rank.members.read()[:1]) if rank.started_at is not None else set()
            rank.outlived = rank.outlived | {failed} if member & tree.stopped else set()
            if self._phase is _Phase.RUNNING and 0 < len(rank.outlived) == len(self._ranks) - 1:
                self._reaper.signal_groups(signal.SIGKILL, only=rank.plan.rank)
                self._output.note(
                    f"ending rank {rank.plan.rank}, which is stopped while all others have failed"
                )

    def _give_up(self, rank: _Rank) -> None:
        if not self._exhausted:
            self._exhausted = rank
            assert rank.first_failure
            # A rank that has been running since before these failures did not cause them.
            since = rank.first_failure.at
            failures = [
                each.first_failure
                for each in self._ranks
                if each.first_failure and (each.started_at is None or each.started_at > since)
            ]
            self._causes = sorted(failures, key=lambda failure: failure.at)
        if self._keep_going and not self.is_idle:
            self._output.note(f"{self._describe_limit(rank)}; the others keep going")
        else:
            self._end_restarts(_Phase.FAILED)

    def _advance_restart(self, rank: _Rank, restart: _Restart, tree: ProcessTree) -> None:
        """Leftovers go first, since they may hold the rank's ports or its GPU's memory."""
        now = time.monotonic()
        leftovers = {process.pid for process in tree.of_rank(rank.plan, restart.pid)}
        if leftovers and now < restart.died_at + KILL_TIMEOUT_S:
            overdue = now > restart.died_at + LINGER_S
            for pid in leftovers if overdue else leftovers - restart.terminated:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL if overdue else signal.SIGTERM)
            restart.terminated = leftovers
            restart.look_at = now + _LEFTOVER_POLL_S
        elif now < restart.start_at:
            restart.look_at = restart.start_at
        else:
            self._start(rank)

    def _start(self, rank: _Rank) -> None:
        rank.restart, rank.started_at = None, time.monotonic()
        rank.restarts += 1
        rank.members.clear()
        # As under torchrun, the two are equal in a run that would be the last if it failed early.
        left = self._policy.limit - rank.early_failures
        counts = {
            "TORCHELASTIC_RESTART_COUNT": str(rank.restarts),
            "TORCHELASTIC_MAX_RESTARTS": str(rank.restarts + left),
        }
        plan = replace(rank.plan, env=rank.plan.env | counts)
        try:
            with contextlib.ExitStack() as ours:
                self._reaper.restart(plan, self._open_outputs(plan.rank, ours))
        except OSError as error:
            self._output.note(f"cannot restart rank {plan.rank}: {error.strerror}")
            self._on_failure(rank, Exit(plan.rank, 0, start_status(error)))

    def _dismiss_outsiders(self, tree: ProcessTree) -> None:
        """Kills the ranks that have no part in the finished job, or that are frozen."""
        for rank in self._ranks:
            if rank.started_at is None or rank.dismissed:
                continue
            processes = tree.of_rank(rank.plan)
            if self._last_members:
                # A new process title hides a rank from the tree, and a newcomer writes its file a
                # moment after it has joined.
                pids = {each.pid for each in processes}.union(rank.members.read()[:1])
                members = pids & self._last_members
                if not members:
                    self._dismiss(rank, "is not in it")
                    continue
            else:
                members = {each.pid for each in processes if tree.is_rank(each)}
            # Polls are counted, so that time does not count while the launcher is stopped too.
            rank.stopped_s = rank.stopped_s + _FINISH_POLL_S if members & tree.stopped else 0
            if rank.stopped_s > self._policy.frozen_s:
                self._dismiss(rank, f"has been stopped for {self._policy.frozen_s:g} s")

    def _dismiss(self, rank: _Rank, reason: str) -> None:
        rank.dismissed = True
        self._reaper.signal_groups(signal.SIGKILL, only=rank.plan.rank)
        if self._policy.announce:
            self._output.note(f"the job has finished; ending rank {rank.plan.rank}, which {reason}")
