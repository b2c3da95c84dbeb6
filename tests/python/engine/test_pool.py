"""plait.Pool: parallel loops and tasks, their failures, and the life of its threads."""

import threading

import numpy as np
import pytest

import plait
from ranks import HANG_TIMEOUT, Job, held_resources


def test_pieces_cover_the_range_once():
    counts = np.zeros(10_001, np.int64)

    def body(begin, end):
        assert begin % 7 == 0
        counts[begin:end] += 1

    with plait.Pool(3) as pool:
        pool.parallel_for(len(counts), body, grain=7)
        pool.parallel_for(0, body)
    assert (counts == 1).all()


def test_tasks_run_side_by_side_and_nest():
    barrier = threading.Barrier(2, timeout=HANG_TIMEOUT)
    seen = []
    with plait.Pool(2) as pool:

        def task():
            barrier.wait()
            pool.parallel_for(5, lambda begin, end: seen.extend(range(begin, end)))

        pool.run([task, task])
    assert sorted(seen) == sorted([*range(5)] * 2)


def test_every_failure_has_its_index_and_cause():
    ran = []

    def throw(error):
        raise error

    tasks = [
        lambda: ran.append(0),
        lambda: throw(ValueError("bad row")),
        lambda: False,
        lambda: throw(SystemExit(3)),
        lambda: OSError("returned"),
        lambda: ran.append(5),
    ]
    with plait.Pool(2) as pool, pytest.raises(plait.TaskError) as raised:
        pool.run(tasks)
    assert sorted(ran) == [0, 5]
    assert [(index, type(cause)) for index, cause in raised.value.failures] == [
        (1, ValueError),
        (2, plait.Error),
        (3, SystemExit),
        (4, OSError),
    ]
    assert f"task 1: ValueError: bad row ({__file__}:" in str(raised.value)


def test_an_interrupt_leaves_out_the_rest():
    ran = []

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        plait.Pool(1).run([interrupt, lambda: ran.append(1)])
    assert ran == []


def test_threads_start_on_need_and_end_on_request():
    def main():
        before = held_resources()["threads"]
        pool = plait.Pool(3, pin=True)
        extra = [held_resources()["threads"] - before]
        pool.parallel_for(9, lambda *_: None)
        extra.append(held_resources()["threads"] - before)
        with pytest.raises(plait.TaskError, match="while a call is using"):
            pool.run([pool.shutdown, pool.shutdown])
        pool.resize(2)
        return extra, pool.size

    with Job(1) as job:
        assert job.fork(0, main).result() == ([0, 2], 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own():
    def meet():
        barrier = threading.Barrier(2, timeout=HANG_TIMEOUT)
        pool.run([barrier.wait] * 2)
        return "met"

    with plait.Pool(2) as pool, Job(1) as job:
        pool.parallel_for(2, lambda *_: None)
        assert job.fork(0, meet).result() == "met"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: plait.Pool(-1), "threads is out of range"),
        (lambda: plait.Pool("2"), "threads must be an integer"),
        (lambda: plait.Pool().run([print, 3]), r"tasks\[1\] must be callable"),
        (lambda: plait.Pool().parallel_for(-1, print), "count must be at least 0"),
        (lambda: plait.Pool().parallel_for(1, print, grain=0), "grain must be at least 1"),
    ],
)
def test_wrong_arguments(call, cause):
    with pytest.raises(plait.ArgumentError, match=cause):
        call()
