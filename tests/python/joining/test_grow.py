"""Processes join a running job on one host."""

import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import plait
from blocking_calls import waits_of
from hosts.cluster import FORCED_TCP, tcp_sockets
from joining.jobs import await_newcomers, grow_to, member, open_job, shrunk_after_a_loss
from plait.status._query import query_jobs
from ranks import (
    NO_LAUNCHER,
    Job,
    Latch,
    assert_released,
    assert_usable,
    die,
    eventually,
    freeze,
    held_resources,
    run,
)


def join(job, function, **variables):
    return job.fork(0, function, RANK=None, WORLD_SIZE=None, PLAIT_JOIN_ONLY=1, **variables)


@pytest.mark.parametrize("variables", [{}, FORCED_TCP], ids=["shm", "tcp"])
def test_newcomers_follow_the_members_even_if_they_come_before_the_job(variables):
    with open_job(2, **variables) as job:
        early = join(job, partial(member, 4))
        eventually(lambda: waits_of(early), "the newcomer to wait")
        job.fork_all(lambda _: member(4))
        join(job, partial(member, 4))
        first, *founders, last = job.results()
    assert founders == [(False, 0, 4), (False, 1, 4)]
    assert sorted([first, last]) == [(True, 2, 4), (True, 3, 4)]


@pytest.mark.parametrize("victim", [0, 2])
def test_a_restarted_rank_joins_with_the_environment_of_its_first_start(victim):
    def main(rank):
        with plait.init() as context:
            context.world.barrier()
            if rank == victim:
                die()
            return grow_to(shrunk_after_a_loss(context.world), 3).rank

    with open_job(3) as job:
        job.fork_all(main)[victim].result()
        job.fork(victim, partial(member, 3))
        results = job.results(killed=[victim])
    assert [each for each in results if each is not None] == [0, 1, (True, 2, 3)]


def test_the_job_outlives_its_founder_and_leaks_nothing():
    replacements = 30

    def main(rank):
        context = plait.init()
        group = grow_to(context.world, 2)
        if context.joined:
            die()
        before = None
        for _ in range(replacements):
            before = before or held_resources()
            group = grow_to(shrunk_after_a_loss(group), 2)
        # Only the victim's connection may differ, depending on whether it has died yet.
        assert_released({kind: count + 8 * (kind != "threads") for kind, count in before.items()})
        die()

    def heir():
        with plait.init() as context:
            assert_usable(context.world)
            return grow_to(shrunk_after_a_loss(context.world), 2).rank

    with open_job(1) as job:
        founder = job.fork(0, partial(main, 0))
        for _ in range(replacements):
            assert join(job, partial(main, 1)).result() is None
        successor = join(job, heir)
        assert founder.result() is None
        last = join(job, partial(member, 2))
        assert (successor.result(), last.result()) == (0, (True, 1, 2))


def test_without_newcomers_it_returns_the_same_members():
    def body(world):
        group = world.grow(name="again")
        assert_usable(group)
        assert world.error() is not None
        return group.rank, group.size, group.name, group.waiting

    with open_job(2) as job:
        job.start(body)
        assert job.results() == [(0, 2, "again", 0), (1, 2, "again", 0)]


def test_a_rank_that_was_left_out_comes_back():
    shrunk = Latch(2)

    def body(world):
        world.barrier()
        if world.rank == 0:
            freeze()
            with pytest.raises(plait.PeerError):
                world.shrink()
            return grow_to(world.rejoin(), 3).rank
        group = world.shrink(timeout=0.2, exclude_late=True)
        shrunk.arrive(world.rank - 1)
        return grow_to(group, 3).rank

    with open_job(3) as job:
        frozen = job.start(body)[0]
        shrunk.wait()
        frozen.send(signal.SIGCONT)
        assert job.results() == [2, 0, 1]


