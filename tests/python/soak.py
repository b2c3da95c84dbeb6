"""Kills a rank at a random moment, many times, and checks that the others recover.

    python tests/python/soak.py [--trials 1000] [--seed 0]

A seed fixes a trial's ranks, calls, victim and delay; the scheduler decides the rest.
"""

import argparse
import collections
import itertools
import mmap
import random
import sys
import time

import numpy as np

import plait
from ranks import Job, Latch, assert_released, held_resources

COUNTS = [0, 1, 7, 500, 9_000, 70_000, 300_000]
START_TIMEOUT = 1  # Only a timeout detects a rank that died before it connected to any other.
TIMEOUT = 30


def values(member, salt, count):
    return np.arange(count, dtype=np.int32) * (member + 1) + salt


def all_reduce(group, rng, salt, count):
    x = (plait.init().empty if rng.random() < 0.3 else np.empty)(count, np.int32)
    x[:] = values(group.members[group.rank], salt, count)
    group.all_reduce(x, async_op=True).wait() if rng.random() < 0.3 else group.all_reduce(x)
    assert np.array_equal(x, sum(values(member, salt, count) for member in group.members))


def broadcast(group, rng, salt, count):
    root, sent = rng.randrange(group.size), values(0, salt, count)
    x = sent.copy() if group.rank == root else np.zeros_like(sent)
    if rng.random() < 0.5:
        group.broadcast(x, root)
    else:
        x = group.broadcast(
            x if group.rank == root else None, key="b", is_source=group.rank == root
        )
    assert np.array_equal(x, sent)


def all_to_all(group, rng, salt, count):
    count, ranks = count // group.size, range(group.size)
    got = np.zeros((group.size, count), np.int32)
    group.all_to_all(got, [values(group.rank, salt + peer, count) for peer in ranks])
    assert np.array_equal(got, [values(peer, salt + group.rank, count) for peer in ranks])


def keyed(group, rng, salt, count):
    arrays = [values(0, salt + index, count // 4) for index in range(4)]
    order = random.Random(salt + group.rank).sample(range(4), 4)
    for work in [group.all_reduce(arrays[i], key=f"key/{i}", async_op=True) for i in order]:
        work.wait()
    for index, x in enumerate(arrays):
        assert np.array_equal(x, group.size * values(0, salt + index, count // 4))


def ring(group, rng, salt, count):
    left, got = (group.rank - 1) % group.size, np.zeros(count, np.int32)
    work = group.send(values(group.rank, salt, count), (group.rank + 1) % group.size, async_op=True)
    group.recv(got, left)
    work.wait()
    assert np.array_equal(got, values(left, salt, count))


CALLS = [all_reduce, all_reduce, broadcast, all_to_all, keyed, ring]


class Trial:
    """One job, whose victim is killed in `phase`, `delay` seconds after `armed` opens."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.seed = seed
        self.size = rng.randint(3, 5)
        self.victim = rng.randrange(self.size)
        self.phase = rng.choices(["calls", "forming", "shrink", "start"], [11, 4, 3, 2])[0]
        self.delay = rng.uniform(0, 0.004 if self.phase == "start" else 0.02)
        self.armed = Latch(1 if self.phase == "start" else self.size)
        self.survivors = [rank for rank in range(self.size) if rank != self.victim]
        self.killed_at = np.frombuffer(mmap.mmap(-1, 8), np.float64)  # Shared with the ranks.

    def step(self, group, number):
        rng = random.Random(f"{self.seed}/{number}")
        rng.choice(CALLS)(group, rng, rng.randrange(1000), rng.choice(COUNTS))

    def work_until_the_death(self, group):
        """Returns the group to shrink, or a shrunken group that already lacks the victim."""
        for number in itertools.count():
            try:
                if self.phase == "shrink":
                    group = group.shrink()
                    if self.victim not in group.members:
                        return group
                elif self.phase == "forming":
                    order = random.Random(number).sample(range(group.size), group.size)
                    inner = group.subgroup(order) if number % 2 else group.split(0)
                    inner.barrier()
                else:
                    self.step(group, number)
            except plait.PeerError as error:
                self.check_blame(error)
                return group

    def check_blame(self, error):
        assert self.killed_at[0] > 0, f"an error before the kill: {error}"
        assert error.ranks == [self.victim], f"blames {error.ranks}: {error}"
        assert f"rank {self.victim}" in str(error), str(error)

    def check_failed_start(self, error):
        assert self.phase == "start", str(error)
        # A rank that comes after the leader has given up can only blame the leader.
        assert {self.victim, 0} & set(error.ranks), f"blames {error.ranks}: {error}"

    def run_until_recovered(self, rank):
        """Returns the seconds from the kill to this rank's error, or None if init() failed."""
        if rank == self.victim and self.phase == "start":
            self.armed.arrive()
        try:
            context = plait.init(timeout=START_TIMEOUT if self.phase == "start" else TIMEOUT)
        except (plait.PeerError, plait.TimeoutError) as error:
            self.check_failed_start(error)
            return None
        with context:
            context.world.timeout = TIMEOUT
            if self.phase != "start":
                self.armed.arrive(rank)
            group = self.work_until_the_death(context.world)
            noticed_at = time.monotonic()
            while self.victim in group.members:
                group = group.shrink()
            # Only at the start may others be missing: those whose init failed.
            assert self.phase == "start" or group.members == self.survivors, group.members
            for number in range(5):
                self.step(group, -1 - number)
            group.barrier()
        return noticed_at - self.killed_at[0]

    def run_rank(self, rank):
        before = held_resources()
        seconds = self.run_until_recovered(rank)
        assert_released(before)
        return seconds

    def run(self):
        with Job(self.size) as job:
            ranks = job.fork_all(self.run_rank)
            self.armed.wait()
            time.sleep(self.delay)
            self.killed_at[0] = time.monotonic()
            ranks[self.victim].kill()
            return [seconds for seconds in job.results(TIMEOUT) if seconds is not None]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=1000, help="how many kills (default 1000)")
    parser.add_argument("--seed", type=int, default=0, help="the first trial's seed (default 0)")
    options = parser.parse_args(arguments)

    start, phases, latencies = time.monotonic(), collections.Counter(), []
    failures = failed_starts = 0
    for seed in range(options.seed, options.seed + options.trials):
        trial = Trial(seed)
        phases[trial.phase] += 1
        try:
            seconds = trial.run()
        except AssertionError as error:
            failures += 1
            print(f"seed {seed}: rank {trial.victim} of {trial.size} in {trial.phase}: {error}")
            continue
        latencies += seconds
        failed_starts += not seconds

    print(f"{options.trials} trials in {time.monotonic() - start:.0f} s, {failures} failed")
    print("killed during " + ", ".join(f"{phase}: {n}" for phase, n in phases.most_common()))
    print(f"{failed_starts} jobs lost their rank before they had formed, and raised from init()")
    if latencies:
        median, worst = np.median(latencies) * 1e3, max(latencies) * 1e3
        print(f"from kill to error: median {median:.1f} ms, worst {worst:.1f} ms")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
