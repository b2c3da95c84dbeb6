"""The trace that PLAIT_TRACE writes, and what `plait status` shows of a running job."""

import json
import os
import signal
import time

import numpy as np
import pytest

import plait
from live_status import await_status, states, status
from ranks import Job, Latch, run

ODD_NAME = 'a "b" \\ [red]\x1b[2J\n é'


def traced_job(path, size=2):
    def body(world):
        group = world.subgroup(list(range(size)), name=ODD_NAME)
        if world.rank == 1:
            time.sleep(0.05)
        group.all_reduce(np.ones(1000, np.float32))
        group.all_reduce(np.ones(3), key=ODD_NAME, async_op=True).wait()
        if world.rank < 2:
            (group.recv if world.rank else group.send)(np.ones(1 << 16), 1 - world.rank)

    run(size, body, PLAIT_TRACE=path)
    return json.loads(path.read_text())


def test_the_trace_is_one_timeline_of_all_ranks(tmp_path):
    events = traced_job(tmp_path / "a trace.json", 3)
    spans = [event for event in events if event["ph"] == "X"]
    calls = [span for span in spans if "float32[1000], sum), 4000 bytes" in span["args"]["detail"]]
    assert sorted(call["pid"] for call in calls) == [0, 1, 2]
    # The calls overlap, so the ranks share one clock.
    assert min(call["ts"] + call["dur"] for call in calls) > max(call["ts"] for call in calls)
    assert {span["pid"] for span in spans if span["cat"] == "message"} == {0, 1}
    assert sum("key " in span["args"]["detail"] for span in spans) == 3
    tracks = [event["args"]["name"] for event in events if event["name"] == "thread_name"]
    assert ODD_NAME in tracks


def test_the_trace_says_who_was_awaited(tmp_path):
    entered = Latch()

    def body(world):
        if world.rank == 1:
            entered.wait()
            time.sleep(0.01)
        work = world.barrier(async_op=True)
        entered.arrive()
        work.wait()

    run(2, body, PLAIT_TRACE=tmp_path / "trace")
    events = json.loads((tmp_path / "trace").read_text())
    waits = [event for event in events if event.get("cat") == "wait" and event["dur"] > 5000]
    assert (0, "wait for rank 1") in [(wait["pid"], wait["name"]) for wait in waits]


def test_a_trace_replaces_an_earlier_jobs(tmp_path):
    path = tmp_path / "trace.json"
    traced_job(path, 3)
    os.utime(path, (0, time.time() - 1))
    assert {event["pid"] for event in traced_job(path, 2)} == {0, 1}


def test_a_trace_keeps_the_latest_events(tmp_path):
    def body(world):
        for _ in range(200_100):
            world.barrier()

    run(1, body, PLAIT_TRACE=tmp_path / "trace")
    text = (tmp_path / "trace").read_text()
    assert text.count('"ph":"X"') == 200_000
    assert "without its first" in text
    assert "#200100" in text


def test_a_trace_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    def main():
        with pytest.raises(plait.ArgumentError, match=r"PLAIT_TRACE.*No such file"):
            plait.init()

    with Job(1, PLAIT_TRACE=tmp_path / "missing/trace") as job:
        job.fork(0, main).result()


def test_status_names_the_straggler_even_if_it_is_stopped():
    go_on = Latch()

    def body(world):
        group = world.subgroup([0, 1, 2], name=ODD_NAME)
        if world.rank == 1:
            go_on.wait()
        work = group.all_reduce(np.ones(5, np.float32), async_op=world.rank == 2)
        if work:
            work.wait()

    def settled(job):  # Rank 0 lists rank 2 as missing too, until it wakes and sees its call.
        groups = [group for rank in job["ranks"] for group in rank["groups"]]
        missing = [call["missing"] for group in groups for call in group["calls"]]
        return states(job) == ["waiting", "running", "waiting"] and missing == [[1], [1]]

    with Job(3) as job:
        processes = job.start(body)
        seen = await_status(processes[0], settled)
        assert seen["stragglers"] == [1]
        assert [rank["pid"] for rank in seen["ranks"]] == [process.pid for process in processes]
        for rank in (0, 2):
            (group,) = [g for g in seen["ranks"][rank]["groups"] if g["name"] == ODD_NAME]
            (call,) = group["calls"]
            assert call["call"] == "all_reduce(float32[5], sum)"
            assert 0 < call["seconds"] < 60

        processes[1].stop()
        table = status(processes[0])
        assert "stopped" in table
        assert "Straggler: rank 1" in table
        assert "[red]\\x1b[2J" in table
        processes[1].send(signal.SIGCONT)
        go_on.arrive()
        job.results()
        assert "No job" in status(processes[0])


def test_status_shows_ranks_that_wait_for_one_another():
    with Job(2) as job:
        processes = job.start(lambda world: world.recv(np.ones(1), 1 - world.rank, tag=7))
        seen = await_status(processes[0], lambda j: states(j) == ["waiting"] * 2)
    assert (seen["stragglers"], seen["deadlocked"]) == ([], [0, 1])
    assert "tag 7" in seen["ranks"][0]["groups"][0]["calls"][0]["subject"]
