"""Copies the ranks' output to the launcher's, with a prefix on each line.

It uses a thread, so that a slow reader cannot delay the handling of signals. From start() to
finish() only that thread touches the streams; new ones reach it through a queue.
"""

import contextlib
import os
import select
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from plait.launch._lines import LineBuffer, LineMerger

_STDOUT, _STDERR = 1, 2
_READ_BYTES = 1 << 16
_TAIL_BYTES = 1 << 12
_WAKE = b"\0"  # Among the launcher's notes, it only wakes the thread.

# How long an unfinished line, such as a prompt, waits for its end. In a log, whole lines matter
# more than speed.
_TERMINAL_HOLD_S = 0.1
_LOG_HOLD_S = 2.0


@dataclass(eq=False)
class _Stream:
    source: int
    destination: int
    prefix: bytes
    lines: LineBuffer = field(default_factory=LineBuffer)
    tail: bytes = b""
    is_open: bool = True


class OutputForwarder:
    """Call `add_rank` for each rank, then `start`, and `finish` in any case.

    A replacement gets its pipes from a later `add_rank`, so it continues no unfinished line.
    """

    def __init__(self, on_error: Callable[[], object]) -> None:
        self.error: OSError | None = None  # The first failed write; set before on_error is called.
        self._on_error = on_error
        self._thread = threading.Thread(target=self._copy, name="plait-output", daemon=True)
        self._selector = selectors.PollSelector()
        self._release_at: dict[_Stream, float] = {}
        self._rank_errors: dict[int, _Stream] = {}
        self._new_streams: deque[_Stream] = deque()
        merger = LineMerger()
        self._mergers = {
            _STDOUT: merger,
            _STDERR: merger if os.path.sameopenfile(_STDOUT, _STDERR) else LineMerger(),
        }
        self._notes, self._notes_input = self._add_stream(_STDERR, "plait: ")
        os.set_blocking(self._notes_input, False)

    def _add_stream(self, destination: int, prefix: str) -> tuple[_Stream, int]:
        source, write_end = os.pipe()
        stream = _Stream(source, destination, prefix.encode())
        self._new_streams.append(stream)
        return stream, write_end

    def add_rank(self, rank: int, prefix: str) -> tuple[int, int]:
        """Returns descriptors for the rank's output and errors. The caller closes them."""
        _, stdout = self._add_stream(_STDOUT, prefix)
        try:
            self._rank_errors[rank], stderr = self._add_stream(_STDERR, prefix)
        except OSError:
            os.close(stdout)
            raise
        self._tell_thread(_WAKE)
        return stdout, stderr

    def start(self) -> None:
        self._thread.start()

    def note(self, message: str) -> None:
        """Adds a line of the launcher's own to standard error."""
        self._tell_thread(f"{message}\n".encode())

    def _tell_thread(self, data: bytes) -> None:
        with contextlib.suppress(BlockingIOError):  # Nobody has read the output for a long time.
            os.write(self._notes_input, data)

    def finish(self, timeout_s: float | None) -> None:
        """Passes on what has been written so far, and stops."""
        os.close(self._notes_input)
        if self._thread.ident is None:
            self._copy()
        else:
            self._thread.join(timeout_s)

    def stderr_tails(self) -> dict[int, bytes]:
        """The end of each rank's standard error."""
        return {rank: stream.tail for rank, stream in self._rank_errors.items()}

    def stderr_tail_reader(self, rank: int) -> Callable[[], bytes]:
        """Gives the end of the standard error of this run of `rank`, even after a restart."""
        stream = self._rank_errors.get(rank)
        return lambda: stream.tail if stream else b""

    def _watch_new_streams(self) -> None:
        while self._new_streams:
            stream = self._new_streams.popleft()
            self._selector.register(stream.source, selectors.EVENT_READ, stream)

    def _copy(self) -> None:
        self._watch_new_streams()
        while self._notes.is_open:
            due = min(self._release_at.values(), default=None)
            for key, _ in self._selector.select(None if due is None else due - time.monotonic()):
                self._read(key.data)
            for stream in [s for s, at in self._release_at.items() if at <= time.monotonic()]:
                self._release(stream)
            self._watch_new_streams()
        # Do not wait for the end of a pipe: a process outside the job may have been given it.
        while ready := self._selector.select(0):
            for key, _ in ready:
                self._read(key.data)
        for key in list(self._selector.get_map().values()):
            self._close(key.data)
        for destination, merger in self._mergers.items():
            self._write(destination, merger.end_line())

    def _read(self, stream: _Stream) -> None:
        data = os.read(stream.source, _READ_BYTES)
        if not data:
            self._close(stream)
            return
        if stream is self._notes:
            data = data.replace(_WAKE, b"")
        stream.tail = (stream.tail + data)[-_TAIL_BYTES:]
        self._emit(stream, stream.lines.feed(data))
        if stream.lines and stream not in self._release_at:
            hold_s = _TERMINAL_HOLD_S if os.isatty(stream.destination) else _LOG_HOLD_S
            self._release_at[stream] = time.monotonic() + hold_s

    def _release(self, stream: _Stream) -> None:
        # The rest of the line may have arrived while a write was blocked.
        if any(key.data is stream for key, _ in self._selector.select(0)):
            self._read(stream)
        if stream in self._release_at and self._release_at[stream] <= time.monotonic():
            self._emit(stream, stream.lines.release())

    def _close(self, stream: _Stream) -> None:
        self._emit(stream, stream.lines.release())
        self._selector.unregister(stream.source)
        os.close(stream.source)
        stream.is_open = False

    def _emit(self, stream: _Stream, data: bytes) -> None:
        if data:
            self._release_at.pop(stream, None)
            merger = self._mergers[stream.destination]
            self._write(stream.destination, merger.add(stream, stream.prefix, data))

    def _write(self, destination: int, data: bytes) -> None:
        """Drops what cannot be written, so that ranks never block on a dead output."""
        left = memoryview(data)
        while left:
            try:
                left = left[os.write(destination, left) :]
            except BlockingIOError:
                select.select([], [destination], [])
            except OSError as error:
                if self.error is None:
                    self.error = error
                    self._on_error()
                return
