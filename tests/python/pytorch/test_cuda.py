"""CUDA tensors. All ranks share the first GPU, except with NCCL."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import plait.torch

from .helpers import (
    all_gather_single,
    assert_equal,
    assert_usable,
    finish,
    kill_and_shrink,
    prepare_nccl,
    reduce_scatter_single,
)
from .jobs import TIMEOUT, distributed_test, fork, run
from .test_collectives import LAYOUTS, data
from .test_ddp_buckets import on_hosts
from .test_training import embedding, network, train

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


def keep_stream_busy():
    torch.cuda._sleep(200_000_000)  # Clock cycles: about 0.1 s.


def every_call(device, layout, async_op):
    """Returns all tensors that took part, inputs too."""
    rank, size = dist.get_rank(), dist.get_world_size()
    made = []

    def new(rows=6):
        made.append(layout(data(100 * rank + len(made), rows).to(device)))
        return made[-1]

    def parts(root=rank):
        return [new() for _ in range(size)] if rank == root else None

    whole = new(6 * size)
    for call, *arguments in [
        (dist.all_reduce, new()),
        (dist.reduce, new(), 1),
        (dist.broadcast, new(), 2),
        (dist.all_gather, parts(), new()),
        (all_gather_single, new(6 * size), new()),
        (all_gather_single, whole, whole.chunk(size)[rank]),
        (dist.gather, new(), parts(1), 1),
        (dist.scatter, new(), parts(2), 2),
        (dist.reduce_scatter, new(), parts()),
        (reduce_scatter_single, new(), new(6 * size)),
        (dist.all_to_all, parts(), parts()),
        (dist.all_to_all_single, new(), new()),
        (dist.all_reduce, new(0)),
        (dist.barrier,),
    ]:
        finish(call(*arguments, async_op=async_op))
    sending = dist.isend(new(), (rank + 1) % size)
    assert dist.recv(new()) == (rank - 1) % size
    sending.wait()
    return [tensor.cpu() for tensor in made]


@distributed_test(3)
def test_every_call_gives_what_it_gives_on_the_cpu():
    for layout in LAYOUTS.values():
        for async_op in (False, True):
            assert_equal(every_call("cuda", layout, async_op), every_call("cpu", layout, async_op))

    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.complex64, torch.float8_e5m2):
        on_cpu = data(dist.get_rank()).to(dtype)
        with torch.inference_mode():
            on_gpu = on_cpu.cuda()
            dist.all_reduce(on_gpu, async_op=True).get_future().wait()
        dist.all_reduce(on_cpu)
        assert on_gpu.tolist() == on_cpu.tolist()

    mixed = torch.ones(2, device="cuda" if dist.get_rank() else "cpu", requires_grad=True)
    dist.all_reduce(mixed)
    assert mixed.tolist() == [3, 3]


@distributed_test(2)
def test_calls_keep_stream_order():
    rank = dist.get_rank()
    x, before = torch.zeros(2, 1 << 20, device="cuda")
    torch.cuda.synchronize()
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(2):  # The first launch of a kernel may wait for all streams.
        with torch.cuda.stream(first):  # An input is read after the kernels that make it.
            keep_stream_busy()
            x.fill_(rank + 1)
            work = dist.all_reduce(x, async_op=True)
        with torch.cuda.stream(second):
            work.wait()
            assert x.eq(3).all()

        with torch.cuda.stream(first):  # An output is written after the kernels that read it.
            if rank == 0:
                x.fill_(7)
            else:
                keep_stream_busy()
                before.copy_(x)
            work = dist.broadcast(x, 0, async_op=True)
        with torch.cuda.stream(second):
            work.wait()
            assert x.eq(7).all()
            assert before.eq(3 * rank).all()

        def slowly_halve(future):
            keep_stream_busy()
            return future.value()[0].div_(2)

        future = dist.all_reduce(x, async_op=True).get_future().then(slowly_halve)
        with torch.cuda.stream(second):  # A waiter follows the kernels of a callback.
            assert future.wait().eq(7).all()


@distributed_test(2)
def test_a_transposed_output_is_whole_when_the_call_returns():
    x = torch.zeros(8192, 8192, device="cuda").t()
    last = x[-1, -1]
    for value in range(1, 6):
        if dist.get_rank() == 0:
            x.fill_(value)
        dist.broadcast(x, 0)
        assert last.item() == value


@distributed_test(2)
def test_a_barrier_finishes_earlier_calls():
    for _ in range(10):
        x = torch.ones(1 << 20, device="cuda")
        dist.all_reduce(x, async_op=True)
        dist.barrier()
        assert x.eq(2).all()


@distributed_test(2)
def test_mistakes_leave_tensors_and_the_group_intact():
    rank = dist.get_rank()
    output = torch.ones(4 + rank, device="cuda")
    with pytest.raises(dist.DistBackendError, match=r"(?s)disagree.*test_cuda.py:"):
        dist.broadcast(output, 0)
    assert output.eq(1).all()

    x = torch.ones(1, device="cuda").expand(4) if rank else torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="overlaps itself"):
        dist.all_reduce(x)
    assert_usable()


def training():
    def batch():
        return torch.randn(4, 8).cuda()

    plain = DistributedDataParallel(network().cuda(), bucket_cap_mb=1e-4)
    hooked = DistributedDataParallel(network().cuda())
    hooked.register_comm_hook(None, default_hooks.fp16_compress_hook)
    sparse = DistributedDataParallel(nn.Sequential(embedding(), network()).cuda())
    parameters = train(plain, batch=batch) + train(hooked, batch=batch)
    parameters += train(sparse, batch=lambda: torch.randint(20, (5,)).cuda())
    return [parameter.cpu() for parameter in parameters]


def test_ddp_equals_gloo():
    torch.testing.assert_close(run(2, training, "plait"), run(2, training, "gloo"))


@pytest.mark.parametrize("compress", ["int8", "bfloat16"])
def test_the_compressing_hook_gives_what_it_gives_on_the_cpu(compress):
    def averages(device):
        """The gradient of the weight is the input, so it has the same bits on both devices."""
        model = DistributedDataParallel(nn.Linear(90_000, 1, bias=False, device=device))
        model.register_comm_hook(plait.torch.CompressionState(compress), plait.torch.compress_hook)
        torch.manual_seed(dist.get_rank())
        inputs, results = torch.randn(90_000).to(device), []
        for _ in range(4):
            model.zero_grad()
            model(inputs).backward()
            results.append(model.module.weight.grad.cpu())
        return results

    def body():
        on_gpu = averages("cuda")
        assert_equal(on_gpu, averages("cpu"))
        assert not on_gpu[-1].equal(on_gpu[-2])  # The error of one step is fed into the next.

    on_hosts(2, body)


@distributed_test(2)
def test_fsdp_equals_ddp():
    def batch():
        return torch.randn(4, 8).cuda()

    torch.cuda.set_device(0)
    model = network().cuda()
    mesh = init_device_mesh("cuda", (2,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    sharded = [parameter.full_tensor() for parameter in train(model, batch=batch)]
    replicated = train(DistributedDataParallel(network().cuda()), batch=batch)
    torch.testing.assert_close(sharded, replicated)


def test_a_bound_device_subgroups_and_shrinking():
    def body(rank, folder):
        store = dist.FileStore(str(folder / "store"), -1)
        gpu = torch.device("cuda", 0)
        dist.init_process_group(
            "plait", store=store, rank=rank, world_size=3, timeout=TIMEOUT, device_id=gpu
        )
        pair = dist.new_group([0, 1])
        x = torch.ones(1, device=gpu)
        if rank < 2:
            dist.all_reduce(x, group=pair)
        kill_and_shrink([1])
        dist.all_reduce(x)
        return x.item()

    assert fork(3, body, killed=[1]) == [3, None, 3]


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs NCCL")
def test_nccl_keeps_the_cuda_tensors():
    def body():
        rank = dist.get_rank()
        prepare_nccl(rank, 2)
        assert_usable()
        assert_usable(dist.new_group())
        ranks = [None] * 2
        dist.all_gather_object(ranks, rank)
        assert ranks == [0, 1]

        group = dist.group.WORLD
        assert group._get_backend(torch.device("cpu")).name() == "plait"
        assert group._get_backend(torch.device("cuda")).name().startswith("nccl")
        for device in ("cpu", "cuda"):
            model = DistributedDataParallel(nn.Linear(1, 1).to(device))
            model(torch.tensor([float(rank)], device=device)).backward()
            assert model.module.weight.grad.item() == 0.5

    run(2, body, "cpu:plait,cuda:nccl")
