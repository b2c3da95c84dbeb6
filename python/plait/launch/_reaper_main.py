"""The reaper: the ranks' parent process, which outlives the launcher long enough to end them.

It is a Linux subreaper, so it inherits whatever a rank starts, daemons included. It runs as a
script on the standard library alone, and talks over the socket that its argument names:

    from the launcher  first (a list of `start_rank` arguments, may the ranks outlive the
                       launcher?, may they be restarted?); then (a command's name, its
                       arguments). The descriptors for a "restart" follow its message
    to the launcher    first None, or the OSError of a rank that could not start; then
                       (rank, pid, return code) at each exit, oldest first

When the last rank has exited and none may be restarted, it kills all its descendants and exits. It
does so too when the socket closes, unless the ranks may outlive the launcher.
"""

import contextlib
import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

_NOT_RUNNABLE, _NOT_FOUND = 126, 127  # As in a shell.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

# Some helpers, such as multiprocessing's resource tracker, tidy up after their rank has gone.
LINGER_S = 1.0
# A process in uninterruptible sleep, or one of another user, may never die of SIGKILL.
KILL_TIMEOUT_S = 30.0
_POLL_S = 0.005


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int
    stopped: bool


def living_processes() -> Iterator[Process]:
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            continue
        (state, parent, group, session), threads = fields[:4], fields[17]
        if state != b"Z" or threads != b"1":  # A main thread can end before the others.
            yield Process(int(folder.name), int(parent), int(group), int(session), state == b"T")


def kill_session_and_children(leader: int) -> None:
    """Kills, until none is left, the other processes in the session of `leader` or below it."""
    deadline = time.monotonic() + KILL_TIMEOUT_S
    while time.monotonic() < deadline:
        pids = {p.pid for p in living_processes() if leader in (p.parent, p.session)} - {leader}
        if not pids:
            return
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(_POLL_S)


def start_status(error: OSError) -> int:
    """The exit status for a command that could not be started."""
    return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE


def _reap_all() -> bool:
    """Collects the children that have ended, and tells whether that was all of them."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return True
    return False


class _Reaper:
    def __init__(self, launcher: Connection) -> None:
        self._launcher = launcher
        self._ranks: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}  # By pid, until reaped.
        self._pids: dict[int, int] = {}  # By pidfd.
        self._may_restart = False
        self._prctl = ctypes.CDLL(None).prctl
        self._prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        self._wakeup, notify = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(notify, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # A scheduler signals every process of a job. Unlike SIG_IGN, a handler is not inherited.
        for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
            if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN:
                signal.signal(signal.Signals[name], lambda *_: None)
        self._epoll = select.epoll()
        self._epoll.register(self._wakeup, select.EPOLLIN)
        self._epoll.register(launcher, select.EPOLLIN)

    def start_rank(
        self,
        rank: int,
        command: list[bytes],
        env: dict[bytes, bytes],
        cpus: set[int] | None,
        outputs: tuple[int, int] | None,
    ) -> None:
        def prepare() -> None:
            os.setpgid(0, 0)
            self._prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            if cpus:
                with contextlib.suppress(OSError):  # Binding only helps speed.
                    os.sched_setaffinity(0, cpus)

        stdin = None if rank == 0 else subprocess.DEVNULL
        stdout, stderr = outputs or (None, None)
        process = subprocess.Popen(
            command, env=env, stdin=stdin, stdout=stdout, stderr=stderr, preexec_fn=prepare
        )
        self._ranks[process.pid] = rank, process
        for fd in outputs or ():
            os.close(fd)
        # epoll lists pidfds in the order of the deaths, however late it is asked; wait() does
        # not. Without pidfds (before Linux 5.3) only that order is lost.
        with contextlib.suppress(OSError, AttributeError):
            pidfd = os.pidfd_open(process.pid)
            self._pids[pidfd] = process.pid
            self._epoll.register(pidfd, select.EPOLLIN)

    def serve(self, outlive_launcher: bool, may_restart: bool) -> None:
        self._may_restart = may_restart
        while self._ranks or self._may_restart:
            for fd, _ in self._epoll.poll():
                if fd in self._pids:
                    self._epoll.unregister(fd)
                    os.close(fd)
                    self._reap(self._pids.pop(fd))
                elif fd == self._wakeup:
                    os.read(fd, 4096)
                else:
                    try:
                        self._run_command(*self._launcher.recv())
                    except (EOFError, ConnectionError):
                        if not outlive_launcher:
                            return
                        self._epoll.unregister(fd)
            self._reap_unwatched()

    def _run_command(self, command: str, *arguments: Any) -> None:
        if command == "signal":
            self._signal_ranks(*arguments)
        elif command == "restart":
            self._restart_rank(*arguments)
        elif command == "end_restarts":
            self._may_restart = False

    def _restart_rank(self, plan: dict[str, Any]) -> None:
        """Reports a rank that cannot start as a shell would, and with 0 for its pid."""
        if plan["outputs"]:
            with socket.fromfd(self._launcher.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as link:
                plan["outputs"] = socket.recv_fds(link, 1, 2)[1]
        try:
            self.start_rank(**plan)
        except OSError as error:
            text = f"cannot run {os.fsdecode(plan['command'][0])!r}: {error.strerror}\n"
            with contextlib.suppress(OSError):
                os.write(plan["outputs"][-1] if plan["outputs"] else 2, os.fsencode(text))
            for fd in plan["outputs"] or ():
                os.close(fd)
            self._launcher.send((plan["rank"], 0, start_status(error)))

    def _reap(self, pid: int) -> None:
        if pid in self._ranks:
            rank, process = self._ranks.pop(pid)
            with contextlib.suppress(ConnectionError):  # serve() notices the closed socket.
                self._launcher.send((rank, pid, process.wait()))
        else:
            os.waitpid(pid, 0)

    def _reap_unwatched(self) -> None:
        """Collects orphans, and ranks that have no pidfd."""
        with contextlib.suppress(ChildProcessError):
            while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if child.si_pid in self._pids.values():
                    return
                self._reap(child.si_pid)

    def _signal_ranks(self, number: int, whole_groups: bool, only: int | None = None) -> None:
        for pid, (rank, _) in self._ranks.items():
            if only in (None, rank):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(-pid if whole_groups else pid, number)

    def end_descendants(self) -> None:
        self._signal_ranks(signal.SIGKILL, whole_groups=False)
        start = time.monotonic()
        while not _reap_all() and (waited_s := time.monotonic() - start) < KILL_TIMEOUT_S:
            if waited_s > LINGER_S:
                kill_session_and_children(os.getpid())
            else:
                time.sleep(_POLL_S)


def _main() -> None:
    launcher = Connection(int(sys.argv[1]))
    reaper = _Reaper(launcher)
    try:
        with contextlib.suppress(EOFError, ConnectionError):  # The launcher has gone.
            plans, outlive_launcher, may_restart = launcher.recv()
            try:
                for plan in plans:
                    reaper.start_rank(**plan)
            except OSError as error:
                launcher.send(error)
            else:
                launcher.send(None)
                reaper.serve(outlive_launcher, may_restart)
    finally:
        reaper.end_descendants()


if __name__ == "__main__":
    _main()