def test_a_frozen_member_does_not_keep_newcomers_out():
    def body(world):
        world.barrier()
        if world.rank < 2:
            freeze()
        return grow_to(world.shrink(timeout=0.2, exclude_late=True), 2).rank

    with open_job(3) as job:
        survivor = job.start(body)[2]
        eventually(lambda: any(len(each.ranks) == 3 for each in query_jobs()), "the start")
        newcomer = join(job, partial(member, 2))
        assert (survivor.result(), newcomer.result()) == (0, (True, 1, 2))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_newcomer_that_fails_meanwhile_costs_the_job_nothing(fault):
    waits, failed, tried = Latch(2), Latch(), Latch(2)

    def body(world):
        await_newcomers(world)
        waits.arrive(world.rank)
        failed.wait()
        group = world.grow(timeout=2)
        assert_usable(group)
        size = group.size
        tried.arrive(world.rank)
        return size, grow_to(group, 3).size

    with open_job(2) as job:
        job.start(body)
        newcomer = join(job, partial(member, 3))
        waits.wait()
        newcomer.stop() if fault == signal.SIGSTOP else newcomer.kill()
        failed.arrive()
        tried.wait()
        if fault == signal.SIGSTOP:
            newcomer.send(signal.SIGCONT)
        else:
            join(job, partial(member, 3))
        results = job.results()
    assert (results[:2], results[-1]) == ([(2, 3)] * 2, (True, 2, 3))


def test_members_may_call_it_seconds_apart():
    def body(world):
        await_newcomers(world)
        time.sleep(2.5 * world.rank)  # The newcomer replaces all its connections meanwhile.
        group = world.grow()
        assert_usable(group)
        return group.size

    with open_job(2) as job:
        job.start(body)
        join(job, partial(member, 3))
        assert job.results()[:2] == [3, 3]


def test_of_processes_without_a_launcher_one_starts_the_job():
    go = Latch()

    def main():
        go.wait()
        return member(4)[0]

    with open_job(1) as job:
        for _ in range(4):
            job.fork(0, main, **NO_LAUNCHER)
        go.arrive()
        assert sorted(job.results()) == [False, True, True, True]


def test_closing_the_context_ends_a_rejoin():
    def main():
        context = plait.init()
        threading.Timer(0.1, context.close).start()
        with pytest.raises(plait.CancelledError):
            context.world.rejoin()

    with open_job(1) as job:
        job.fork(0, main)
        job.wait()


def test_it_pairs_with_a_shrink_and_the_newcomer_waits_for_the_next():
    def body(world):
        await_newcomers(world)
        group = world.grow() if world.rank == 0 else world.shrink()
        return group.size, grow_to(group, 3).size

    with open_job(2) as job:
        job.start(body)
        join(job, partial(member, 3))
        assert job.results() == [(2, 3), (2, 3), (True, 2, 3)]


def test_it_is_a_mismatch_with_another_collective():
    def body(world):
        with pytest.raises(plait.MismatchError):
            world.grow() if world.rank == 0 else world.barrier()
        assert_usable(world)

    with open_job(2) as job:
        job.start(body)
        job.wait()


def test_the_context_covers_the_grown_group():
    def main():
        before = held_resources()
        context = plait.init()
        context.world.timeout = 44
        shared = context.empty(1 << 18, np.float32)
        group = grow_to(context.world, 3)
        assert group.timeout == 44

        # The call must wait for the instruction, which waits until the call has been made.
        made, x = threading.Event(), np.zeros(4)
        context.engine.submit(lambda: (made.wait(), x.fill(1)), writes=[x])
        work = group.all_reduce(x, async_op=True)
        made.set()
        work.wait()
        assert x.tolist() == [3] * 4

        shared[:] = 1
        group.all_reduce(shared)
        assert (shared == 3).all()
        context.cluster_sync()
        del work
        group = group.grow()  # Nobody waits, so this only replaces the group.
        context.cluster_sync()
        subgroup = group.split(0)
        assert_usable(subgroup)
        del shared
        context.close()
        for each in (group, subgroup):
            with pytest.raises(plait.CancelledError):
                each.barrier()
        del context, group, subgroup, each
        assert_released(before)

    with open_job(2) as job:
        job.fork_all(lambda _: main())
        join(job, main)
        job.wait()


def test_a_call_behind_an_instruction_outlives_its_grown_group():
    def main():
        with plait.init() as context:
            group = grow_to(context.world, 2)
            go, x = threading.Event(), np.zeros(4)
            context.engine.submit(go.wait, writes=[x])
            group.all_reduce(x, async_op=True)
            group.abort()
            del group
            go.set()
            with pytest.raises(plait.InstructionError):
                context.rank_sync()

    with open_job(1) as job:
        job.fork(0, main)
        join(job, partial(member, 2))
        job.wait()


def test_a_parameter_server_runs_on_a_grown_group():
    def main():
        with plait.ps.init(servers=1, group=grow_to(plait.init().world, 2)) as ps:
            return ps.serve() if ps.is_server else ps.table("t", 4).pull(np.array([7])).shape

    with open_job(1) as job:
        job.fork(0, main)
        join(job, main)
        assert set(job.results()) == {None, (1, 4)}


