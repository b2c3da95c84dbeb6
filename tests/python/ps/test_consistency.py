"""What a pull sees in the sync, stale and async modes, back-pressure, and failed ranks."""

import os
import re
import signal
import time

import numpy as np
import pytest

import plait
import ranks
from plait import ps
from process_info import status_bytes

from .jobs import batch, counter, on_workers, ones, run, spread


def test_sync_runs_repeat_exactly_in_any_order_of_arrival_and_layout():
    def train(first):
        def work(job):
            table = job.table("items", dim=70, optimizer=ps.Adam(0.1))
            for step in range(5):
                for turn in range(3):  # Workers push one after another, starting with `first`.
                    if job.index == (first + turn) % 3:
                        for part in range(3):
                            keys, noise = batch((step, job.index, part), 70, 2000, 3000)
                            table.push(keys, table.pull(keys) + noise)
                    job.barrier()
                job.step()
            return table.pull(spread(range(3000))).tobytes()

        return work

    results = run(train(0), 2, 3) + run(train(1), 1, 3) + run(train(2), 3, 3, layout="colocated")
    assert len(set(results)) == 1


@on_workers(servers=2, workers=2)
def test_a_pull_sees_just_the_last_completed_step(job):
    table = counter(job)
    keys = np.arange(300).repeat(2)
    for step in range(1, 5):
        waited_before, waited_after = table.prefetch(keys), table.prefetch(keys)
        table.push(keys[:200], ones(table, keys[:200], job.index))
        job.barrier()  # All pushes have arrived, but none is visible yet.
        assert table.pull(keys)[:, 0].tolist() == [1 - step] * 200 + [0] * 400
        assert waited_before.wait()[:, 0].tolist() == [1 - step] * 200 + [0] * 400
        job.step()
        assert waited_after.wait()[:, 0].tolist() == [-step] * 200 + [0] * 400
    old = table.prefetch(keys)
    table.push([299], [[4, 4]])
    job.step()
    job.step()
    assert old.wait()[:, 0].tolist() == [-4] * 200 + [0] * 398 + [-4] * 2
    old = table.prefetch(keys)
    table.evict(min_count=1000)
    assert not old.wait().any()
    assert job.steps == 6


def test_gradients_are_averaged_over_the_workers_that_are_still_open():
    def work(job):
        table = counter(job)
        for _ in range(job.index + 1):
            table.push([0], [[6 * (job.index + 1), 0]])
            job.step()
        table.push([0], [[1000, 0]])  # Without a step, so it is dropped.
        return table.pull([0])[0, 0]

    assert run(work, servers=2, workers=3) == [-12, -12 - 15, -12 - 15 - 18]


@on_workers(workers=2)
def test_back_pressure_never_blocks_what_the_open_step_needs(job):
    table = counter(job, dim=256)
    keys = np.arange(4096)
    server = job.pids[0]
    table.pull(keys)
    start = status_bytes("RssAnon", server)
    upcoming = [table.prefetch(keys[:100]) for _ in range(600)]
    if job.is_first_worker:  # The other worker already waits in the step.
        for _ in range(50):  # 200 MiB
            table.push(keys, ones(table, keys, 2))
        assert len(table) == len(keys)
        assert status_bytes("RssAnon", server) - start < 40 << 20
    job.step()
    assert all((prefetch.wait() == -50).all() for prefetch in upcoming)


def test_many_workers_wait_for_a_stopped_server_instead_of_growing():
    pushes = [os.eventfd(0, os.EFD_NONBLOCK) for _ in range(3)]

    def work(job):
        table = counter(job, dim=1024)
        keys = np.arange(1024)
        gradients = ones(table, keys)  # 4 MiB
        job.barrier()
        job.worker_group.barrier()  # The server has answered all.
        if job.is_first_worker:
            ranks.stop(job.pids[0])
        job.worker_group.barrier()
        for _ in range(30):
            table.push(keys, gradients)
            os.eventfd_write(pushes[job.index], 1)
        job.barrier()
        assert (table.pull(keys) == -90).all()

    def main(_):
        with ps.init(mode="async") as job:
            return work(job) if job.is_worker else None

    with ranks.Job(4, PLAIT_WARN_AFTER=0.05) as job:
        server, *workers = job.start(main)
        for worker in workers:
            ranks.eventually(lambda w=worker: "for server 0, rank 0" in w.output(), "a warning")
        assert all(os.eventfd_read(fd) <= 16 for fd in pushes)
        server.send(signal.SIGCONT)
        job.results()
    for fd in pushes:
        os.close(fd)


