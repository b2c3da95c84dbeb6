"""`plait status` shows the cycle in which ranks wait for one another."""

import io

import numpy as np
from rich.console import Console

from live_status import await_status, states, status
from plait.status import _model
from plait.status._cycles import find_holdups
from plait.status._view import render
from ranks import Job, Latch


def order(cycle):
    return [(edge["rank"], edge["waits_for"]) for edge in cycle]


def test_a_cycle_is_found_beside_a_straggler():
    def body(world):
        pairs = {"a": [0, 2], "b": [1, 2], "c[red]\x1b": [0, 1], "d": [3, 4]}
        groups = {n: world.subgroup(m, name=n) for n, m in pairs.items() if world.rank in m}
        if world.rank == 4:
            Latch().wait()
        groups[["a", "c[red]\x1b", "b", "d"][world.rank]].barrier()

    with Job(5) as job:
        first, *_ = job.start(body)
        seen = await_status(first, lambda job: job["cycles"] and job["stragglers"] == [4])
        text = status(first)
    (cycle,) = seen["cycles"]
    assert order(cycle) == [(0, 2), (2, 1), (1, 0)]
    assert [edge["group"] for edge in cycle] == ["a", "b", "c[red]\x1b"]
    assert seen["deadlocked"] == [0, 1, 2]
    assert all(isinstance(edge["call_site"], str) for edge in cycle)
    assert "Cycle: 0 -> 2 -> 1 -> 0" in text
    assert 'rank 1 waits for rank 0 in barrier(), collective #1 of "c[red]\\x1b"' in text
    assert "Straggler: rank 4" in text


def test_equal_receives_make_a_cycle_and_those_in_the_background_make_none():
    def body(world):
        work = world.recv(np.ones(1), world.rank ^ 1, async_op=True, timeout=60)
        work.wait() if world.rank < 3 else Latch().wait()

    with Job(4) as job:
        first, *_ = job.start(body)
        seen = await_status(first, lambda job: job["cycles"] and states(job)[2] == "waiting")
    assert list(map(order, seen["cycles"])) == [[(0, 1), (1, 0)]]


def job_of(waits, delay=0.0):
    """`waits` has, for each rank, the group of its barrier and the ranks that it waits for."""
    job = _model.Job("0" * 16, len(waits))
    for rank, (group, missing) in enumerate(waits):
        wait = {"subject": "collective #1", "group": group, "call": "barrier()", "seconds": 1.0}
        wait |= {"call_site": f"[b]\x1b{group}.py:7", "missing": missing, "awaited": True}
        job.ranks.append(_model.Rank(rank, state="waiting", waits=[wait] if missing else []))
    find_holdups(job, dict.fromkeys(range(job.size), delay))
    return job


def text_of(job):
    console = Console(file=io.StringIO(), width=200)
    console.print(render([job], [[]]))
    return console.file.getvalue()


def test_the_table_and_the_cycle_give_file_and_line():
    text = text_of(job_of([("a", [1]), ("b", [0])]))
    assert text.count("[b]\\x1ba.py:7") == 2
    assert 'of "b", at [b]\\x1bb.py:7' in text


def test_members_of_one_collective_and_waits_that_began_during_the_look_make_no_cycle():
    assert job_of([("a", [1, 2]), ("a", [0, 2]), ("a", [])]).cycles == []
    assert job_of([("a", [1]), ("b", [0])], delay=2).cycles == []


def test_a_large_job_gets_a_short_cycle_and_a_short_table():
    job = job_of([("a", list(range(768, 1024)))] * 512 + [("b", list(range(256)))] * 512)
    assert [[edge.rank for edge in cycle] for cycle in job.cycles] == [[0, 768]]
    assert len(text_of(job).splitlines()) < 15
    (ring,) = job_of([(str(rank), [(rank + 1) % 1024]) for rank in range(1024)]).cycles
    assert [edge.rank for edge in ring] == list(range(1024))
