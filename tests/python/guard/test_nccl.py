"""The guard around NCCL. Ranks share GPUs if there are too few."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from guard.jobs import Weight, report_of, run, run_cleanly, site
from guard.random_calls import make_calls
from pytorch.helpers import prepare_nccl
from pytorch.test_training import compiled_functional_collectives, network, sharded, train
from ranks import Latch, die

pytestmark = pytest.mark.skipif(
    not torch.cuda.device_count() or not dist.is_nccl_available(), reason="needs a GPU and NCCL"
)
# NCCL's sockets notice a departure, a peer's abort, or too long a message. By default PyTorch's
# watchdog then stalls the group for a minute, and ends the process. Its monitor, after dumping the
# flight recorder, holds up the destruction of the default group on every rank for eight minutes.
SURVIVABLE = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": 0,
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 10,
    "TORCH_NCCL_DUMP_ON_TIMEOUT": 0,
}


def connect(rank, *groups):
    """NCCL connects in a group's first call, which blocks the thread. Later calls block none."""
    prepare_nccl(rank, dist.get_world_size())
    for group in (None, *groups):
        dist.all_reduce(ones(1), group=group)
    torch.cuda.synchronize()


def ones(count):
    return torch.ones(count, device="cuda")


@pytest.mark.parametrize("mode", ["1", "strict"])
def test_ddp_and_batched_messages_raise_no_alarm(mode):
    def body(rank):
        connect(rank)
        model = DistributedDataParallel(network().cuda())
        weights = train(model, batch=lambda: torch.randn(4, 8, device="cuda"))
        received = ones(4)
        batch = [
            dist.P2POp(dist.irecv, received, 1 - rank, tag=1),  # NCCL ignores tags.
            dist.P2POp(dist.isend, ones(4) * rank, 1 - rank, tag=2),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        Weight().step()
        assert received.tolist() == [1 - rank] * 4
        return [weight.cpu() for weight in weights]

    torch.testing.assert_close(*run_cleanly(2, body, mode=mode, backend="nccl"))


def test_fsdp_and_compiled_collectives_give_the_same_results():
    def body(rank):
        connect(rank)
        torch.set_default_device("cuda")
        model = sharded(init_device_mesh("cuda", (2,)))
        weights = [parameter.full_tensor().cpu() for parameter in train(model)]
        return weights, compiled_functional_collectives().cpu()

    guarded, plain = (run_cleanly(2, body, mode=mode, backend="nccl") for mode in ("1", None))
    torch.testing.assert_close(guarded, plain)


@pytest.mark.parametrize("mode", ["1", "strict"])
def test_random_calls_raise_no_alarm(mode):
    def body(rank):
        connect(rank)
        torch.set_default_device("cuda")
        return make_calls(1, rank, 3, 500)

    assert sum(run_cleanly(3, body, mode=mode, backend="nccl")) >= 500


def test_a_call_can_be_captured_in_a_cuda_graph():
    def body(rank):
        connect(rank)
        x, graph = ones(8), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(x)
            dist.all_reduce(x, async_op=True).wait()
        for _ in range(2):
            graph.replay()
            Weight().step()
        return x[0].item()

    assert run_cleanly(2, body, backend="nccl") == [16, 16]


def launch_a_new_kernel(x):
    """CUDA loads a kernel at its first launch, and waits for the device to do so."""
    x.erfinv()


def fill_the_launch_queue(x):
    for _ in range(5000):
        x.fill_(0)


def destroy_the_group(_x):
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "then", [torch.Tensor.cpu, launch_a_new_kernel, fill_the_launch_queue, destroy_the_group]
)
def test_a_stuck_gpu_is_freed_wherever_its_host_waits(then):
    def body(rank):
        connect(rank)
        x = ones(8)
        dist.broadcast(x, 1 - rank)  # Both wait, and neither sends.
        then(x)
        Weight().step()

    outcomes = run(2, body, backend="nccl", **SURVIVABLE)
    assert "ranks disagree" in report_of(outcomes)
    assert not any("stepped" in outcome.output for outcome in outcomes)


