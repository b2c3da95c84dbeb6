"""How the launcher learns which of its ranks are in the job.

Each rank has a file in memory. Whenever its library starts, joins, shrinks or grows the job, it
overwrites the file with one line: its own pid, then those of the other members on this host. So the
file of a rank that has finished tells who finished with it. The rest are starting, waiting or left
out. The writer is `src/runtime/members_file.h`.
"""

import fcntl
import os


class MembersFile:
    def __init__(self) -> None:
        self._fd = os.memfd_create("plait-members", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        # The library writes only to a file with these seals, in case the path is out of date.
        fcntl.fcntl(self._fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
        # Unlike an inherited descriptor, a path gets through a wrapper that closes descriptors.
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    def read(self) -> list[int]:
        """Empty if the rank has not been in a job."""
        line = os.pread(self._fd, os.fstat(self._fd).st_size, 0).partition(b"\n")[0]
        return [int(word) for word in line.split() if word.isdigit()]

    def clear(self) -> None:
        os.pwrite(self._fd, b"\n", 0)

    def close(self) -> None:
        os.close(self._fd)
