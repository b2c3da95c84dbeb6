"""Collectives that pair up by key."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plait
from ranks import Latch, assert_usable, on_ranks


@pytest.mark.parametrize("size", [1, 2, 4])
def test_ranks_issue_keys_in_different_orders(size):
    @on_ranks(size)
    def _(world):
        rng = random.Random(world.rank)
        for step in range(4):
            arrays = [np.full(6 ** (i % 8), i + step, np.int32) for i in range(24)]
            works = []
            for turn, i in enumerate(rng.sample(range(24), 24)):
                works.append(world.all_reduce(arrays[i], key=f"grad/{i}", async_op=True))
                if turn == 5 * world.rank:
                    assert_usable(world)
            for work in works:
                work.wait()
            assert all((x == size * (i + step)).all() for i, x in enumerate(arrays))
        assert world.sequence_number == 4


def test_threads_issue_keys_on_one_group():
    @on_ranks(3)
    def _(world):
        def work(index):
            for step in range(30):
                x = np.full(10**index, step, np.int64)
                world.all_reduce(x, key=f"thread/{index}")
                assert (x == 3 * step).all()

        with ThreadPoolExecutor(5) as pool:
            list(pool.map(work, random.Random(world.rank).sample(range(5), 5)))


def test_uses_of_one_key_pair_up_in_order():
    @on_ranks(3)
    def _(world):
        arrays = [np.full(100, turn) for turn in range(20)]
        for work in [world.all_reduce(x, key="k", async_op=True) for x in arrays]:
            work.wait()
        assert [x[0] for x in arrays] == list(range(0, 60, 3))


def test_a_key_is_resolved_once_and_again_when_all_change_it():
    @on_ranks(3)
    def _(world):
        for resolutions, count in enumerate([4, 8, 4], start=1):
            for _ in range(5):
                x = np.ones(count)
                world.all_reduce(x, key="k")
                assert (x == 3).all()
            assert world.key_resolutions == resolutions


def test_the_key_cache_is_bounded():
    @on_ranks(2)
    def _(world):
        x, keys = np.zeros(1), 5000
        for index in range(keys):
            world.all_reduce(x, key=f"key/{index}")
        world.all_reduce(x, key=f"key/{keys - 1}")
        assert world.key_resolutions == keys
        world.all_reduce(x, key="key/0")
        assert world.key_resolutions == keys + 1


@pytest.mark.parametrize("cached", [False, True])
def test_ranks_must_agree_on_each_use(cached):
    @on_ranks(3)
    def messages(world):
        if cached:
            world.all_reduce(np.ones(4), key="grad/3")
        x = np.ones(8 if world.rank == 1 else 4)
        with pytest.raises(plait.MismatchError, match="grad/3") as caught:
            world.all_reduce(x, key="grad/3")
        assert (x == 1).all()
        with pytest.raises(plait.ArgumentError if world.rank == 1 else plait.MismatchError):
            world.all_reduce(x[:4], "mean" if world.rank == 1 else "sum", key="grad/3")
        world.all_reduce(x[:4], key="grad/3")
        assert (x[:4] == 3).all()
        return str(caught.value)

    assert len(set(messages)) == 1
    assert "rank 1: all_reduce(float64[8], sum)" in messages[0]


def test_a_keyed_broadcast_finds_its_source_and_tells_shape_and_type():
    @on_ranks(3)
    def _(world):
        for source, shape, dtype in [
            (2, (2, 3), "int16"),
            (2, (3, 2), "int16"),
            (0, (3, 2), "int16"),
            (1, (), "bool"),
            (1, (0, 4), "float16"),
            (0, (700, 500), "complex64"),
        ]:
            sent = np.arange(int(np.prod(shape))).astype(dtype).reshape(shape[::-1]).T
            mine = world.rank == source
            got = world.broadcast(sent if mine else None, key="table", is_source=mine)
            assert (got.shape, got.dtype, got is sent) == (shape, dtype, mine)
            assert np.array_equal(got, sent)

            x = sent if mine else [None, np.zeros_like(sent)][world.rank % 2]
            work = world.broadcast(x, key="table", is_source=mine, async_op=True)
            work.wait()
            assert work.source() == source
            assert np.array_equal(work.result(), sent)
            assert work.result() is (work.result() if x is None else x)


def test_a_keyed_broadcast_needs_one_source_and_fitting_receivers():
    @on_ranks(3)
    def _(world):
        for sources, count in [((), 4), ((0, 2), 4), ((0,), 4 + world.rank // 2)]:
            x = np.full(count, world.rank)
            with pytest.raises(plait.MismatchError, match="weights"):
                world.broadcast(x, key="weights", is_source=world.rank in sources)
            assert (x == world.rank).all()
        with pytest.raises(plait.MismatchError if world.rank else plait.ArgumentError):
            world.broadcast(None, key="weights", is_source=world.rank == 0)
        assert_usable(world)


@pytest.mark.parametrize("waiter", [0, 1])
def test_a_key_that_a_rank_never_issues_times_out_and_names_it(waiter):
    done = Latch()

    @on_ranks(2)
    def _(world):
        if world.rank != waiter:
            done.wait()
            return
        with pytest.raises(plait.TimeoutError, match="lonely") as caught:
            world.all_reduce(np.ones(1), key="lonely", timeout=0.1)
        assert caught.value.ranks == [1 - waiter]
        done.arrive()
