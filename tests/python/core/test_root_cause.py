"""After a failure in one group, errors in the job's other groups name the rank that caused it."""

import threading

import numpy as np
import pytest

import plait
from hosts.cluster import FORCED_TCP
from ranks import Latch, assert_usable, die, eventually, init, on_ranks

TRANSPORTS = pytest.mark.parametrize("variables", [{}, FORCED_TCP], ids=["shared memory", "tcp"])

# Calls of rank 0 of a pair that cannot end without its rank 1.
WAITS = {
    "blocking": lambda pair: pair.all_reduce(np.ones(3)),
    "async": lambda pair: pair.barrier(async_op=True).wait(),
    "keyed": lambda pair: pair.all_reduce(np.ones(3), key="k"),
    "send": lambda pair: pair.send(np.ones(3), 1),
    "recv": lambda pair: pair.recv(np.ones(3), 1),
    "subgroup": lambda pair: pair.subgroup([0, 1]),
}


def mesh(world):
    """This rank's row and column of a 2x2 mesh: {0, 1} or {2, 3}, and {0, 2} or {1, 3}."""
    return world.split(world.rank // 2), world.split(world.rank % 2)


def error_of(call, *arguments):
    with pytest.raises(plait.PeerError) as caught:
        call(*arguments)
    return caught.value


def assert_names_first(error, rank):
    assert error.ranks == [rank]
    assert str(error).split(" (host ")[0].endswith(f"rank {rank}"), str(error)


@TRANSPORTS
@pytest.mark.parametrize("wait", WAITS)
def test_a_shrink_wakes_a_rank_that_waits_in_a_subgroup(wait, variables):
    formed = Latch(4)

    @on_ranks(4, **variables)
    def _(world):
        row, column = mesh(world)
        formed.arrive(world.rank)
        if world.rank == 3:
            formed.wait()
            die()
        if world.rank == 0:
            error = error_of(WAITS[wait], row)
            assert "went on to shrink" in str(error)
        else:
            error = error_of((column if world.rank == 1 else row).barrier)
        assert_names_first(error, 3)
        assert world.failed_ranks() == [3]
        survivors = world.shrink()
        assert (survivors.members, survivors.failed_ranks()) == ([0, 1, 2], [])
        if world.rank != 1:
            assert_usable(column)
        assert_usable(survivors)


def test_a_shrink_spares_calls_that_the_shrinking_rank_has_issued_or_nobody_waits_for():
    formed = Latch(3)

    @on_ranks(3)
    def _(world):
        if world.rank == 2:
            formed.arrive(2)
            formed.wait()
            die()
        pair, stuck = (world.subgroup([0, 1], name=name) for name in ("pair", "stuck"))
        formed.arrive(world.rank)
        error_of(world.barrier)
        x, later = np.ones(1 << 18), np.zeros(1)
        if world.rank == 1:
            work = pair.all_reduce(x, async_op=True)
        else:
            work = pair.recv(later, 1, async_op=True)
            error_of(stuck.barrier)  # This fails once rank 1's shrink notice has arrived.
            pair.all_reduce(x)
        world.shrink()
        if world.rank == 1:
            pair.send(np.ones(1), 0)
        work.wait()
        assert (x == 2).all()
        assert_usable(pair)


@TRANSPORTS
@pytest.mark.parametrize("how", ["abort", "close the group", "close the context", "die"])
def test_a_rank_that_gives_up_after_a_failure_is_not_blamed(how, variables):
    formed, checked = Latch(4), Latch()

    @on_ranks(4, **variables)
    def _(world):
        row, column = mesh(world)
        formed.arrive(world.rank)
        if world.rank == 3:
            formed.wait()
            die()
        if world.rank == 1:
            error_of(column.barrier)
            {"abort": row.abort, "close the group": row.close, "die": die}.get(how, init().close)()
        if world.rank == 0:
            error = error_of(row.barrier)
            if how == "die":
                assert error.ranks == [3, 1]
            else:
                assert_names_first(error, 3)
            assert "rank 1" in str(error).partition("after that")[2]
            assert world.failed_ranks() == sorted(error.ranks)
            checked.arrive()
        checked.wait()


def test_a_failure_before_a_shrink_is_not_the_root_cause_of_a_later_one():
    formed, shrunk, checked = Latch(3), Latch(), Latch()

    @on_ranks(3)
    def _(world):
        old = world.split(world.rank // 2)
        formed.arrive(world.rank)
        if world.rank == 2:
            formed.wait()
            die()
        error_of(world.barrier)
        new = world.shrink()
        if world.rank == 1:
            shrunk.wait()
            new.close()
            old.close()
            return checked.wait()
        shrunk.arrive()
        for group in (new, old):
            assert_names_first(error_of(group.barrier), 1)
        checked.arrive()


@TRANSPORTS
@pytest.mark.parametrize("first", [0, 1])
def test_all_learn_which_rank_was_late_and_not_who_waited_for_it(first, variables):
    """Rank 0 waits for rank 1, which waits for rank 3. Either may give up first."""
    gave_up, checked = [Latch(), Latch()], Latch(4)

    @on_ranks(4, **variables)
    def _(world):
        row, column = mesh(world)
        if world.rank < 2:
            if world.rank != first:
                gave_up[first].wait()
            with pytest.raises(plait.TimeoutError):
                (row, column)[world.rank].barrier(timeout=0.05)
            gave_up[world.rank].arrive()
        for latch in gave_up:
            latch.wait()
        eventually(lambda: world.failed_ranks() == [3], "the failure report")
        assert row.failed_ranks() == ([1] if world.rank >= 2 else [])
        checked.arrive(world.rank)
        checked.wait()
        assert world.shrink().failed_ranks() == []  # Rank 3 is back.


def test_a_rank_that_is_excluded_is_the_root_cause():
    formed, shrunk = Latch(3), Latch(2)

    @on_ranks(3)
    def _(world):
        pair = world.split(world.rank // 2)
        formed.arrive(world.rank)
        formed.wait()
        if world.rank == 2:
            return shrunk.wait()
        if world.rank == 0:
            assert error_of(pair.barrier).ranks == world.failed_ranks() == [2]
        assert_usable(world.shrink([2]))
        shrunk.arrive(world.rank)


@TRANSPORTS
def test_a_broken_world_forms_groups_of_the_living(variables):
    formed, checked = Latch(3), Latch(2)

    @on_ranks(3, **variables)
    def _(world):
        formed.arrive(world.rank)
        if world.rank == 0:
            formed.wait()
            die()
        error_of(world.barrier)
        assert_usable(world.subgroup([2, 1]))
        assert_names_first(error_of(world.subgroup, [0, 1, 2]), 0)
        checked.arrive(world.rank - 1)
        checked.wait()
        world.close()
        with pytest.raises(plait.PeerError):
            world.subgroup([world.rank])


@TRANSPORTS
def test_after_an_abort_on_all_ranks_all_go_on(variables):
    @on_ranks(3, **variables)
    def _(world):
        world.abort()
        assert_usable(world.subgroup([0, 1, 2]))
        assert world.failed_ranks() == []
        group = world.shrink()
        assert group.members == [0, 1, 2]
        assert_usable(group)


def test_an_abort_ends_the_forming_of_a_subgroup_on_another_thread():
    ended = threading.Event()
    done = Latch()

    @on_ranks(2)
    def _(world):
        if world.rank == 1:
            return done.wait()
        aborter = threading.Thread(
            target=eventually, args=(lambda: world.abort() or ended.is_set(), "the call to end")
        )
        aborter.start()
        with pytest.raises(plait.CancelledError):
            world.subgroup([0, 1])
        ended.set()
        aborter.join()
        done.arrive()


@TRANSPORTS
def test_a_late_rank_is_no_longer_listed_once_it_has_caught_up(variables):
    timed_out, listed = Latch(), Latch(3)

    @on_ranks(3, **variables)
    def _(world):
        pair = world.split(world.rank // 2)
        if world.rank == 0:
            with pytest.raises(plait.TimeoutError):
                pair.barrier(timeout=0.1)
            timed_out.arrive()
        timed_out.wait()
        eventually(lambda: world.failed_ranks() == [1], "the accusation")
        listed.arrive(world.rank)
        listed.wait()
        world.barrier()
        eventually(lambda: world.failed_ranks() == [], "its withdrawal")
        world.barrier()


def test_a_receive_from_any_source_in_a_pair_names_the_other():
    done = Latch()

    @on_ranks(2)
    def _(world):
        if world.rank == 0:
            with pytest.raises(plait.TimeoutError) as raised:
                world.recv(np.ones(1), timeout=0.1)
            assert raised.value.ranks == [1]
            done.arrive()
        done.wait()


@TRANSPORTS
def test_a_death_is_not_attributed_to_an_abort_that_the_dead_rank_had_seen(variables):
    formed, seen, named = Latch(3), Latch(), Latch()

    @on_ranks(3, **variables)
    def _(world):
        pair = world.split(min(world.rank, 1))
        formed.arrive(world.rank)
        formed.wait()
        if world.rank == 2:
            pair.abort()
            named.wait()
        elif world.rank == 1:
            assert error_of(pair.barrier).ranks == [2]
            # Messages arrive in order, so rank 0 learns of the abort before it receives this.
            world.send(np.ones(1), 0)
            seen.wait()
            die()
        else:
            world.recv(np.ones(1), 1)
            seen.arrive()
            error = error_of(world.recv, np.ones(1), 1)
            named.arrive()
            assert_names_first(error, 1)
