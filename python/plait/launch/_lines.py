"""Merges several byte streams into one, by lines, with a prefix on each. It does no I/O."""

import re

HOLD_LIMIT_BYTES = 1 << 20

# A carriage return that text follows, as in a progress bar.
_REDRAW = re.compile(rb"\r(?=[^\r\n])")


class LineBuffer:
    """Holds one stream's unfinished line, up to a limit."""

    def __init__(self) -> None:
        self._held = bytearray()

    def __bool__(self) -> bool:
        return bool(self._held)

    def feed(self, data: bytes) -> bytes:
        """Returns the bytes that are ready to pass on."""
        start = max(0, len(self._held) - 1)
        self._held += data
        # A carriage return at the very end may be half of a CRLF.
        end = max(self._held.rfind(b"\n", start), self._held.rfind(b"\r", start, -1)) + 1
        if len(self._held) - end >= HOLD_LIMIT_BYTES:
            return self.release()
        ready = bytes(self._held[:end])
        del self._held[:end]
        return ready

    def release(self) -> bytes:
        held = bytes(self._held)
        self._held.clear()
        return held


class LineMerger:
    """Prefixes the lines for one destination, and ends an open line when the writer changes."""

    def __init__(self) -> None:
        self._writer: object = None
        self._last = b"\n"

    def add(self, writer: object, prefix: bytes, data: bytes) -> bytes:
        """Returns what to write for `data`, which must not be empty."""
        line_break = b"" if writer is self._writer else self.end_line()
        # A prefix is written only once its line has text. So the previous call's last byte is
        # scanned again here, and dropped from the result.
        marked = (self._last + data[:-1]).replace(b"\n", b"\n" + prefix) + data[-1:]
        self._writer, self._last = writer, data[-1:]
        return line_break + _REDRAW.sub(b"\r" + prefix, marked)[1:]

    def end_line(self) -> bytes:
        """Returns what to write so that the next byte starts a line."""
        last, self._last = self._last, b"\n"
        return b"" if last == b"\n" else b"\n"
