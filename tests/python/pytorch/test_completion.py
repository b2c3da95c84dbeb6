"""When a call counts as finished: for barriers, callbacks, timed waits and teardown."""

import contextlib
import json
import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import plait.torch
from ranks import eventually, interrupt_soon

from .helpers import (
    SHORT,
    assert_usable,
    cpu_backend,
    issue_before_peer,
    needs_torch,
    store_barrier,
    store_signal,
    store_wait,
)
from .jobs import TIMEOUT, distributed_test, on_gloo_and_plait

BRIEF = timedelta(milliseconds=10)


@on_gloo_and_plait(2)
def test_a_barrier_finishes_earlier_calls():
    for barrier in [dist.barrier, lambda: dist.barrier(async_op=True).wait()] * 10:
        sparse, repeated = torch.ones(1000).to_sparse(), torch.zeros(1)
        dist.all_reduce(sparse, async_op=True)
        dist.all_gather([repeated] * 2, torch.ones(1), async_op=True)
        chained = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: 7)
        barrier()
        assert chained.done()
        assert sparse.values().eq(2).all()
        assert repeated.item() == 1


@on_gloo_and_plait(2)
def test_finished_work_has_run_its_callbacks():
    def poll(work):
        while not work.is_completed():
            time.sleep(0)

    for await_end in [poll, lambda work: work.wait()] * 10:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        chained = work.get_future().then(lambda _: time.sleep(0.001))
        await_end(work)
        assert chained.done()


def wait_in_a_callback(later_call):
    def issue():
        f1 = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        f2 = later_call(async_op=True).get_future()
        return f1.then(lambda _: f2.wait() is not None)

    assert issue_before_peer(issue).wait()


@distributed_test(2)
def test_a_callback_may_wait_for_a_later_future():
    wait_in_a_callback(lambda **how: dist.all_reduce(torch.ones(1), **how))


@distributed_test(2)
def test_the_timeout_frees_a_callback_that_waits_for_a_later_barrier():
    """The barrier in turn waits for the callback."""
    store_barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=5))
    wait_in_a_callback(dist.barrier)
    dist.group.WORLD.set_timeout(TIMEOUT)
    store_barrier()
    assert_usable()


@distributed_test(3)
def test_the_calls_of_callbacks_keep_their_order_when_one_is_overtaken():
    def reduce_twice(future):
        x = future.value()[0]
        if dist.get_rank() == 1 and x.item() == 2:
            overtaken.wait()
        elif dist.get_rank() == 1:
            threading.Timer(0.1, overtaken.set).start()  # By then this callback has made its call.
        for _ in range(2):
            dist.all_reduce(x, group=pair, async_op=True).get_future().wait()
        return x.item()

    # A third rank holds both calls back until the others have attached their callbacks.
    pair, overtaken = dist.new_group([0, 1]), threading.Event()
    if dist.get_rank() == 2:
        store_barrier()
        for _ in range(2):
            dist.all_reduce(torch.tensor([0]))
        return
    works = [dist.all_reduce(torch.tensor([value]), async_op=True) for value in (1, 100)]
    futures = [work.get_future().then(reduce_twice) for work in works]
    store_barrier()
    assert [future.wait() for future in futures] == [8, 800]


@on_gloo_and_plait(2)
def test_a_callback_that_waits_in_another_group_holds_up_no_barrier():
    other = dist.new_group()

    def issue():
        future = dist.all_reduce(torch.ones(1), group=other, async_op=True).get_future()
        return future.then(lambda _: assert_usable(other)) if dist.get_rank() == 0 else future

    blocked = issue_before_peer(issue)
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    dist.barrier()
    assert future.done()
    dist.barrier()
    if dist.get_rank() == 1:
        assert_usable(other)
    blocked.wait()
    dist.barrier(other)  # Gloo aborts if the callback is the last to hold its group.


@pytest.mark.parametrize("ending", ["poll", "future"])
@on_gloo_and_plait(2)
def test_an_asynchronous_barrier_ends_after_earlier_callbacks(ending):
    def issue():
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        return future.then(lambda _: time.sleep(0.4))  # Long enough to be overtaken.

    chained = issue_before_peer(issue)
    barrier = dist.barrier(async_op=True)
    if ending == "future":
        barrier.get_future().wait()
    else:
        eventually(barrier.is_completed, "the barrier to end")
    assert chained.done()


