"""How plait.ps.init() makes ranks servers, workers or idle, and what each role may call."""

import os

import numpy as np
import pytest

import plait
import ranks

from .jobs import counter, keys_of, on_workers, ones


def describe(job):
    return "S" * job.is_server + "W" * job.is_worker + "I" * job.is_idle + str(job.index)


LAYOUTS = [
    ({}, "S0 W0 W1 W2 W3"),
    ({"servers": 2, "workers": 2}, "S0 S1 W0 W1 I0"),
    ({"servers": 1, "workers": 1}, "S0 W0 I0 I1 I2"),
    ({"layout": "interleaved"}, "S0 W0 W1 W2 W3"),
    ({"layout": "interleaved", "servers": 2}, "S0 W0 S1 W1 W2"),
    ({"layout": "interleaved", "servers": 2, "workers": 1}, "S0 W0 S1 I0 I1"),
    ({"layout": "colocated"}, "SW0 SW1 SW2 SW3 SW4"),
    ({"layout": "colocated", "servers": 2, "workers": 3}, "SW0 SW1 W2 I0 I1"),
    ({"layout": "colocated", "workers": 1}, "SW0 S1 S2 S3 S4"),
]


def test_each_layout_gives_roles_groups_and_a_working_job():
    @ranks.on_ranks(5)
    def seen(world):
        for options, expected in LAYOUTS:
            roles = expected.split()
            with plait.ps.init(**options) as job:
                assert describe(job) == roles[world.rank]
                assert job.server_ranks == [r for r, role in enumerate(roles) if "S" in role]
                assert job.worker_ranks == [r for r, role in enumerate(roles) if "W" in role]
                assert (job.num_servers, job.num_workers) == tuple(map(expected.count, "SW"))
                assert job.num_hosts == 1
                assert job.is_first_worker == roles[world.rank].endswith("W0")
                assert (job.addresses, job.pids[world.rank]) == (["127.0.0.1"] * 5, os.getpid())
                for group, members in (
                    (job.server_group, job.server_ranks),
                    (job.worker_group, job.worker_ranks),
                ):
                    assert (group is not None) == (world.rank in members)
                    if group is not None:
                        assert (group.members, group.rank) == (members, job.index)
                        ranks.assert_usable(group)
                job.barrier()
                if job.is_worker:
                    table = counter(job)
                    keys = np.arange(20)
                    table.push(keys, ones(table, keys))
                    job.step()
                    np.testing.assert_allclose(table.pull(keys), -1, rtol=1e-6)
        return job.pids

    assert all(pids == seen[0] for pids in seen)


def test_wrong_options_fail_on_every_rank_and_leave_the_world_usable():
    @ranks.on_ranks(2)
    def _(world):
        for options, message in [
            ({"servers": 0}, "no server"),
            ({"servers": 2}, "no worker.*colocated"),
            ({"workers": 0}, "no worker"),
            ({"servers": 3}, "more than the job's ranks, which are 2"),
            ({"servers": 1, "workers": 2}, "more than the job's ranks"),
            ({"layout": "ring"}, "one of block, interleaved, colocated"),
            ({"mode": "lazy"}, "one of sync, stale, async"),
            ({"servers": 1.5}, "must be an integer"),
            ({"staleness": 2}, "stale mode only"),
            ({"mode": "stale", "staleness": -1}, "from 0 to 1000"),
        ]:
            with pytest.raises(plait.ArgumentError, match=message):
                plait.ps.init(**options)
        with pytest.raises(plait.MismatchError, match=r"(?s)rank 0: .*=sync.*rank 1: .*async"):
            plait.ps.init(mode=["sync", "async"][world.rank])
        ranks.assert_usable(world)


def test_one_process_works_alone_without_a_launcher():
    def alone():
        plait.init()
        before = ranks.held_resources()["descriptors"]
        with plait.ps.init(layout="colocated") as job:
            job.serve()
            table = counter(job)
            table.push([7], [[1, 2]])
            job.step()
            rows = table.pull([7]).tolist()
            plait.init().rank_sync()  # It must not wait for the server's pending receive.
        assert ranks.held_resources()["descriptors"] == before
        job.close()
        with pytest.raises(plait.CancelledError, match="job is closed"):
            table.pull([7])
        return rows

    process = ranks.Process(alone, ranks.clean_environment(), "alone")
    assert process.result() == [[-1, -2]]
    process.close()


def test_an_idle_rank_that_exits_at_once_hangs_nobody():
    gone = ranks.Latch()

    def main():
        job = plait.ps.init(servers=1, workers=1)
        if job.is_idle:
            return
        gone.wait()
        job.barrier()
        if job.is_worker:
            assert len(counter(job)) == 0
        job.close()

    with ranks.Job(3) as job:
        idle = [job.fork(rank, main) for rank in range(3)][2]
        idle.result()
        gone.arrive()
        job.results()


def test_a_barrier_waits_for_servers_and_workers(tmp_path):
    @ranks.on_ranks(4)
    def _(world):
        with plait.ps.init(servers=2) as job:
            for round_number in range(20):
                (tmp_path / f"{round_number}-{world.rank}").touch()
                job.barrier()
                assert len(list(tmp_path.glob(f"{round_number}-*"))) == 4
            if job.is_server:
                job.serve()
            job.barrier()  # serve() counts as arriving. Then the servers meet without workers.


def test_calls_of_the_other_role_are_refused():
    @ranks.on_ranks(2)
    def _(world):
        with plait.ps.init() as job:
            if job.is_server:
                with pytest.raises(plait.ArgumentError, match="workers, and rank 0 is a server"):
                    job.table("items", dim=4)
            else:
                with pytest.raises(plait.ArgumentError, match="servers, and rank 1 is a worker"):
                    job.serve()


@on_workers(layout="colocated")
def test_a_forked_child_cannot_use_or_close_the_job(job):
    table = counter(job)
    rows = table.pull(np.arange(100_000))

    def child():
        nonlocal rows
        rows = None
        with pytest.raises(plait.Error, match="fork of a rank"):
            table.pull(keys_of(1))
        job.close()

    process = ranks.Process(child, dict(os.environ), "child")
    process.result()
    assert len(table) == 100_000
