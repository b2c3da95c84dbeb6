"""Dead ranks, stopped ranks and cut links in jobs on several hosts."""

import os
import signal
import time

import numpy as np
import pytest

import plait
from hosts.cluster import cluster
from ranks import Latch, assert_usable, die, eventually, freeze

HOST_TIMEOUT = 4


def error_of(call, *arguments):
    with pytest.raises(plait.PeerError) as caught:
        call(*arguments)
    return caught.value


@pytest.mark.parametrize("victims", [[0], [2], [3], [5], [0, 1], [0, 2, 4], [2, 3, 4]], ids=str)
def test_every_survivor_learns_of_a_death(victims):
    formed = Latch(6)
    heard = Latch(6)

    def body(world):
        formed.arrive(world.rank)
        formed.wait()
        if world.rank in victims:
            heard.arrive(world.rank)
            die()
        error = error_of(world.recv, np.empty(1), victims[-1])
        heard.arrive(world.rank)
        heard.wait()
        assert set(error.ranks) <= set(victims)
        assert "died" in str(error)
        survivors = world.shrink()
        assert survivors.size == 6 - len(victims)
        assert_usable(survivors)

    with cluster([2, 3, 1]) as job:
        job.start(body)
        job.results()


@pytest.mark.parametrize("stopped", [0, 2, 3, 5])
def test_a_stopped_rank_does_not_delay_the_gossip(stopped):
    formed = Latch(9)
    halted = Latch()
    heard = Latch()

    def body(world):
        formed.arrive(world.rank)
        halted.wait()
        if world.rank == 7:
            die()
        if world.rank == 4:  # It is connected to no other host.
            assert error_of(world.recv, np.empty(1), 7).ranks == [7]
            heard.arrive()
        heard.wait()

    with cluster([3, 3, 3]) as job:
        processes = job.start(body)
        formed.wait()
        processes[stopped].stop()
        halted.arrive()
        heard.wait()
        processes[stopped].send(signal.SIGCONT)
        job.results()


def test_ranks_that_leave_are_not_taken_for_dead():
    def body(world):
        if world.rank == 4:
            error = error_of(world.recv, np.empty(1))  # From any rank: it fails once all are gone.
            assert "died" not in str(error)
            assert sorted(error.ranks) == [0, 1, 2, 3, 5, 6, 7, 8]

    with cluster([3, 3, 3]) as job:
        job.start(body)
        job.results()


def test_leaving_a_group_and_giving_up_reach_ranks_that_never_talked():
    heard = Latch(9)

    def body(world):
        left, failed = (world.subgroup(list(range(9)), name=name) for name in ("left", "failed"))
        if world.rank == 4:
            left.close()
            with pytest.raises(plait.TimeoutError):
                failed.recv(np.empty(1), 7, timeout=0.01)
        else:
            assert "left the group" in str(error_of(left.recv, np.empty(1), 4))
            with pytest.raises(plait.TimeoutError, match="rank 4 waited"):
                failed.recv(np.empty(1), 4)
        heard.arrive(world.rank)
        heard.wait()

    with cluster([3, 3, 3]) as job:
        job.start(body)
        job.results()


@pytest.mark.parametrize("victim", [1, 2, 3])
def test_a_death_ends_the_forming_of_a_group(victim):
    formed = Latch(5)
    heard = Latch(5)

    def body(world):
        formed.arrive(world.rank)
        formed.wait()
        if world.rank not in (0, victim):
            assert error_of(world.subgroup, [1, 2, 3, 4]).ranks == [victim]
        heard.arrive(world.rank)
        if world.rank == victim:
            die()
        heard.wait()

    with cluster([2, 3]) as job:
        job.start(body)
        job.results()


@pytest.mark.parametrize(("lost_host", "busy"), [(0, False), (2, True)])
def test_every_survivor_names_an_unreachable_host(lost_host, busy):
    formed = Latch(6)
    heard = Latch(6)
    lost = [2 * lost_host, 2 * lost_host + 1]

    def work(world):
        while busy:
            world.all_reduce(np.zeros(1 << 18))
        world.recv(np.empty(1))

    def body(world):
        formed.arrive(world.rank)
        error = error_of(work, world)
        seen = time.monotonic()
        heard.arrive(world.rank)
        heard.wait()
        assert "is unreachable" in str(error)
        if world.rank in lost:
            assert not set(error.ranks) & set(lost)
        else:
            assert set(error.ranks) <= set(lost)
            assert f"host host{lost_host}" in str(error)
            assert_usable(world.shrink())
        return seen

    with cluster([2, 2, 2], PLAIT_HOST_TIMEOUT=HOST_TIMEOUT) as job:
        job.start(body)
        formed.wait()
        job.hosts.cut(job.hosts[lost_host])
        cut = time.monotonic()
        assert max(job.results()) - cut < 4 * HOST_TIMEOUT  # Generous, for a loaded machine.


def test_a_link_that_is_cut_between_two_hosts_is_named_by_the_third_too():
    formed = Latch(3)
    heard = Latch(3)

    def body(world):
        formed.arrive(world.rank)
        error = error_of(world.recv, np.empty(1))
        heard.arrive(world.rank)
        heard.wait()
        assert "is unreachable" in str(error)
        assert 0 not in error.ranks

    with cluster([1, 1, 1], PLAIT_HOST_TIMEOUT=HOST_TIMEOUT) as job:
        job.start(body)
        formed.wait()
        job.hosts.cut(job.hosts[1], [job.hosts[2]])
        job.results()


def test_a_stopped_rank_does_not_count_as_unreachable():
    """Its peers have a full TCP window, an idle connection, and a connection still opening."""
    posted = Latch(4)
    halted = Latch()
    size = 64 << 20
    pause = 900 if os.environ.get("PLAIT_LONG_TESTS") == "1" else 1.5 * HOST_TIMEOUT

    def body(world):
        if world.rank == 3:
            got = np.zeros(size, np.uint8)
            work = world.recv(got, 0, async_op=True)
            posted.arrive(3)
            eventually(lambda: got[0] == 1, "the first bytes")
            freeze()
            work.wait()
            world.recv(np.empty(1), 1)
            assert got.all()
        else:
            posted.arrive(world.rank)
            posted.wait()
        if world.rank == 0:
            world.send(np.ones(size, np.uint8), 3)
        if world.rank == 1:
            halted.wait()
            world.send(np.ones(1), 3)
        assert_usable(world)

    with cluster([3, 1], PLAIT_HOST_TIMEOUT=HOST_TIMEOUT, PLAIT_WARN_AFTER="inf") as job:
        sleeper = job.start(body)[3]
        os.waitid(os.P_PID, sleeper.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        halted.arrive()
        time.sleep(pause)
        sleeper.send(signal.SIGCONT)
        job.results()
