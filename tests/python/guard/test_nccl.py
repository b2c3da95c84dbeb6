"""The guard around NCCL. With one GPU, two ranks share it, which takes NCCL 2.30."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from guard.jobs import Weight, report_of, run, run_cleanly, site
from pytorch.test_training import network, train
from ranks import die

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(
    GPUS == 0
    or not dist.is_nccl_available()
    or (GPUS == 1 and torch.cuda.nccl.version() < (2, 30)),
    reason="needs two GPUs, or one with NCCL 2.30",
)
NCCL = {"backend": "nccl", "NCCL_MULTI_RANK_GPU_ENABLE": 1, "NCCL_SOCKET_IFNAME": "lo"}


def connect(rank, *groups):
    """NCCL connects in a group's first call, which blocks the thread. Later calls block none."""
    torch.cuda.set_device(rank % GPUS)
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

    torch.testing.assert_close(*run_cleanly(2, body, mode=mode, **NCCL))


def test_a_mismatch_is_reported_and_no_rank_steps():
    def body(rank):
        connect(rank)
        dist.all_reduce(ones(1 << 20 if rank else 8))  # call
        torch.cuda.synchronize()
        Weight().step()

    outcomes = run(2, body, **NCCL)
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

    outcomes = run(2, body, **NCCL)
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

    error = run(2, body, **NCCL)[0].error
    assert site(body, "backward") in error
    assert "left the job" in error


def test_strict_leaves_the_output_untouched():
    def body(rank):
        connect(rank)
        x = ones(8)
        with pytest.raises(dist.DistBackendError, match="ranks disagree"):
            dist.all_reduce(x, dist.ReduceOp.AVG if rank else dist.ReduceOp.SUM)
        return x.tolist()

    assert [outcome.result for outcome in run(2, body, mode="strict", **NCCL)] == [[1] * 8] * 2


def test_groups_called_in_different_orders_are_a_cycle():
    def body(rank):
        groups = [dist.new_group(group_desc=name) for name in "ab"]
        connect(rank, *groups)
        for group in groups[:: -1 if rank else 1]:
            dist.all_reduce(ones(8), group=group)
        Weight().step()

    outcomes = run(2, body, **NCCL)
    assert report_of(outcomes).startswith("plait: ranks wait for one another")
    assert not any("stepped" in outcome.output for outcome in outcomes)


def test_a_dead_rank_is_named_and_the_survivor_is_freed():
    def body(rank):
        connect(rank)
        if rank == 1:
            time.sleep(0.5)
            die()
        dist.all_reduce(ones(8))
        torch.cuda.synchronize()
        Weight().step()

    survivor, _ = run(2, body, **NCCL)
    assert "cannot finish all_reduce(float32[8], sum)" in survivor.error
    assert "stepped" not in survivor.output
