"""Jobs that outlive servers and workers: failover, replacements, and their errors."""

import os
import signal

import numpy as np
import pytest

import plait
import ranks
from hosts.cluster import cluster
from joining.jobs import open_job
from plait import ps

from . import soak
from .jobs import batch, counter, ones, run, spread

KEYS = np.arange(3000)


def kill(job, *servers):
    for server in servers:
        os.kill(job.pids[job.server_ranks[server]], signal.SIGKILL)


def count_to(job, table, steps):
    for _ in range(steps):
        table.push(KEYS, ones(table, KEYS))
        job.step()


def test_killed_and_replaced_servers_change_no_bit():
    disturbed, calm, _ = soak.run(kills=5)
    assert disturbed == calm


@pytest.mark.parametrize(("replicas", "victims"), [(2, [1]), (3, [1, 0])])
def test_a_sync_run_that_loses_servers_in_mid_step_has_an_undisturbed_runs_bits(replicas, victims):
    def train(job):
        table = job.table("items", 40, optimizer=ps.Adam(0.1), admit_after=2)
        for step in range(8):
            keys, noise = batch((step, job.index), 40, 2000, 3000)
            table.push(keys, table.pull(keys) + noise)
            if job.num_servers > 1 and job.is_first_worker and step in (3, 5):
                kill(job, *victims[step // 5 : step // 5 + 1])
            job.step()
        return job.copies(), table.pull(spread(range(3000))).tobytes()

    assert run(train, servers=3, workers=2, replicas=replicas) == run(train, workers=2)


@pytest.mark.parametrize("mode", ["stale", "async"])
def test_each_push_counts_once_across_a_failover(mode):
    def work(job):
        table = counter(job, dim=16)
        count_to(job, table, 10)
        if job.is_first_worker:
            kill(job, 0)
        count_to(job, table, 10)
        job.barrier()
        return np.unique(table.pull(KEYS)).tolist()

    assert run(work, servers=2, workers=2, replicas=2, mode=mode) == [[-40], [-40]]


def test_a_save_and_an_export_start_again_when_their_server_dies(tmp_path):
    def work(job):
        def killing(server):
            pids = [job.pids[server]]
            return lambda *_: pids and os.kill(pids.pop(), signal.SIGKILL)

        table = counter(job)
        count_to(job, table, 1)
        job.save(tmp_path / "saved", progress=killing(2))
        count_to(job, table, 1)
        table.export_safetensors(tmp_path / "exported", progress=killing(1))
        job.load(tmp_path / "saved")
        assert (table.pull(KEYS, create=False) == -1).all()
        table.import_safetensors(tmp_path / "exported")
        assert (table.pull(KEYS, create=False) == -2).all()
        assert len(table) == len(KEYS)

    run(work, servers=3, replicas=3)


def test_losing_every_copy_is_an_error_that_names_the_servers():
    def main(world):
        job = ps.init(servers=3, replicas=2)
        with pytest.raises(plait.PeerError) as raised:  # noqa: PT012
            if job.is_server:
                job.serve()
            table = counter(job)
            count_to(job, table, 1)
            if job.is_first_worker:
                kill(job, 0, 1)
            count_to(job, table, 10**6)
        raised.match(r"server 0, rank 0 .* died, and server 1, rank 1 .* died; every copy of 1/3")
        return raised.value.ranks

    assert ranks.run(5, main) == [None, None, [0, 1], [0, 1], [0, 1]]


def test_a_frozen_server_is_left_out_and_harms_nobody_when_it_wakes():
    woken = ranks.Latch()

    def main(world):
        with ps.init(servers=2, replicas=2) as job:
            if world.rank == 1:
                with pytest.raises(plait.PeerError, match=r"without this rank: .* not answered"):
                    job.serve()
                job.abort()
                return woken.arrive()
            if job.is_server:
                return job.serve()
            table = counter(job, dim=64)
            count_to(job, table, 1)
            ranks.stop(job.pids[1])
            job.timeout = 2
            count_to(job, table, 2)
            job.timeout = ranks.HANG_TIMEOUT
            os.kill(job.pids[1], signal.SIGCONT)
            woken.wait()
            count_to(job, table, 1)
            return job.copies(), np.unique(table.pull(KEYS)).tolist()

    assert ranks.run(3, main)[2] == (1, [-4])


def test_the_copies_of_a_row_are_on_different_hosts():
    def main(_):
        with ps.init(servers=4, replicas=2) as job:
            if job.is_server:
                return job.serve()
            table = counter(job, dim=16)
            count_to(job, table, 2)
            kill(job, 0, 1)  # The first host's. The hosts share their process ids.
            count_to(job, table, 2)
            return np.unique(table.pull(KEYS)).tolist()

    with cluster([2, 3]) as started:
        started.start(main)
        assert started.results(killed=[0, 1])[4] == [-4]


def test_a_replacement_is_filled_and_then_stands_alone_and_a_spare_waits():
    lost, second_dead = ranks.Latch(), ranks.Latch()

    def main(**options):
        with ps.init(servers=2, replicas=2, **options) as job:
            if job.is_server:
                job.serve()
                return job.is_replacement, job.index
            table = counter(job, dim=16)
            for server in range(2):
                count_to(job, table, 1)
                kill(job, server)
                if server == 0:
                    ranks.eventually(lambda: job.copies() == 1, "the loss")
                    lost.arrive()
                else:
                    second_dead.wait()
                ranks.eventually(lambda: job.copies() == 2, "the fill")
            return np.unique(table.pull(KEYS)).tolist()

    with open_job(3) as job:
        job.fork_all(lambda _: main())
        lost.wait()
        wrong = job.fork(0, lambda: main(mode="async"), PLAIT_JOIN_ONLY=1)
        ranks.eventually(wrong.ended, "the refusal")
        assert "MismatchError: plait: ps.init: this replacement's options" in wrong.output()
        job.remove(wrong)
        for _ in range(2):
            job.fork(0, main, PLAIT_JOIN_ONLY=1)
        ranks.eventually(job.processes[1].ended, "the second kill")
        second_dead.arrive()
        _, _, rows, *newcomers = job.results(killed=[0, 1])
        assert rows == [-2]
        assert sorted(newcomers) == [(True, 0), (True, 1)]
        assert "server 0, rank 0 (" in job.processes[1].output()  # The warning.


@pytest.mark.parametrize("options", [{}, {"replicas": 2}, {"replicas": 2, "layout": "colocated"}])
def test_a_dead_worker_is_left_out_until_too_few_remain(options, tmp_path):
    def main(_):
        job = ps.init(servers=2, workers=3, min_workers=2, **options)
        with pytest.raises(plait.PeerError, match="leaves 1, and min_workers is 2"):  # noqa: PT012
            if not job.is_worker:
                job.serve()
            table = counter(job, dim=16)
            table.push(KEYS, ones(table, KEYS, 3 * job.index))
            job.step()
            table.push(KEYS, ones(table, KEYS, 3 * job.index))
            if job.index == 0:
                ranks.die()  # Its gradient is dropped.
            job.step()
            assert (table.pull(KEYS) == -3 - 4.5).all()
            assert job.open_workers() == [1, 2]
            job.save(tmp_path)
            job.worker_group.shrink().barrier()
            ranks.die() if job.index == 2 else job.step()
        return True

    first = 0 if "layout" in options else 2
    with ranks.Job(first + 3) as job:
        job.start(main)
        job.wait(killed=[first, first + 2])


def test_workers_repeat_a_save_whose_leader_has_died(tmp_path):
    def work(job):
        table = counter(job)
        count_to(job, table, 1)
        with pytest.raises(plait.PeerError, match=r"died while it led save\(.*call that again"):
            job.save(tmp_path, progress=lambda *_: ranks.die())
        job.save(tmp_path)
        count_to(job, table, 1)
        job.load(tmp_path)
        return np.unique(table.pull(KEYS)).tolist()

    assert run(work, servers=2, workers=3, min_workers=1) == [None, [-1], [-1]]


def test_wrong_numbers_of_replicas_or_workers_are_refused():
    @ranks.on_ranks(3)
    def _(world):
        for options, message in [
            ({"replicas": 0}, "replicas is 0, but must be from 1 to 8"),
            ({"replicas": 2}, "at most the servers, which are 1"),
            ({"min_workers": 3}, "min_workers is 3, but .* workers, which are 2"),
        ]:
            with pytest.raises(plait.ArgumentError, match=message):
                ps.init(**options)
        with pytest.raises(plait.MismatchError, match="replicas=2"):
            ps.init(servers=2, replicas=1 + world.rank % 2)
