"""rank_sync() and cluster_sync(): what they wait for, and their timeouts and failures."""

import mmap
import random
import re
import threading
import time

import numpy as np
import pytest

import plait
from ranks import Job, Latch, assert_usable, die, eventually, interrupt_soon, on_ranks


def fail():
    raise ValueError("bad batch")


def shared_counters(count):
    return np.frombuffer(mmap.mmap(-1, 8 * count), np.int64)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_no_rank_passes_before_all_have_done_their_work(size):
    """Timeouts are short and random, so that ranks withdraw and arrive in every order."""
    finished = shared_counters(size)

    @on_ranks(size)
    def _(world):
        context = plait.init()
        rng = random.Random(world.rank)
        for step in range(1, 201):
            time.sleep(rng.choice([0, 0, 0.0005]))
            context.engine.submit(lambda step=step: finished.__setitem__(world.rank, step))
            while True:
                try:
                    context.cluster_sync(timeout=rng.choice([0, 0, 60]))
                    break
                except plait.TimeoutError:
                    pass
            assert finished.min() >= step


@pytest.mark.parametrize("late", [0, 2])
def test_a_timeout_names_the_late_rank_and_leaves_no_trace(late):
    finished = shared_counters(3)

    @on_ranks(3)
    def _(world):
        context = plait.init()

        def names_it():  # The error names rank 0 if rank 0 has not yet said who is late.
            with pytest.raises(plait.TimeoutError) as raised:
                context.cluster_sync(timeout=0.05)
            assert {0, late} & set(raised.value.ranks)
            return late in raised.value.ranks and raised.match(rf"for .*rank {late} \(host")

        if world.rank != late:
            eventually(names_it, "an error that names the late rank")
        assert_usable(world)
        delay = 0 if world.rank == late else 0.02
        context.engine.submit(lambda: (time.sleep(delay), finished.__setitem__(world.rank, 1)))
        context.cluster_sync()
        assert finished.tolist() == [1, 1, 1]


def test_a_rank_that_is_late_itself_says_which_instruction_blocks():
    @on_ranks(1)
    def _(_world):
        context = plait.init()
        gate = threading.Event()
        context.engine.submit(gate.wait, name="load")
        for sync in (context.rank_sync, context.cluster_sync):
            with pytest.raises(plait.TimeoutError, match=r'(?s)rank 0 waited.*"load"') as raised:
                sync(timeout=0.01)
            assert raised.value.ranks == [0]
        gate.set()
        context.cluster_sync()


@pytest.mark.parametrize("failing", [[0], [2], [1, 2]])
def test_a_failed_instruction_reaches_every_rank_once(failing):
    @on_ranks(3)
    def _(world):
        context = plait.init()
        if world.rank in failing:
            context.engine.submit(fail)
        if world.rank == failing[0]:
            with pytest.raises(plait.TimeoutError):
                context.cluster_sync(timeout=0.01)
        world.barrier()
        with pytest.raises(plait.InstructionError, match=r"on rank \d .*bad batch") as raised:
            context.cluster_sync()
        assert (raised.value.ranks, raised.value.instruction) == (failing, "fail")
        assert isinstance(raised.value.__cause__, ValueError) == (world.rank in failing)
        context.cluster_sync()


@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_rank_is_named(victim):
    survivors_done = Latch(2)

    @on_ranks(3)
    def _(world):
        context = plait.init()
        context.cluster_sync()
        if world.rank == victim:
            die()
        with pytest.raises(plait.PeerError, match=rf"cluster_sync: rank {victim} .* died"):
            context.cluster_sync()
        survivors_done.arrive(world.rank % 2)
        survivors_done.wait()


def test_an_idle_rank_0_still_reports_a_death():
    told = Latch()

    @on_ranks(3)
    def _(world):
        world.barrier()
        if world.rank == 2:
            die()
        if world.rank == 1:
            with pytest.raises(plait.PeerError, match=r"rank 2 .* died"):
                plait.init().cluster_sync()
            told.arrive()
        told.wait()


def test_ctrl_c_abandons_a_sync():
    @on_ranks(2)
    def _(world):
        context = plait.init()
        if world.rank == 1:
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                interrupt_soon()
                context.cluster_sync()
        assert_usable(world)
        context.cluster_sync()


def test_a_long_wait_warns_and_a_stopped_rank_0_is_late():
    started, stopped = Latch(), Latch()

    def body(world):
        if world.rank == 0:
            return started.arrive() or Latch().wait()
        stopped.wait()
        with pytest.raises(plait.TimeoutError) as raised:
            plait.init().cluster_sync(timeout=0.1)
        return raised.value.ranks

    with Job(2, PLAIT_WARN_AFTER=0.01) as job:
        leader, other = job.start(body)
        started.wait()
        leader.stop()
        stopped.arrive()
        assert other.result() == [0]
        assert re.search(r"cluster_sync: rank 1 waited 0.01 s at \S+ for rank 0", other.output())


def test_a_sync_inside_an_instruction_or_after_close_is_refused():
    @on_ranks(1)
    def _(_world):
        context = plait.init()
        context.engine.submit(context.cluster_sync)
        with pytest.raises(plait.InstructionError, match="cannot wait for its own engine"):
            context.rank_sync()
        context.close()
        with pytest.raises(plait.CancelledError, match="closed"):
            context.cluster_sync()