def test_a_mismatch_is_reported_and_no_rank_steps():
    def body(rank):
        connect(rank)
        dist.all_reduce(ones(1 << 20 if rank else 8))  # call
        torch.cuda.synchronize()
        Weight().step()

    outcomes = run(2, body, backend="nccl", **SURVIVABLE)
    assert f"rank 0: all_reduce(float32[8], sum) at {site(body, 'call')}" in report_of(outcomes)
    assert not any("stepped" in outcome.output for outcome in outcomes)


def test_a_batched_send_that_does_not_fit_is_reported_and_no_rank_steps():
    def body(rank):
        connect(rank)
        message = (
            dist.P2POp(dist.irecv, ones(4).int(), 0) if rank else dist.P2POp(dist.isend, ones(4), 1)
        )
        for work in dist.batch_isend_irecv([message]):
            work.wait()
        Weight().step()

    outcomes = run(2, body, backend="nccl", **SURVIVABLE)
    assert "a send does not fit its receive" in report_of(outcomes)
    assert not any("stepped" in outcome.output for outcome in outcomes)


def test_ddp_is_freed_from_a_rank_that_has_left():
    def body(rank):
        connect(rank)
        model = DistributedDataParallel(network().cuda())
        for _ in range(3 if rank else 4):
            model(ones(8)).sum().backward()  # backward
            torch.cuda.synchronize()
        Weight().step()

    error = run(2, body, backend="nccl", **SURVIVABLE)[0].error
    assert site(body, "backward") in error
    assert "left the job" in error


def test_strict_leaves_the_output_untouched():
    def body(rank):
        connect(rank)
        x = ones(8)
        with pytest.raises(dist.DistBackendError, match="ranks disagree"):
            dist.all_reduce(x, dist.ReduceOp.AVG if rank else dist.ReduceOp.SUM)
        return x.tolist()

    assert [outcome.result for outcome in run(2, body, mode="strict", backend="nccl")] == [
        [1] * 8
    ] * 2


def test_groups_called_in_different_orders_are_a_cycle():
    def body(rank):
        groups = [dist.new_group(group_desc=name) for name in "ab"]
        connect(rank, *groups)
        for group in groups[:: -1 if rank else 1]:
            dist.all_reduce(ones(8), group=group)
        Weight().step()

    outcomes = run(2, body, backend="nccl", **SURVIVABLE)
    assert report_of(outcomes).startswith("plait: ranks wait for one another")
    assert not any("stepped" in outcome.output for outcome in outcomes)


def test_a_dead_rank_is_named_and_the_survivor_is_freed():
    def body(rank):
        connect(rank)
        if rank == 1:
            launched.wait()
            die()
        dist.all_reduce(ones(8))
        launched.arrive()
        torch.cuda.synchronize()
        Weight().step()

    launched = Latch()
    survivor, _ = run(2, body, backend="nccl", **SURVIVABLE)
    assert "cannot finish all_reduce(float32[8], sum)" in survivor.error
    assert "stepped" not in survivor.output


def test_survivors_go_on_in_a_group_without_the_dead_rank():
    def body(rank):
        pair = dist.new_group([0, 1])
        connect(rank, *([pair] if rank < 2 else []))
        connected.arrive(rank)
        if rank == 2:
            connected.wait()
            die()
        with pytest.raises(dist.DistBackendError, match=r"rank 2 .* died"):  # noqa: PT012
            dist.all_reduce(ones(8))
            Weight().step()
        x = ones(8)
        dist.all_reduce(x, group=pair)
        Weight().step()
        return x.tolist()

    connected = Latch(3)
    for survivor in run(3, body, backend="nccl", **SURVIVABLE)[:2]:
        assert (survivor.result, survivor.error) == ([2] * 8, None), survivor
        assert survivor.output.count("stepped") == 1
