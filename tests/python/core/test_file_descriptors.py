"""Ranks that run out of file descriptors."""

import json
import os
import resource
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import plait
from hosts.cluster import FORCED_TCP
from live_status import await_status, states, status
from ranks import PATIENCE, Job, Latch, assert_usable, eventually


def limit_that_leaves(count):
    free = [os.dup(1) for _ in range(count + 1)]
    for fd in free:
        os.close(fd)
    return free[-1]


def run_short_until(short, relief):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1, limits[1]))  # Even if some close meanwhile.
    short.arrive()
    relief.wait()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def await_warning(process):
    eventually(lambda: "ulimit -n" in process.output(), "a warning")


def starts_with(descriptors, victim, variables, timeout=0.2):
    """Says whether the job ran. If not, the victim has named the cause, and no rank has crashed."""

    def main(rank):
        if rank == victim:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit_that_leaves(descriptors),) * 2)
        with suppress(plait.Error), plait.init(timeout=timeout) as context:
            assert_usable(context.world)
            return True

    with Job(3, **variables) as job:
        processes = [job.fork(rank, partial(main, rank)) for rank in range(3)]
        if all(job.results()):
            return True
        if "Too many open files" in processes[victim].output():
            return False
    assert timeout < PATIENCE / 4, f"a start with {descriptors} descriptors failed in silence"
    return starts_with(descriptors, victim, variables, 2 * timeout)  # It may only have been slow.


@pytest.mark.parametrize("variables", [{}, FORCED_TCP], ids=["shm", "tcp"])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_start_names_the_shortage_wherever_it_strikes(victim, variables):
    enough = next(count for count in range(100) if starts_with(count, victim, variables))
    assert enough > 5


def test_connections_are_taken_again_after_a_shortage():
    short, relief, done = Latch(), Latch(), Latch()

    def body(world):
        if world.rank == 1:
            run_short_until(short, relief)
            x = np.empty(1)
            world.recv(x, 3)
            assert x[0] == 7
            done.arrive()
        elif world.rank == 3:
            short.wait()
            world.send(np.full(1, 7.0), 1)  # These two have not talked before.
        done.wait()

    with Job(5, **FORCED_TCP) as job:
        processes = job.start(body)
        await_warning(processes[1])
        relief.arrive()
        job.results()
        assert processes[1].output().count("\n") == 1


def test_status_answers_again_after_a_shortage():
    short, relief, done = Latch(), Latch(), Latch()

    def body(_world):
        run_short_until(short, relief)
        done.wait()

    with Job(1) as job:
        (process,) = job.start(body)
        short.wait()
        (unanswered,) = json.loads(status(process, "--json"))["jobs"]
        assert states(unanswered) != ["running"]
        await_warning(process)
        relief.arrive()
        await_status(process, lambda seen: states(seen) == ["running"])
        done.arrive()
        job.results()