@on_gloo_and_plait(2)
def test_other_threads_run_while_a_callback_asks_for_a_future():
    """Rank 1 joins the second call only once rank 0's main thread has seen it unfinished."""
    asking, works = threading.Event(), []

    def ask(_):
        works.append(dist.all_reduce(torch.ones(1), async_op=True))
        asking.set()
        return works[0].get_future()

    if dist.get_rank() == 0:
        chained = dist.barrier(async_op=True).get_future().then(ask)
        store_signal("issued")
        asking.wait()
        assert not works[0].is_completed()
        store_signal("main thread ran")
        assert chained.wait().wait()[0].item() == 2
    else:
        store_wait("issued")
        dist.barrier()
        store_wait("main thread ran")
        dist.all_reduce(torch.ones(1))


@on_gloo_and_plait(2)
def test_a_call_outlives_a_wait_that_expires():
    def expire(work):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="Operation timed out"):
                work.wait(BRIEF)

    x = torch.ones(1)
    assert issue_before_peer(lambda: dist.all_reduce(x, async_op=True), expire).wait(TIMEOUT)
    assert x.item() == 2
    assert_usable()


@distributed_test(2)
def test_an_expired_wait_blames_a_rank_only_until_it_comes():
    if dist.get_rank() == 0:
        work = dist.irecv(torch.zeros(1), 1)
        with pytest.raises(dist.DistBackendError, match="for rank 1; the call goes on"):
            work.wait(BRIEF)
        assert plait.torch.failed_ranks() == [1]
        store_signal("expired")
        work.wait()
        assert plait.torch.failed_ranks() == []
    else:
        store_wait("expired")
        dist.send(torch.ones(1), 0)


@distributed_test(2)
def test_ctrl_c_ends_a_timed_wait_and_a_destroy():
    for wait in (lambda work, _: work.wait(TIMEOUT), lambda _, g: dist.destroy_process_group(g)):
        group = dist.new_group()
        if dist.get_rank() == 0:
            work = dist.barrier(group, async_op=True)
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                interrupt_soon()
                wait(work, group)
            assert work.is_completed()
    store_barrier()


@distributed_test(2)
def test_destroy_finishes_a_collective_for_a_late_peer():
    x = torch.full((1 << 20,), float(dist.get_rank() == 0))
    if dist.get_rank() == 0:
        dist.broadcast(x, 0, async_op=True)
        dist.destroy_process_group()
    else:
        time.sleep(2.5)  # Later than an exit would wait for.
        dist.broadcast(x, 0)
        assert x.eq(1).all()


@distributed_test(2)
def test_destroy_waits_no_longer_than_the_timeout():
    group = dist.new_group()
    if dist.get_rank() == 0:
        group.set_timeout(SHORT)
        work = dist.barrier(group, async_op=True)
        dist.destroy_process_group(group)
        with pytest.raises(dist.DistBackendError, match="Timed out waiting 200ms"):
            work.wait()
    store_barrier()


@distributed_test(2)
def test_a_timeout_in_the_options_applies():
    if dist.get_rank() == 0:
        cpu_backend()._set_default_timeout(2 * TIMEOUT)
        assert cpu_backend().options._timeout == 2 * TIMEOUT
        cpu_backend().options._timeout = SHORT
        with pytest.raises(dist.DistBackendError, match="Timed out waiting 200ms"):
            dist.barrier()
    store_barrier()


def recorded_states():
    dump = torch._C._distributed_c10d._dump_fr_trace_json(backend="plait")
    return [entry["state"] for entry in json.loads(dump).get("entries", [])]


@needs_torch(2, 16)
@distributed_test(2)
def test_the_flight_recorder_runs_on_request_and_has_true_states():
    for backend in ("plait", "cpu:plait,cuda:gloo"):
        assert_usable(dist.new_group(backend=backend))
    assert recorded_states() == []

    os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
    group = dist.new_group()
    assert_usable(group)
    dist.barrier(group)

    def unfinished(_):
        assert recorded_states() == ["completed", "completed", "scheduled"]

    issue_before_peer(lambda: dist.barrier(group, async_op=True), unfinished).wait()
    assert recorded_states() == ["completed"] * 3


@distributed_test(2)
def test_watching_a_receive_does_not_start_its_timeout():
    os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
    watched, other = dist.new_group(), dist.new_group()
    x = torch.zeros(2)
    if dist.get_rank() == 0:
        watched.set_timeout(BRIEF)
        dist.irecv(x[:1], 1, watched)  # Its handle is dropped.
        work = dist.irecv(x[1:], 1, watched)
        other.set_timeout(SHORT)
        with contextlib.suppress(dist.DistBackendError):
            dist.barrier(other)  # A longer timeout passes.
        watched.set_timeout(TIMEOUT)
        store_signal("waited")
        work.wait()
        assert x.tolist() == [1, 1]
    else:
        store_wait("waited")
        for _ in range(2):
            dist.send(torch.ones(1), 0, watched)
