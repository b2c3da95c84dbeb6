"""Finds the processes that belong to a rank, among the reaper's descendants."""

import os
from collections import defaultdict
from pathlib import Path

from plait.launch._plan import MEMBERS_VARIABLE, RankPlan
from plait.launch._reaper_main import Process, living_processes


def _environment(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except OSError:
        return []


class ProcessTree:
    """This host's processes at one moment."""

    def __init__(self, reaper_pid: int) -> None:
        self._reaper_pid = reaper_pid
        self._children: dict[int, list[Process]] = defaultdict(list)
        self.stopped: set[int] = set()
        for process in living_processes():
            if process.stopped:
                self.stopped.add(process.pid)
            self._children[process.parent].append(process)

    def of_rank(self, plan: RankPlan, group: int | None = None) -> list[Process]:
        """The rank's process, if it lives, and all that it has started.

        The reaper adopts orphans, so those are known by the rank's process `group`. A daemon has
        left the group, and is known by a variable that only this rank was given.
        """
        mark = os.fsencode(f"{MEMBERS_VARIABLE}={plan.env[MEMBERS_VARIABLE]}")
        found = [
            child
            for child in self._children[self._reaper_pid]
            if child.group == group or mark in _environment(child.pid)
        ]
        return [each for process in found for each in (process, *self.descendants(process.pid))]

    def descendants(self, pid: int) -> list[Process]:
        found = list(self._children[pid])
        for process in found:  # Visits what it appends too.
            found += self._children[process.pid]
        return found

    def is_rank(self, process: Process) -> bool:
        """Whether the reaper has started it, as opposed to one of its descendants."""
        return (
            process.parent == process.session == self._reaper_pid and process.group == process.pid
        )
