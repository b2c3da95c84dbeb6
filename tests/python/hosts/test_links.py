"""What crosses between hosts, also on a link with a delay."""

import hashlib
import itertools

import numpy as np
import pytest

import plait
from ranks import assert_usable, on_ranks

from .cluster import FORCED_TCP, Link, bytes_sent, cluster

ml_dtypes = pytest.importorskip("ml_dtypes")

COUNT = 6 << 20  # More segments than are in flight at a time.


def values_of(rank, dtype):
    return np.random.default_rng(rank).standard_normal(COUNT, np.float32).astype(dtype)


@pytest.mark.parametrize(
    ("sizes", "share"), [([1, 1], 1), ([1, 1, 1], 4 / 3), ([2, 2], 1.25), ([2, 2, 2], 5 / 3)]
)
def test_narrow_types_cross_narrow_and_are_rounded_once(sizes, share):
    def body(world):
        x = values_of(world.rank, ml_dtypes.bfloat16)
        wide = x.astype(np.float32)
        world.all_reduce(wide)
        world.barrier()
        before = bytes_sent()
        world.all_reduce(x)
        world.barrier()
        sent = bytes_sent() - before
        assert x.tobytes() == wide.astype(x.dtype).tobytes()
        return sent / x.nbytes

    with cluster(sizes) as job:
        job.start(body)
        assert job.results() == pytest.approx([share] * sum(sizes), rel=0.06)


def test_three_hosts_find_a_difference_on_any_of_them():
    @on_ranks(3, **FORCED_TCP)
    def _(world):
        for odd, count in itertools.product(range(3), (0, 11, 100_000)):
            with pytest.raises(plait.MismatchError, match=rf"rank {odd}: .*\[{count}\]"):
                world.all_reduce(np.ones(count if world.rank == odd else 10))
        assert_usable(world)


def every_large_call(world):
    digest = hashlib.sha256()
    for dtype in (np.float32, np.float16):
        x = values_of(world.rank, dtype)
        part, other = np.zeros(COUNT // world.size, dtype), np.zeros_like(x)
        keyed = world.all_reduce(other_sum := x.copy(), "avg", key="k", async_op=True)
        sending = world.send(x, (world.rank + 1) % world.size, async_op=True)
        world.recv(other, (world.rank - 1) % world.size)
        assert (other == values_of((world.rank - 1) % world.size, dtype)).all()
        sending.wait()
        world.reduce_scatter(part, x)
        world.all_gather(other, part)
        world.reduce(x, world.size - 1)
        world.broadcast(x, world.size - 1)
        keyed.wait()
        for result in (other, x, other_sum):
            digest.update(result)
    return digest.hexdigest()


def test_the_path_changes_the_pipelining_but_no_bit():
    digests = set()
    for link in (None, Link(4e9, 0.02)):
        with cluster([1, 2, 1], link=link) as job:
            job.start(every_large_call)
            digests.update(job.results())
    assert len(digests) == 1
