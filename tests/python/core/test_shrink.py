"""Group.shrink(): going on with fewer ranks, and which side may do so after a split."""

import signal

import numpy as np
import pytest

import plait
from hosts.cluster import FORCED_TCP
from ranks import Job, Latch, assert_usable, die, on_ranks


@pytest.mark.parametrize("victims", [[0], [3], [0, 1], [0, 1, 3]], ids=str)
def test_survivors_go_on_even_as_a_minority(victims):
    started = Latch(4)

    @on_ranks(4)
    def members(world):
        world.timeout = 40
        x = plait.init().empty(300_000, np.float32)
        started.arrive(world.rank)
        if world.rank in victims:
            started.wait()
            die()
        with pytest.raises(plait.PeerError):
            world.barrier()
        group = world.shrink()
        assert (group.members[group.rank], group.timeout) == (world.rank, 40)
        for key in (None, "k"):
            x[:] = 1
            group.all_reduce(x, key=key)
            assert (x == group.size).all()
        assert_usable(group.split(0))
        with pytest.raises(plait.Error):
            world.barrier()
        return group.members

    survivors = [rank for rank in range(4) if rank not in victims]
    assert members == [None if rank in victims else survivors for rank in range(4)]


def test_leaders_die_one_after_another():
    @on_ranks(4)
    def members(group):
        while group.size > 1:
            assert_usable(group)
            if group.rank == 0:
                die()
            with pytest.raises(plait.PeerError) as caught:
                group.barrier()
            assert caught.value.ranks == group.members[:1]
            group = group.shrink()
        return group.members

    assert members == [None, None, None, [3]]


def test_after_a_timeout_all_ranks_may_go_on():
    timed_out = Latch()

    @on_ranks(3)
    def _(world):
        if world.rank == 1:
            with pytest.raises(plait.TimeoutError):
                world.all_reduce(np.ones(100_000), timeout=0.05)
            timed_out.arrive()
        timed_out.wait()
        group = world.shrink(name="again")
        assert (group.name, group.members) == ("again", [0, 1, 2])
        assert_usable(group)


@pytest.mark.parametrize("excluded", [0, 1])
def test_an_excluded_rank_is_not_waited_for(excluded):
    shrunk = Latch()

    @on_ranks(3)
    def _(world):
        if world.rank == excluded:
            shrunk.wait()
            with pytest.raises(plait.PeerError):
                world.barrier()
            return
        group = world.shrink([excluded])
        assert group.members == [1 - excluded, 2]
        assert_usable(group)
        shrunk.arrive()


def shrink_with_stopped_ranks(size, stopped, variables=None, *, by_name=False, **options):
    """Returns each rank's new members, or its error.

    The running ranks shrink first, with `options`. Then the stopped ranks continue and try too.
    With `by_name` each side explicitly excludes the other.
    """
    running = [rank for rank in range(size) if rank not in stopped]
    ready, go, tried, all_tried = Latch(size), Latch(), Latch(size), Latch(size)

    def body(world):
        ready.arrive(world.rank)
        go.wait()
        try:
            if world.rank in stopped:
                group = world.shrink(running if by_name else [], timeout=1)
            else:  # The default of 3 s leaves room for a busy machine.
                group = world.shrink(stopped if by_name else [], **{"timeout": 3} | options)
            assert_usable(group)
            return group.members
        except plait.Error as error:
            return error
        finally:
            tried.arrive(world.rank)
            all_tried.arrive(world.rank)
            all_tried.wait()

    with Job(size, **variables or {}) as job:
        processes = job.start(body)
        ready.wait()
        for rank in stopped:
            processes[rank].stop()
            tried.arrive(rank)
        go.arrive()
        tried.wait()
        for rank in stopped:
            processes[rank].send(signal.SIGCONT)
        return job.results()


@pytest.mark.parametrize("stopped", [0, 2])
def test_a_majority_leaves_a_stopped_rank_behind(stopped):
    results = shrink_with_stopped_ranks(3, [stopped])
    assert isinstance(results.pop(stopped), plait.Error)
    assert results == [[rank for rank in range(3) if rank != stopped]] * 2


@pytest.mark.parametrize("stopped", [[0, 1], [2, 3]], ids=str)
def test_half_of_the_living_may_not_shrink(stopped):
    results = shrink_with_stopped_ranks(4, stopped)
    for rank in {0, 1, 2, 3} - set(stopped):
        assert isinstance(results[rank], plait.TimeoutError)
        assert "majority" in str(results[rank])
        assert results[rank].ranks == stopped


@pytest.mark.parametrize("frozen", [[0, 1], [2, 3], [0, 1, 2]], ids=str)
def test_frozen_ranks_on_a_survivors_host_are_fenced(frozen):
    results = shrink_with_stopped_ranks(4, frozen, by_name=True)
    running = [rank for rank in range(4) if rank not in frozen]
    assert [results[rank] for rank in running] == [running] * len(running)
    assert all(isinstance(results[rank], plait.Error) for rank in frozen)


def test_between_hosts_the_half_with_the_lowest_member_goes_on():
    results = shrink_with_stopped_ranks(4, [1, 3], FORCED_TCP, by_name=True)
    assert results[0] == results[2] == [0, 2]
    assert all(isinstance(results[rank], plait.Error) for rank in (1, 3))


def test_the_other_half_needs_force():
    for error in shrink_with_stopped_ranks(4, [0, 2], FORCED_TCP, by_name=True, timeout=0.1)[1::2]:
        assert isinstance(error, plait.TimeoutError)
        assert "force" in str(error)
    results = shrink_with_stopped_ranks(4, [0, 2], FORCED_TCP, by_name=True, force=True)
    assert results[1::2] == [[1, 3]] * 2


def test_a_rank_whose_messages_have_overflowed_the_ring_is_not_fenced():
    # Rank 0 goes on alone, but the message that says so is still queued behind a full ring.
    # Rank 1 has not read it, and must not form a second group.
    ready, fill, shrunk, retry, refused = Latch(2), Latch(), Latch(), Latch(), Latch()

    def body(world):
        ready.arrive(world.rank)
        if world.rank == 1:
            retry.wait()
            with pytest.raises(plait.TimeoutError, match="majority"):
                world.shrink([0], timeout=0.5)
            return refused.arrive()
        fill.wait()
        x = np.zeros(1)
        for tag in range(10_000):  # A ring holds 8,192 messages.
            world.send(x, 1, tag=tag, async_op=True)
        assert world.shrink([1]).members == [0]
        shrunk.arrive()
        refused.wait()

    with Job(2) as job:
        first, second = job.start(body)
        ready.wait()
        second.stop()
        fill.arrive()
        shrunk.wait()
        first.stop()
        second.send(signal.SIGCONT)
        retry.arrive()
        second.result()
        first.send(signal.SIGCONT)
        job.results()
