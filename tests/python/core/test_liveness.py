"""Ranks that die, leave, stall or give up."""

import os
import signal
import socket
import threading
import time

import numpy as np
import pytest

import plait
from ranks import Job, Latch, assert_usable, die, eventually, on_ranks, process_state

# Calls that cannot end without rank `peer`.
WAITS = {
    "barrier": lambda g, peer, **options: g.barrier(**options),
    "large": lambda g, peer, **options: g.all_reduce(np.ones(1 << 18), **options),
    "keyed": lambda g, peer, **options: g.all_reduce(np.ones(3), key="k", **options),
    "send": lambda g, peer, **options: g.send(np.ones(3), peer, **options),
    "recv": lambda g, peer, **options: g.recv(np.ones(3), peer, **options),
}
BLOCKING_WAITS = {
    **WAITS,
    "work": lambda g, peer, **options: g.barrier(async_op=True).wait(**options),
    "subgroup": lambda g, peer, **options: g.subgroup(range(g.size), **options),
    "split": lambda g, peer, **options: g.split(0, **options),
}


def pids_of(world):
    pids = np.empty(world.size, np.int64)
    world.all_gather(pids, np.array([os.getpid()]))
    return pids.tolist()


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("wait", BLOCKING_WAITS)
def test_a_killed_rank_is_named_with_its_host_and_pid(wait, victim):
    ready, noticed = Latch(3), Latch(3)

    @on_ranks(3)
    def _(world):
        pid = pids_of(world)[victim]
        ready.arrive(world.rank)
        if world.rank == victim:
            noticed.arrive(victim)
            ready.wait()
            die()
        with pytest.raises(plait.PeerError) as caught:
            BLOCKING_WAITS[wait](world, victim)
        assert caught.value.ranks == [victim]
        for fact in (f"rank {victim}", socket.gethostname(), f"pid {pid}"):
            assert fact in str(caught.value)
        noticed.arrive(world.rank)
        noticed.wait()


def test_a_death_spares_the_groups_that_do_not_need_the_rank():
    formed = Latch(2)

    @on_ranks(3)
    def _(world):
        if world.rank == 0:
            formed.wait()
            die()
        pair = world.subgroup([1, 2])
        formed.arrive(pair.rank)
        with pytest.raises(plait.PeerError):
            world.barrier()
        assert_usable(pair)
        assert_usable(pair.subgroup([1, 0]))


@pytest.mark.parametrize("leave", ["close the context", "close the group", "exit"])
def test_a_rank_that_runs_out_of_batches_is_named(leave):
    noticed = Latch(2)

    def body(world):
        for _ in range(3):
            assert_usable(world)
        if world.rank == 2:
            if leave == "exit":
                die()
            (world if leave == "close the group" else plait.init()).close()
            noticed.wait()
            with pytest.raises(plait.CancelledError):
                world.barrier()
            return
        with pytest.raises(plait.PeerError, match="rank 2") as caught:
            world.all_reduce(np.ones(3))
        assert caught.value.ranks == [2]
        assert "all_reduce" in str(caught.value)
        assert leave == "exit" or "left" in str(caught.value)
        noticed.arrive(world.rank)
        noticed.wait()

    on_ranks(3)(body)


@pytest.mark.parametrize("count", [1, 600_000])
@pytest.mark.parametrize("call", ["all_reduce", "broadcast", "keyed", "send"])
def test_a_rank_that_dies_after_finishing_a_call_does_not_fail_it(call, count):
    @on_ranks(4)
    def results(world):
        x = np.full(count, world.rank + 1, np.float32)
        if call == "broadcast":
            world.broadcast(x, 0)
        elif call == "send":
            world.recv(x, world.rank - 1) if world.rank % 2 else world.send(x, world.rank + 1)
        else:
            world.all_reduce(x, key="k" if call == "keyed" else None)
        if world.rank == 0:
            die()
        return x.min(), x.max()

    expected = {"broadcast": [1, 1, 1], "send": [1, 3, 3]}.get(call, [10, 10, 10])
    assert results[1:] == [(value, value) for value in expected]


@pytest.mark.parametrize("when", ["before forming", "before the first call"])
def test_a_rank_exits_early_on_a_subgroup(when):
    noticed = Latch(2)

    @on_ranks(3)
    def _(world):
        if world.rank == 2:
            return None if when == "before forming" else world.subgroup([0, 1, 2]).close()
        with pytest.raises(plait.PeerError, match="rank 2"):
            world.subgroup([0, 1, 2]).barrier()
        noticed.arrive(world.rank)
        noticed.wait()


