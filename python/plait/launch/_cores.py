"""Finds the cores that this process may use, and shares them among ranks."""

import os
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeVar

Core = frozenset[int]  # The hardware threads of one physical core.
Node = list[Core]  # The cores of one NUMA node.

_T = TypeVar("_T")
_ROOT = Path("/")


def read_text(path: Path) -> str:
    """Gives "" for a file that this kernel or container does not show."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _read_cpu_list(path: Path) -> set[int]:
    """Reads the kernel's list form, such as `0-3,8`."""
    spans = (span.split("-") for span in read_text(path).split(",") if span)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def read_nodes(allowed: Iterable[int], root: Path = _ROOT) -> list[Node]:
    """Groups the allowed hardware threads by core and by NUMA node."""
    system = root / "sys/devices/system"
    node_of = {
        cpu: node.name
        for node in system.glob("node/node[0-9]*")
        for cpu in _read_cpu_list(node / "cpulist")
    }
    nodes: dict[str | None, Node] = {}
    left = set(allowed)
    while left:
        cpu = min(left)
        siblings = _read_cpu_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        core = frozenset(siblings & left | {cpu})
        nodes.setdefault(node_of.get(cpu), []).append(core)
        left -= core
    return list(nodes.values())


def read_quota() -> float | None:
    """The tightest cgroup limit on CPU time, in cores. None if there is none or it is unknown."""
    try:
        from plait._core import cpu_quota
    except ImportError:  # `plait doctor` must still run, in order to report that.
        return None
    return cpu_quota()


def _split(items: Sequence[_T], parts: int) -> list[Sequence[_T]]:
    return [items[len(items) * i // parts : len(items) * (i + 1) // parts] for i in range(parts)]


def share_cores(nodes: Sequence[Node], ranks: int) -> list[list[Core]] | None:
    """Gives each rank its own whole cores, or returns None when there are too few.

    A rank gets whole nodes or a part of one node, and neighbouring ranks get neighbouring cores.
    """
    if ranks > sum(map(len, nodes)):
        return None
    if ranks < len(nodes):
        return [list(chain.from_iterable(part)) for part in _split(nodes, ranks)]
    rank_counts = [0] * len(nodes)
    for _ in range(ranks):
        least_loaded = max(range(len(nodes)), key=lambda i: len(nodes[i]) / (rank_counts[i] + 1))
        rank_counts[least_loaded] += 1
    return [
        list(part)
        for node, count in zip(nodes, rank_counts, strict=True)
        for part in _split(node, count)
    ]


def threads_per_rank(cores: int, quota: float | None, ranks: int) -> int:
    """One thread a core, within this rank's part of the quota."""
    return max(1, cores if quota is None else min(cores, int(quota / ranks)))
