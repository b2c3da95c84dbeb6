"""A job of two ranks, under the guard, that uses the main interfaces of the adapter."""

import copy

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import plait.torch


def collectives(rank: int) -> None:
    x = torch.full((4,), rank + 1.0)
    future = dist.all_reduce(x, async_op=True).get_future()
    assert future.wait()[0].tolist() == [3] * 4
    gathered = [torch.empty(1), torch.empty(1)]
    dist.all_gather(gathered, torch.tensor([float(rank)]), group=dist.new_group([0, 1]))
    assert torch.cat(gathered).tolist() == [0, 1]
    exchanged = torch.empty(2)
    dist.all_to_all_single(exchanged, torch.tensor([0.0, 1.0]) + 2 * rank)
    assert exchanged.tolist() == [rank, rank + 2]
    if rank == 0:
        dist.send(torch.arange(4.0), 1)
    else:
        dist.recv(x, 0)
        assert x.tolist() == [0, 1, 2, 3]


def data_parallel(rank: int) -> None:
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(8, 1), torch.randn(2, 4, 8)
    reference = copy.deepcopy(model)
    parallel = DistributedDataParallel(model)
    parallel(inputs[rank]).mean().backward()
    reference(inputs).mean().backward()
    torch.testing.assert_close(model.weight.grad, reference.weight.grad)
    plait.torch.verify_calls()


def guard_finds_a_mismatch(rank: int) -> None:
    """Gloo itself accepts reductions that differ."""
    if rank == 0:
        print("The guard should now report a mismatch:", flush=True)
    gloo = dist.new_group(backend="gloo")
    try:
        dist.all_reduce(torch.ones(4), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank], gloo)
        plait.torch.verify_calls()
    except dist.DistBackendError as error:
        report = str(error)
    else:
        report = "no error"
    assert "all_reduce" in report, report


def main() -> None:
    dist.init_process_group("plait")
    rank = dist.get_rank()
    collectives(rank)
    data_parallel(rank)
    guard_finds_a_mismatch(rank)
    if rank == 0:
        print(f"Collectives, DDP and the guard work with {plait.torch.build_adapter().name}")


if __name__ == "__main__":
    main()