def test_a_stopped_rank_gets_one_warning_and_the_job_goes_on():
    ready, stopped = Latch(2), Latch()

    def body(world):
        world.broadcast(np.ones(1), 0)
        ready.arrive(world.rank)
        stopped.wait()
        assert_usable(world)

    with Job(2, PLAIT_WARN_AFTER=0.1) as job:
        waiter, sleeper = job.start(body)
        ready.wait()
        sleeper.stop()
        earlier = len(waiter.output())
        stopped.arrive()
        eventually(lambda: "rank 1" in waiter.output()[earlier:], "the warning")
        time.sleep(0.4)  # Time for more warnings, which must not come.
        sleeper.send(signal.SIGCONT)
        job.results()
        warning = waiter.output()[earlier:]
        assert warning.count("plait: ") == 1
        for fact in ("all_reduce", f"pid {sleeper.pid}", "last call"):
            assert fact in warning


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("wait", BLOCKING_WAITS)
def test_a_deadline_names_the_stopped_rank(wait, late):
    ready, stopped, timed_out = Latch(2), Latch(), Latch()

    def body(world):
        ready.arrive(world.rank)
        if world.rank == late:
            return timed_out.wait()
        stopped.wait()
        start = time.monotonic()
        with pytest.raises(plait.TimeoutError, match=f"rank {late}") as caught:
            BLOCKING_WAITS[wait](world, late, timeout=0.05)
        assert time.monotonic() - start >= 0.05
        assert caught.value.ranks == [late]
        timed_out.arrive()

    with Job(2) as job:
        processes = job.start(body)
        ready.wait()
        processes[late].stop()
        stopped.arrive()
        timed_out.wait()
        processes[late].send(signal.SIGCONT)
        job.results()


def test_the_first_error_is_kept_and_reaches_the_late_rank():
    timed_out, told = Latch(), Latch()

    @on_ranks(2)
    def _(world):
        if world.rank == 1:
            timed_out.wait()
            eventually(world.error, "rank 0's error")
            with pytest.raises(plait.TimeoutError, match=r"rank 0 waited .* for rank 1"):
                world.barrier()
            told.arrive()
            die()
        world.timeout = 0.05
        assert world.timeout == 0.05
        with pytest.raises(plait.TimeoutError) as first:
            world.barrier()
        timed_out.arrive()
        told.wait()
        for name, call in BLOCKING_WAITS.items():
            if name == "subgroup":  # subgroup() is allowed on a failed group.
                continue
            with pytest.raises(plait.TimeoutError) as later:
                call(world, 1)
            assert str(later.value) == str(first.value) == str(world.error())


@pytest.mark.parametrize("how", ["cancel", "abort"])
@pytest.mark.parametrize("wait", WAITS)
def test_giving_up_fails_the_group_here_and_on_the_peers(wait, how):
    told = Latch()

    @on_ranks(2)
    def _(world):
        if world.rank == 1:
            with pytest.raises(plait.PeerError, match="rank 0"):
                world.recv(np.ones(1), 0, tag=9)
            return told.arrive()
        work = WAITS[wait](world, 1, async_op=True)
        work.cancel() if how == "cancel" else world.abort()
        with pytest.raises(plait.CancelledError):
            work.wait()
        with pytest.raises(plait.CancelledError):
            world.barrier()
        told.wait()


def test_cancelling_finished_work_does_nothing():
    @on_ranks(2)
    def _(world):
        work = world.barrier(async_op=True)
        work.wait()
        work.cancel()
        work.wait()
        assert_usable(world)


def test_abort_from_another_thread_ends_a_blocking_call():
    done = Latch()

    @on_ranks(2)
    def _(world):
        if world.rank == 1:
            return done.wait()

        def abort():
            eventually(lambda: world.sequence_number == 1, "the call")
            world.abort()

        threading.Thread(target=abort).start()
        with pytest.raises(plait.CancelledError):
            world.barrier()
        done.arrive()


def interrupt_when_asleep(process, ready):
    ready.wait()
    eventually(lambda: process_state(process.pid) == "S", "the rank to wait")
    process.send(signal.SIGINT)


INTERRUPTIBLE = {
    **BLOCKING_WAITS,
    "wait_for": lambda g, peer: g.barrier(async_op=True).wait_for(1000),
    "shrink": lambda g, peer: g.shrink(),
}


@pytest.mark.parametrize("wait", INTERRUPTIBLE)
def test_ctrl_c_ends_any_wait(wait):
    ready, done = Latch(), Latch()

    def body(world):
        if world.rank == 1:
            return done.wait()
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            ready.arrive()
            INTERRUPTIBLE[wait](world, 1)
        done.arrive()

    with Job(2) as job:
        interrupt_when_asleep(job.start(body)[0], ready)
        job.results()


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_while_waiting_for_a_rank_that_never_starts(rank):
    ready = Latch()

    def main():
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            ready.arrive()
            plait.init()

    with Job(2) as job:
        interrupt_when_asleep(job.fork(rank, main), ready)
        job.results()


def test_a_signal_handler_that_returns_leaves_the_wait_alone():
    handled = Latch()

    @on_ranks(2)
    def _(world):
        if world.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: handled.arrive())
            signal.setitimer(signal.ITIMER_REAL, 0.02)
        else:
            handled.wait()
        assert_usable(world)


def test_a_forked_child_cannot_call_and_does_no_harm():
    @on_ranks(2)
    def _(world):
        context, x = plait.init(), np.ones(1 << 18)
        work = world.all_reduce(x, async_op=True)
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(plait.Error, match="fork"):
                    world.barrier()
                context.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        work.wait()
        assert (x == 2).all()
        assert_usable(world)


def test_a_forked_child_does_not_keep_its_dead_parent_looking_alive():
    noticed = Latch()

    @on_ranks(2)
    def _(world):
        if world.rank == 1:
            if os.fork() == 0:
                try:
                    noticed.wait()
                finally:
                    os._exit(0)
            die()
        with pytest.raises(plait.PeerError, match="rank 1"):
            world.barrier(timeout=30)
        noticed.arrive()
