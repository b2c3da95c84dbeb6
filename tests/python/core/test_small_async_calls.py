"""Small asynchronous collectives, which start on the caller's thread and are left for wait()."""

import signal
import time

import numpy as np
import pytest

import plait
from hosts.cluster import FORCED_TCP
from process_info import threads_named
from ranks import Job, Latch, assert_usable, die, eventually, on_ranks

LAYOUTS = pytest.mark.parametrize("variables", [{}, FORCED_TCP], ids=["one host", "two hosts"])


def keep_calling(world, calls=50):
    """Leaves the loop's thread in the state in which no call wakes it."""
    for _ in range(calls):
        world.all_reduce(np.ones(2), async_op=True).wait()


@LAYOUTS
@pytest.mark.parametrize("count", [2, 100_000], ids=["one step", "several"])
def test_it_ends_while_its_caller_never_enters_plait(variables, count):
    issued = [Latch() for _ in range(10)]

    @on_ranks(2, **variables)
    def _(world):
        for latch in issued:
            keep_calling(world)
            x = np.ones(count)
            if world.rank == 1:
                latch.wait()
            work = world.all_reduce(x, async_op=True)
            latch.arrive()
            eventually(lambda x=x: (x == 2).all(), "the result")
            work.wait()


def loop_wake_ups():
    (task,) = threads_named("plait-loop")
    lines = (task / "status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("voluntary"))


def test_the_loops_thread_is_not_woken_for_each_call_and_sleeps_again():
    @on_ranks(2)
    def _(world):
        before, start = loop_wake_ups(), time.monotonic()
        keep_calling(world, 5000)
        # The thread wakes every 2 ms, and may then block on the lock or take over the calls.
        assert loop_wake_ups() - before < 50 + 4000 * (time.monotonic() - start)

        def sleeps():
            before = loop_wake_ups()
            time.sleep(0.03)
            return loop_wake_ups() == before

        eventually(sleeps, "the loop's thread to sleep")
        world.barrier()


@LAYOUTS
def test_later_calls_instructions_and_callbacks_follow_it(variables):
    issued = Latch()

    @on_ranks(2, **variables)
    def _(world):
        engine = plait.init().engine
        keep_calling(world)
        x, seen = np.ones(2), []
        if world.rank == 1:
            issued.wait()
        work = world.all_reduce(x, async_op=True)
        assert world.rank == 1 or not work.is_completed()
        engine.submit(lambda: seen.append(x.tolist()), reads=[x])
        work.then(seen.append)
        world.all_reduce(x, async_op=True)
        issued.arrive()
        engine.wait()
        assert x.tolist() == [4, 4]
        eventually(lambda: len(seen) == 2, "the callback")
        assert None in seen
        assert [2, 2] in seen


def test_a_mismatch_comes_from_wait_however_the_ranks_arrive():
    @on_ranks(2)
    def _(world):
        for _ in range(300):
            work = world.all_reduce(x := np.ones(2 + world.rank), async_op=True)
            with pytest.raises(plait.MismatchError, match=r"float64\[3\]"):
                work.wait()
            assert (x == 1).all()
        assert_usable(world)


@LAYOUTS
def test_a_frozen_peer_times_it_out_unattended(variables):
    ready, frozen, failed = Latch(2), Latch(), Latch()

    def body(world):
        keep_calling(world)
        ready.arrive(world.rank)
        frozen.wait()
        if world.rank == 0:
            work = world.all_reduce(np.ones(2), async_op=True, timeout=0.2)
            eventually(world.error, "the group's failure")
            with pytest.raises(plait.TimeoutError, match="rank 1"):
                work.wait()
            failed.arrive()

    with Job(2, **variables) as job:
        peer = job.start(body)[1]
        ready.wait()
        peer.stop()
        frozen.arrive()
        failed.wait()
        peer.send(signal.SIGCONT)
        job.results()


def test_a_dead_peer_fails_it_unattended():
    issued = Latch()

    def body(world):
        keep_calling(world)
        if world.rank == 1:
            issued.wait()
            die()
        work = world.all_reduce(np.ones(2), async_op=True)
        issued.arrive()
        eventually(world.error, "the group's failure")
        for failed in (work, world.all_reduce(np.ones(2), async_op=True)):
            with pytest.raises(plait.PeerError, match="rank 1"):
                failed.wait()

    with Job(2) as job:
        job.start(body)
        job.results(killed=[1])
