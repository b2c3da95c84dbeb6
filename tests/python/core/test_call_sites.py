"""Errors and warnings name the line of each call, and PLAIT_CHECK_CALL_SITES compares those."""

import time
from functools import partial

import numpy as np
import pytest

import plait
from blocking_calls import await_waiting
from call_sites import line_marked, sites_in
from hosts.cluster import FORCED_TCP
from ranks import Job, Latch, assert_usable, eventually, on_ranks, run

TRANSPORTS = pytest.mark.parametrize("variables", [{}, FORCED_TCP], ids=["shm", "tcp"])
WAYS = pytest.mark.parametrize(
    "options",
    [{}, {"async_op": True}, {"key": "k"}, {"key": "k", "async_op": True}],
    ids=["blocking", "async", "keyed", "keyed-async"],
)
CHECK = {"PLAIT_CHECK_CALL_SITES": 1}


def here(call, *arguments, **options):
    result = call(*arguments, **options)  # here
    return result.wait() if options.get("async_op") else result


def there(call, *arguments, **options):
    result = call(*arguments, **options)  # there
    return result.wait() if options.get("async_op") else result


HERE, THERE = line_marked("here"), line_marked("there")


def mismatch_of(place, *arguments, **options):
    with pytest.raises(plait.MismatchError) as raised:
        place(*arguments, **options)
    return str(raised.value)


def compiled_as(file, **variables):
    """Like `here`, at line 2 of `file`."""
    source = "def place(call, *arguments, **options):\n result = call(*arguments, **options)\n"
    source += " return result.wait() if options.get('async_op') else result"
    exec(compile(source, file, "exec"), variables)
    return variables["place"]


@TRANSPORTS
@WAYS
def test_a_mismatch_names_each_ranks_line(variables, options):
    @on_ranks(2, **variables)
    def _(world):
        place = [here, there][world.rank]
        for count, late_rank in [(1, None), (1, 0), (1, 1), (300_000, None)]:
            if world.rank == late_rank:
                time.sleep(0.06)
            text = mismatch_of(place, world.all_reduce, np.ones(count + world.rank), **options)
            assert sites_in(text) == [HERE, THERE]
        assert_usable(world)


def test_a_blocking_call_behind_an_asynchronous_one_names_its_line():
    queued = Latch()

    @on_ranks(2)
    def _(world):
        if world.rank == 1:
            queued.wait()
        world.barrier(async_op=True)
        queued.arrive()
        text = mismatch_of([here, there][world.rank], world.all_reduce, np.ones(1 + world.rank))
        assert sites_in(text) == [HERE, THERE]


def test_a_broadcast_with_two_sources_names_their_lines():
    @on_ranks(2)
    def _(world):
        place = [here, there][world.rank]
        text = mismatch_of(place, world.broadcast, np.ones(1), key="k", is_source=True)
        assert text.endswith(f"\n  rank 0: the source at {HERE}\n  rank 1: the source at {THERE}")


@TRANSPORTS
@pytest.mark.parametrize("async_op", [False, True])
def test_both_ends_of_a_message_get_both_lines(variables, async_op):
    @on_ranks(2, **variables)
    def _(world):
        place, call = [(here, world.send), (there, world.recv)][world.rank]
        for count, late_rank in [(1, None), (1, 0), (1, 1), (300_000, None)]:
            if world.rank == late_rank:
                time.sleep(0.02)
            data = np.ones(count + world.rank)
            text = mismatch_of(place, call, data, 1 - world.rank, async_op=async_op)
            assert text.endswith(
                f"\n  rank 0: send(float64[{count}]) at {HERE}"
                f"\n  rank 1: recv(float64[{count + 1}]) at {THERE}"
            )
        assert_usable(world)


def test_a_send_learns_of_a_refused_receive_whose_rank_has_left():
    started, offered = Latch(2), Latch()

    def body(world):
        started.arrive(world.rank)
        if world.rank == 0:
            text = mismatch_of(here, world.send, np.ones(1), 1)
            assert sites_in(text) == [HERE, THERE]
            return
        offered.wait()
        with pytest.raises(plait.ArgumentError):
            there(world.recv, "no array", 0)

    with Job(2) as job:
        sender, _ = job.start(body)
        started.wait()
        await_waiting(sender, 1)
        offered.arrive()
        job.wait()


WAITS = {
    "blocking": lambda world: partial(here, world.barrier),
    "async": lambda world: partial(here, world.barrier, async_op=True),
    "large": lambda world: partial(here, world.all_reduce, np.ones(1 << 18), async_op=True),
    "keyed": lambda world: partial(here, world.barrier, key="k"),
    "keyed-async": lambda world: partial(here, world.barrier, key="k", async_op=True),
    "send": lambda world: partial(here, world.send, np.ones(1), 1),
    "recv": lambda world: partial(here, world.recv, np.ones(1), 1),
    "recv-async": lambda world: partial(here, world.recv, np.ones(1), 1, async_op=True),
    "subgroup": lambda world: partial(here, world.subgroup, [0, 1]),
    "cluster_sync": lambda _: partial(here, plait.init().cluster_sync),
}


@TRANSPORTS
@pytest.mark.parametrize("wait", WAITS)
def test_a_warning_and_a_timeout_name_the_line(variables, wait):
    timed_out = Latch()

    def body(world):
        if world.rank == 1:
            return timed_out.wait()
        world.timeout = 0.4
        with pytest.raises(plait.TimeoutError) as raised:
            WAITS[wait](world)()
        timed_out.arrive()
        return str(raised.value)

    with Job(2, PLAIT_WARN_AFTER=0.15, **variables) as job:
        first, _ = job.start(body)
        assert f" at {HERE} for rank 1" in job.results()[0]
        assert f" at {HERE} for rank 1" in first.output()