@pytest.mark.parametrize("staleness", [0, 3])
def test_a_worker_runs_ahead_by_exactly_the_staleness(staleness):
    def work(job):
        table = counter(job)
        own, other = job.index, 1 - job.index
        if own == 1:  # Lets worker 0 make `staleness` steps and one more push, and then block.
            ranks.eventually(lambda: table.pull([other])[0, 0] == -staleness - 1, "the fast one")
        for step in range(1, 41):
            table.push([own], [[1, 0]])
            job.step()
            rows = -table.pull([0, 1])[:, 0]
            assert rows[own] == step
            assert step - staleness <= rows[other] <= step + staleness + 1

    run(work, servers=2, workers=2, mode="stale", staleness=staleness)


def test_an_async_worker_waits_for_no_other_and_for_no_answer():
    finished = ranks.Latch()

    def work(job):
        table = counter(job)
        job.barrier()
        if job.index == 1:
            finished.wait()
            return
        ranks.stop(job.pids[0])
        for _ in range(10):
            table.push([5], [[1, 0]])
            job.step()
        os.kill(job.pids[0], signal.SIGCONT)
        for step in range(11, 300):
            table.push([5], [[1, 0]])
            job.step()
            assert table.pull([5])[0, 0] == -step
        finished.arrive()

    run(work, workers=2, mode="async")


@on_workers(servers=2, workers=2, mode="stale", staleness=1)
def test_a_worker_that_closes_early_holds_up_no_stale_one(job, tmp_path):
    table = counter(job)
    for _ in range(2 if job.is_first_worker else 20):
        table.push([0], [[1, 0]])
        job.step()
    if not job.is_first_worker:
        assert table.pull([0])[0, 0] == -22
        job.save(tmp_path)  # The first open worker leads.


@on_workers(servers=2, workers=2)
def test_workers_that_disagree_on_a_collective_call_fail_at_once(job, tmp_path):
    with pytest.raises(plait.MismatchError, match=r'(?s)rank 2: save\(".*/0"\).*rank 3: save'):
        job.save(tmp_path / str(job.index))
    if job.is_first_worker:
        with pytest.raises(plait.MismatchError, match=r"rank 2: barrier\(\)\n  rank 3: step\(\)"):
            job.barrier()
    job.step()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("layout", ["block", "colocated"])
@pytest.mark.parametrize("victim", [1, 3])
def test_a_killed_server_or_worker_is_named_on_every_rank(victim, layout):
    def main(world):
        job = ps.init(servers=2, layout=layout)
        keys = np.arange(5000)
        with pytest.raises(plait.PeerError, match=rf"rank {victim} \(.*died") as raised:  # noqa: PT012
            if not job.is_worker:
                job.serve()
            table = counter(job)
            for step in range(10**6):
                if step == 3 and world.rank == 2:
                    os.kill(job.pids[victim], signal.SIGKILL)
                table.push(keys, table.pull(keys))
                job.step()
        job.close()
        return raised.value.ranks

    assert ranks.run(4, main) == [None if rank == victim else [victim] for rank in range(4)]


def test_a_late_worker_is_named_in_a_warning_and_then_in_the_error():
    failed = ranks.Latch()

    def main(world):
        job = ps.init()
        if world.rank == 2:
            return failed.wait()
        with pytest.raises(plait.TimeoutError) as raised:
            job.serve() if job.is_server else job.step()
        failed.arrive()
        return str(raised.value), raised.value.ranks

    def with_short_timeout(world):
        world.barrier()
        world.timeout = 1.5
        return main(world)

    with ranks.Job(3, PLAIT_WARN_AFTER=0.5) as job:
        job.start(with_short_timeout)
        for message, late in job.results()[:2]:
            assert re.search(r"rank 1 waited 1.5 s in step 1 for rank 2 \(", message)
            assert late == [2]
        assert re.search(r"warning: .*in step 1 for rank 2 \(", job.processes[0].output())


def test_a_colocated_job_outlasts_a_shrink_of_another_group():
    def main(world):
        with ps.init(layout="colocated", servers=1) as job:
            other = world.subgroup([0, 1])
            other.abort()
            if world.rank == 0:
                time.sleep(0.2)  # Time for rank 1's shrink to fail the job, which it must not.
            other.shrink()
            job.step()

    ranks.run(2, main)


def test_an_exception_aborts_the_job_and_ctrl_c_ends_a_wait():
    def failing(world):
        with pytest.raises((ZeroDivisionError, plait.PeerError)) as raised:  # noqa: PT012, SIM117
            with ps.init(layout="colocated") as job:
                job.barrier()
                1 / world.rank
                job.step()
        return str(raised.value)

    assert re.search(r"rank 0 .* gave up: .* aborted", ranks.run(2, failing)[1])
    interrupted = ranks.Latch()

    def serving(world):
        job = ps.init()
        if job.is_server:
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                ranks.interrupt_soon()
                job.serve()
            interrupted.arrive()
        else:
            interrupted.wait()
            with pytest.raises(plait.PeerError, match="rank 0"):
                job.step()

    ranks.run(2, serving)
