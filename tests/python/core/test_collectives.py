"""Edge cases of collectives, sends and asynchronous work, and the forming of groups."""

import gc
import os
import resource
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plait
from ranks import HANG_TIMEOUT, Job, Latch, assert_usable, eventually, on_ranks


def test_only_the_viewed_columns_are_reduced():
    @on_ranks(2)
    def results(world):
        x = np.ones((2, 4), np.float32)
        world.all_reduce(x[:, ::2])
        return x.tolist()

    assert results == [[[2, 1, 2, 1]] * 2] * 2


def test_equal_counts_agree_whatever_their_shapes():
    @on_ranks(3)
    def _(world):
        x = np.arange(12.0).reshape([(12,), (3, 4), (2, 1, 6)][world.rank])
        world.all_reduce(x)
        assert x.ravel().tolist() == list(range(0, 36, 3))
        scalar = np.array(1.5) if world.rank else np.array([1.5])
        world.all_reduce(scalar)
        assert scalar == 4.5


def test_empty_arrays_succeed_and_are_still_checked():
    @on_ranks(2)
    def _(world):
        x = np.empty((3, 0), np.float32)
        world.all_reduce(x)
        world.broadcast(x, 1)
        world.all_to_all(x, x.copy())
        with pytest.raises(plait.MismatchError):
            world.all_reduce(x.astype(np.int32) if world.rank else x)
        with pytest.raises(plait.MismatchError):
            world.all_reduce(np.ones(1, np.float32) if world.rank else x)


def test_min_and_max_propagate_nan():
    @on_ranks(3)
    def _(world):
        for op in ("min", "max"):
            x = np.ones(4)
            x[world.rank] = np.nan
            world.all_reduce(x, op)
            assert np.isnan(x).tolist() == [True, True, True, False]


@pytest.mark.parametrize("count", [3, 300_000])
def test_own_part_may_be_the_input_or_the_output(count):
    @on_ranks(3)
    def _(world):
        whole = np.zeros((3, count), np.int32)
        whole[world.rank] = world.rank + 1
        world.all_gather(whole, whole[world.rank])
        assert (whole.T == [1, 2, 3]).all()
        world.reduce_scatter(whole[world.rank], whole)
        assert ([(r + 1) * (3 if r == world.rank else 1) for r in range(3)] == whole.T).all()


def test_barrier_waits_for_the_last_rank():
    checked = Latch(2)

    @on_ranks(3)
    def _(world):
        if world.rank == 2:
            checked.wait()
            world.barrier()
            return
        work = world.barrier(async_op=True)
        assert not work.wait_for(0.05)
        assert not work.is_completed()
        checked.arrive(world.rank)
        work.wait()
        assert work.is_completed()
        assert work.error() is None


def test_async_calls_keep_their_order_among_blocking_ones():
    @on_ranks(3)
    def _(world):
        x = np.ones(20_000)
        works = [world.all_reduce(x, async_op=True) for _ in range(10)]
        assert world.all_reduce(x) is None
        assert (x == 3.0**11).all()
        for work in works:
            work.wait()
        assert world.sequence_number == 11


def test_async_work_progresses_while_its_rank_is_elsewhere():
    finished = Latch()

    @on_ranks(2)
    def _(world):
        x = np.ones(1 << 20)
        work = world.all_reduce(x, async_op=True)
        if world.rank == 0:
            finished.wait()
        work.wait()
        finished.arrive()
        assert (x == 2).all()


def test_callbacks_get_the_error_and_may_make_calls():
    registered = Latch()

    @on_ranks(2)
    def _(world):
        if world.rank == 1:
            registered.wait()
        seen, done = [], threading.Event()
        world.barrier(async_op=True).then(seen.append)
        work = world.all_reduce(np.ones(1 + world.rank), async_op=True)
        work.then(lambda error: (seen.append(error), assert_usable(world), done.set()))
        registered.arrive()
        assert done.wait(HANG_TIMEOUT)
        # then() runs a callback at once if its work has ended, so the second may precede the first.
        eventually(lambda: len(seen) == 2, "the first callback")
        assert {type(error) for error in seen} == {type(None), plait.MismatchError}
        threads = []
        work.then(lambda _: threads.append(threading.current_thread()))
        assert threads == [threading.current_thread()]


def test_a_callback_that_raises_is_reported_and_harms_nothing():
    def body(world):
        sys.unraisablehook = sys.__unraisablehook__
        work = world.barrier(async_op=True)
        work.wait()
        work.then(lambda _: 1 / 0)
        assert_usable(world)

    with Job(1) as job:
        (process,) = job.start(body)
        job.results()
        assert "ZeroDivisionError" in process.output()


