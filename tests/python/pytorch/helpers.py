"""What the ranks of several PyTorch tests call: checks, faults, and signals through the store."""

import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import plait.torch
from ranks import die

from .jobs import TIMEOUT

SHORT = timedelta(seconds=0.2)  # A timeout that is meant to expire.

# PyTorch 2.14 renamed these.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def needs_torch(*version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs PyTorch {version}")


def start_backend(store, backend="plait", **options):
    """Makes the default group from the launcher's variables. `store` may be a FileStore's path."""
    place = {"rank": int(os.getenv("RANK", "0")), "world_size": int(os.getenv("WORLD_SIZE", "1"))}
    if isinstance(store, Path):
        store = dist.FileStore(str(store), -1)
    dist.init_process_group(backend, store=store, **place | {"timeout": TIMEOUT} | options)


def prepare_nccl(rank, size):
    """Picks this rank's GPU and keeps NCCL on loopback. Call it before NCCL's first call.

    NCCL refuses two ranks of one host on one GPU, so ranks that share one pose as separate hosts.
    """
    gpus = torch.cuda.device_count()
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET_PLUGIN="none")
    if gpus < size:
        os.environ["NCCL_HOSTID"] = f"host-of-rank-{rank}"
    torch.cuda.set_device(rank % gpus)


def cpu_backend(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("cpu"))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_usable(group=None):
    x = torch.ones(3)
    dist.all_reduce(x, group=group)
    assert x.tolist() == [dist.get_world_size(group)] * 3


def finish(work):
    """Waits for a call that may have been a blocking one, which returns None."""
    if work is not None:
        work.wait()


def store_signal(name):
    c10d._get_default_store().set(name, "")


def store_wait(name):
    c10d._get_default_store().wait([name])


def store_barrier():
    """A barrier that does not use the backend. A job can pass it only once."""
    store_signal(f"met{dist.get_rank()}")
    c10d._get_default_store().wait([f"met{rank}" for rank in range(dist.get_world_size())])


def issue_before_peer(call, then=lambda work: None):
    """Rank 0 makes the call, and runs `then` on its work, before rank 1 makes the call."""
    if dist.get_rank() == 1:
        store_wait("issued")
    work = call()
    if dist.get_rank() == 0:
        then(work)
        store_signal("issued")
    return work


def kill_and_shrink(victims):
    """Kills the victims, and shrinks the default group to the other ranks."""
    dist.barrier()
    if dist.get_rank() in victims:
        die()
    with pytest.raises(dist.DistBackendError):
        dist.barrier()
    failed = plait.torch.failed_ranks()
    assert failed
    assert set(failed) <= set(victims)
    dist.shrink_group(failed)
