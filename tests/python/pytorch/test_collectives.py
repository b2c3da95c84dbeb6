"""Each torch.distributed call gives the right values, for every layout and type."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from process_info import status_bytes

from .helpers import (
    all_gather_single,
    assert_equal,
    assert_usable,
    cpu_backend,
    finish,
    needs_torch,
    reduce_scatter_single,
)
from .jobs import distributed_test

SIZE = 3
RANKS = range(SIZE)
both_modes = pytest.mark.parametrize("async_op", [False, True])

LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "transposed": lambda x: x.t().contiguous().t(),
    "gapped": lambda x: x.repeat_interleave(2, dim=-1)[..., ::2],
}


def data(rank, rows=6, columns=5):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 9, (rows, columns), generator=generator).float()


def everyone(**shape):
    return torch.stack([data(rank, **shape) for rank in RANKS])


@both_modes
@distributed_test(SIZE)
def test_reductions(async_op):
    mine, stack = data(dist.get_rank()), everyone()
    a, b, c = stack.int()
    factors = torch.tensor([0.5, 1.5, 2.5])
    factor = factors[dist.get_rank()]
    weighted = (stack * factors.view(-1, 1, 1)).sum(0)
    for op, expected in [
        (ReduceOp.SUM, stack.sum(0)),
        (ReduceOp.AVG, stack.mean(0)),
        (ReduceOp.PRODUCT, stack.prod(0)),
        (ReduceOp.MIN, stack.amin(0)),
        (ReduceOp.MAX, stack.amax(0)),
        (ReduceOp.BAND, a & b & c),
        (ReduceOp.BOR, a | b | c),
        (ReduceOp.BXOR, a ^ b ^ c),
        (dist._make_nccl_premul_sum(factor.item()), weighted),
        (dist._make_nccl_premul_sum(factor), weighted),
    ]:
        x = mine.to(expected.dtype, copy=True)
        finish(dist.all_reduce(x, op, async_op=async_op))
        torch.testing.assert_close(x, expected)


@both_modes
@distributed_test(SIZE)
def test_rooted_calls_in_every_layout(async_op):
    rank = dist.get_rank()
    for root, layout in enumerate(LAYOUTS.values()):
        x = layout(data(rank))
        finish(dist.reduce(x, root, async_op=async_op))
        assert_equal(x, everyone().sum(0) if rank == root else data(rank))

        x = layout(data(rank))
        finish(dist.broadcast(x, root, async_op=async_op))
        assert_equal(x, data(root))

        parts = [layout(data(9)) for _ in RANKS] if rank == root else None
        finish(dist.gather(layout(data(rank)), parts, root, async_op=async_op))
        if rank == root:
            assert_equal(torch.stack(parts), everyone())

        finish(dist.scatter(x, parts, root, async_op=async_op))
        assert_equal(x, data(rank))


@both_modes
@distributed_test(SIZE)
def test_symmetric_calls_in_every_layout(async_op):
    rank = dist.get_rank()
    own_rows = everyone()[:, 2 * rank : 2 * rank + 2]
    for layout in LAYOUTS.values():
        x = layout(data(rank))
        parts = [layout(data(9)) for _ in RANKS]
        finish(dist.all_gather(parts, x, async_op=async_op))
        assert_equal(torch.stack(parts), everyone())

        whole = layout(data(9, rows=18))
        finish(all_gather_single(whole, x, async_op=async_op))
        assert_equal(whole, everyone().flatten(0, 1))

        for call, source in [
            (dist.reduce_scatter, list(x.chunk(SIZE))),
            (reduce_scatter_single, x),
        ]:
            part = layout(data(9, rows=2))
            finish(call(part, source, async_op=async_op))
            assert_equal(part, own_rows.sum(0))

        y = layout(data(9))
        finish(dist.all_to_all_single(y, x, async_op=async_op))
        assert_equal(y, own_rows.flatten(0, 1))

        finish(dist.barrier(async_op=async_op))
        assert_equal(x, data(rank))
        finish(dist.all_reduce(x, async_op=async_op))
        assert_equal(x, everyone().sum(0))


@distributed_test(SIZE)
def test_gaps_stay_untouched():
    x = torch.ones(2, 4)
    dist.all_reduce(x[:, ::2])
    assert x.tolist() == [[SIZE, 1, SIZE, 1]] * 2


@distributed_test(SIZE)
def test_uneven_and_empty_parts():
    rank = dist.get_rank()
    parts = [torch.empty(peer, 2) for peer in RANKS]
    dist.all_gather(parts, data(rank, rank, 2))
    assert_equal(parts, [data(peer, peer, 2) for peer in RANKS])

    part = torch.empty(rank, 2)
    dist.reduce_scatter(part, parts)
    assert_equal(part, SIZE * data(rank, rank, 2))

    sent = [data(rank, rank * peer, 2) for peer in RANKS]
    expected = [data(peer, rank * peer, 2) for peer in RANKS]
    received = [torch.empty_like(x) for x in expected]
    dist.all_to_all(received, sent)
    assert_equal(received, expected)

    splits = [rank * peer for peer in RANKS]
    whole = torch.empty(sum(splits), 2)
    dist.all_to_all_single(whole, torch.cat(sent), splits, splits)
    assert_equal(whole, torch.cat(expected))

    dist.all_reduce(torch.empty(0, 3))
    assert_usable()


@both_modes
@pytest.mark.filterwarnings("ignore:.*coalesced.* deprecated")
@distributed_test(SIZE)
def test_coalesced_calls(async_op):
    rank = dist.get_rank()
    heights = (3, 6)

    xs = [data(rank, rows) for rows in heights]
    lists = [[torch.empty_like(x) for x in xs] for _ in RANKS]
    finish(dist.all_gather_coalesced(lists, xs, async_op=async_op))
    assert_equal(lists, [[data(peer, rows) for rows in heights] for peer in RANKS])

    def coalesce(call, outputs):
        with dist._coalescing_manager(async_ops=async_op) as manager:
            for output, x in zip(outputs, xs, strict=True):
                call(output, x)
        manager.wait()
        return outputs

    wholes = coalesce(all_gather_single, [torch.empty(SIZE * rows, 5) for rows in heights])
    assert_equal(wholes, [everyone(rows=rows).flatten(0, 1) for rows in heights])

    sums = [everyone(rows=rows).sum(0) for rows in heights]
    parts = coalesce(reduce_scatter_single, [torch.empty(rows // SIZE, 5) for rows in heights])
    assert_equal(parts, [total.chunk(SIZE)[rank] for total in sums])

    finish(dist.all_reduce_coalesced(xs, async_op=async_op))
    assert_equal(xs, sums)


@needs_torch(2, 14)
@distributed_test(SIZE)
def test_gather_into_one_tensor():
    whole = torch.empty(SIZE, 6, 5) if dist.get_rank() == 1 else None
    dist.gather_single(data(dist.get_rank()), whole, dst=1)
    if whole is not None:
        assert_equal(whole, everyone())


@distributed_test(SIZE)
def test_inputs_may_overlap_outputs():
    rank = dist.get_rank()
    own_rows = everyone()[:, 2 * rank : 2 * rank + 2]
    for place in (rank, (rank + 1) % SIZE):  # The rank's own part, and another rank's.
        for call, as_output in [(all_gather_single, lambda x: x), (dist.all_gather, list)]:
            whole = torch.zeros(SIZE, 6, 5)
            whole[place] = data(rank)
            call(as_output(whole), whole[place])
            assert_equal(whole, everyone())

        for call, as_input in [(reduce_scatter_single, lambda x: x), (dist.reduce_scatter, list)]:
            whole = data(rank).view(SIZE, 2, 5)
            call(whole[place], as_input(whole))
            assert_equal(whole[place], own_rows.sum(0))

        whole = everyone()
        dist.scatter(whole[place], list(whole) if rank == 0 else None, src=0)
        assert_equal(whole[place], data(rank))

    x = data(rank)
    dist.all_to_all_single(x, x)
    assert_equal(x, own_rows.flatten(0, 1))


@pytest.mark.filterwarnings("ignore:.*(ComplexHalf|experimental|quantize)")
@distributed_test(2)
def test_every_type_moves():
    rank = dist.get_rank()
    pattern = torch.arange(32, dtype=torch.uint8)
    quantised = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
    types = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    for dtype in sorted(types - quantised, key=str):
        raw = pattern * rank
        cpu_backend().broadcast(raw.view(dtype), 1).wait()
        assert_equal(raw, pattern)

    for dtype in sorted(quantised, key=str):
        expected = torch.quantize_per_tensor(torch.arange(7.0) % 4, 1.0, 0, dtype)
        x = torch.quantize_per_tensor(torch.arange(7.0) % 4 * rank, 1.0, 0, dtype)
        cpu_backend().broadcast(x, 1).wait()
        assert_equal(x.int_repr(), expected.int_repr())


@distributed_test(2)
def test_types_that_gloo_cannot_reduce():
    for dtype in (torch.int16, torch.uint32, torch.complex128, torch.float8_e4m3fn):
        x = torch.tensor([1, 2]).to(dtype)
        dist.all_reduce(x)
        assert x.tolist() == [2, 4]


@distributed_test(2)
def test_lazy_bits_gradients_and_broadcast_views():
    rank = dist.get_rank()
    z = torch.tensor([1 + 2j, 3 - 1j])
    x = z.conj().resolve_conj().conj() if rank else z.clone()  # Equal values; one is lazy.
    cpu_backend().allreduce([x]).wait()
    assert_equal(x.resolve_conj(), 2 * z)

    x = z.conj().imag if rank else torch.zeros(2)
    cpu_backend().broadcast(x, 1).wait()
    assert x.tolist() == [-2, 1]

    leaf = torch.ones(2, requires_grad=True)
    dist.all_reduce(leaf)
    assert leaf.tolist() == [2, 2]

    x = torch.tensor(7.0).expand(4) if rank else torch.zeros(4)
    dist.broadcast(x, 1)
    assert x.tolist() == [7] * 4


@both_modes
@distributed_test(SIZE)
def test_sparse_all_reduce(async_op):
    def sparse(rank, sparse_dim):
        return (data(rank) * (data(rank + 5) < 3 * rank)).to_sparse(sparse_dim)  # Rank 0 has none.

    for sparse_dim, op, divisor in [(1, ReduceOp.SUM, 1), (2, ReduceOp.AVG, SIZE)]:
        x = sparse(dist.get_rank(), sparse_dim)
        finish(dist.all_reduce(x, op, async_op=async_op))
        assert x.is_coalesced()
        assert_equal(x.to_dense(), sum(sparse(r, sparse_dim).to_dense() for r in RANKS) / divisor)


@distributed_test(SIZE)
def test_sends_match_by_tag_and_name_their_source():
    rank = dist.get_rank()
    if rank != 0:
        for work in [dist.isend(data(10 * rank + tag), 0, tag=tag) for tag in (1, 2)]:
            work.wait()
        return
    x = LAYOUTS["gapped"](data(9))
    sources = []
    for _ in (1, 2):
        sources.append(dist.recv(x, tag=2))
        assert_equal(x, data(10 * sources[-1] + 2))
    assert sorted(sources) == [1, 2]
    for source in (2, 1):
        dist.recv(x, source, tag=1)
        assert_equal(x, data(10 * source + 1))


@distributed_test(2)
def test_both_ranks_send_before_they_receive():
    rank = dist.get_rank()
    sent, received = torch.full((1 << 22,), rank + 1.0), torch.empty(1 << 22)
    ops = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert received.eq(2 - rank).all()


@distributed_test(2)
def test_contiguous_tensors_need_no_temporary():
    whole, other = torch.ones(2, 1 << 24), torch.ones(2, 1 << 24)  # 64 MiB a row.
    own = whole[dist.get_rank()]
    before = status_bytes("VmHWM")
    dist.all_reduce(whole)
    dist.all_reduce_coalesced(list(whole))
    dist.all_gather(list(whole), own)
    all_gather_single(whole, own)
    reduce_scatter_single(own, whole)
    dist.all_to_all_single(other, whole)
    assert status_bytes("VmHWM") - before < 32 << 20
