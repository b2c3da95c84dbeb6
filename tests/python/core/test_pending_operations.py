"""The registry of pending operations, as timeouts, `plait status` and the trace report it."""

import itertools
import json
import re
import signal
import threading
from collections import defaultdict

import numpy as np
import pytest

import plait
from blocking_calls import await_waiting
from hosts.cluster import FORCED_TCP
from live_status import await_status, states, status
from plait import _core
from ranks import Job, Latch, assert_usable, eventually, on_ranks, run

TRANSPORTS = pytest.mark.parametrize("variables", [{}, FORCED_TCP], ids=["shm", "tcp"])


@TRANSPORTS
def test_a_timeout_and_its_warning_name_the_end_of_a_chain_of_waits(variables):
    formed, go, done = Latch(4), Latch(), Latch()

    def body(world):
        pairs = {low: world.subgroup([low, low + 1], name=f"pair {low}") for low in range(3)
                 if world.rank in (low, low + 1)}  # fmt: skip
        formed.arrive(world.rank)
        if world.rank == 1:
            pairs[1].recv(np.ones(1), 1)
        elif world.rank == 2:
            pairs[2].barrier()
        elif world.rank == 3:
            done.wait()
        go.wait()
        with pytest.raises(plait.TimeoutError) as raised:
            pairs[0].barrier(timeout=1.5)
        return str(raised.value), raised.value.ranks

    with Job(4, PLAIT_WARN_AFTER=1, **variables) as job:
        processes = job.start(body)
        formed.wait()
        await_waiting(processes[1], 2)
        await_waiting(processes[2], 3)
        go.arrive()
        text, ranks = processes[0].result()
        assert ranks == [3]
        for told in (text, processes[0].output()):
            assert re.search(
                r'"pair 0": held up by rank 3 \(.*\), rank 0 waited .* for rank 1', told
            )
            link = r'rank 2 waits for rank 3 in barrier\(\) at \S+, collective #1 of group "pair 2"'
            assert re.search(link, told)


def test_the_end_of_the_chain_is_found_behind_more_ranks_than_one_probe_asks():
    size, go, done = 20, Latch(), Latch()

    def body(world):
        if world.rank == size - 1:
            done.wait()
        elif world.rank > 0:
            world.recv(np.ones(1), size - 1)
        go.wait()
        with pytest.raises(plait.TimeoutError) as raised:
            world.barrier(timeout=1.5)
        return raised.value.ranks

    with Job(size) as job:
        processes = job.start(body)
        for process in processes[1:-1]:
            await_waiting(process, size - 1)
        go.arrive()
        assert processes[0].result() == [size - 1]


def test_a_rank_in_its_own_code_is_blamed_although_its_calls_are_pending():
    issued, done = Latch(), Latch()

    @on_ranks(3)
    def _(world):
        if world.rank == 0:
            issued.wait()
            with pytest.raises(plait.TimeoutError) as raised:
                world.recv(np.ones(1), 1, timeout=0.5)
            done.arrive()
            assert raised.value.ranks == [1]
            return
        pair = world.subgroup([1, 2])
        if world.rank == 1:
            pair.barrier(async_op=True)
            issued.arrive()
        done.wait()


def test_a_timeout_shows_a_cycle_across_groups():
    go = Latch()

    def body(world):
        groups = [world.subgroup([0, 1], name=name) for name in "ab"]
        if world.rank == 0:
            go.wait()
        with pytest.raises(plait.Error) as raised:
            groups[world.rank].barrier(timeout=None if world.rank else 1)
        return str(raised.value), raised.value.ranks

    with Job(2) as job:
        first, second = job.start(body)
        await_waiting(second, 0)
        go.arrive()
        text, ranks = first.result()
    assert ranks == [1]
    link = r'rank 1 waits for rank 0 in barrier\(\) at \S+, collective #1 of group "b"'
    assert re.search(link, text)


def test_status_shows_a_call_on_the_last_of_many_groups():
    def body(world):
        groups = [world.subgroup([0, 1], name=f"g{index}") for index in range(1600)]
        groups[-1].barrier() if world.rank == 0 else Latch().wait()

    def in_the_barrier(job):
        return [wait["call"] for wait in job["ranks"][0]["waits"]] == ["barrier()"]

    with Job(2) as job:
        first, _ = job.start(body)
        seen = await_status(first, in_the_barrier)
        assert (states(seen), seen["stragglers"]) == (["waiting", "running"], [1])
        assert 'collective #1 of "g1599"' in status(first)


def test_a_call_that_waits_for_an_instruction_warns_and_shows_in_status():
    release = Latch()

    def body(world):
        x = np.ones(3)
        plait.init().engine.submit(release.wait, writes=[x], name="load")
        world.all_reduce(x)

    with Job(1, PLAIT_WARN_AFTER=0.1) as job:
        (process,) = job.start(body)
        eventually(lambda: '"load"' in process.output(), "the warning")
        assert "all_reduce(float64[3], sum)" in status(process)
        release.arrive()
        job.results()


