"""Seeded random calls against NumPy. Every rank draws the same case and does its own part."""

import functools
import hashlib

import numpy as np
import pytest

import plait
from ranks import on_ranks

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64"]
OPS = {
    "bool": ["sum", "product", "min", "max", "band", "bor", "bxor"],
    **{t: ["sum", "avg", "product", "min", "max", "band", "bor", "bxor"] for t in INTEGERS},
    **{t: ["sum", "avg", "product", "min", "max", "premul_sum"] for t in FLOATS},
    **{t: ["sum", "avg", "product", "premul_sum"] for t in ["complex64", "complex128"]},
}
PAIRS = [(np.dtype(dtype), op) for dtype, ops in OPS.items() for op in ops]
UFUNCS = {
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
KIB = 1024
SMALL_BYTES = [0, 1, 8, 32, 48, 64, 256, KIB, 4 * KIB, 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB]
LARGE_BYTES = [128 * KIB, 256 * KIB, 512 * KIB, 1024 * KIB, 5000 * KIB]
GAP = 0x5A  # Fills the bytes between and around an array's elements.


def factor_of(rank):
    return 2.0 ** (rank - 2)  # Exact, so that only the sum rounds.


def reduced(inputs, op):
    """The reduction in rank order."""
    dtype = inputs[0].dtype
    values = [x.astype(np.float32) if dtype == np.float16 else x for x in inputs]
    if op == "avg" and dtype.kind in "iu":
        total = sum(x.astype(object if dtype.itemsize == 8 else np.int64) for x in inputs)
        return (np.sign(total) * (abs(total) // len(inputs))).astype(dtype)
    if op == "premul_sum":
        values = [x * factor_of(rank) for rank, x in enumerate(values)]
    result = functools.reduce(UFUNCS.get(op, np.add), values)
    if op == "avg":
        result = (result.view(result.real.dtype) / len(inputs)).view(result.dtype)
    return result.astype(dtype)


class Case:
    """One call's random choices. `common` draws the same on all ranks, and `own` does not."""

    def __init__(self, world, seed, dtype, op, size_bytes):
        self.world, self.dtype, self.op = world, dtype, op
        self.common = np.random.default_rng(seed)
        self.own = np.random.default_rng([*seed, world.rank + 1])
        self.count = max(0, size_bytes // dtype.itemsize + int(self.common.integers(-1, 2)))
        self.root = int(self.common.integers(world.size))
        self.is_root = world.rank == self.root
        self.shared_odds = self.common.choice([0, 0.5, 1])
        self.strided_odds = self.common.choice([0, 0.5])
        self.options = {"async_op": self.own.random() < 0.3}
        self.key = {"key": f"key{self.common.integers(3)}"} if self.common.random() < 0.2 else {}
        self.reduction = {"op": op, "factor": factor_of(world.rank) if op == "premul_sum" else None}
        self.checks = []

    def values(self, count):
        dtype = self.dtype
        if dtype.kind == "b":
            return self.common.random(count) < 0.7
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            return self.common.integers(limits.min, limits.max, count, dtype, endpoint=True)
        reals = self.common.random(count * (2 if dtype.kind == "c" else 1)) * 8 - 4
        if dtype.kind == "f":
            return reals.astype(dtype)
        # NumPy may fuse the steps of a complex product, so those must be exact.
        return (np.round(reals) if self.op == "product" else reals).view(complex).astype(dtype)

    def counts(self):
        """A count for each rank: all equal, or uneven with some zero."""
        if self.common.random() < 0.5:
            return [self.count] * self.world.size
        drawn = self.common.integers(-self.count // 4, self.count + 2, self.world.size)
        return np.maximum(drawn, 0).tolist()

    def layout(self, count):
        """A private or shared buffer, and a function that views `count` elements in it."""
        rows = next(n for n in (self.own.integers(2, 6), 1) if count % n == 0)
        span, view = count, lambda a: a.reshape(rows, count // rows)
        if self.own.random() < self.strided_odds:
            span, view = [
                (2 * count, lambda a: a[::2]),
                (count, lambda a: a[::-1]),
                (count, lambda a: a.reshape(rows, count // rows).T),
                (count + 2 * rows, lambda a: a.reshape(rows, -1)[::-1, 1:-1]),
            ][self.own.integers(4)]
        start = self.own.choice([0, 0, 1, self.dtype.itemsize, 64])
        end = start + span * self.dtype.itemsize
        empty = plait.init().empty if self.own.random() < self.shared_odds else np.empty
        return empty(end + 8, np.uint8), lambda raw: view(raw[start:end].view(self.dtype))

    def array(self, before=None, after=None):
        """An array that holds `before`. verify() expects `after` in it, or else no change."""
        raw, view = self.layout(len(after if before is None else before))
        raw[:] = GAP
        x = view(raw)
        if before is not None:
            x[...] = before.reshape(x.shape)
        expected = raw.copy()
        if after is None:
            x.flags.writeable = self.own.random() < 0.5
        else:
            view(expected)[...] = after.reshape(x.shape)
        self.checks.append((raw, expected, view))
        return x

    def parts(self, values, role):
        """The parts as a list or as one array, and the `counts` argument for that form."""
        if self.own.random() < 0.5:
            return [self.array(**{role: part}) for part in values], None
        counts = [len(part) for part in values]
        implied = len(set(counts)) == 1 and self.own.random() < 0.5
        return self.array(**{role: np.concatenate(values)}), None if implied else counts

    def call(self, name, *arguments, **options):
        work = getattr(self.world, name)(*arguments, **options, **self.options, **self.key)
        if self.options["async_op"]:
            work.wait()

    def verify(self):
        for raw, expected, view in self.checks:
            if not np.array_equal(raw, expected):
                np.testing.assert_array_equal(view(raw), view(expected))
                view(raw)[...] = view(expected)  # Equal values may differ in the sign of a zero.
                assert np.array_equal(raw, expected), "bytes beside the elements changed"


def all_reduce(case, rank, size):
    inputs = [case.values(case.count) for _ in range(size)]
    case.call("all_reduce", case.array(inputs[rank], reduced(inputs, case.op)), **case.reduction)


def reduce(case, rank, size):
    inputs = [case.values(case.count) for _ in range(size)]
    x = case.array(inputs[rank], reduced(inputs, case.op) if case.is_root else None)
    case.call("reduce", x, case.root, **case.reduction)


def reduce_scatter(case, rank, size):
    counts = case.counts()
    inputs = [[case.values(count) for count in counts] for _ in range(size)]
    parts, given = case.parts(inputs[rank], "before")
    output = case.array(after=reduced([theirs[rank] for theirs in inputs], case.op))
    case.call("reduce_scatter", output, parts, counts=given, **case.reduction)


def broadcast(case, rank, size):
    values = case.values(case.count)
    x = case.array(values) if case.is_root else case.array(after=values)
    case.call("broadcast", x, case.root)


def all_gather(case, rank, size):
    inputs = [case.values(count) for count in case.counts()]
    parts, given = case.parts(inputs, "after")
    case.call("all_gather", parts, case.array(inputs[rank]), counts=given)


def gather(case, rank, size):
    inputs = [case.values(count) for count in case.counts()]
    parts, given = case.parts(inputs, "after") if case.is_root else (None, None)
    case.call("gather", parts, case.array(inputs[rank]), case.root, counts=given)


def scatter(case, rank, size):
    inputs = [case.values(count) for count in case.counts()]
    parts, given = case.parts(inputs, "before") if case.is_root else (None, None)
    case.call("scatter", case.array(after=inputs[rank]), parts, case.root, counts=given)


def all_to_all(case, rank, size):
    sent = [[case.values(count) for count in case.counts()] for _ in range(size)]
    inputs, input_counts = case.parts(sent[rank], "before")
    outputs, output_counts = case.parts([theirs[rank] for theirs in sent], "after")
    case.call("all_to_all", outputs, inputs, output_counts=output_counts, input_counts=input_counts)


def ring(case, rank, size):
    sent = [case.values(count) for count in case.counts()]
    left = (rank - 1) % size
    work = case.world.send(case.array(sent[rank]), (rank + 1) % size, tag=case.root, async_op=True)
    peer = left if case.own.random() < 0.5 else None
    assert case.world.recv(case.array(after=sent[left]), peer, tag=case.root) == left
    work.wait()


REDUCTIONS = [all_reduce, reduce, reduce_scatter]
CALLS = [*REDUCTIONS, broadcast, all_gather, gather, scatter, all_to_all, ring]


def check(world, seed, call, dtype, op, size_bytes):
    try:
        case = Case(world, seed, dtype, op, size_bytes)
        call(case, world.rank, world.size)
        case.verify()
    except Exception:
        print(f"seed {seed}: {call.__name__} of {size_bytes} bytes of {dtype}, {op}")
        raise


@pytest.mark.parametrize("size", range(1, 6))
def test_every_reduction_on_every_type(size):
    @on_ranks(size)
    def _(world):
        for index, (dtype, op) in enumerate(PAIRS):
            for number, call in enumerate(REDUCTIONS):
                size_bytes = SMALL_BYTES[(index + size + 4 * number) % 10]
                check(world, [size, index, number], call, dtype, op, size_bytes)


@pytest.mark.parametrize("size", range(1, 6))
@pytest.mark.parametrize("call", CALLS)
def test_every_call_at_every_size(call, size):
    @on_ranks(size)
    def _(world):
        rng = np.random.default_rng([size, CALLS.index(call)])
        pairs = [pair for pair in PAIRS if pair[1] != "avg" or pair[0].kind not in "iu"]
        # These two draw size * size parts.
        large = [n // size if call in (reduce_scatter, all_to_all) else n for n in LARGE_BYTES]
        for index, size_bytes in enumerate(4 * SMALL_BYTES + large):
            dtype, op = pairs[rng.integers(len(pairs))]
            check(world, [size, CALLS.index(call), index], call, dtype, op, size_bytes)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_sums_have_the_same_bits_everywhere_in_rank_order(size):
    @on_ranks(size)
    def digests(world):
        digest = hashlib.sha256()
        rng = np.random.default_rng(size)
        pool = (
            rng.standard_normal((size, 4099)) * 10.0 ** rng.integers(-4, 5, (size, 4099))
        ).astype(np.float32)
        total = functools.reduce(np.add, pool)
        for size_bytes in SMALL_BYTES + LARGE_BYTES:
            for sharing in (0, 1, size):
                count = size_bytes // 4 + 1
                x = (plait.init().empty if world.rank < sharing else np.empty)(count, np.float32)
                x[:] = np.resize(pool[world.rank], count)
                world.all_reduce(x)
                assert np.array_equal(x, np.resize(total, count)), (size_bytes, sharing)
                digest.update(x)
        return digest.digest()

    assert len(set(digests)) == 1
