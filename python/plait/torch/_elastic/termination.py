"""SIGTERM, by which a scheduler asks a rank to leave."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

EXIT_STATUS = 128 + signal.SIGTERM


class Termination:
    """Within its `with` block, SIGTERM only sets `requested`."""

    def __init__(self) -> None:
        self.requested = False
        self._is_immediate = False
        self._earlier: Any = None

    def __enter__(self) -> None:
        earlier = signal.getsignal(signal.SIGTERM)
        # Only the main thread may set a handler. None is one that Python could not put back.
        if _is_main_thread() and earlier not in (None, signal.SIG_IGN):
            self._earlier = earlier
            signal.signal(signal.SIGTERM, self)

    def __exit__(self, *_: object) -> None:
        handler: object = signal.getsignal(signal.SIGTERM)
        if handler is self and _is_main_thread():
            signal.signal(signal.SIGTERM, self._earlier)
            if self.requested and self._earlier == signal.SIG_DFL:
                signal.raise_signal(signal.SIGTERM)  # The program left the loop before a boundary.

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.requested = True
        if callable(self._earlier):
            self._earlier(number, frame)
        if self._is_immediate:
            self.exit()

    def exit(self) -> NoReturn:
        self.requested = False
        raise SystemExit(EXIT_STATUS)

    @contextmanager
    def immediate(self, enabled: bool = True) -> Iterator[None]:
        """For waits in which this rank has no step to finish."""
        self._is_immediate = enabled
        try:
            if enabled and self.requested:
                self.exit()
            yield
        finally:
            self._is_immediate = False


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _restore_in_child() -> None:
    """A forked worker has no step to finish."""
    while isinstance(handler := signal.getsignal(signal.SIGTERM), Termination):
        signal.signal(signal.SIGTERM, handler._earlier)


os.register_at_fork(after_in_child=_restore_in_child)
