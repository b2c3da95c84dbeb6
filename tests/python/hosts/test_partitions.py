"""Networks that fail in other ways than by falling silent. At most one side goes on."""

import signal

import numpy as np
import pytest

import plait
from hosts.cluster import FORCED_TCP, cluster
from ranks import Job, Latch, assert_usable

HOST_TIMEOUT = 3
RESET = "tcp flags & rst == 0 reject with tcp reset"


def filter_input(host, rule):
    chain = f"type filter hook input priority 0\niifname eth0 {rule}"
    host.configure("nft", "-f", "-", script=f"table inet f {{\nchain input {{\n{chain}\n}}\n}}\n")


def go_on_after(rule, sizes, *, on, healthy):
    """Each rank's error and new members, when host `on` starts to filter during all_reduce."""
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

    with cluster(sizes, PLAIT_HOST_TIMEOUT=HOST_TIMEOUT) as job:
        job.start(body)
        running.wait()
        filter_input(job.hosts[on], rule)
        return zip(*job.results(), strict=True)


def test_a_firewall_that_answers_with_resets_kills_nobody():
    errors, groups = go_on_after(RESET, [2, 1], on=1, healthy=[0, 1])
    assert groups == ([0, 1], [0, 1], None)
    assert all("is unreachable" in error and "died" not in error for error in errors)


def test_a_host_that_stops_receiving_takes_no_healthy_host_with_it():
    healthy = [0, 1, 4, 5]
    errors, groups = go_on_after("drop", [2, 2, 2], on=1, healthy=healthy)
    assert groups == (healthy, healthy, None, None, healthy, healthy)
    for rank in healthy:
        assert "host1" in errors[rank]
        assert "died" not in errors[rank]


def test_a_path_that_loses_large_packets_counts_as_cut():
    errors, groups = go_on_after("meta length gt 1000 drop", [2, 1], on=1, healthy=[0, 1])
    assert groups == ([0, 1], [0, 1], None)
    assert "MTU" in errors[0]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_with_unread_data_has_died(victim):
    """Its kernel resets the connection, and no rank of its host is left to tell why."""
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