@TRANSPORTS
def test_a_signal_handler_may_call_the_group_that_its_thread_waits_in(variables):
    in_handler = Latch()

    def body(world):
        order = []

        def handle(*_):
            in_handler.arrive()
            world.barrier()
            order.append(("barrier", x.tolist()))

        x = np.full(2, world.rank + 1)
        signal.signal(signal.SIGUSR1, handle)
        if world.rank == 1:
            in_handler.wait()
        world.all_reduce(x)
        if world.rank == 1:
            handle()
        assert_usable(world)
        return order

    with Job(2, **variables) as job:
        first, _ = job.start(body)
        eventually(lambda: "all_reduce" in status(first), "the all_reduce")
        first.send(signal.SIGUSR1)
        assert job.results() == [[("barrier", [3, 3])]] * 2


def test_a_mismatch_with_a_late_rank_names_both_call_sites():
    go = Latch()

    def body(world):
        if world.rank == 1:
            go.wait()
        with pytest.raises(plait.MismatchError) as raised:
            world.all_reduce(np.ones(1 + world.rank))
        assert_usable(world)
        return str(raised.value)

    with Job(2) as job:
        first, _ = job.start(body)
        eventually(lambda: "all_reduce" in status(first), "the all_reduce")
        go.arrive()
        assert [text.count("test_pending_operations.py:") for text in job.results()] == [2, 2]


def test_many_asynchronous_collectives_do_not_hold_back_a_later_send():
    @on_ranks(2)
    def _(world):
        if world.rank == 1:
            world.recv(np.ones(1), 0)
        arrays = np.ones((3000, 1))
        works = [world.all_reduce(array, async_op=True) for array in arrays]
        if world.rank == 0:
            world.send(np.ones(1), 1)
        works[-1].wait()
        assert (arrays == 2).all()


def test_the_limit_on_pending_collectives_is_named():
    done = Latch()

    @on_ranks(2)
    def _(world):
        if world.rank == 1:
            return done.wait()
        first = world.barrier(async_op=True)
        for _ in range(65536):
            world.barrier(async_op=True)
        shortener = threading.Thread(target=pytest.raises, args=(plait.Error, first.wait, 0.3))
        shortener.start()
        beyond = world.barrier(async_op=True)
        assert "no more than its 65536 pending collectives" in str(beyond.error())
        shortener.join()
        return done.arrive()


def spans_by_track(path):
    tracks = defaultdict(list)
    events = json.loads(path.read_text())
    numbers = [event["tid"] for event in events if event["name"] == "thread_name"]
    assert len(numbers) == len(set(numbers))
    for event in events:
        if event["ph"] == "X":
            assert event["tid"] in numbers
            tracks[event["tid"]].append(event)
    return tracks


def test_groups_and_contexts_of_one_name_get_tracks_of_their_own(tmp_path):
    def body(world):
        other = _core.Context.open(world.rank, world.size, None, None)
        groups = [world, other.world(), world.subgroup([0, 1]), world.subgroup([0, 1])]
        order = list(enumerate(groups, 1))[:: 1 if world.rank else -1]
        for work in [group.all_reduce(np.ones(count), async_op=True) for count, group in order]:
            work.wait()
        other.close()

    run(2, body, PLAIT_TRACE=tmp_path / "trace")
    calls = [
        [span["args"]["detail"].partition(",")[0] for span in spans if span["name"] == "all_reduce"]
        for spans in spans_by_track(tmp_path / "trace").values()
    ]
    assert sorted(filter(None, calls)) == [[f"all_reduce(float64[{n // 2}]"] for n in range(2, 10)]


def test_spans_that_overlap_get_tracks_of_their_own(tmp_path):
    def body(_world):
        engine = plait.init().engine
        stream = engine.make_stream("loads", ordered=False)
        tokens = []
        for count in (1, 2, 3):  # They start and end in one order, so none lies within another.
            engine.submit(start=tokens.append, stream=stream, name="load")
            eventually(lambda count=count: len(tokens) == count, "the instruction to start")
        for done in tokens:
            done()
        engine.wait()

    run(1, body, PLAIT_TRACE=tmp_path / "trace")
    events = json.loads((tmp_path / "trace").read_text())
    numbers = [event["tid"] for event in events if event["args"].get("name") == "stream loads"]
    tracks = spans_by_track(tmp_path / "trace")
    assert [len(tracks[number]) for number in numbers] == [1, 1, 1]


def test_the_trace_shows_a_long_wait_of_any_kind(tmp_path):
    go = Latch()

    def body(world):
        if world.rank == 1:
            go.wait()
        plait.init().cluster_sync()

    def has_lasted(job):
        return any(
            w["subject"] == "cluster_sync" and w["seconds"] > 0.3 for w in job["ranks"][0]["waits"]
        )

    with Job(2, PLAIT_TRACE=tmp_path / "trace") as job:
        first, _ = job.start(body)
        await_status(first, has_lasted)
        go.arrive()
        job.results()
    spans = itertools.chain(*spans_by_track(tmp_path / "trace").values())
    waits = [
        (span["pid"], span["name"], span["args"]["detail"].rpartition(":")[0]) for span in spans
    ]
    assert (0, "wait for rank 1", f"cluster_sync at {__file__}") in waits
