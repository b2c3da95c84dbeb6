"""Network partitions by resets, one-way loss or the loss of large packets.

At most one side may go on, and a rank that is only unreachable must not count as dead.
"""

import contextlib
import ctypes
import signal
from pathlib import Path

import numpy as np
import pytest

import plait
from hosts.cluster import FORCED_TCP, cluster, connections
from ranks import Job, Latch, assert_usable, die, eventually

HOST_TIMEOUT = 3
RESET = "tcp flags & rst == 0 reject with tcp reset"


# Open MPI brings a newer UCX than the system's, which reports resets in another way.
NEWER_UCX = Path(__file__).parents[3] / "build/bench/openmpi/lib/libucp.so.0"
OVER_UCX = {"PLAIT_TRANSPORT": "ucx", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}
TRANSPORTS = pytest.mark.parametrize("transport", ["tcp", "ucx", "newer ucx"])


@contextlib.contextmanager
def cluster_over(transport, sizes, body):
    """A job that runs `body(world)`."""

    def main():
        if transport == "newer ucx":
            ctypes.CDLL(str(NEWER_UCX))
        with plait.init() as context:
            return body(context.world)

    if transport != "tcp":
        with Job(1) as job:
            if "UCX" not in job.fork(0, lambda: str(plait._core.features())).result():
                pytest.skip("this build has no UCX")
    if transport == "newer ucx" and not NEWER_UCX.exists():
        pytest.skip(f"{NEWER_UCX} is missing")
    variables = {} if transport == "tcp" else OVER_UCX
    with cluster(sizes, PLAIT_HOST_TIMEOUT=HOST_TIMEOUT, **variables) as job:
        for index in range(len(sizes) if variables else 0):
            job.hosts[index].configure("mount", "-t", "sysfs", "none", "/sys")  # UCX reads it.
        for rank in range(sum(sizes)):
            job.fork(rank, main)
        yield job


def filter_input(host, rule):
    chain = f"type filter hook input priority 0\niifname eth0 {rule}"
    host.configure("nft", "-f", "-", script=f"table inet f {{\nchain input {{\n{chain}\n}}\n}}\n")


def shrink_after_filter(rule, sizes, *, on, healthy, transport="tcp"):
    """Adds a firewall rule on host `on` during all_reduce. Returns the errors and new members."""
    size = sum(sizes)
    running, tried = Latch(size), Latch(size)

    def work(world):
        while True:
            world.all_reduce(np.zeros(3000))
            running.arrive(world.rank)

    def body(world):
        with pytest.raises(plait.PeerError) as caught:
            work(world)
        try:
            group = world.shrink(timeout=None if world.rank in healthy else 0.5)
            assert_usable(group)
            members = group.members
        except plait.Error:
            members = None
        tried.arrive(world.rank)
        tried.wait()
        return str(caught.value), members

    with cluster_over(transport, sizes, body) as job:
        running.wait()
        filter_input(job.hosts[on], rule)
        return zip(*job.results(), strict=True)


@TRANSPORTS
def test_resets_from_a_firewall_mean_unreachable_and_not_dead(transport):
    errors, groups = shrink_after_filter(RESET, [2, 1], on=1, healthy=[0, 1], transport=transport)
    assert groups == ([0, 1], [0, 1], None)
    assert all("is unreachable" in error and "died" not in error for error in errors)


def test_only_the_host_that_stops_receiving_is_excluded():
    healthy = [0, 1, 4, 5]
    errors, groups = shrink_after_filter("drop", [2, 2, 2], on=1, healthy=healthy)
    assert groups == (healthy, healthy, None, None, healthy, healthy)
    for rank in healthy:
        assert "host1" in errors[rank]
        assert "died" not in errors[rank]


def test_a_path_that_loses_large_packets_counts_as_cut():
    errors, groups = shrink_after_filter("meta length gt 1000 drop", [2, 1], on=1, healthy=[0, 1])
    assert groups == ([0, 1], [0, 1], None)
    assert "MTU" in errors[0]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_with_unread_data_counts_as_dead(victim):
    """Its kernel resets the connection, and no rank on its host is left to report the death."""
    ready, stopped, sent = Latch(2), Latch(), Latch()

    def body(world):
        ready.arrive(world.rank)
        if world.rank == victim:
            signal.pause()
        stopped.wait()
        work = world.send(np.ones(100), victim, async_op=True)
        sent.arrive()
        with pytest.raises(plait.PeerError, match="died"):
            work.wait()
        return world.shrink().members

    with Job(2, **FORCED_TCP) as job:
        process = job.start(body)[victim]
        ready.wait()
        process.stop()
        stopped.arrive()
        sent.wait()
        process.kill()
        assert job.results()[1 - victim] == [1 - victim]


@TRANSPORTS
def test_all_ranks_of_a_host_that_are_killed_together_count_as_dead(transport):
    """No rank of that host is left to report it, and most never connected to another host."""
    ready, killed = Latch(6), Latch()

    def body(world):
        world.barrier()
        eventually(lambda: connections() >= 1, "a connection to the other host")
        ready.arrive(world.rank)
        killed.wait()
        return world.shrink(timeout=30).members

    with cluster_over(transport, [1, 5], body) as job:
        ready.wait()
        for process in job.processes[1:]:
            process.stop()
        for process in job.processes[1:]:
            process.kill()
        killed.arrive()
        assert job.results()[0] == [0]


def test_the_death_of_a_rank_is_noticed_after_it_has_excluded_another():
    def body(world):
        pair = world.subgroup([0, 1])
        if world.rank == 0:
            pair.shrink([1])
        for _ in range(3):  # Lets the exclusion reach rank 1, and the reply reach rank 0.
            world.barrier()
        if world.rank == 0:
            die()
        with pytest.raises(plait.PeerError, match="died"):
            world.barrier()
        return world.shrink().members

    with Job(2, **FORCED_TCP) as job:
        job.start(body)
        assert job.results()[1] == [1]