def test_status_shows_the_grown_job_once():
    grown, seen = Latch(3), Latch()

    def main():
        with plait.init() as context:
            group = grow_to(context.world, 3)
            grown.arrive(group.rank)
            seen.wait()

    with open_job(2) as job:
        pids = {each.pid for each in [*job.fork_all(lambda _: main()), join(job, main)]}
        grown.wait()
        shown = [{rank.pid for rank in each.ranks} for each in query_jobs()]
        seen.arrive()
        job.wait()
    assert [each for each in shown if each & pids] == [pids]


def test_a_job_that_died_whole_starts_anew():
    started = Latch(2)

    def first_run(world):
        started.arrive(world.rank)
        Latch().wait()

    with open_job(2) as job:
        old = job.start(first_run)
        started.wait()
        old[1].kill()
        early = job.fork(1, partial(member, 2))
        eventually(lambda: waits_of(early), "the replacement to wait")
        old[0].kill()
        job.fork(0, partial(member, 2))
        assert job.results()[2:] == [(False, 1, 2), (False, 0, 2)]


def test_a_rank_that_dies_during_the_start_can_be_replaced():
    with open_job(3) as job:
        leader = job.fork(0, partial(member, 3))
        victim = job.fork(1, partial(member, 3))
        eventually(lambda: [w["missing"] for w in waits_of(leader)] == [[2]], "rank 1 to apply")
        victim.kill()
        for rank in (1, 2):
            job.fork(rank, partial(member, 3))
        assert job.results() == [(False, 0, 3), None, (False, 1, 3), (False, 2, 3)]


def test_a_newcomer_learns_that_the_job_has_ended():
    def late():
        with pytest.raises(plait.PeerError, match="the job has ended"):
            plait.init()

    with open_job(1) as job:
        job.start(await_newcomers)
        join(job, late)
        job.wait()


def test_a_newcomers_wait_has_a_deadline_and_ends_on_ctrl_c():
    def impatient():
        with pytest.raises(plait.TimeoutError, match=r"cannot join the job.*no member listens"):
            plait.init(timeout=0.3)

    def interrupted():
        with pytest.raises(KeyboardInterrupt):
            plait.init()

    with open_job(1) as job:
        join(job, impatient)
        process = join(job, interrupted)
        eventually(lambda: "joining the job" in str(waits_of(process)), "the wait to show")
        process.send(signal.SIGINT)
        job.wait()


def test_a_wrong_secret_is_refused_by_name():
    def stranger():
        with pytest.raises(plait.MismatchError, match="another PLAIT_SECRET"):
            plait.init()

    with open_job(1, PLAIT_SECRET="right") as job:
        job.fork(0, partial(member, 2))
        join(job, stranger, PLAIT_SECRET="wrong").result()
        join(job, partial(member, 2))
        assert job.results() == [(False, 0, 2), None, (True, 1, 2)]


def listens_for_newcomers():
    own = {str(link.readlink()) for link in Path("/proc/self/fd").iterdir() if link.exists()}
    rows = [line.split() for line in Path("/proc/self/net/unix").read_text().splitlines()]
    return any(f"socket:[{row[6]}]" in own and "plait-join" in row[-1] for row in rows)


def test_only_a_job_that_asks_for_it_listens_and_a_name_opens_no_port():
    def body(world):
        if not world.takes_newcomers:
            for call in (world.grow, world.rejoin):
                with pytest.raises(plait.ArgumentError, match=r"takes no newcomers.*PLAIT_JOIN"):
                    call()
            assert_usable(world)
        return listens_for_newcomers(), tcp_sockets()

    assert run(2, body) == [(False, [])] * 2
    with open_job(2) as job:
        job.start(body)
        assert job.results() == [(True, [])] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"join": "two words"}, "must be a name"),
        ({"join": "a,b"}, "must be a name"),
        ({"join": "a:1,b:2"}, "hosts and one port"),
        ({"join": "a,,b:2"}, "hosts and one port"),
        ({"join": "node:99999"}, "hosts and one port"),
        ({"join": "localhost:29400"}, "PLAIT_SECRET is not set"),
        ({"join": 5}, "join must be"),
        ({"join_only": True}, "neither join nor PLAIT_JOIN"),
    ],
)
def test_bad_arguments_are_named(options, message):
    def main():
        with pytest.raises(plait.ArgumentError, match=message):
            plait.init(**options)

    with Job(1) as job:
        job.fork(0, main)
        job.wait()
