"""`plait status` shows the ranks of other hosts, which a rank of its own host asks."""

import signal
import socket
import struct
from collections import Counter

import numpy as np
import pytest

from hosts.cluster import cluster
from live_status import await_status, functions, main_stacks, spans, states, status
from plait.status._connection import Question, Topic, ask
from plait.status._query import query_jobs
from ranks import Job, Latch, assert_usable


def until(latch):
    return lambda _world: latch.wait()


def all_running(job):
    return states(job) == ["running"] * job["size"]


def test_a_cycle_across_hosts_with_stacks_and_a_trace(tmp_path):
    def in_its_own_code():
        Latch().wait()

    def body(world):
        for _ in range(1000):
            world.barrier()
        if world.rank == 4:
            in_its_own_code()
        world.recv(np.ones(1), [2, 4, 3, 0][world.rank])

    with cluster([2, 1, 2], PLAIT_TRACE=tmp_path / "final") as job:
        process, host = job.start(body)[2], job.hosts[1]
        seen = await_status(
            process, lambda job: job["cycles"] and job["stragglers"] == [4], "--stacks", host=host
        )
        assert "1 of 5 ranks are on this host" in status(process, host=host)
        assert "5 of 5 ranks" in status(process, "--trace", tmp_path / "live", host=host)
    assert [rank["pid"] for rank in seen["ranks"]] == [each.pid for each in job.processes]
    assert [rank["host"] for rank in seen["ranks"]] == [f"host{i}" for i in job.placement]
    assert [rank["local"] for rank in seen["ranks"]] == [False, False, True, False, False]
    assert [edge["rank"] for edge in seen["cycles"][0]] == [0, 2, 3]
    assert list(main_stacks(seen)) == [(4,), (0, 1, 2, 3)]
    assert "in_its_own_code" in functions(main_stacks(seen)[4,])
    barriers = Counter(span["pid"] for span in spans(tmp_path / "live", "barrier"))
    assert barriers == dict.fromkeys(range(5), 1000)


def test_stopped_ranks_hide_no_others_and_the_job_goes_on(tmp_path):
    go_on = Latch()

    def body(world):
        go_on.wait()
        assert_usable(world)

    with cluster([2, 3, 2, 1], PLAIT_TRACE=tmp_path / "final") as job:
        processes = job.start(body)
        process, host = processes[6], job.hosts[2]
        await_status(process, all_running, host=host)
        stopped = [0, 2, 3, 5, 7]  # The first rank of each host, and one more.
        for rank in stopped:
            processes[rank].stop()
        # No rank of the last host runs, so none can tell why it gives no answer.
        expected = ["stopped" if rank in stopped else "running" for rank in range(7)] + ["silent"]
        await_status(process, lambda job: states(job) == expected, host=host)
        text = status(process, "--trace", tmp_path / "live", host=host)
        assert "3 of 8 ranks" in text
        assert "ranks 0, 2, 3, 5 (stopped)" in text

        process.stop()
        assert "No rank of this host could ask ranks 0-4, 7" in status(process, host=host)
        for each in processes:
            each.send(signal.SIGCONT)
        go_on.arrive()
        job.results()


def test_ranks_that_are_gone_are_shown_as_such():
    leave = Latch()

    def body(world):
        (leave if world.rank == 2 else Latch()).wait()

    with cluster([2, 2, 2]) as job:
        processes = job.start(body)
        await_status(processes[5], all_running, host=job.hosts[2])
        leave.arrive()
        processes[2].result()
        processes[0].kill()
        processes[4].kill()
        expected = ["dead", "running", "left", "running", "dead", "running"]
        await_status(processes[5], lambda job: states(job) == expected, host=job.hosts[2])


def test_a_host_that_is_cut_off_is_silent_and_then_unreachable():
    with cluster([1, 1], PLAIT_HOST_TIMEOUT=5) as job:
        first, _ = job.start(until(Latch()))
        await_status(first, all_running, host=job.hosts[0])
        job.hosts.cut(job.hosts[1])
        for state in ("silent", "unreachable"):
            await_status(first, lambda job, s=state: states(job)[1] == s, host=job.hosts[0])


@pytest.mark.parametrize("fault", ["stop", "kill"])
def test_another_rank_relays_if_the_first_fails_after_it_has_reported(fault):
    with Job(3) as job:
        processes = job.start(until(Latch()))
        await_status(processes[0], all_running)
        (seen,) = query_jobs(processes[0].pid)
        seen.ranks[2].local = False
        getattr(processes[0], fault)()
        (answer,) = ask(seen, Question(Topic.REPORT), [2])
    assert (answer.state, answer.pid) == ("answered", processes[2].pid)


def test_a_malformed_request_ends_only_its_connection():
    def request(topic, first, bitmap):
        return struct.pack("<BQIiI", topic, 0, 0, first, 1) + bitmap

    with Job(2) as job:
        first, _ = job.start(until(Latch()))
        seen = await_status(first, all_running)
        packets = [request(3, 0, b"\1"), request(0, -1, b"\1"), request(0, 0, b"\4")]
        for packet in [*packets, request(0, 2**31 - 1, b"\2"), request(0, 0, b""), b"xx"]:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
                client.settimeout(30)
                client.connect(f"\0plait-status-{seen['id']}-0-2")
                assert client.recv(1 << 20).startswith(b"{")
                client.send(packet)
                assert client.recv(1 << 20) == b""
        await_status(first, all_running)