def test_receives_match_by_tag_and_in_order_within_a_tag():
    @on_ranks(2)
    def _(world):
        if world.rank == 0:
            for tag in range(4):
                for turn in range(3):  # Neither the handle nor the array is kept.
                    world.send(np.full(50_000, 10 * tag + turn), 1, tag=tag, async_op=True)
            gc.collect()
            world.barrier()
        else:
            got = np.zeros((4, 3, 50_000), np.int64)
            works = [
                world.recv(got[tag, turn], 0, tag=tag, async_op=True)
                for tag in reversed(range(4))
                for turn in range(3)
            ]
            for work in works:
                work.wait()
                assert work.source() == 0
            assert (np.add.outer([0, 1, 2], [0, 10, 20, 30]) == got.T).all()
            world.barrier()


def test_an_array_lives_as_long_as_its_work_and_no_longer():
    posted = Latch()

    @on_ranks(2)
    def _(world):
        if world.rank == 1:
            posted.wait()
            world.send(np.ones(1000), 0)
            return
        x = np.zeros(1000)
        alive = weakref.ref(x)
        world.recv(x, 1, async_op=True)
        del x
        gc.collect()
        assert alive() is not None
        posted.arrive()
        eventually(lambda: alive() is None, "the array's release")


def test_any_source_returns_each_sender():
    @on_ranks(4)
    def _(world):
        x = np.full(5, world.rank)
        if world.rank > 0:
            world.send(x, 0, tag=1 << 40)
            return
        assert sorted((world.recv(x, tag=1 << 40), x[0]) for _ in range(3)) == [
            (rank, rank) for rank in (1, 2, 3)
        ]


def test_both_ranks_send_100_mb_before_they_receive():
    @on_ranks(2)
    def _(world):
        peer, got = 1 - world.rank, np.empty(100_000_000, np.uint8)
        send = world.send(np.full_like(got, world.rank + 1), peer, async_op=True)
        world.recv(got, peer, async_op=True).wait()
        send.wait()
        assert got.min() == got.max() == peer + 1


def test_sends_are_not_ordered_against_collectives():
    @on_ranks(2)
    def _(world):
        x = np.full(3, world.rank)
        work = world.send(x, 0, async_op=True) if world.rank else None
        assert_usable(world)
        if work:
            work.wait()
        else:
            world.recv(x, 1)
        assert x.tolist() == [1, 1, 1]
        assert world.sequence_number == 1


@pytest.mark.skipif("TEST_HUGE" not in os.environ, reason="takes 5 GB; set TEST_HUGE=1")
def test_more_than_2_to_the_31_elements():
    @on_ranks(2)
    def _(world):
        x = np.full(2**31 + 5, world.rank + 1, np.uint8)
        x[-1] = 10
        before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        world.all_reduce(x)
        assert (x[:-1].min(), x[:-1].max(), x[-1]) == (3, 3, 20)
        x += world.rank
        world.broadcast(x, 1)
        assert (x[:-1].min(), x[:-1].max(), x[-1]) == (4, 4, 21)
        x += world.rank
        world.send(x, 0) if world.rank else world.recv(x, 1)
        assert (x[:-1].min(), x[:-1].max(), x[-1]) == (5, 5, 22)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib < 32 * 1024


def test_a_subgroup_has_the_given_order_and_needs_only_its_members():
    formed = Latch()

    @on_ranks(4)
    def _(world):
        assert (world.name, world.members) == ("world", [0, 1, 2, 3])
        if world.rank == 0:
            formed.wait()
            return
        group = world.subgroup([3, 1, 2], name="trio", timeout=45)
        assert (group.name, group.size, group.timeout) == ("trio", 3, 45)
        assert group.members == [3, 1, 2]
        assert group.members[group.rank] == world.rank
        order = np.empty(3, np.int64)
        group.all_gather(order, np.array([world.rank]))
        assert order.tolist() == [3, 1, 2]
        if group.rank != 1:
            inner = group.subgroup([2, 0])
            assert (inner.members, inner.timeout) == ([2, 3], 45)
            assert_usable(inner)
        formed.arrive()


def test_split_orders_by_order_and_then_by_rank():
    @on_ranks(5)
    def members(world):
        group = world.split([7, -1, 7, None, 7][world.rank], [1, 0, 1, 0, -5][world.rank])
        if group is None:
            return None
        assert_usable(group)
        return group.members

    assert members == [[4, 0, 2], [1], [4, 0, 2], None, [4, 0, 2]]


def test_threads_work_on_different_groups_at_once():
    @on_ranks(3)
    def _(world):
        groups = [world, world.subgroup([2, 1, 0]), world.subgroup([0, 1, 2]), world.split(0)]

        def work(index):
            for step in range(60):
                x = np.full(7 ** (step % 7), index + step, np.int32)
                groups[index].all_reduce(x)
                assert (x == 3 * (index + step)).all()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
