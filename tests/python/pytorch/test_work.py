"""The backend's Work handles, their futures, and its profiler events."""

import gc
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from ranks import eventually

from .helpers import (
    all_gather_single,
    assert_equal,
    assert_usable,
    issue_before_peer,
)
from .jobs import distributed_test


@distributed_test(2)
def test_work_completes_without_being_waited_on():
    def still_running(work):
        assert not work.is_completed()
        assert not work.get_future().done()

    x = torch.ones(4)
    work = issue_before_peer(lambda: dist.all_reduce(x, async_op=True), still_running)
    eventually(work.is_completed, "the call to end")
    assert x.tolist() == [2] * 4
    assert work.wait()
    assert work.get_future().value()[0].data_ptr() == x.data_ptr()
    assert work.result()[0].data_ptr() == x.data_ptr()
    assert work.get_future_result().wait() == 0


@distributed_test(2)
def test_a_callback_may_block_on_another_collective():
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    def chain():
        return dist.all_reduce(torch.ones(2), async_op=True).get_future().then(again).then(again2)

    def again2(future):
        return dist.all_reduce(future.value(), async_op=True).get_future().wait()[0]

    assert issue_before_peer(chain).wait().tolist() == [8, 8]


@distributed_test(2)
def test_a_future_carries_the_error():
    x = torch.ones(1 + dist.get_rank())
    work = dist.all_reduce(x, async_op=True)
    with pytest.raises(dist.DistBackendError, match="disagree"):
        work.get_future().wait()
    assert work.get_future_result().wait() == 2


@distributed_test(2)
def test_a_dropped_handle_keeps_its_tensor():
    count = 10_000_000  # Large enough that freeing it would unmap it.
    if dist.get_rank() == 0:
        dist.isend(torch.full((count,), 7.0), 1)
        gc.collect()
        dist.barrier()
    else:
        dist.barrier()
        x = torch.empty(count)
        dist.recv(x, 0)
        assert x.eq(7).all()
    dist.barrier()


@distributed_test(2)
def test_many_calls_in_flight_keep_their_order():
    x = torch.ones(1, dtype=torch.float64)
    futures = [dist.all_reduce(x, async_op=True).get_future() for _ in range(200)]
    dist.all_reduce(x)
    assert_equal(x, torch.tensor([2.0**201], dtype=torch.float64))
    torch.futures.wait_all(futures)


@distributed_test(2)
def test_finished_work_leaves_the_registry_of_compiled_graphs():
    x = torch.ones(1)
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x)
        work = dist.all_reduce(x, async_op=True)
        assert torch._C._distributed_c10d._get_work_registry_size() == 1
        work.wait()
        assert torch._C._distributed_c10d._get_work_registry_size() == 0
    assert x.item() == 4


@distributed_test(2)
def test_debugging_aids_take_blocking_and_asynchronous_calls():
    os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
    recorded = dist.new_group()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    for group in (recorded, dist.new_group()):
        assert_usable(group)
        dist.barrier(group)
        dist.barrier(group, async_op=True).wait()


@distributed_test(2)
def test_profiler_events():
    x = torch.ones(2, 3)
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(x)
        all_gather_single(torch.empty(4, 3), x, async_op=True).wait()
    events = [event for event in profile.events() if event.name.startswith("plait:")]
    assert [(event.name, event.input_shapes) for event in events] == [
        ("plait:all_reduce", [[2, 3]]),
        ("plait:all_gather", [[2, 3]]),
    ]
