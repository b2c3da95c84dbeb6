"""A file to which the ranks of `plait demo --chaos` append what they do, and which all may read."""

import json
import os
from typing import Literal, NamedTuple


class Entry(NamedTuple):
    # "step": it has done that step, with `value` as the loss. "ready": it has seen a newcomer wait
    # at the end of that step. "done": `value` is the hash of its final weights.
    kind: Literal["step", "ready", "done"]
    rank: int
    pid: int
    step: int
    value: str = ""


class Journal:
    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_APPEND)
        self._offset = 0

    def write(self, entry: Entry) -> None:
        os.write(self._fd, f"{json.dumps(entry)}\n".encode())

    def read(self) -> list[Entry]:
        """The entries since the last call."""
        data = os.pread(self._fd, os.fstat(self._fd).st_size - self._offset, self._offset)
        whole_lines = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole_lines)
        return [Entry(*json.loads(line)) for line in whole_lines.splitlines()]

    def close(self) -> None:
        os.close(self._fd)
