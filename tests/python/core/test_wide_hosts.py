"""Hosts with more ranks than poll each other's flags, and ranks with several threads."""

from pathlib import Path

import numpy as np
import pytest

import plait
from process_info import threads_named
from ranks import Job, assert_usable, die, eventually, freeze, on_ranks, run

WIDE = 19  # Three leaves of the tree, the last of them not full.


def rings_mapped():
    return Path("/proc/self/maps").read_text().count("plait-rings")


def test_a_wide_host_reduces_in_rank_order_and_finds_every_mismatch():
    @on_ranks(WIDE)
    def _(world):
        for count in (3, 400, 70_001):
            rows = np.random.default_rng(count).standard_normal((WIDE, count), np.float32)
            x = rows[world.rank].copy()
            everyone = np.empty_like(rows)
            world.all_gather(everyone, x)
            assert (everyone == rows).all()
            world.all_reduce(x, async_op=True).wait()
            assert (x == sum(rows)).all()
        for odd in (0, 9, WIDE - 1):
            with pytest.raises(plait.MismatchError, match=rf"rank {odd}: all_reduce\(float64\[3\]"):
                world.all_reduce(np.ones(3 if world.rank == odd else 2))
        assert_usable(world)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_wide_host_names_a_lost_rank_and_goes_on(frozen):
    def body(world):
        world.barrier()
        if world.rank == WIDE - 1:
            freeze() if frozen else die()
        with pytest.raises((plait.PeerError, plait.TimeoutError)) as caught:
            world.barrier(timeout=2)
        assert_usable(world.shrink([WIDE - 1]))
        return caught.value.ranks

    with Job(WIDE) as job:
        job.start(body)
        lost = job.processes.pop()
        try:
            assert [list(ranks) for ranks in job.results()] == [[WIDE - 1]] * (WIDE - 1)
        finally:
            lost.close()


def test_rings_are_mapped_only_between_ranks_that_exchange_messages():
    @on_ranks(6)
    def mapped(world):
        assert_usable(world)
        before = rings_mapped()
        if world.rank == 2:
            world.send(np.arange(3), 4)
        if world.rank == 4:
            world.recv(x := np.zeros(3, np.int64), 2)
            assert x.tolist() == [0, 1, 2]
        after = rings_mapped()
        world.barrier()
        return before, after

    assert [after for _, after in mapped] == [5, 1, 2, 1, 2, 1]
    assert mapped[2][0] == 1


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_pool_shares_a_large_staged_reduction_and_changes_no_bit(ranks):
    def body(world):
        world.all_reduce(np.ones(100_000, np.float32))
        assert not threads_named("plait-pool")
        rows = np.random.default_rng(0).standard_normal((ranks, ranks * 400_001), np.float32)
        total, x = sum(rows), rows[world.rank]
        world.reduce_scatter(part := np.empty(400_001, np.float32), x)
        assert (part == total.reshape(ranks, -1)[world.rank]).all()
        world.reduce(y := x.copy(), 1)
        assert (y == (total if world.rank == 1 else x)).all()
        world.all_reduce(x)
        assert (x == total).all()
        eventually(lambda: threads_named("plait-pool"), "the pool's threads")

    run(ranks, body, PLAIT_THREADS=3)
