"""Turns the signals that the launcher receives into data on a descriptor."""

import contextlib
import signal
import socket
import threading

TERMINATING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)
_CAUGHT = (*TERMINATING, *FORWARDED, signal.SIGTSTP)


class SignalQueue:
    """Catches signals until `close`; Python allows that only on the main thread."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(self._reader)
        self._undo.enter_context(self._writer)
        if threading.current_thread() is not threading.main_thread():
            return
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._writer.fileno()))
        for number in _CAUGHT:
            previous = signal.getsignal(number)
            if previous not in (signal.SIG_IGN, None):  # Respect nohup, and handlers set from C.
                signal.signal(number, lambda *_: None)
                self._undo.callback(signal.signal, number, previous)

    def fileno(self) -> int:
        return self._reader.fileno()

    def wake(self) -> None:
        """Makes the descriptor readable, from any thread."""
        with contextlib.suppress(OSError):
            self._writer.send(b"\0")

    def take(self) -> list[signal.Signals]:
        return [signal.Signals(number) for number in self._reader.recv(256) if number in _CAUGHT]

    def close(self) -> None:
        self._undo.close()


def suspend_self() -> None:
    """Does what Ctrl-Z would have done uncaught, and returns when this process is continued."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)
