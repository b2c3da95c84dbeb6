"""PLAIT_REPLACE_GLOO. Each rank reads it as `import torch` does."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec

import plait
from plait.torch import _backend, _register

from .helpers import (
    assert_usable,
    kill_and_shrink,
)
from .jobs import TIMEOUT, fork, run
from .test_training import ddp


def run_with(value, size, body, backend="gloo", killed=()):
    def main(rank, folder):
        os.environ["PLAIT_REPLACE_GLOO"] = value
        _register.autoload()
        store = dist.FileStore(str(folder / "store"), -1)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        return body()

    return fork(size, main, killed, capture=False)


def is_plait(group):
    return _backend.backend_of(group) is not None


def notices(capfd):
    return [line for line in capfd.readouterr().err.splitlines() if line.startswith("plait:")]


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo", "cpu:gloo,cuda:gloo"])
def test_plait_replaces_gloo_and_prints_one_notice(backend, capfd):
    def body():
        long_timeout = dist.new_group(
            backend="gloo", timeout=timedelta(days=10000)
        )  # As in Lightning.
        assert dist.get_backend() == backend
        assert dist.get_backend(long_timeout) == "gloo"
        for group in (dist.group.WORLD, dist.new_group(), long_timeout):
            assert is_plait(group)
            assert_usable(group)
        dist.new_group([1])
        dist.monitored_barrier(long_timeout)
        return ddp()

    replaced = run_with("1", 2, body, backend)
    assert notices(capfd) == ["plait: running in place of Gloo (PLAIT_REPLACE_GLOO=1)"]
    torch.testing.assert_close(replaced, run(2, ddp, "gloo"))


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="the default is then NCCL")
def test_the_default_backend_is_replaced():
    assert run_with("1", 1, lambda: is_plait(dist.group.WORLD), backend=None) == [True]


def test_a_replaced_group_shrinks():
    def body():
        kill_and_shrink([0])
        assert is_plait(dist.new_group())
        ddp()

    run_with("1", 3, body, killed=[0])


def test_a_group_of_gloos_own_class_is_announced_once(capfd):
    def body():
        for prefix in "ab":
            store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
            group = dist.ProcessGroupGloo(store, dist.get_rank(), 2, TIMEOUT)
            group.barrier().wait()
            dist.barrier()

    run_with("1", 2, body)
    _, notice = notices(capfd)
    assert "test_replace_gloo.py:" in notice
    assert notice.endswith("that group runs on Gloo despite PLAIT_REPLACE_GLOO=1")


def gather_a_sharded_tensor():
    """Rank 1 has no shard."""
    spec = ChunkShardingSpec(dim=0, placements=["rank:0/cpu"])
    sharded = sharded_tensor.ones(spec, 4, 2)
    whole = torch.zeros(4, 2) if dist.get_rank() == 1 else None
    sharded.gather(1, whole)
    assert whole is None or whole.eq(1).all()
    assert sharded.device == sharded.to(torch.float64).device == torch.device("cpu")


@pytest.mark.filterwarnings("ignore:.*ShardedTensor")
@pytest.mark.parametrize(("value", "backend"), [("0", "gloo"), ("0", "plait"), ("1", "gloo")])
def test_sharded_tensors_stay_on_the_cpu(value, backend):
    run_with(value, 2, lambda: (gather_a_sharded_tensor(), dist.barrier()), backend)


@pytest.mark.parametrize("value", ["", "0"])
def test_gloo_stays_unless_asked(value, capfd):
    assert run_with(value, 1, lambda: is_plait(dist.group.WORLD)) == [False]
    assert notices(capfd) == []


def test_a_malformed_value_fails_the_group_and_not_the_import():
    def body(*_):
        os.environ["PLAIT_REPLACE_GLOO"] = "yes"
        _register.autoload()
        with pytest.raises(plait.ArgumentError, match='PLAIT_REPLACE_GLOO is "yes", but must be'):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    fork(1, body)
