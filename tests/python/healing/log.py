"""The log in which all of the soak's processes record what they do."""

import os
from pathlib import Path


class Log:
    """Lines of words in one file. Each is one append, so processes need no lock."""

    def __init__(self, path):
        self._writer = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._reader = Path(path).open("rb", buffering=0)  # noqa: SIM115
        self._rest = b""

    def write(self, *words):
        os.write(self._writer, " ".join(map(str, (os.getpid(), *words))).encode() + b"\n")

    def read(self):
        """The new lines, as (pid, kind, words)."""
        *lines, self._rest = (self._rest + self._reader.read()).split(b"\n")
        return [(int(w[0]), w[1], w[2:]) for w in (line.decode().split() for line in lines)]

    def close(self):
        os.close(self._writer)
        self._reader.close()
