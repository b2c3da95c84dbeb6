"""Ranks that run out of file descriptors."""

import json
import os
import resource
from contextlib import suppress

import numpy as np
import pytest

import plait
from hosts.cluster import FORCED_TCP
from live_status import await_status, states, status
from ranks import HANG_TIMEOUT, Job, Latch, assert_usable, eventually


def limit_that_leaves(count):
    """The RLIMIT_NOFILE under which this process can open exactly `count` more files."""
    free = [os.dup(1) for _ in range(count + 1)]
    for fd in free:
        os.close(fd)
    return free[-1]


def exhaust_descriptors_until(exhausted, restore):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1, limits[1]))  # Closing files frees none.
    exhausted.arrive()
    restore.wait()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def await_warning(process):
    eventually(lambda: "ulimit -n" in process.output(), "a warning")


def starts_with(descriptors, victim, variables, timeout=0.2):
    """Whether the job ran. If not, the victim must have named the cause, and no rank crashed."""

    def main(rank):
        if rank == victim:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit_that_leaves(descriptors),) * 2)
        with suppress(plait.Error), plait.init(timeout=timeout) as context:
            assert_usable(context.world)
            return True

    with Job(3, **variables) as job:
        processes = job.fork_all(main)
        if all(job.results()):
            return True
        if "Too many open files" in processes[victim].output():
            return False
    assert timeout < HANG_TIMEOUT / 4, f"a start with {descriptors} descriptors failed in silence"
    return starts_with(descriptors, victim, variables, 2 * timeout)  # It may only have been slow.


@pytest.mark.parametrize("variables", [{}, FORCED_TCP], ids=["shm", "tcp"])
@pytest.mark.parametrize("victim", [0, 2])
def test_init_names_the_shortage_at_every_descriptor_limit(victim, variables):
    enough = next(count for count in range(100) if starts_with(count, victim, variables))
    assert enough > 5


def test_connections_are_accepted_again_after_a_shortage():
    exhausted, restore, done = Latch(), Latch(), Latch()

    def body(world):
        if world.rank == 1:
            exhaust_descriptors_until(exhausted, restore)
            x = np.empty(1)
            world.recv(x, 3)
            assert x[0] == 7
            done.arrive()
        elif world.rank == 3:
            exhausted.wait()
            world.send(np.full(1, 7.0), 1)  # These two have not talked before.
        done.wait()

    with Job(5, **FORCED_TCP) as job:
        processes = job.start(body)
        await_warning(processes[1])
        restore.arrive()
        job.results()
        assert processes[1].output().count("\n") == 1


def test_status_answers_again_after_a_shortage():
    exhausted, restore, done = Latch(), Latch(), Latch()

    def body(_world):
        exhaust_descriptors_until(exhausted, restore)
        done.wait()

    with Job(1) as job:
        (process,) = job.start(body)
        exhausted.wait()
        (unanswered,) = json.loads(status(process, "--json"))["jobs"]
        assert states(unanswered) != ["running"]
        await_warning(process)
        restore.arrive()
        await_status(process, lambda seen: states(seen) == ["running"])
        done.arrive()
        job.results()
