"""Checks the cores and the network interfaces. It only reads, and connects to nothing."""

import os
from pathlib import Path

from plait.doctor._report import Report
from plait.launch._cores import read_nodes, read_quota, read_text

_IFF_UP, _IFF_LOOPBACK = 0x1, 0x8
_MOST_LISTED = 8  # A host of containers has an interface for each.


def check_cores(report: Report) -> None:
    cpus = os.sched_getaffinity(0)
    nodes, quota = read_nodes(cpus), read_quota()
    cores = sum(map(len, nodes))
    finding = f"physical: {cores}, logical: {len(cpus)}, NUMA nodes: {len(nodes)}"
    finding += f", CPU quota: {'none' if quota is None else f'{quota:g}'}"
    if quota is not None and quota < cores:
        fix = "Ranks and threads beyond the quota are throttled; raise the container's CPU limit."
        report.note("Cores", finding, fix)
    else:
        report.ok("Cores", finding)


def check_interfaces(report: Report, classes: Path = Path("/sys/class")) -> None:
    loopback_is_down = False
    others = []
    for folder in sorted(classes.glob("net/*")):
        flags = int(read_text(folder / "flags") or "0", 16)
        if flags & _IFF_LOOPBACK:
            loopback_is_down = not flags & _IFF_UP
        elif flags & _IFF_UP:
            speed = read_text(folder / "speed")  # In Mbit/s; -1 or unreadable if virtual.
            rate = f" ({int(speed) / 1e3:g} Gbit/s)" if speed.isdecimal() else ""
            others.append(folder.name + rate)
    others = [f"{device.name} (RDMA)" for device in sorted(classes.glob("infiniband/*"))] + others
    if len(others) > _MOST_LISTED:
        others[_MOST_LISTED:] = [f"and {len(others) - _MOST_LISTED} more"]

    if loopback_is_down:
        fix = "PyTorch's ranks meet there. Run `ip link set lo up`."
        report.fail("Interfaces", "the loopback interface is down", fix)
    elif others:
        report.ok("Interfaces", ", ".join(others))
    else:
        report.note("Interfaces", "none but loopback, so a job cannot span hosts")
