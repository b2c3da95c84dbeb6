"""Creating, splitting, merging, reconfiguring and destroying process groups."""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ranks import assert_released, held_resources

from .helpers import (
    assert_usable,
    cpu_backend,
    needs_torch,
)
from .jobs import TIMEOUT, distributed_test, fork


def members(group):
    ranks = [torch.zeros(1, dtype=torch.int64) for _ in range(group.size())]
    group.allgather([ranks], [torch.tensor([dist.get_rank()])]).wait()
    return [rank.item() for rank in ranks]


@pytest.mark.parametrize("backend", ["plait", "cpu:plait", "cpu:plait,cuda:gloo"])
def test_backend_strings(backend):
    @distributed_test(2, backend=backend)
    def check():
        assert cpu_backend().name() == "plait"
        assert dist.group.WORLD.name() == "custom"
        assert_usable()
        assert_usable(dist.new_group())

    check()


def test_gloo_is_unaffected_and_may_be_the_default(monkeypatch):
    # Importing FSDP registers this one. Before 2.14 that alone leaves the group "undefined".
    monkeypatch.delitem(dist.Backend._plugins, "FAKE", raising=False)

    @distributed_test(2, backend="cpu:gloo")
    def check():
        assert dist.group.WORLD.name() == "gloo"
        group = dist.new_group(backend="plait")
        assert cpu_backend(group).name() == "plait"
        assert_usable(group)

    check()


@distributed_test(1)
def test_a_second_custom_backend_is_refused():
    dist.Backend.register_backend("other", lambda *_: None, devices=["cuda"])
    with pytest.raises(ValueError, match='custom backends "plait" and "other"'):
        dist.new_group(backend="cpu:plait,cuda:other")


@distributed_test(1)
def test_a_world_of_one():
    assert_usable()
    dist.barrier()


@distributed_test(4)
def test_subgroups():
    rank = dist.get_rank()
    for ranks in ([0, 2], [1, 2, 3], [3], [0, 2]):
        group = dist.new_group(ranks)
        if rank in ranks:
            assert members(group) == ranks
            dist.destroy_process_group(group)
    assert_usable()


@distributed_test(4)
def test_split():
    ranks = [0, 3] if dist.get_rank() in (0, 3) else [1]
    group = dist.group.WORLD.split_group(ranks, timeout=timedelta(seconds=77))
    if dist.get_rank() == 2:
        assert group is None
    else:
        assert members(group) == ranks


@distributed_test(2)
def test_merge():
    alone, _ = dist.new_subgroups(1)
    store = dist.PrefixStore("merge", c10d._get_default_store())
    merged = alone.merge_remote_group(store, 2, TIMEOUT)
    assert sorted(members(merged)) == [0, 1]


@needs_torch(2, 14)
def test_reconfigure():
    def body(rank, folder):
        store = dist.FileStore(str(folder / "store"), -1)
        dist.init_process_group(
            "plait", store=store, rank=rank, world_size=3, timeout=TIMEOUT, enable_reconfigure=True
        )
        store.set(f"handle{rank}", dist._get_reconfigure_handle())
        for uuid, ranks in enumerate([[0, 1, 2], [2, 0]]):
            if rank in ranks:
                handles = [store.get(f"handle{peer}").decode() for peer in ranks]
                dist._reconfigure(uuid, handles).wait()
                assert cpu_backend().rank() == ranks.index(rank)
                with pytest.raises(RuntimeError, match=f"uuid {uuid} was already used"):
                    dist._reconfigure(uuid, handles)
                with pytest.raises(RuntimeError, match="must be unique"):
                    dist._reconfigure(9, [*handles, "other", "other"])
                x = torch.tensor([10**rank])
                dist.all_reduce(x)
                assert x.item() == sum(10**peer for peer in ranks)
        if rank == 1:
            store.wait(["reconfigured"])
            with pytest.raises(RuntimeError, match="uuid 1 was already used"):  # By ranks 0, 2.
                dist._reconfigure(1, [dist._get_reconfigure_handle()])
        else:
            store.set("reconfigured", "")

    fork(3, body)


@distributed_test(2)
def test_threads_on_different_groups():
    def work(group):
        for _ in range(100):
            assert_usable(group)
        finished.append(group)

    finished = []
    threads = [threading.Thread(target=work, args=(dist.new_group(),)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(finished) == 3


@distributed_test(2)
def test_sequence_numbers_count_collectives():
    before = cpu_backend()._get_sequence_number_for_group()
    dist.barrier()
    assert_usable()
    assert cpu_backend()._get_sequence_number_for_group() == before + 2


def test_one_store_serves_many_groups_and_they_leave_nothing():
    def body(rank, folder):
        store = dist.FileStore(str(folder / "store"), -1)
        if rank == 0:  # A failed attempt leaves keys that only this rank knows of.
            with pytest.raises(dist.DistBackendError, match=r"rank 0 waited 0.05 s for ranks 1, 2"):
                dist.init_process_group(
                    "plait", store=store, rank=0, world_size=3, timeout=timedelta(seconds=0.05)
                )
            c10d._world.group_count = 0
            store.set("failed", "")
        store.wait(["failed"])
        torch.cuda.is_available()  # PyTorch's first look for a GPU leaves the driver open.
        before, kept = held_resources(), []
        for _ in range(3):
            dist.init_process_group("plait", store=store, rank=rank, world_size=3, timeout=TIMEOUT)
            kept += [dist.group.WORLD, dist.new_group(), dist.barrier(async_op=True)]
            assert_usable()
            dist.destroy_process_group()
        assert_released(before)

    fork(3, body)


@distributed_test(2)
def test_allocated_tensors_reduce_and_outlive_the_group():
    assert cpu_backend().supports_tensor_alloc(torch.device("cpu"))
    shared = cpu_backend().allocate_tensor(1 << 18, dtype=torch.float32, device=torch.device("cpu"))
    for x in (shared, shared if dist.get_rank() else torch.empty(1 << 18)):
        dist.all_reduce(x.fill_(dist.get_rank() + 1))
        assert x.eq(3).all()
    dist.destroy_process_group()
    assert shared.eq(3).all()
