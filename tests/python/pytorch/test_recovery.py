"""Going on after a death, a late rank or an abort."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import plait.torch
from hosts.cluster import FORCED_TCP
from ranks import Job, Latch, die

from .helpers import (
    SHORT,
    assert_usable,
    cpu_backend,
    start_backend,
    store_barrier,
    store_signal,
    store_wait,
)
from .jobs import TIMEOUT, distributed_test


@distributed_test(3, killed=[2])
def test_survivors_make_a_new_group_in_a_broken_world():
    dist.barrier()
    if dist.get_rank() == 2:
        die()
    with pytest.raises(dist.DistBackendError, match="rank 2"):
        dist.barrier()
    assert_usable(dist.new_group([0, 1]))


@distributed_test(4, killed=[3])
def test_a_mesh_loses_a_rank():
    """Ranks 1 and 2 share a group with rank 3. Rank 0 waits in one whose members all live."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    dist.barrier()
    if dist.get_rank() == 3:
        die()

    def train():
        while True:
            for name in mesh.mesh_dim_names:
                assert_usable(mesh.get_group(name))

    with pytest.raises(dist.DistBackendError):
        train()
    assert plait.torch.failed_ranks() == [3]
    dist.shrink_group([3])
    mesh = init_device_mesh("cpu", (3, 1), mesh_dim_names=("data", "model"))
    assert [mesh.get_group(name).size() for name in mesh.mesh_dim_names] == [3, 1]
    assert_usable(mesh.get_group("data"))


@distributed_test(3)
def test_an_expired_wait_leads_to_a_shrink():
    """Only rank 0's wait for rank 2 times out."""
    store = c10d._get_default_store()
    if dist.get_rank() == 2:
        store.wait(["shrunk"])
        return
    work = dist.barrier(async_op=True)
    if dist.get_rank() == 0:
        store_wait("issued")
    else:
        store_signal("issued")
    with pytest.raises(dist.DistBackendError):
        work.wait(SHORT if dist.get_rank() == 0 else TIMEOUT)
    assert plait.torch.failed_ranks() == [2]
    dist.shrink_group([2])
    assert_usable()
    store.set("shrunk", "")


@pytest.mark.parametrize("aborting", [[0], [0, 1, 2]])
@distributed_test(3)
def test_all_ranks_recover_from_an_abort(aborting):
    rank = dist.get_rank()
    store_barrier()
    if rank in aborting:
        dist.group.WORLD.abort()
    with pytest.raises(dist.DistBackendError):
        dist.barrier()
    assert plait.torch.recover() is dist.group.WORLD
    assert (dist.get_rank(), dist.get_world_size()) == (rank, 3)
    assert_usable()
    assert_usable(dist.new_group())


@distributed_test(3)
def test_the_others_may_go_on_without_a_rank_that_aborts():
    store = c10d._get_default_store()
    store_barrier()
    if dist.get_rank() == 2:
        dist.group.WORLD.abort()
        store.wait(["shrunk"])
        return
    with pytest.raises(dist.DistBackendError):
        dist.barrier()
    assert plait.torch.failed_ranks() == [2]
    dist.shrink_group([2])
    assert_usable()
    store.set("shrunk", "")


@distributed_test(3)
def test_a_shrunken_group_takes_the_timeout_of_its_options():
    group = dist.new_group()
    if dist.get_rank() < 2:
        timeout = timedelta(seconds=77)
        options = torch._C._distributed_c10d.Backend.Options("plait", timeout)
        smaller = dist.shrink_group([2], group, pg_options=options)
        assert cpu_backend(smaller).options._timeout == timeout
        assert (
            cpu_backend(plait.torch.recover(smaller, 2 * timeout)).options._timeout == 2 * timeout
        )
    store_barrier()


@distributed_test(3)
def test_the_timeout_of_its_options_ends_the_calls_of_a_shrunken_group():
    group = dist.new_group()
    if dist.get_rank() < 2:
        options = torch._C._distributed_c10d.Backend.Options("plait", timedelta(seconds=1.5))
        store_barrier()
        smaller = dist.shrink_group([2], group, pg_options=options)
        if dist.get_rank() == 0:
            with pytest.raises(dist.DistBackendError, match=r"waited 1\.5 s"):
                dist.barrier(smaller)
            store_signal("timed out")
    else:
        store_barrier()
    store_wait("timed out")


@distributed_test(3)
def test_a_rank_that_waits_in_a_backward_pass_is_not_blamed():
    data = dist.new_group([1, 2])
    other = dist.new_group([0, 1])
    if dist.get_rank() > 0:
        model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=data)
    store_barrier()
    if dist.get_rank() == 0:
        cpu_backend(other).options._timeout = timedelta(seconds=2)
        with pytest.raises(dist.DistBackendError, match="held up by rank 2"):
            dist.barrier(other)
        assert plait.torch.failed_ranks() == [2]
        store_signal("blamed")
        return
    if dist.get_rank() == 2:
        store_wait("blamed")
    model(torch.ones(2)).sum().backward()


def test_a_minority_recovers_only_by_force(tmp_path):
    started, frozen = Latch(2), Latch()

    def main(rank):
        start_backend(tmp_path / "store")
        started.arrive(rank)
        frozen.wait()
        cpu_backend().options._timeout = SHORT
        with pytest.raises(dist.DistBackendError, match="rank 0"):
            dist.barrier()
        with pytest.raises(dist.DistBackendError, match="force"):
            plait.torch.recover(timeout=SHORT)
        return plait.torch.recover(force=True).size()

    with Job(2, **FORCED_TCP) as job:
        lowest, other = job.fork_all(main)
        started.wait()
        lowest.stop()
        frozen.arrive()
        assert other.result() == 1
