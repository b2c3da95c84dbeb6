"""Processes join a running job from other hosts, which are network namespaces."""

import socket
import uuid
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

import plait
from hosts.cluster import listening_ports, virtual_hosts
from joining.jobs import grow_to, member, shrunk_after_a_loss
from ranks import Job, Latch, assert_usable, die

PORT = 29400


@contextmanager
def job_on_hosts(count, founders, where=None, **variables):
    """Yields the job, the hosts, and `start(host, function, rank)`. With no rank it only joins."""
    where = where or ",".join(f"host{index}" for index in range(count))
    variables = {"PLAIT_JOIN": f"{where}:{PORT}", "PLAIT_SECRET": uuid.uuid4().hex, **variables}
    with (
        virtual_hosts(count) as hosts,
        Job(founders, LOCAL_WORLD_SIZE=founders, **variables) as job,
    ):

        def start(host, function, rank=None, **more):
            more["PLAIT_JOIN_ONLY"] = int(rank is None)
            return job.fork(rank or 0, function, host=hosts[host], **more)

        yield job, hosts, start


def test_a_job_of_one_host_grows_to_three_and_outlives_the_first():
    def founder():
        grow_to(plait.init().world, 4)
        die()

    def heir():
        with plait.init() as context:
            group = grow_to(context.world, 4)
            while group.size > 2:
                group = shrunk_after_a_loss(group)
            assert PORT in listening_ports()
            alone.arrive(group.rank)
            return grow_to(group, 3).size

    alone = Latch(2)
    with job_on_hosts(3, founders=2) as (job, _, start):
        for rank in range(2):
            start(0, founder, rank)
        for _ in range(2):
            start(1, heir)
        alone.wait()
        start(2, partial(member, 3))
        assert job.results(killed=[0, 1]) == [None, None, 3, 3, (True, 2, 3)]


def test_a_host_that_was_cut_off_comes_back_and_never_goes_on_alone():
    grown, is_cut, gave_up = Latch(3), Latch(), Latch(3)

    def main(host):
        with plait.init() as context:
            group = grow_to(context.world, 3)
            grown.arrive(host)
            is_cut.wait()
            with pytest.raises(plait.PeerError, match="unreachable"):
                group.barrier()
            if host == 0:
                with pytest.raises(plait.PeerError, match="cut off from the majority"):
                    group.shrink(timeout=4, exclude_late=True)
                gave_up.arrive(host)
                return grow_to(group.rejoin(), 3).rank
            group = group.shrink()
            gave_up.arrive(host)
            return grow_to(group, 3).rank

    # Only host 0 is listed: the rank that comes back remembers the others.
    with job_on_hosts(3, 1, where="host0", PLAIT_HOST_TIMEOUT=3) as (job, hosts, start):
        for host in range(3):
            start(host, partial(main, host), rank=None if host else 0)
        grown.wait()
        hosts.cut(hosts[0])
        is_cut.arrive()
        gave_up.wait()
        hosts.heal()
        assert job.results()[0] == 2


def test_a_restarted_rank_starts_no_second_job_behind_a_partition():
    started = Latch()

    def founder():
        grow_to(plait.init().world, 2)
        die()

    def heir():
        with plait.init() as context:
            assert_usable(context.world)
            group = shrunk_after_a_loss(context.world)
            started.arrive()
            return grow_to(group, 2).rank

    def impatient():
        with pytest.raises(plait.TimeoutError, match=r"10.77.0.2:29400: no answer.*no new job"):
            plait.init(timeout=0.5)

    with job_on_hosts(2, founders=1) as (job, hosts, start):
        start(0, founder, rank=0)
        start(1, heir)
        started.wait()
        hosts.cut(hosts[0])
        start(0, partial(member, 2), rank=0)
        start(0, impatient, rank=0).result()
        hosts.heal()
        assert job.results(killed=[0]) == [None, 0, (True, 1, 2), None]


def test_strangers_are_refused_and_do_not_disturb_the_job():
    started, done = Latch(), Latch()

    def founder():
        with plait.init() as context:
            started.arrive()
            return grow_to(context.world, 2).size

    def stranger():
        with pytest.raises(plait.MismatchError, match=rf"10.77.0.1:{PORT}.*another PLAIT_SECRET"):
            plait.init()
        with ExitStack() as stack:
            for size in range(300):
                connection = stack.enter_context(socket.create_connection(("host0", PORT)))
                connection.sendall(b"x" * (size % 100))
            done.arrive()
            newcomer_is_in.wait()

    def newcomer():
        result = member(2)
        newcomer_is_in.arrive()
        return result

    newcomer_is_in = Latch()
    with job_on_hosts(2, founders=1) as (job, _, start):
        start(0, founder, rank=0)
        started.wait()
        start(1, stranger, PLAIT_SECRET="wrong")
        done.wait()
        start(1, newcomer)
        assert job.results() == [2, None, (True, 1, 2)]


def test_a_port_that_another_program_has_is_named():
    def main():
        with (
            socket.create_server(("", PORT)),
            pytest.raises(plait.Error, match=f"cannot listen on .*{PORT}"),
        ):
            plait.init()

    with job_on_hosts(2, founders=1, where="host1") as (job, _, start):
        start(0, main, rank=0)
        job.wait()
