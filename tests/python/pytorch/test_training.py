"""PyTorch's training tools give on Plait what they give on Gloo."""

import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from .jobs import run


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 8))


def train(model, optimizer=None, batch=lambda: torch.randn(4, 8), steps=4):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def ddp():
    return train(DistributedDataParallel(network(), bucket_cap_mb=1e-4))


def ddp_on_shared_buckets():
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    parameters = train(model)
    if dist.get_backend() == "plait":
        assert not model.module[0].weight.grad.untyped_storage().resizable()  # Plait's memory.
    return parameters


def ddp_with_unused_parameters_and_uneven_inputs():
    module = network()
    module.unused = nn.Parameter(torch.ones(2))
    model = DistributedDataParallel(module, find_unused_parameters=True)
    with model.join():
        parameters = train(model, steps=2 + dist.get_rank())
    return parameters


def ddp_with_half_precision_hook():
    model = DistributedDataParallel(network())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return train(model)


def ddp_with_power_sgd():
    # Otherwise the hook calls torch.cuda.synchronize() for the CPU device, and raises.
    torch.cuda.is_available = lambda: False
    model = DistributedDataParallel(network())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model)


def ddp_with_sparse_gradients():
    model = DistributedDataParallel(nn.Sequential(embedding(), network()))
    return train(model, batch=lambda: torch.randint(20, (5,)))


def embedding():
    torch.manual_seed(0)
    return nn.Embedding(20, 8, sparse=True)


def zero():
    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    parameters = train(model, optimizer)
    optimizer.consolidate_state_dict(to=0)
    return parameters, optimizer.state_dict()["state"] if dist.get_rank() == 0 else {}


def sharded(mesh):
    model = network()
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp():
    model = sharded(init_device_mesh("cpu", (dist.get_world_size(),)))
    return [parameter.full_tensor() for parameter in train(model)]


def hybrid_fsdp():
    model = sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    return [parameter.full_tensor() for parameter in train(model)]


def dtensor():
    mesh = init_device_mesh("cpu", (2, 2))
    torch.manual_seed(0)
    a = distribute_tensor(torch.randn(7, 6), mesh, [Shard(0), Shard(1)])
    b = distribute_tensor(torch.randn(6, 5), mesh, [Replicate(), Shard(0)])
    product = (a @ b).redistribute(mesh, [Shard(1), Shard(0)])
    return product.to_local(), product.full_tensor()


def compiled_functional_collectives():
    def collectives(x):
        world = dist.group.WORLD
        gathered = functional.all_gather_tensor(
            functional.all_reduce(x * 2, "sum", world), 0, world
        )
        part = functional.reduce_scatter_tensor(gathered + x.sum(), "sum", 0, world)
        return functional.all_to_all_single(part, None, None, world) + 1

    compiled = torch.compile(collectives, backend="aot_eager", fullgraph=True)
    return compiled(torch.arange(4.0) + dist.get_rank())


def pipeline():
    rank = dist.get_rank()
    module = network()
    stage = pipelining.PipelineStage(module, rank, dist.get_world_size(), torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    inputs, targets = torch.randn(2, 8, 8)
    if rank == 0:
        schedule.step(inputs)
    else:
        schedule.step(target=targets)
    return [parameter.grad for parameter in module.parameters()]


def checkpoints():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    saved, loaded = sharded(mesh), sharded(mesh).state_dict()
    train(saved)
    with tempfile.TemporaryDirectory() as own_folder:
        folder = [own_folder]
        dist.broadcast_object_list(folder, src=0)
        checkpoint.async_save(saved.state_dict(), checkpoint_id=folder[0]).result()
        checkpoint.load(loaded, checkpoint_id=folder[0])
        dist.barrier()
    return {name: value.full_tensor() for name, value in loaded.items()}


def objects():
    rank, size = dist.get_rank(), dist.get_world_size()
    mine = {"values": list(range(100 * rank + 1))}
    everywhere, at_root, scattered, received = [None] * size, [None] * size, [None], [None]
    dist.all_gather_object(everywhere, mine)
    dist.gather_object(mine, at_root if rank == 1 else None, dst=1)
    dist.scatter_object_list(scattered, everywhere[::-1], src=0)
    if rank == 0:
        dist.send_object_list([mine], dst=1)
    elif rank == 1:
        dist.recv_object_list(received, src=0)
    return everywhere, at_root, scattered, received


CASES = [
    (ddp, 3),
    (ddp_on_shared_buckets, 2),
    (ddp_with_unused_parameters_and_uneven_inputs, 2),
    (ddp_with_half_precision_hook, 2),
    (ddp_with_power_sgd, 2),
    (ddp_with_sparse_gradients, 3),
    (zero, 3),
    (fsdp, 3),
    (hybrid_fsdp, 4),
    (dtensor, 4),
    (compiled_functional_collectives, 2),
    (pipeline, 2),
    (checkpoints, 2),
    (objects, 3),
]


@pytest.mark.parametrize(("case", "size"), CASES)
def test_equals_gloo(case, size):
    torch.testing.assert_close(run(size, case, "plait"), run(size, case, "gloo"))
