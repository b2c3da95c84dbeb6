"""The launcher's handle on the keeper process, which `_keeper_main` describes."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Pipe

from plait.launch import _keeper_main
from plait.launch._blame import Exit
from plait.launch._plan import RankPlan


class Keeper:
    def __init__(self, plans: Sequence[RankPlan], outputs: Sequence[tuple[int, int]]) -> None:
        """Starts the ranks, each writing to its pair in `outputs` or, if that is empty, to ours."""
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", _keeper_main.__file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *(fd for pair in outputs for fd in pair)],
                # So that a signal to our process group neither kills it nor reaches ranks twice.
                start_new_session=True,
            )
        self._send(
            [
                {
                    "command": [os.fsencode(word) for word in plan.command],
                    "env": {os.fsencode(k): os.fsencode(v) for k, v in plan.env.items()},
                    "cpus": plan.cpus,
                    "outputs": outputs[rank] if outputs else None,
                }
                for rank, plan in enumerate(plans)
            ]
        )

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # next_exit() reports the keeper's end.
            self._connection.send(message)

    def fileno(self) -> int:
        """Readable when `next_exit` would not block."""
        return self._connection.fileno()

    def next_exit(self) -> Exit | None:
        """Gives None once the keeper has ended. Raises OSError if the ranks could not start."""
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            return None
        if isinstance(message, OSError):
            raise message
        return Exit(*message)

    def signal_ranks(self, number: signal.Signals) -> None:
        self._send((int(number), False))

    def signal_groups(self, number: signal.Signals) -> None:
        """Reaches the ranks' children too, as a terminal's signal would."""
        self._send((int(number), True))

    def close(self) -> None:
        """Kills whatever still runs, and waits until it has gone."""
        self._connection.close()
        if self._process.wait() != 0:
            _keeper_main.kill_session_and_children(self._process.pid)
