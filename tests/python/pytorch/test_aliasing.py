"""Tensors that share memory, or that autograd watches. Each test also runs on Gloo if it can."""

import gc

import pytest
import torch
import torch.distributed as dist

from .helpers import (
    all_gather_single,
    assert_usable,
    cpu_backend,
    finish,
    reduce_scatter_single,
)
from .jobs import distributed_test, on_gloo_and_plait

pytestmark = pytest.mark.filterwarnings("ignore:.*coalesced.* deprecated")


@on_gloo_and_plait(2)
def test_a_coalesced_reduction_counts_shared_elements_once():
    for async_op in (False, True):
        tied, other = torch.ones(3), torch.ones(2)
        finish(dist.all_reduce_coalesced([tied, other, tied, tied[1:]], async_op=async_op))
        assert (tied.tolist(), other.tolist()) == ([2] * 3, [2] * 2)

        second = tied if dist.get_rank() else torch.full((3,), 2.0)  # Tied on one rank only.
        finish(dist.all_reduce_coalesced([tied, second], async_op=async_op))
        assert tied.tolist() == second.tolist() == [4] * 3


@on_gloo_and_plait(2)
def test_coalesced_calls_read_all_inputs_before_they_write():
    rank = dist.get_rank()
    first, second = torch.full((2,), 7.0 + rank), torch.zeros(2)
    with dist._coalescing_manager():
        all_gather_single(first, torch.tensor([float(rank)]))
        all_gather_single(second, first[:1])
    assert (first.tolist(), second.tolist()) == ([0, 1], [7, 8])


@on_gloo_and_plait(3)
def test_the_last_of_repeated_outputs_wins():
    for async_op in (False, True):
        x, output = torch.tensor([float(dist.get_rank())]), torch.zeros(1)
        finish(dist.all_gather([output] * 3, x, async_op=async_op))
        assert output.item() == 2
        finish(dist.all_to_all([x] * 3, [x + 10 * peer for peer in range(3)], async_op=async_op))
        assert x.item() == 2 + 10 * dist.get_rank()


@distributed_test(2)
def test_interleaved_outputs_keep_their_place_among_later_calls():
    matrix = torch.zeros(3, 2)
    work = dist.all_gather(list(matrix.t()), torch.full((3,), dist.get_rank() + 1.0), async_op=True)
    dist.all_reduce(matrix)
    work.wait()
    assert matrix.tolist() == [[2, 4]] * 3


@distributed_test(2)
def test_an_expanded_output_takes_only_values_that_it_can_hold():
    rank = dist.get_rank()
    x = (torch.arange(3.0) * rank).unsqueeze(1).expand(3, 4)
    dist.broadcast(x, 1)
    assert x.tolist() == [[0] * 4, [1] * 4, [2] * 4]

    if rank == 1:
        dist.broadcast(torch.arange(12.0), 1)
    else:
        with pytest.raises(RuntimeError, match="different values for one element"):
            dist.broadcast(x, 1)
        assert x[:, 0].tolist() == [0, 1, 2]
    assert_usable()


@distributed_test(2)
def test_a_pending_call_keeps_the_storage_that_its_tensor_releases():
    count = 10_000_000  # Large enough that freeing it unmaps it.
    rank = dist.get_rank()
    x, dropped = torch.full((count,), 7.0 * rank), torch.zeros(count)
    if rank == 1:
        works = [dist.isend(x, 0), dist.irecv(dropped, 0)]
        x.data = torch.empty(1)
        dropped.set_()
        gc.collect()
        dist.barrier()
        for work in works:
            work.wait()
    else:
        dist.barrier()
        dist.recv(x, 1)
        dist.send(x, 1)
        assert x.eq(7).all()


def pair(x):
    return [x, torch.zeros(2)]


# Calls that write `x`, and whether autograd notices on Gloo.
WRITERS = [
    (lambda x: dist.all_gather(pair(x), torch.ones(2)), True),
    (lambda x: all_gather_single(x, torch.ones(1)), True),
    (lambda x: dist.all_to_all(pair(x), pair(torch.ones(2))), True),
    (lambda x: dist.reduce_scatter(x, pair(torch.ones(2))), True),
    (lambda x: reduce_scatter_single(x, torch.ones(4)), True),
    (lambda x: dist.all_reduce_coalesced([x]), True),
    (lambda x: dist.all_reduce(x, dist.ReduceOp.AVG), True),
    (dist.all_reduce, False),
    (lambda x: dist.broadcast(x, 0), False),
]


@on_gloo_and_plait(2)
def test_autograd_notices_that_a_saved_tensor_was_written():
    for write, noticed in WRITERS:
        weight, saved = torch.ones(2, requires_grad=True), torch.ones(2)
        loss = (weight * saved).sum()
        write(saved)
        if noticed:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        else:
            loss.backward()


@on_gloo_and_plait(2)
def test_no_gradient_flows_through_an_output_that_was_replaced():
    weight = torch.ones(2, requires_grad=True)
    output = weight * 3
    dist.all_gather(pair(output), torch.full((2,), 5.0))
    (output + weight).sum().backward()
    assert (output.tolist(), weight.grad.tolist()) == ([5, 5], [1, 1])


@distributed_test(2)
def test_leaves_and_inference_tensors_may_be_outputs():
    with torch.inference_mode():
        frozen = torch.zeros(2)
    for x in (frozen, torch.zeros(2, requires_grad=True), torch.zeros(4, requires_grad=True)[:2]):
        dist.all_gather([x, x], torch.ones(2))
        assert x.tolist() == [1, 1]


@on_gloo_and_plait(2)
def test_empty_coalesced_lists_are_refused():
    with pytest.raises(RuntimeError, match="requires non-empty tensor list"):
        cpu_backend().allreduce_coalesced([])
    with pytest.raises(RuntimeError, match="requires non-empty input tensor list"):
        cpu_backend().allgather_coalesced([[], []], [])
    assert_usable()
