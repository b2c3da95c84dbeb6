"""Batches so large that a worker passes them to a server on its host in shared memory."""

import os
import signal

import numpy as np
import pytest

import plait
import ranks
from hosts.cluster import FORCED_TCP
from plait import ps

from .jobs import counter, on_workers, ones, run, spread


@pytest.mark.parametrize("variables", [{}, FORCED_TCP], ids=["shared memory", "tcp"])
@pytest.mark.parametrize("admit_after", [1, 2])
def test_a_pull_right_after_a_step_sees_all_its_updates(variables, admit_after):
    """A pull follows each step at once, and shares some keys with it."""
    vocabulary, dim, workers = 30_000, 32, 2

    def draw(step, worker):
        random = np.random.default_rng([step, worker])
        indices = random.integers(vocabulary, size=random.choice([50, 3000, 20_000]))
        return indices, random.integers(-4, 5, (len(indices), dim)).astype(np.float32)

    steps = [[draw(step, worker) for worker in range(workers)] for step in range(20)]
    keys = spread(range(vocabulary))

    def work(job):
        table = counter(job, dim=dim, admit_after=admit_after)
        pulled = []
        for indices, gradients in (batches[job.index] for batches in steps):
            pulled.append(table.pull(keys[indices]))
            table.push(keys[indices], gradients)
            job.step()

        weights = np.zeros((vocabulary, dim), np.float32)
        pull_counts = np.zeros(vocabulary, np.int64)
        for batches, rows in zip(steps, pulled, strict=True):
            assert (rows == weights[batches[job.index][0]]).all()
            for indices, _ in batches:
                pull_counts[np.unique(indices)] += 1
            for indices, gradients in batches:
                admitted = pull_counts[indices] >= admit_after
                np.subtract.at(weights, indices[admitted], gradients[admitted] / workers)
        assert len(table) == (pull_counts >= admit_after).sum()

    run(work, workers=workers, variables=variables)


def test_the_last_step_of_a_worker_that_closes_is_whole():
    keys = np.arange(100_000)
    closed = ranks.Latch()

    def work(job):
        table = counter(job, dim=64)
        if job.index == 0:
            table.push(keys, ones(table, keys, 2))
        job.step()
        if job.index == 0:
            job.close()
            closed.arrive()
        else:
            closed.wait()
            assert (table.pull(keys) == -1).all()

    run(work, workers=2)


@on_workers(mode="async")
def test_no_memory_is_reused_before_the_server_is_done_with_it(job):
    table = counter(job, dim=256)
    keys = np.arange(512)
    first = table.pull(keys)
    ranks.stop(job.pids[0])
    table.prefetch(keys)  # Dropped, but the server will still write its rows.
    for power in range(20):
        table.push(keys, ones(table, keys, 2**power))
    os.kill(job.pids[0], signal.SIGCONT)
    assert (table.pull(keys) == 1 - 2**20).all()
    assert not first.any()


@pytest.mark.parametrize("request_kind", ["prefetch", "push"])
def test_a_worker_that_dies_with_a_shared_batch_pending_is_named(request_kind):
    def main(_):
        job = ps.init(mode="async")
        if job.is_server:
            with pytest.raises(plait.PeerError, match=r"rank 1 .* died"):
                job.serve()
            return
        table = counter(job, dim=256)
        keys = np.arange(512)
        ranks.stop(job.pids[0])
        table.push(keys, ones(table, keys)) if request_kind == "push" else table.prefetch(keys)
        ranks.die()

    with ranks.Job(2) as job:
        server, worker = job.start(main)
        ranks.eventually(worker.ended, "the worker's death")
        server.send(signal.SIGCONT)
        job.results()
