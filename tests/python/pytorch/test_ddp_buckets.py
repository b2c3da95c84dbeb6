"""DDP's gradient buckets: in Plait's shared memory, and through the compressing comm hook."""

import os
import signal
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import plait
import plait.torch
from hosts.cluster import FORCED_TCP
from ranks import await_stopped, die, freeze

from .jobs import distributed_test, run


def make_model(**options):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 300))
    return DistributedDataParallel(layers, bucket_cap_mb=0.3, **options)


def gradients_of(model, seed=0):
    model.zero_grad()
    random = torch.Generator().manual_seed(10 * seed + dist.get_rank())
    model(torch.randn(8, 300, generator=random)).square().sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def hooked(model, group=None):
    state = plait.torch.CompressionState(group=group)
    model.register_comm_hook(state, plait.torch.compress_hook)
    return model


def on_hosts(size, body, **options):
    """Like `run`, with each rank as a host of its own."""
    return run(size, body, **FORCED_TCP, **options)


def is_shared(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "plait-buffers" in line


def has_shared_buckets():
    model = make_model(gradient_as_bucket_view=True)
    for _ in range(3):  # DDP builds its buckets anew in the second step.
        gradients_of(model)
    return is_shared(next(model.parameters()).grad)


@distributed_test(2)
def test_buckets_are_shared_unless_the_user_or_another_backend_forbids_it():
    dist.new_group(backend="gloo")
    assert has_shared_buckets()
    with mock.patch.dict(dist.distributed_c10d._world.pg_backend_config, {None: "cuda:nccl"}):
        assert not has_shared_buckets()
        assert "DDP_DISABLE_COMM_MEM" not in os.environ
    assert has_shared_buckets()
    os.environ["DDP_DISABLE_COMM_MEM"] = "1"
    assert not has_shared_buckets()


@pytest.mark.parametrize("compress", ["int8", "bfloat16"])
def test_the_hook_averages_with_error_feedback_for_each_model(compress):
    def body():
        exact = gradients_of(make_model())
        first, second, state = make_model(), make_model(), plait.torch.CompressionState(compress)
        for model in (first, second):
            model.register_comm_hook(state, plait.torch.compress_hook)
        results = []
        for step in range(40):
            results.append(gradients_of(first))
            gradients_of(second, seed=1 + step)
        errors = torch.stack(results[2:]) - exact
        assert 0 < errors.abs().max() < exact.abs().max() / 50
        assert errors.mean(0).abs().max() < errors.abs().max() / 10
        return results[-1].tolist()

    first, *others = on_hosts(3, body)
    assert all(other == first for other in others)


def test_the_hook_works_with_subgroups_accumulation_sparse_gradients_and_uneven_inputs():
    def body():
        pair = dist.new_group([0, 2])
        if dist.get_rank() != 1:
            model = hooked(make_model(process_group=pair), group=pair)
            exact = gradients_of(make_model(process_group=pair))
            with model.no_sync():
                gradients_of(model)
            torch.testing.assert_close(gradients_of(model), exact, rtol=0, atol=0.2)

        table = hooked(DistributedDataParallel(nn.Embedding(5, 2, sparse=True)))
        table(torch.tensor([dist.get_rank()])).sum().backward()
        assert table.module.weight.grad.to_dense()[:, 0].tolist() == pytest.approx(
            [1 / 3] * 3 + [0] * 2
        )

        model = hooked(make_model())
        with model.join():
            for _ in range(2 + dist.get_rank()):
                assert gradients_of(model).isfinite().all()
        dist.barrier()

    on_hosts(3, body)


def test_training_with_the_hook_goes_on_after_a_rank_dies():
    def body():
        state = plait.torch.CompressionState()
        model = make_model()
        model.register_comm_hook(state, plait.torch.compress_hook)
        for _ in range(3):
            gradients_of(model)
        dist.barrier()
        if dist.get_rank() == 1:
            die()
        with pytest.raises(RuntimeError, match="rank 1"):
            gradients_of(model)
        plait.torch.recover()
        model = make_model()
        model.register_comm_hook(state, plait.torch.compress_hook)
        torch.testing.assert_close(
            gradients_of(model), gradients_of(make_model()), rtol=0, atol=0.2
        )

    on_hosts(3, body, killed=[1])


def test_the_hook_names_a_frozen_rank():
    def body():
        group = dist.new_group()
        model = hooked(make_model(process_group=group), group)
        for _ in range(3):
            gradients_of(model)
        pids = [None] * 2
        dist.all_gather_object(pids, os.getpid())
        if dist.get_rank() == 1:
            freeze()
            return
        await_stopped(pids[1])
        group.set_timeout(timedelta(seconds=0.3))
        with pytest.raises(RuntimeError, match=r"waited .* for rank 1"):
            gradients_of(model)
        os.kill(pids[1], signal.SIGCONT)

    on_hosts(2, body)


@distributed_test(1)
def test_a_wrong_setting_of_the_hook_is_named():
    for value in ("int4", torch.int8, None):
        with pytest.raises(plait.ArgumentError, match=f"compress must be .* not {value!r}"):
            plait.torch.CompressionState(value)
    model = make_model()
    model.register_comm_hook(None, plait.torch.compress_hook)
    with pytest.raises(plait.ArgumentError, match="must be a CompressionState, not None"):
        gradients_of(model)
