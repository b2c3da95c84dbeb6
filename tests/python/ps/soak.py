"""Kills and replaces the servers of a training job, and checks that no bit changes.

    PYTHONPATH=tests/python python -m ps.soak [--kills 500] [--hosts 3] [--seed 0]

A seed fixes the victims and the delays; the scheduler decides the rest.
"""

import argparse
import collections
import contextlib
import hashlib
import mmap
import random
import statistics
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path

import numpy as np

import plait.ps
from hosts.cluster import virtual_hosts
from ps.jobs import batch, spread
from ranks import Job, eventually

SERVERS, WORKERS = 3, 2
VOCABULARY, DIM = 20_000, 32


class Progress:
    """What the first worker and the launcher tell each other, in memory that both share."""

    def __init__(self, last_step=2**62):
        self._numbers = np.frombuffer(mmap.mmap(-1, 24), np.int64)
        self.last_step = last_step

    def _field(index):  # noqa: N805
        return property(
            lambda self: int(self._numbers[index]),
            lambda self, value: self._numbers.__setitem__(index, value),
        )

    step = _field(0)
    last_replicated_step = _field(1)  # The last step after which every row had two copies.
    last_step = _field(2)


def train(job, folder, progress):
    """Uses most features, and returns a digest of all that it has read, and each step's time."""
    items = job.table("items", DIM, optimizer=plait.ps.Adam(0.01))
    rare = job.table("rare", 5, optimizer=plait.ps.Adagrad(0.1), admit_after=2, dtype="bfloat16")
    dense = job.table("dense", 3, optimizer=plait.ps.RowwiseAdagrad(0.1), rows=100)
    digest, seconds = hashlib.sha256(), []

    def draw(step):
        return batch((step, job.index), DIM, [10, 1500][step % 2], VOCABULARY)

    upcoming = items.prefetch(draw(0)[0])
    for step in range(2**62):
        start = time.perf_counter()
        keys, noise = draw(step)
        rows = upcoming.wait()
        upcoming = items.prefetch(draw(step + 1)[0])
        items.push(keys, rows + noise)
        rare.push(keys, (rare_rows := rare.pull(keys)) + noise[:, :5])
        dense.push(None, dense.pull() + noise[0, :3])
        job.step()
        digest.update(rows.tobytes() + rare_rows.tobytes())
        seconds.append(time.perf_counter() - start)
        if step % 20 == 9:
            digest.update(b"%d" % rare.evict(max_age=30))
        if step % 20 == 19:
            job.save(folder, delta=step % 100 != 19)
        if step % 60 == 59:
            job.load(folder)
        if job.is_first_worker:
            progress.step = step
            if job.copies() == 2:
                progress.last_replicated_step = step
        is_last = np.array([step >= progress.last_step], np.int64)
        job.worker_group.all_reduce(is_last, op="max")
        if is_last[0]:
            break
    for table in (items, rare):
        digest.update(table.pull(spread(range(VOCABULARY)), create=False).tobytes())
        digest.update(b"%d" % len(table))
    return step, digest.hexdigest(), seconds


def serve_or_train(folder, progress, servers):
    with plait.ps.init(servers=servers, replicas=min(servers, 2)) as job:
        return train(job, folder, progress) if job.is_worker else job.serve()


def disturb(job, start, progress, kills, seed):
    """Kills servers that the job can do without, and returns the counts of what happened."""
    rng, counts = random.Random(seed), collections.Counter()
    servers = job.processes[:SERVERS]

    def await_replicas():
        def is_replicated():
            assert not any(each.failed() for each in job.processes), job.report()
            return progress.last_replicated_step > since

        since = progress.step + 1
        eventually(is_replicated, "every row to have two copies")

    await_replicas()
    while counts.total() < kills:
        time.sleep(rng.uniform(0, 0.03))
        index, kind = rng.randrange(SERVERS), "a server"
        while True:
            job.remove(servers[index])
            counts[kind] += 1
            time.sleep(rng.choice([0, 0.02]))
            servers[index] = start(index, PLAIT_JOIN_ONLY=1)
            if rng.random() < 0.7:
                break
            kind = "a replacement that had just started"
            time.sleep(rng.uniform(0, 0.15))
        await_replicas()
    return counts


def run(kills, host_count=1, seed=0):
    """Returns the disturbed run's and the undisturbed run's (steps, digest)s, and a summary."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        hosts = stack.enter_context(virtual_hosts(host_count)) if host_count > 1 else None
        where = ",".join(host.name for host in hosts) + ":29400" if hosts else uuid.uuid4().hex
        variables = {"PLAIT_JOIN": where, "PLAIT_SECRET": uuid.uuid4().hex}
        if hosts:
            variables |= {"PLAIT_JOB": None, "PLAIT_LEADER": f"{hosts[0].name}:29500"}
        progress = Progress()
        with Job(SERVERS + WORKERS, **variables) as job:

            def start(rank, **more):
                host = hosts[rank % host_count] if hosts else None
                main = partial(serve_or_train, folder / "a", progress, SERVERS)
                return job.fork(rank, main, host=host, **more)

            workers = [start(rank) for rank in range(job.size)][SERVERS:]
            counts = disturb(job, start, progress, kills, seed)
            progress.last_step = 0
            job.wait()
            disturbed = [worker.result() for worker in workers]
        with Job(1 + WORKERS) as job:
            progress = Progress(disturbed[0][0])
            job.fork_all(lambda _: serve_or_train(folder / "b", progress, servers=1))
            calm = job.results(timeout=3600)[1:]
    seconds = disturbed[0][2]
    summary = (
        f"kills of {dict(counts)} in {len(seconds)} steps; a step took "
        f"{1e3 * statistics.median(seconds):.1f} ms, and at most {1e3 * max(seconds):.0f} ms"
    )
    return [each[:2] for each in disturbed], [each[:2] for each in calm], summary


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--hosts", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    found, expected, text = run(arguments.kills, arguments.hosts, arguments.seed)
    print(text)
    raise SystemExit(0 if found == expected else f"the bits differ: {found}, not {expected}")
