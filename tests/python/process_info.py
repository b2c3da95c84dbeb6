"""Reads a process's memory use and threads."""

import contextlib
import ctypes
import re
from pathlib import Path


def status_bytes(field, pid="self"):
    """A size from /proc/PID/status, such as VmRSS, or its peak, VmHWM."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.search(rf"^{field}:\s+(\d+) kB", status, re.MULTILINE)[1])


def reset_peak(pid="self"):
    """Lowers VmHWM to the present VmRSS."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")


class _MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def heap_bytes():
    """What malloc has handed out in this process: in separate mappings, and from its heaps."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    counts = mallinfo2().counts
    return counts[4] + counts[7]


def threads_named(name):
    """The folders under /proc of this process's threads that have that name."""
    found = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread may end at any moment.
            if (task / "comm").read_text() == f"{name}\n":
                found.append(task)
    return found
