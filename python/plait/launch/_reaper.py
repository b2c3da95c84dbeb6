"""Starts and signals ranks through the reaper process, which `_reaper_main` describes.

This is the only way in which Plait starts ranks: `plait run` and Controller.launch() both use it.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

from plait.launch import _reaper_main
from plait.launch._exits import Exit
from plait.launch._plan import RankPlan

# The reaper kills its ranks when its connection closes. So the connection must outlive a Reaper
# that is merely dropped, and must not be kept open by a forked child.
_open_connections: set[Connection] = set()


def _start_arguments(plan: RankPlan, outputs: tuple[int, int] | None) -> dict[str, object]:
    return {
        "rank": plan.rank,
        "command": [os.fsencode(word) for word in plan.command],
        "env": {os.fsencode(k): os.fsencode(v) for k, v in plan.env.items()},
        "cpus": plan.cpus,
        "outputs": outputs,
    }


class Reaper:
    """A handle on one reaper process and its ranks, for use by one thread at a time."""

    def __init__(
        self,
        plans: Sequence[RankPlan],
        outputs: Sequence[tuple[int, int]] = (),
        *,
        folder: str | None = None,
        outlive_launcher: bool = False,
        may_restart: bool = False,
    ) -> None:
        """Starts the ranks, or raises OSError.

        Each writes to its pair of descriptors in `outputs` or, if that is empty, to this process's.
        If this process dies they are killed, unless they may `outlive_launcher`. With
        `may_restart` the reaper outlives its last rank, until `end_restarts` is called.
        """
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", _reaper_main.__file__, str(theirs.fileno())],
                cwd=folder,  # The ranks inherit it.
                pass_fds=[theirs.fileno(), *(fd for pair in outputs for fd in pair)],
                # So that a signal to our process group neither kills it nor reaches ranks twice.
                start_new_session=True,
            )
        _open_connections.add(self._connection)
        self._needs_kill = False
        try:
            arguments = [
                _start_arguments(plan, outputs[index] if outputs else None)
                for index, plan in enumerate(plans)
            ]
            self._send((arguments, outlive_launcher, may_restart))
            self._needs_kill = outlive_launcher
            if start_error := self._receive():
                raise start_error
        except BaseException:
            self.close()
            raise

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # next_exit() reports the reaper's end.
            self._connection.send(message)

    def _receive(self) -> Any:
        with contextlib.suppress(EOFError, ConnectionError):
            return self._connection.recv()

    @property
    def closed(self) -> bool:
        """True after close(), and in a forked child."""
        return self._connection.closed

    @property
    def pid(self) -> int:
        """The ranks' parent, which also adopts their orphans."""
        return self._process.pid

    def fileno(self) -> int:
        """Readable when `next_exit` would not block."""
        return self._connection.fileno()

    def next_exit(self) -> Exit | None:
        """Waits for a rank to exit. Returns None once the reaper has ended."""
        message = self._receive()
        return None if message is None else Exit(*message)

    def signal_ranks(self, number: signal.Signals) -> None:
        self._send(("signal", int(number), False))

    def signal_groups(self, number: signal.Signals, only: int | None = None) -> None:
        """Reaches the ranks' children too, as a terminal's signal would. `only` picks one rank."""
        self._send(("signal", int(number), True, only))

    def restart(self, plan: RankPlan, outputs: tuple[int, int] | None) -> None:
        """Starts a rank that has exited again. If that fails, `next_exit` reports it."""
        with socket.fromfd(self.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as link:
            link.setblocking(True)  # A default timeout for sockets would change the shared flag.
            self._send(("restart", _start_arguments(plan, outputs)))
            if outputs:
                with contextlib.suppress(ConnectionError):
                    socket.send_fds(link, [b"\0"], outputs)

    def end_restarts(self) -> None:
        self._send(("end_restarts",))

    def close(self) -> None:
        """Kills whatever still runs, and waits until it has gone."""
        if self._needs_kill and not self.closed:
            self.signal_ranks(signal.SIGKILL)
        _open_connections.discard(self._connection)
        self._connection.close()
        if self._process.wait() != 0:
            _reaper_main.kill_session_and_children(self._process.pid)


def _close_in_forked_child() -> None:
    while _open_connections:
        _open_connections.pop().close()


os.register_at_fork(after_in_child=_close_in_forked_child)
