"""Stages under FSDP2 and tensor parallelism: what the seeded test does not reach."""

# ruff: noqa: E402

import copy

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import plait
from plait.pipeline import NodeError
from plait.torch import Pipeline
from plait.torch._pipeline.sharding import lockstep
from ranks import die

from .models import WIDTH, Function, assert_close, linear, on_ranks, with_reference
from .sharding import (
    assert_gradients,
    cut,
    expect,
    language_model,
    mean_loss,
    mesh_of,
    on_torch_ranks,
    parallelize,
    shard,
    summed_loss,
    tokens,
    whole,
)


def two_stages(mesh, dtype=torch.float64):
    """This rank's stage, the model for one process, and the group of the pipeline."""
    model = language_model(2).to(dtype)
    return cut(model, 2)[mesh.get_coordinate()[0]], copy.deepcopy(model), mesh["pp"].get_group()


def count_calls(name):
    calls, function = [], getattr(_fsdp_param_group, name)
    setattr(_fsdp_param_group, name, lambda *a, **k: calls.append(None) or function(*a, **k))
    return calls


def fail_on(rank):
    def hook(*_):
        if dist.get_rank() == rank:
            raise FloatingPointError("overflow")

    return hook


def check_fsdp(device):
    """In mixed precision, with a step that fails and steps without a sync."""
    gathers, reductions = count_calls("foreach_all_gather"), count_calls("foreach_reduce")
    mesh = mesh_of(device, pp=2, dp=2)
    own = mesh.get_coordinate()[1]
    for schedule, low in [("1f1b", torch.float16), ("zero-bubble", torch.bfloat16)]:
        stage, reference, group = two_stages(mesh, torch.float32)
        policy = MixedPrecisionPolicy(low, torch.float32)
        shard(stage, mesh["dp"], mp_policy=policy, reshard_after_forward=True)
        pipe = Pipeline(stage, 4, lambda x, y: summed_loss(x.float(), y), schedule, group=group)
        for rows, syncs in [((8, 0), False), ((3, 12), False), ((0, 5), True)]:
            stage.set_requires_gradient_sync(syncs)
            with (
                stage[-1].register_full_backward_hook(fail_on(3)),
                pytest.raises(NodeError, match=r'backward" on rank 3 .* Floating') as raised,
            ):
                pipe.step(*tokens(4))
            assert raised.value.ranks == [3]
            gathers.clear()
            batches = [tokens(each, 0.3) for each in rows]
            loss = pipe.step(*batches[own])
            torch.testing.assert_close(loss, expect(reference, batches), rtol=0.02, atol=0)
            assert (len(gathers), len(reductions)) == (2, 2 * syncs)  # The block's and the rest.
        assert_gradients([stage], reference, rtol=0.05, atol=0.003)
        reductions.clear()


@pytest.mark.parametrize("backend", ["plait", "gloo"])
def test_fsdp_gathers_and_reduces_once_a_step(backend):
    @on_torch_ranks(4, backend)
    def _():
        check_fsdp("cpu")

        # A divide factor of 1 has always meant the sum of the two ranks' means.
        mesh = mesh_of("cpu", pp=2, dp=2)
        stage, reference, group = two_stages(mesh)
        shard(stage, mesh["dp"], "stage").set_gradient_divide_factor(1)
        batches = [tokens(4), tokens(4)]
        Pipeline(stage, 2, mean_loss, group=group).step(*batches[mesh.get_coordinate()[1]])
        for each in batches:
            expect(reference, [each])
        assert_gradients([stage], reference)


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
def test_fsdp_stages_on_cuda():
    @on_torch_ranks(4)
    def _():
        torch.cuda.set_device(0)
        torch.cuda.init()  # Or the mesh would choose a device by rank.
        check_fsdp("cuda")


@pytest.mark.parametrize("backend", ["plait", "gloo"])
def test_a_failure_on_one_tensor_peer_is_named_everywhere(backend):
    @on_torch_ranks(4, backend)
    def _():
        mesh = mesh_of(pp=2, tp=2)
        stage, reference, group = two_stages(mesh)
        parallelize(stage, mesh["tp"])
        pipe = Pipeline(stage, 4, summed_loss, group=group)
        ids, labels = tokens(8)
        is_odd, block = dist.get_rank() % 2, stage[dist.get_rank() < 2]

        # These leave no peer in a collective.
        with (
            stage.register_forward_hook(fail_on(3)),
            pytest.raises(NodeError, match=r'"stage 1 forward" on rank 3 .* FloatingPointError'),
        ):
            pipe.step(ids, labels)
        with pytest.raises(NodeError, match="disagree on the batch of a tensor-parallel stage"):
            pipe.step(ids[: 8 * is_odd], labels[: 8 * is_odd])
        with pytest.raises(NodeError, match="which loss_fn must give whole"):
            pipe.step(ids, labels.masked_fill((labels == 1) & bool(is_odd), -100))
        if dist.get_rank() < 2:
            unsendable = stage.register_forward_hook(lambda *call: (call[-1], object()))
        with pytest.raises(NodeError, match="cannot go to another rank"):
            pipe.step(ids, labels)
        if dist.get_rank() < 2:
            unsendable.remove()
        assert_close(pipe.step(ids, labels), expect(reference, [(ids, labels)]))

        lockstep.GRACE_S = 0.05
        block.up.register_forward_hook(fail_on(1))
        for _ in range(2):
            with pytest.raises(plait.Error, match=r"rank 1 .* overflow; .* now broken") as raised:
                pipe.step(ids, labels)
            assert not isinstance(raised.value, NodeError)
        end = 0 if dist.get_rank() < 2 else -1  # Its gradient needs no collective to be read.
        assert_close(stage[end].weight.grad, reference[end].weight.grad)


