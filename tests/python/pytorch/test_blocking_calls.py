"""Every blocking call of the backend ends by its deadline and on Ctrl-C, and shows in status."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import plait.torch
from blocking_calls import BlockingCall, check_blocking_call

from .helpers import (
    SHORT,
    all_gather_single,
    reduce_scatter_single,
    start_backend,
    store_barrier,
)
from .jobs import distributed_test


def x(count=2):
    return torch.ones(count)


def destroy_with_a_call_pending(_):
    work = dist.barrier(async_op=True)
    dist.destroy_process_group()
    work.wait()


CALLS = {
    "new_group": lambda timeout: dist.new_group(timeout=timeout),
    "barrier": lambda _: dist.barrier(),
    "monitored_barrier": lambda timeout: dist.group.WORLD.monitored_barrier(timeout),
    "all_reduce": lambda _: dist.all_reduce(x()),
    "sparse all_reduce": lambda _: dist.all_reduce(x().to_sparse(), async_op=True),
    "reduce": lambda _: dist.reduce(x(), 0),
    "broadcast": lambda _: dist.broadcast(x(), 0),
    "all_gather": lambda _: all_gather_single(x(4), x()),
    "gather": lambda _: dist.gather(x(), [x(), x()], 0),
    "scatter": lambda _: dist.scatter(x(), [x(), x()], 0),
    "reduce_scatter": lambda _: reduce_scatter_single(x(), x(4)),
    "all_to_all": lambda _: dist.all_to_all_single(x(), x()),
    "send": lambda _: dist.send(x(), 1),
    "recv": lambda _: dist.recv(x(), 1),
    "wait": lambda _: dist.barrier(async_op=True).wait(),
    "timed wait": lambda timeout: dist.irecv(x(), 1).wait(timeout),
    "destroy_process_group": destroy_with_a_call_pending,
    "recover": lambda timeout: plait.torch.recover(timeout=timeout),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_blocking_call_is_bounded_and_visible(name, tmp_path):
    def prepare(rank, seconds):
        torch.set_num_threads(1)
        start_backend(tmp_path / os.environ["PLAIT_JOB"])
        dist.barrier()
        timeout = timedelta(seconds=seconds)
        dist.group.WORLD.set_timeout(timeout)
        return (lambda: CALLS[name](timeout)) if rank == 0 else None

    survives_the_peer = name == "recover"
    check_blocking_call(
        BlockingCall(prepare, error=dist.DistBackendError, ends_with_peer=not survives_the_peer)
    )


def test_the_wait_for_a_new_groups_ranks_is_bounded_and_visible(tmp_path):
    def prepare(rank, seconds):
        store = dist.FileStore(str(tmp_path / os.environ["PLAIT_JOB"]), -1)
        return lambda: rank == 0 and plait.torch.process_group(store, 0, 2, timedelta(0, seconds))

    check_blocking_call(BlockingCall(prepare, error=dist.DistError, ends_with_peer=False))


@distributed_test(2)
def test_a_wait_for_a_future_ends_by_its_deadline():
    """Future.wait() is PyTorch's own wait, which ignores Ctrl-C."""
    if dist.get_rank() == 0:
        dist.group.WORLD.set_timeout(SHORT)
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            dist.irecv(x(), 1).get_future().wait()
    store_barrier()
