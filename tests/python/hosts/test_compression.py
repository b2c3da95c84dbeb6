"""`compress`, between hosts that are ranks on TCP or network namespaces."""

import hashlib

import numpy as np
import pytest

import plait
from ranks import Job, assert_usable, die, freeze, on_ranks, run

from .cluster import FORCED_TCP, bytes_sent, cluster

COUNT = 1_300_003  # Three segments, and a last block that is not whole.
TOLERANCES = {"bfloat16": 0.05, "int8": 0.1}


def values_of(rank, count=COUNT, dtype=np.float32):
    return np.random.default_rng(rank).standard_normal(count, np.float32).astype(dtype)


def exact_sum(size, count=COUNT, dtype=np.float32):
    return sum(values_of(rank, count, dtype).astype(np.float64) for rank in range(size))


@pytest.mark.parametrize("sizes", [[1, 1], [2, 1, 2], [1, 1, 1, 1, 1]])
def test_results_are_close_and_the_same_on_all_ranks(sizes):
    def body(world):
        digest = hashlib.sha256()
        for compress, dtype, op in [
            ("int8", np.float32, "sum"),
            ("int8", np.float64, "avg"),
            ("bfloat16", np.float32, "avg"),
            ("int8", np.float16, "premul_sum"),
        ]:
            factor = 0.5 if op == "premul_sum" else None
            weight = factor or (1 / world.size if op == "avg" else 1)
            expected = weight * exact_sum(world.size, dtype=dtype)
            x = values_of(world.rank, dtype=dtype)
            counts = [COUNT // 2, 0, COUNT - COUNT // 2, 0, 0][: world.size]
            counts[-1] += COUNT - sum(counts)
            part = np.empty(counts[world.rank], dtype)
            world.reduce_scatter(part, x, op, factor=factor, counts=counts, compress=compress)
            start = sum(counts[: world.rank])
            assert np.allclose(part, expected[start : start + len(part)], 0, TOLERANCES[compress])
            world.all_reduce(x, op, factor=factor, compress=compress, async_op=True).wait()
            assert 1e-3 < np.abs(x - expected).max() < TOLERANCES[compress]
            digest.update(x)
        return digest.hexdigest()

    with cluster(sizes) as job:
        job.start(body)
        assert len(set(job.results())) == 1


@pytest.mark.parametrize(("compress", "share"), [(None, 1), ("bfloat16", 0.5), ("int8", 0.254)])
def test_it_shrinks_what_crosses(compress, share):
    def body(world):
        x = values_of(world.rank)
        world.barrier()
        before = bytes_sent()
        world.all_reduce(x, compress=compress)
        world.barrier()
        return (bytes_sent() - before) / x.nbytes

    with cluster([2, 2]) as job:
        job.start(body)
        assert job.results() == pytest.approx([share] * 4, rel=0.06)


def test_one_host_and_small_calls_stay_exact():
    def body(count, world):
        x, y = values_of(world.rank, count), values_of(world.rank, count)
        world.all_reduce(x, compress="int8", key="x")
        world.all_reduce(y)
        assert (x == y).all()

    run(3, lambda world: body(COUNT, world))
    run(3, lambda world: body(1000, world), **FORCED_TCP)
    run(2, lambda world: body(0, world), **FORCED_TCP)


@pytest.mark.parametrize("compress", TOLERANCES)
def test_infinities_and_nans_survive_and_spoil_no_neighbour_or_later_call(compress):
    @on_ranks(3, **FORCED_TCP)
    def _(world):
        x = values_of(world.rank)
        places = np.array([5, 200_000, 500_000, COUNT - 9]) + world.rank
        x[places] = [np.inf, -np.inf, np.nan][world.rank]
        x[77] = [np.inf, -np.inf, 0][world.rank]
        expected = x.copy()
        world.all_reduce(expected)
        world.all_reduce(x, compress=compress, key="x")
        assert np.isnan(expected).sum() == 5
        np.testing.assert_allclose(x, expected, 0, TOLERANCES[compress])
        x = 1e4 * values_of(world.rank)  # As in a step that a loss scaler skips.
        x[COUNT // 2] = np.inf if world.rank == 1 else 0
        world.all_reduce(x, compress=compress, key="x")
        x = values_of(world.rank)
        world.all_reduce(x, compress=compress, key="x")
        np.testing.assert_allclose(x, exact_sum(3), 0, TOLERANCES[compress])


@pytest.mark.parametrize("scatters", [False, True])
def test_a_key_feeds_the_error_back_until_its_call_changes(scatters):
    @on_ranks(3, **FORCED_TCP)
    def _(world):
        def reduce(count, key):
            x = values_of(world.rank, count)
            if not scatters:
                world.all_reduce(x, compress="int8", key=key)
                return x - exact_sum(3, count)
            part = np.empty(count // 3, np.float32)
            world.reduce_scatter(part, x, compress="int8", key=key)
            return part - exact_sum(3, count).reshape(3, -1)[world.rank]

        once = reduce(900_000, None)
        assert (reduce(900_000, None) == once).all()
        errors = [reduce(900_000, "a") for _ in range(12)]
        assert (errors[0] == once).all()
        assert np.abs(np.mean(errors, 0)).max() < np.abs(once).max() / 6
        assert (reduce(900_000, "b") == once).all()
        reduce(600_000, "a")
        assert (reduce(900_000, "a") == once).all()


@pytest.mark.parametrize("variables", [{}, FORCED_TCP], ids=["one host", "two hosts"])
@pytest.mark.parametrize("key", [None, "x"])
def test_ranks_must_agree_on_it(variables, key):
    @on_ranks(2, **variables)
    def _(world):
        x = values_of(world.rank)
        world.all_reduce(x.copy(), compress="int8", key=key)
        for other, text in ((None, r"sum\)"), ("bfloat16", r"sum, compress bfloat16\)")):
            with pytest.raises(plait.MismatchError, match=rf"(?s)sum, compress int8\).*{text}"):
                world.all_reduce(x, compress=["int8", other][world.rank], key=key)
        assert (x == values_of(world.rank)).all()
        assert_usable(world)


def test_a_wrong_value_or_type_is_named_and_fails_the_peers():
    @on_ranks(2)
    def _(world):
        for options, dtype, message in [
            ({"compress": "int4"}, np.float32, "compress must be .* not 'int4'"),
            ({"compress": "none"}, np.float32, "not 'none'"),
            ({"compress": True}, np.float32, "not True"),
            ({"compress": np.int8}, np.float32, "not a value of type type"),
            ({"compress": "int8"}, np.int32, "compress int8 is for .* not for int32"),
            ({"compress": "bfloat16"}, np.complex64, "not for complex64"),
            ({"compress": "int8", "op": "max"}, np.float32, "not for max"),
        ]:
            error = plait.ArgumentError if world.rank == 0 else plait.MismatchError
            with pytest.raises(error, match=message):
                world.all_reduce(np.ones(4, dtype), **(options if world.rank == 0 else {}))
        assert_usable(world)


@pytest.mark.parametrize("frozen", [False, True])
def test_survivors_go_on_after_a_peer_is_lost_among_compressed_calls(frozen):
    def body(world):
        arrays = [values_of(world.rank) for _ in range(8)]
        world.barrier()
        works = [
            world.all_reduce(x, compress="int8", key=f"{i}", async_op=True, timeout=3)
            for i, x in enumerate(arrays[:-1] if world.rank == 2 else arrays)
        ]
        works[0].wait()
        if world.rank == 2:
            freeze() if frozen else die()
        with pytest.raises((plait.PeerError, plait.TimeoutError), match="rank 2"):
            works[-1].wait()
        survivors = world.shrink([2])
        x = values_of(world.rank)
        survivors.all_reduce(x, compress="int8", key="0")
        np.testing.assert_allclose(x, exact_sum(2), 0, TOLERANCES["int8"])
        return True

    with Job(3, **FORCED_TCP) as job:
        job.start(body)
        lost = job.processes.pop()
        try:
            assert job.results() == [True, True]
        finally:
            lost.close()
