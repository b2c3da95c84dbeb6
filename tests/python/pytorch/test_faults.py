"""Mistakes, timeouts, dead ranks and recovery."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import plait.torch
from ranks import die, interrupt_soon

from .helpers import (
    SHORT,
    assert_usable,
    cpu_backend,
    kill_and_shrink,
    needs_torch,
    store_barrier,
)
from .jobs import TIMEOUT, distributed_test, fork, run


@distributed_test(2)
def test_a_mismatch_names_the_calls_and_changes_nothing():
    x = torch.ones(4, dtype=torch.int32 if dist.get_rank() else torch.float32)
    with pytest.raises(dist.DistBackendError, match="disagree") as caught:
        dist.all_reduce(x)
    for part in ("float32[4]", "int32[4]", "test_faults.py:"):
        assert part in str(caught.value)
    assert x.tolist() == [1] * 4
    assert plait.torch.failed_ranks() == []
    assert_usable()


@distributed_test(2)
def test_a_wrong_argument_fails_on_the_peer_too():
    def freed():
        x = torch.ones(4)
        x.untyped_storage().resize_(0)
        return x

    x, y = torch.ones(4), torch.ones(4)
    backend = cpu_backend()
    far_root = dist.BroadcastOptions()
    far_root.rootRank = 1 << 32
    for wrong, cause in [
        (lambda: dist.all_to_all_single(y, x, [1, 2], [2, 2]), r"output split sizes \[1, 2\]"),
        (lambda: dist.all_to_all_single(y, x, [2, 2], [5, -1]), r"input split sizes \[5, -1\]"),
        (lambda: dist.all_to_all_single(y, x[:3]), "3 rows do not divide among 2"),
        (lambda: backend.allreduce([x, y]), "list of 2"),
        (lambda: backend.allreduce([x.to("meta")]), "on meta.*CPU and CUDA"),
        (lambda: backend.allreduce([freed()]), "freed"),
        (lambda: backend.broadcast(x.to_sparse(), 0), "layout Sparse"),
        (lambda: dist.all_reduce(x.to_sparse(), dist.ReduceOp.MAX), "sparse all_reduce takes"),
        (lambda: dist.all_reduce(x, dist.ReduceOp.BAND), "float32"),
        (lambda: backend.broadcast([x], far_root), "root"),
    ]:
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=cause) as caught:
                wrong()
            assert not isinstance(caught.value, dist.DistBackendError)
        else:
            with pytest.raises(dist.DistBackendError, match="rank 0"):
                dist.all_reduce(x)
        assert_usable()


@distributed_test(2)
def test_sparse_shapes_must_agree():
    with pytest.raises(dist.DistBackendError, match=r"(?s)shape \[2\].*shape \[3\]"):
        dist.all_reduce(torch.ones(2 + dist.get_rank()).to_sparse())
    assert_usable()


@pytest.mark.filterwarnings("ignore:.*coalesced.* deprecated")
@distributed_test(2)
def test_a_coalesced_mismatch_keeps_ranks_in_step():
    def call():
        tensors = [torch.ones(1 + dist.get_rank()), torch.ones(2)]
        if future := dist.all_reduce_coalesced(tensors, async_op=dist.get_rank() == 1):
            future.wait()

    with pytest.raises(dist.DistBackendError, match="disagree"):
        call()
    assert_usable()


@pytest.mark.parametrize("limit", ["group", "wait"])
@distributed_test(2)
def test_timeouts(limit):
    def call():
        if limit == "group":
            dist.group.WORLD.set_timeout(SHORT)
            dist.barrier()
        else:
            dist.barrier(async_op=True).wait(SHORT)

    if dist.get_rank() == 0:
        with pytest.raises(dist.DistBackendError, match=r"(?s)rank 1.* Timed out waiting 200ms"):
            call()
        assert plait.torch.failed_ranks() == [1]
    store_barrier()


@pytest.mark.parametrize(("name_all", "named"), [(False, "Rank 1"), (True, "Ranks 1, 2")])
@distributed_test(4)
def test_monitored_barrier_names_ranks_of_the_group(name_all, named):
    group = dist.new_group([1, 2, 3])
    if dist.get_rank() != 0:
        group.monitored_barrier(TIMEOUT)
    if dist.get_rank() == 1:
        with pytest.raises(dist.DistBackendError, match=f"{named} failed to pass"):
            group.monitored_barrier(SHORT, wait_all_ranks=name_all)
    store_barrier()


@needs_torch(2, 14)
@distributed_test(2)
def test_monitored_barrier_function():
    dist.monitored_barrier(timeout=TIMEOUT)
    assert_usable()


@distributed_test(2)
def test_abort_ends_waits_on_both_sides():
    work = dist.irecv(torch.zeros(1), 1 - dist.get_rank())
    store_barrier()
    if dist.get_rank() == 0:
        dist.group.WORLD.abort()
    with pytest.raises(dist.DistBackendError, match="plait: "):
        work.wait()


@distributed_test(2, killed=[1])
def test_a_dead_rank_fails_ddp():
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    if dist.get_rank() == 1:
        die()
    with pytest.raises(RuntimeError, match="rank 1"):
        loss.backward()
    assert plait.torch.failed_ranks() == [1]


@pytest.mark.parametrize("call", [dist.barrier, lambda: dist.recv(torch.ones(1)), dist.new_group])
@distributed_test(2)
def test_ctrl_c_ends_a_wait(call):
    if dist.get_rank() == 0:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            interrupt_soon()
            call()
    store_barrier()


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_the_wait_for_a_rank_that_never_starts(rank):
    def body(*_):
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            interrupt_soon()
            dist.init_process_group("plait", store=dist.HashStore(), rank=rank, world_size=2)

    fork(1, body)


@distributed_test(2)
def test_forked_loaders_leave_the_group_alone():
    x = torch.zeros(1)
    pending = dist.irecv(x, 1 - dist.get_rank())
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    for _ in loader:
        assert_usable()
    dist.send(torch.ones(1), 1 - dist.get_rank())
    pending.wait()
    assert x.item() == 1


@pytest.mark.parametrize("victims", [[1], [1, 3]])
def test_shrink_then_train_and_make_groups(victims):
    def body():
        old_rank = dist.get_rank()
        kill_and_shrink(victims)
        survivors = [rank for rank in range(4) if rank not in victims]
        assert dist.get_rank() == survivors.index(old_rank)
        assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(len(survivors)))
        assert dist.group.WORLD.name() == "custom"

        model = DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([float(old_rank)])).backward()
        assert model.module.weight.grad.item() == pytest.approx(sum(survivors) / len(survivors))

        pair = dist.new_group([0, 1])
        if dist.get_rank() < 2:
            x = torch.tensor([old_rank])
            dist.all_reduce(x, group=pair)
            assert x.item() == 2

    run(4, body, killed=victims)


def test_shrink_twice_after_the_store_died_with_rank_0():
    ports = multiprocessing.SimpleQueue()

    def body(rank, _):
        store = dist.TCPStore("127.0.0.1", ports.get() if rank else 0, is_master=rank == 0)
        for _ in range(3 if rank == 0 else 0):
            ports.put(store.port)
        dist.init_process_group("plait", store=store, rank=rank, world_size=4, timeout=TIMEOUT)
        kill_and_shrink([0])
        kill_and_shrink([0])
        assert_usable(dist.new_group())
        return dist.get_rank()

    assert fork(4, body, killed=[0, 1]) == [None, None, 0, 1]


@distributed_test(4)
def test_shrink_a_subgroup_around_a_living_rank():
    group = dist.new_group([1, 2, 3])
    if dist.get_rank() in (1, 3):
        smaller = dist.shrink_group([1], group)
        assert dist.get_process_group_ranks(smaller) == [1, 3]
        assert_usable(smaller)
    assert_usable()
