"""Jobs whose ranks run on several hosts, which are network namespaces.

with cluster([2, 1]) as job:   # two ranks on host0, one on host1; skips without namespaces
    job.start(body)            # as in ranks.Job
    job.hosts.cut(job.hosts[1])
    job.results()
"""

import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from ranks import Job

sys.path.append(str(Path(__file__).parents[3] / "bench"))
from harness.namespaces import Hosts, Link, UnavailableError

# Every rank counts as a host of its own and uses TCP over loopback. This needs no namespaces.
FORCED_TCP = {"PLAIT_SHM": 0, "PLAIT_TRANSPORT": "tcp", "PLAIT_IFNAME": "lo"}


@contextmanager
def virtual_hosts(count, **options):
    """Network namespaces that act as hosts. Skips the test if this machine cannot make them."""
    try:
        with Hosts(count, **options) as hosts:
            yield hosts
    except UnavailableError as error:
        pytest.skip(str(error))


class ClusterJob(Job):
    """A Job whose rank r runs on host `placement[r]`. By default ranks meet at PLAIT_LEADER."""

    def __init__(self, hosts, placement, **variables):
        rendezvous = {"PLAIT_LEADER": f"host{placement[0]}:29400", "PLAIT_SECRET": uuid.uuid4().hex}
        super().__init__(len(placement), **{"PLAIT_JOB": None, **rendezvous, **variables})
        self.hosts = hosts
        self.placement = placement

    def fork(self, rank, function, **variables):
        return super().fork(rank, function, host=self.hosts[self.placement[rank]], **variables)


@contextmanager
def cluster(sizes, *, ipv4=True, ipv6=False, link: Link | None = None, **variables):
    """A job with `sizes[i]` ranks on host i."""
    placement = [index for index, size in enumerate(sizes) for _ in range(size)]
    with (
        virtual_hosts(len(sizes), ipv4=ipv4, ipv6=ipv6, link=link) as hosts,
        ClusterJob(hosts, placement, **variables) as job,
    ):
        yield job


def tcp_sockets():
    """This process's TCP sockets: (state, local address, remote address), as the kernel lists."""
    own = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # Plait's thread may close it at any moment.
            own.add(str(link.readlink()))
    found = set()  # A table that changes while it is read may repeat a line.
    for table in filter(Path.exists, [Path("/proc/self/net/tcp"), Path("/proc/self/net/tcp6")]):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, state, *_, inode = line.split()[:10]
            if f"socket:[{inode}]" in own:
                name = {"01": "established", "0A": "listening"}.get(state, state)
                found.add((name, local, remote))
    return sorted(found)


def bytes_sent(interface="eth0"):
    """What this process's host has sent on `interface` so far."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == f"{interface}:")


def listening_ports():
    return [int(local[-4:], 16) for state, local, _ in tcp_sockets() if state == "listening"]


def connections():
    """How many peers this process is connected to. Each takes two sockets: data and monitor."""
    return sum(state == "established" for state, _, _ in tcp_sockets()) / 2
