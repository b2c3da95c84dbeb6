"""Collectives, sends and receives among a context's instructions."""

import random
import threading
from functools import partial

import numpy as np
import pytest

import plait
from ranks import assert_usable, on_ranks


def fail():
    raise ValueError("bad batch")


def fill_later(x, value):
    """Submits a blocked instruction that fills `x`. Returns the function that unblocks it."""
    gate = threading.Event()
    plait.init().engine.submit(lambda: (gate.wait(), x.fill(value)), writes=x, name="fill")
    return gate.set


def mix(to, source):
    to[:] = to * 3 + source + 1


def run_program(world, seed, *, serial):
    """Every rank makes the same random choices."""
    context = plait.init()
    rng = random.Random(seed)
    rows = np.arange(6 * 8, dtype=np.uint32).reshape(6, 8) * (world.rank + 1)
    other_group = world.subgroup(range(world.size))
    for _ in range(150):
        a, b = (rows[i] for i in rng.sample(range(6), 2))
        group = rng.choice([world, other_group])
        options = {"async_op": rng.random() < 0.8 and not serial}
        match rng.randrange(6):
            case 0:
                group.all_reduce(a, **options)
            case 1:
                group.broadcast(a, rng.randrange(world.size), **options)
            case 2:
                group.all_to_all(a, b, **options)
            case _ if serial:
                mix(a, b)
            case _:
                context.engine.submit(partial(mix, a, b), reads=b, writes=a)
    context.rank_sync()
    return rows.tolist()


def test_random_programs_equal_their_serial_runs():
    @on_ranks(2)
    def _(world):
        for seed in range(4):
            assert run_program(world, seed, serial=False) == run_program(world, seed, serial=True)


@pytest.mark.parametrize("key", [None, "gradient"])
@pytest.mark.parametrize("step", [1, 2])
def test_a_collective_lies_between_its_producer_and_its_consumer(key, step):
    @on_ranks(2)
    def _(world):
        context = plait.init()
        x, seen = np.zeros(8)[::step], []
        release = fill_later(x, world.rank + 1)
        work = world.all_reduce(x, async_op=True, key=key)
        context.engine.submit(lambda: seen.append(x[0]), reads=x)
        assert not work.is_completed()
        release()
        context.rank_sync()
        assert seen == [3]

        threading.Timer(0.01, fill_later(x, 5)).start()
        world.all_reduce(x, key=key)
        assert x[0] == 10


def test_a_send_that_waits_for_its_input_keeps_its_order_and_delays_nothing_else():
    @on_ranks(2)
    def _(world):
        context = plait.init()
        first, second, other = np.zeros(6)[::2], np.full(3, 2.0), np.full(3, 3.0)
        if world.rank == 0:
            release = fill_later(first, 1)
            world.send(first, 1, async_op=True)
            world.send(second, 1, async_op=True)
            world.send(other, 1, tag=1)
            assert_usable(world)
            release()
        else:
            seen = []
            for x in (first, second):
                world.recv(x, 0, async_op=True)
            context.engine.submit(lambda: seen.extend([first[0], second[0]]), reads=[first, second])
            world.recv(other, 0, tag=1)
            assert_usable(world)
            context.rank_sync()
            assert seen == [1, 2]
        context.cluster_sync()


def test_columns_of_one_matrix_do_not_wait_for_each_other():
    @on_ranks(2)
    def _(world):
        grid = np.full((4, 3), float(world.rank))
        arriving = world.recv(grid[:, 0], 1 - world.rank, async_op=True)
        world.send(grid[:, 1], 1 - world.rank)
        arriving.wait()
        assert grid[0].tolist() == [1 - world.rank, world.rank, world.rank]


def test_a_call_inside_an_instruction_does_not_wait_for_that_instruction():
    @on_ranks(2)
    def _(world):
        x = np.ones(2)
        plait.init().engine.submit(partial(world.all_reduce, x), writes=x)
        plait.init().rank_sync()
        assert x.tolist() == [2, 2]


@pytest.mark.parametrize("call", ["collective", "keyed", "message"])
def test_a_call_whose_input_failed_fails_on_its_peer_too(call):
    @on_ranks(2)
    def _(world):
        context = plait.init()
        x = np.ones(2)
        if world.rank == 0:
            context.engine.submit(fail, writes=x)
        make = {
            "collective": partial(world.all_reduce, x),
            "keyed": partial(world.all_reduce, x, key="k"),
            "message": partial(world.recv if world.rank else world.send, x, 1 - world.rank),
        }[call]
        with pytest.raises(plait.MismatchError, match=r"skipped, as .*bad batch"):
            make()
        assert x.tolist() == [1, 1]
        with pytest.raises(plait.InstructionError, match="bad batch"):
            context.cluster_sync()
        make()


def test_a_failed_call_skips_its_dependants_until_it_is_reported():
    @on_ranks(2)
    def _(world):
        context = plait.init()
        x, ran = np.ones(2 + world.rank), []
        assert world.all_reduce(x, async_op=True).wait_for(60)
        context.engine.submit(lambda: ran.append("unaware"), reads=x)
        with pytest.raises(plait.InstructionError) as raised:
            context.rank_sync()
        assert isinstance(raised.value.__cause__, plait.MismatchError)

        with pytest.raises(plait.MismatchError):
            world.all_reduce(x, async_op=True).wait()
        context.engine.submit(lambda: ran.append("aware"), reads=x)
        context.rank_sync()
        assert ran == ["aware"]


def test_a_call_that_waits_for_its_input_times_out_and_names_the_instruction():
    @on_ranks(1)
    def _(world):
        x = np.zeros(1)
        release = fill_later(x, 1)
        with pytest.raises(plait.TimeoutError, match=r'(?s)its own instructions.*"fill"'):
            world.all_reduce(x, key="k", timeout=0.01)
        release()
        plait.init().rank_sync()