def test_a_wait_for_the_engine_names_its_line():
    timed_out = Latch()

    @on_ranks(1)
    def _(_world):
        plait.init().engine.submit(timed_out.wait)
        with pytest.raises(plait.TimeoutError) as raised:
            here(plait.init().rank_sync, timeout=0.01)
        timed_out.arrive()
        assert f"waited 0.01 s at {HERE} for its own instructions" in str(raised.value)


def test_a_chain_of_waits_names_the_line_of_each_rank():
    go = Latch()

    def body(world):
        if world.rank == 0:
            return here(world.recv, np.ones(1), 1)
        if world.rank == 1:
            there(world.recv, np.ones(1), 2)
        else:
            go.wait()
        return world.send(np.ones(1), world.rank - 1)

    with Job(3, PLAIT_WARN_AFTER=1) as job:
        first, *_ = job.start(body)
        eventually(lambda: HERE in first.output(), "the warning")
        go.arrive()
        job.wait()
        assert (
            f"rank 1 waits for rank 2 in recv(float64[1]) at {THERE}, a message" in first.output()
        )


def test_the_error_for_a_rank_that_has_left_names_the_line():
    @on_ranks(2)
    def _(world):
        if world.rank == 0:
            with pytest.raises(plait.PeerError) as raised:
                here(world.barrier)
            assert f"waits in barrier() at {HERE}" in str(raised.value)


@TRANSPORTS
@WAYS
@pytest.mark.parametrize("size", [2, 3])
def test_the_check_catches_calls_that_differ_only_in_their_lines(variables, options, size):
    @on_ranks(size, **CHECK, **variables)
    def _(world):
        for count in (1, 300_000):
            for outlier in range(size):
                x = np.ones(count)
                here(world.all_reduce, x, **options)
                place = there if world.rank == outlier else here
                text = mismatch_of(place, world.all_reduce, x, **options)
                assert f"rank {outlier}: all_reduce(float64[{count}], sum) at {THERE}" in text
                assert HERE in text
                assert "only the lines differ" in text
                assert (x == size).all()
        assert_usable(world)


def test_the_check_works_among_many_ranks_of_one_host():
    @on_ranks(10, **CHECK)
    def _(world):
        here(world.barrier)
        text = mismatch_of(there if world.rank >= 5 else here, world.barrier)
        assert f"ranks 0-4: barrier() at {HERE}\n  ranks 5-9: barrier() at {THERE}" in text


def test_lines_may_differ_without_the_check():
    run(2, lambda world: [here, there][world.rank](world.barrier))


def test_the_check_does_not_blame_the_lines_if_the_calls_differ_too():
    @on_ranks(2, **CHECK)
    def _(world):
        place = [here, there][world.rank]
        assert "only" not in mismatch_of(place, world.all_reduce, np.ones(1 + world.rank))
        parts = [np.ones(1 + world.rank), np.ones(1)]
        text = mismatch_of(place, world.all_gather, parts, np.ones(1))
        assert "only" not in text
        assert "which expects 2" in text


def test_the_check_ignores_folders_sends_and_receives():
    @on_ranks(2, **CHECK)
    def _(world):
        compiled_as(f"/host{world.rank}/train.py")(world.barrier)
        assert "only the lines" in mismatch_of(compiled_as(f"/a/{world.rank}.py"), world.barrier)
        if world.rank == 0:
            here(world.send, np.ones(1), 1)
        else:
            there(world.recv, np.ones(1), 0)


def test_the_check_lets_a_key_move_to_another_line():
    @on_ranks(2, **CHECK)
    def _(world):
        for place in (here, there, here):
            place(world.all_reduce, np.ones(1), key="k")
        assert world.key_resolutions == 1


@TRANSPORTS
@WAYS
@pytest.mark.parametrize("exempt", [0, 2])
def test_a_rank_without_the_setting_is_not_compared(variables, options, exempt):
    others = [rank for rank in range(3) if rank != exempt]

    def main(rank):
        with plait.init() as context:
            for count in (1, 1, 300_000):
                x = np.ones(count)
                (there if rank == exempt else here)(context.world.all_reduce, x, **options)
                assert (x == 3).all()
            place = there if rank == others[0] else here
            assert "only the lines" in mismatch_of(place, context.world.barrier, **options)

    with Job(3, **variables) as job:
        for rank in range(3):
            job.fork(rank, partial(main, rank), **({} if rank == exempt else CHECK))
        job.wait()


def test_a_rank_without_a_known_line_is_not_compared():
    @on_ranks(2, **CHECK)
    def _(world):
        x = np.ones(1)
        if world.rank == 0:
            world.all_reduce(x)
        else:  # The engine's thread runs no code of the user's.
            engine = plait.init().engine
            engine.submit(partial(world.all_reduce, x))
            engine.wait()
        assert x[0] == 2


def test_the_check_keeps_the_error_feedback_if_only_some_ranks_have_it():
    def main(rank):
        x = np.random.default_rng(rank).standard_normal((4, 100_000), np.float32)
        with plait.init() as context:
            for row in x:
                context.world.all_reduce(row, key="k", compress="int8")
        return x.tobytes()

    def results(**first_ranks_variables):
        with Job(2, **FORCED_TCP) as job:
            job.fork(0, partial(main, 0), **first_ranks_variables)
            job.fork(1, partial(main, 1))
            return job.results()

    assert results(**CHECK) == results()