@pytest.mark.parametrize("how", [shard, parallelize])
def test_a_dead_peer_is_named_everywhere(how):
    @on_torch_ranks(4, killed=[3])
    def _():
        mesh = mesh_of(pp=2, peers=2)
        stage, _, group = two_stages(mesh)
        pipe = Pipeline(how(stage, mesh["peers"]), 4, summed_loss, group=group)
        if dist.get_rank() == 3:
            stage[0].up.register_forward_hook(lambda *_: die())
        with pytest.raises(plait.PeerError, match="rank 3"):
            pipe.step(*tokens(8))


def test_dtensors_skip_stages_and_reach_a_plain_stage_whole():
    def first(s, x):
        return s.own(x), {"split": [s.other(x)]}

    def last(s, x, skipped):
        return s.own(x) * skipped["split"][0]

    @on_torch_ranks(2)
    def _():
        mesh = mesh_of(pp=1, tp=2)
        stages, reference = with_reference(
            [Function(first, own=linear(), other=linear()), linear(), Function(last, own=linear())]
        )
        for layer in (stages[0].own, stages[0].other, stages[2].own):  # Into 3 columns and 2.
            parallelize_module(layer, mesh["tp"], ColwiseParallel(use_local_output=False))
        loss_fn, group = lambda x, _: x.square().mean(), mesh["pp"].get_group()
        pipe = Pipeline(stages, 2, loss_fn, "interleaved", skips=[(0, 2)], group=group)
        inputs = torch.randn(4, WIDTH)
        hidden, skipped = reference[0](inputs)
        loss = loss_fn(reference[2](reference[1](hidden), skipped), None)
        loss.backward()
        assert_close(pipe.step(inputs), loss)
        assert_gradients([stages], reference)


def test_sharding_that_cannot_be_right_is_refused():
    @on_torch_ranks(4)
    def _():
        mesh = mesh_of(pp=2, dp=2)
        stage, _, group = two_stages(mesh)
        wrapped = nn.parallel.DistributedDataParallel(
            linear(), process_group=mesh["dp"].get_group()
        )
        with pytest.raises(plait.ArgumentError, match="holds a DistributedDataParallel"):
            Pipeline(nn.Sequential(wrapped), group=group)

        early = Pipeline(stage, 2, summed_loss, group=group)
        shard(stage, mesh["dp"])
        with pytest.raises(plait.ArgumentError, match="before you make its Pipeline"):
            early.step(*tokens(3))
        with pytest.raises(plait.ArgumentError, match="cannot be in one Pipeline's group"):
            Pipeline(stage)
        with pytest.raises(plait.ArgumentError, match="take no replicas="):
            Pipeline(shard(language_model(1), mesh["dp"]), replicas=2, group=group)
        with pytest.raises(plait.MismatchError, match="gpipe"):
            Pipeline(stage, schedule=["1f1b", "gpipe"][dist.get_rank() % 2], group=group)


def test_a_checkpoint_loads_at_another_number_of_stages(tmp_path):
    def state_of(pipe, optimizer):
        return {"model": pipe.state_dict(), "optimizer": pipe.optimizer_state_dict(optimizer)}

    @on_torch_ranks(4)
    def _():
        reference = language_model(2, tied=True)
        exact = torch.optim.AdamW(reference.parameters(), 0.01)
        for run, (count, how) in enumerate([(2, shard), (1, shard), (2, parallelize)]):
            mesh = mesh_of(pp=count, other=4 // count)
            position, own = mesh.get_coordinate()
            stage = cut(language_model(2, True) if run else copy.deepcopy(reference), count)[
                position
            ]
            how(stage, mesh["other"])
            tied = {"words": [layer.weight for layer in stage if hasattr(layer, "weight")]}
            pipe = Pipeline(stage, 2, summed_loss, tied=tied, group=mesh["pp"].get_group())
            optimizer = torch.optim.AdamW(pipe.parameters(), 99 if run else 0.01, foreach=False)
            if run:
                state = state_of(pipe, optimizer)
                dcp.load(state, checkpoint_id=tmp_path / str(run - 1))
                pipe.load_state_dict(state["model"])
                pipe.load_optimizer_state_dict(optimizer, state["optimizer"])

            batches = [tokens(3, 0.3) for _ in range(4 // count if how is shard else 1)]
            assert_close(pipe.step(*batches[own % len(batches)]), expect(reference, batches))
            for each in (optimizer, exact):
                each.step()
                each.zero_grad()
            for name, tensor in pipe.state_dict().items():
                assert_close(whole(tensor), reference.state_dict()[name])
            dcp.save(state_of(pipe, optimizer), checkpoint_id=tmp_path / str(run))


def test_stages_whose_keys_collide_get_prefixes():
    @on_ranks(2)
    def keys(world):
        stages = [Function(None, own=linear()), linear()]
        pipe = Pipeline(stages, schedule="zero-bubble-v")
        state = {name: torch.zeros_like(tensor) for name, tensor in pipe.state_dict().items()}
        with pytest.raises(plait.ArgumentError, match=r"lacks 4 .* such as 'stage_"):
            pipe.load_state_dict(stages[1].state_dict())
        pipe.load_state_dict(state)
        assert not any(parameter.any() for parameter in pipe.parameters())
        return [name for name in state if name.endswith("bias")]

    assert keys == [
        ["stage_0_of_4.own.bias", "stage_3_of_4.bias"],
        ["stage_1_of_4.own.bias", "stage_2_of_4.bias"],
    ]
