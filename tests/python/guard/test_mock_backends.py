"""NCCL's habits, without a GPU: calls without a Work, batches, ignored tags and estimates."""

import pytest
import torch
import torch.distributed as dist

from guard.backends import mock_group, needs_backends_in_python
from guard.jobs import Weight, report_of, run, run_cleanly

pytestmark = needs_backends_in_python


def exchange(rank, group, count):
    batch = [
        dist.P2POp(dist.irecv, torch.ones(count), 1 - rank, group, tag=1),
        dist.P2POp(dist.isend, torch.ones(4), 1 - rank, group, tag=2),
    ]
    (work,) = dist.batch_isend_irecv(batch)
    work.wait()


def test_a_batch_is_compared_before_the_step():
    def body(rank):
        group, weight = mock_group(), Weight()
        exchange(rank, group, 4)
        weight.step()
        dist.barrier()
        exchange(rank, group, 4 + rank)
        weight.step()

    outcomes = run(2, body)
    assert "rank 1: recv(float32[5], from rank 0)" in report_of(outcomes)
    assert [outcome.output.count("stepped") for outcome in outcomes] == [1, 1]


def test_simulated_calls_do_not_count():
    def body(rank):
        group = mock_group()
        if rank == 0:
            with dist._time_estimator(group, torch.device("cpu")) as estimate:
                dist.all_reduce(torch.ones(9), group=group)
            assert estimate.estimated_time == 1
        dist.all_reduce(torch.ones(1), group=group)
        Weight().step()

    run_cleanly(2, body)


@pytest.mark.parametrize("async_op", [False, True])
def test_calls_on_a_device_hold_up_no_thread_but_the_step(async_op):
    def body(rank):
        weight = Weight()
        torch.utils.backend_registration._setup_privateuseone_for_python_backend()
        group = mock_group(device="privateuseone")
        for count in (4, 4 + rank):
            x = torch._C._acc.create_empty_tensor([count], torch.float32)
            work = dist.all_reduce(x, group=group, async_op=async_op)
            assert (work is not None) == async_op
            if work:
                work.wait()
            weight.step()
            dist.barrier()

    outcomes = run(2, body)
    assert "rank 1: all_reduce(float32[5], sum)" in report_of(outcomes)
    assert [outcome.output.count("stepped") for outcome in outcomes] == [1, 1]
