"""Draws torch.distributed programs by seed, and compares what they do on Plait and on Gloo.

PLAIT_TORCH_SEEDS chooses one seed, or a range such as 0-999.

A program has rounds of calls that are in flight together. Each call takes views of a buffer of its
own, which overlap wherever Gloo gives that a meaning. All values are small integers, so the order
of a reduction changes no bit.
"""

import contextlib
import math
import os
import random
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import distributed_c10d as c10d

from .helpers import (
    all_gather_single,
    needs_torch,
    reduce_scatter_single,
)
from .jobs import TIMEOUT, run

ENDS = os.environ.get("PLAIT_TORCH_SEEDS", "0-19").split("-")
SEEDS = range(int(ENDS[0]), int(ENDS[-1]) + 1)

ORDERED = ["SUM", "PRODUCT", "MIN", "MAX"]
REDUCTIONS = {
    **{dtype: [*ORDERED, "AVG"] for dtype in (torch.float32, torch.float64, torch.bfloat16)},
    **{dtype: [*ORDERED, "BAND", "BOR", "BXOR"] for dtype in (torch.int64, torch.uint8)},
}
LAYOUTS = ["contiguous", "transposed", "gapped"]
MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]

# How a program may learn that a call has ended. Gloo offers fewer ways for some calls.
BY_WAITING = ["blocking", "wait"]
BY_FUTURE = ["blocking", "future", "callback", "barrier"]
ANY_WAY = [*BY_FUTURE, "wait", "timed wait", "poll", "wait for callback", "drop"]


class RandomCall:
    """One call's random choices. `shared` draws the same on all ranks, and `own` does not."""

    def __init__(self, seed, group):
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.shared, self.own = random.Random(seed), random.Random(f"{seed}/{self.rank}")
        self.make, endings = self.shared.choice(list(CALLS.items()))
        self.ending = self.shared.choice(endings)
        self.dtype = self.shared.choice(list(REDUCTIONS))
        self.op = getattr(ReduceOp, self.shared.choice(REDUCTIONS[self.dtype]))
        self.root = self.shared.randrange(self.size)
        self.shape = (self.shared.randint(1, 3), self.shared.choice([1, 2, 3, 5, 5, 7, 8, 9000]))
        self.whole_shape = (self.size * self.shape[0], self.shape[1])
        self.mode = self.own.choice(MODES)

        generator = torch.Generator().manual_seed(self.own.getrandbits(32))
        count = 4 * math.prod(self.whole_shape)
        self.buffer = torch.randint(6, (count,), generator=generator).to(self.dtype)
        self.free = 0
        self.results = [self.buffer]
        self.is_defined = True
        self.loss = None
        if self.dtype.is_floating_point:  # Autograd saves the buffer.
            self.weight = torch.ones((), dtype=self.dtype, requires_grad=True)
            self.loss = (self.weight * self.buffer).max()
            self.buffer.requires_grad_(self.mode is torch.no_grad and self.own.random() < 0.5)

    def __str__(self):
        return f"{self.make.__name__}({self.dtype}{list(self.shape)}, {self.op}), {self.ending}"

    def view(self, shape=None, layout=None):
        """A view at a random place in the buffer, which often overlaps another view."""
        rows, columns = shape or self.shape
        strides = {"contiguous": (columns, 1), "transposed": (1, rows), "gapped": (2 * columns, 2)}
        offset = self.own.choice([0, 1, rows * columns, self.own.randint(0, 2 * rows * columns)])
        view = self.buffer.as_strided(
            (rows, columns), strides[layout or self.own.choice(LAYOUTS)], offset
        )
        # Gloo fails on a contiguous tensor whose dimension of size 1 has an unusual stride.
        return view.flatten().view(rows, columns) if view.is_contiguous() else view

    def views(self, count=None):
        views = []
        for _ in range(count or self.size):
            views.append(
                self.own.choice(views) if views and self.own.random() < 0.3 else self.view()
            )
        return views

    def dense(self, shape=None):
        """Gloo ignores strides in some calls, so ranks need one layout, without gaps."""
        return self.view(shape, self.shared.choice(LAYOUTS[:2]))

    def disjoint(self, shape=None):
        """A contiguous view that overlaps no other result of this method."""
        shape = shape or self.shape
        self.free += math.prod(shape)
        return self.buffer[self.free - math.prod(shape) : self.free].view(shape)

    def issue(self):
        with self.mode():
            self.work = self.make(self, group=self.group, async_op=self.ending != "blocking")
        if self.ending == "drop":
            self.work = None
        elif "callback" in self.ending:
            # The callback must not hold `self`, and with it the group. A Gloo thread that drops
            # the last reference to its group joins itself, which aborts the process.
            results = self.results
            self.chained = self.future().then(lambda _: plain(results))

    def future(self):
        return self.work.get_future() if isinstance(self.work, dist.Work) else self.work

    def await_end(self):
        if self.ending in ("wait", "timed wait", "wait for callback"):
            assert self.work.wait(TIMEOUT) if self.ending == "timed wait" else self.work.wait()
        elif self.ending == "poll":
            while not self.work.is_completed():
                time.sleep(0)
        elif self.ending == "future":
            self.future().wait()
        elif self.ending == "callback":
            self.chained.wait()
        elif self.ending in ("barrier", "drop"):
            dist.barrier(self.group)

    def end(self):
        """Returns all that the program can see of the call."""
        with self.mode():  # Gloo writes some outputs in wait().
            self.await_end()
        if not self.is_defined:
            return {}
        seen = {"values": plain(self.results)}
        if "callback" in self.ending:
            assert self.chained.done()
            seen["in the callback"] = self.chained.value()
        if self.ending in ("future", "barrier") and self.make is not gather_into_one:
            seen["future"] = plain(self.future().value())
        if self.loss is not None:
            seen["backward fails"] = self.backward_fails()
        return seen

    def backward_fails(self):
        try:
            self.loss.backward(inputs=[self.weight])
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)  # noqa: PT017
            return True
        return False


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.detach().to_dense().clone()


def all_reduce(call, **how):
    return dist.all_reduce(call.dense(), call.op, **how)


def all_reduce_sparse(call, **how):
    sparse = (call.view().detach().float() - 3).relu().to_sparse(call.shared.randint(1, 2))
    call.results.append(sparse)
    return dist.all_reduce(sparse, **how)


def all_reduce_coalesced(call, **how):
    return dist.all_reduce_coalesced(call.views(call.shared.randint(1, 4)), call.op, **how)


def reduce(call, **how):
    call.is_defined = call.rank == call.root  # Gloo leaves partial results on other ranks.
    return dist.reduce(call.dense(), op=call.op, group_dst=call.root, **how)


def broadcast(call, **how):
    return dist.broadcast(call.dense(), group_src=call.root, **how)


def all_gather(call, **how):
    return dist.all_gather(call.views(), call.view(), **how)


def gather_into_one(call, **how):
    return all_gather_single(call.view(call.whole_shape), call.view(), **how)


def all_gather_coalesced(call, **how):
    count = call.shared.randint(1, 3)
    outputs = [call.views(count) for _ in range(call.size)]
    return dist.all_gather_coalesced(outputs, call.views(count), **how)


def gather(call, **how):
    outputs = call.views() if call.rank == call.root else None
    return dist.gather(call.view(), outputs, group_dst=call.root, **how)


def scatter(call, **how):
    parts = [call.disjoint() for _ in range(call.size)]
    inputs = call.own.choices(parts, k=call.size) if call.rank == call.root else None
    return dist.scatter(call.disjoint(), inputs, group_src=call.root, **how)


def reduce_scatter(call, **how):
    inputs = [call.disjoint() for _ in range(call.size)]
    output = call.own.choice([call.disjoint(), inputs[call.rank]])
    return dist.reduce_scatter(output, inputs, call.op, **how)


def reduce_scatter_from_one(call, **how):
    return reduce_scatter_single(call.view(), call.dense(call.whole_shape), call.op, **how)


def coalescing(call, group, async_op):
    function = call.shared.choice([dist.all_reduce, reduce_scatter_single])
    with dist._coalescing_manager(group, async_ops=async_op) as manager:
        for output in call.views(call.shared.randint(1, 3)):
            inputs = [] if function is dist.all_reduce else [call.dense(call.whole_shape)]
            function(output, *inputs, op=call.op, group=group)
    return manager.works[0] if async_op else None


def all_to_all(call, **how):
    return dist.all_to_all(call.views(), call.views(), **how)


def all_to_all_uneven(call, **how):
    rows = [
        [call.shared.randint(0, call.shape[0]) for _ in range(call.size)] for _ in range(call.size)
    ]
    sent, received = rows[call.rank], [row[call.rank] for row in rows]
    output, source = (call.disjoint((sum(splits), call.shape[1])) for splits in (received, sent))
    return dist.all_to_all_single(output, source, received, sent, **how)


def pass_around(call, group, async_op):
    tag = call.shared.randrange(1 << 20)
    sending = dist.isend(
        call.disjoint(), group=group, group_dst=(call.rank + 1) % call.size, tag=tag
    )
    source = call.own.choice([None, (call.rank - 1) % call.size])
    receiving = dist.irecv(call.disjoint(), group=group, group_src=source, tag=tag)
    sending.wait()
    if not async_op:
        receiving.wait()
    return receiving


CALLS = {
    **dict.fromkeys([all_reduce, all_reduce_sparse, reduce, broadcast, gather, scatter], ANY_WAY),
    **dict.fromkeys([all_gather, gather_into_one, all_to_all, all_to_all_uneven], ANY_WAY),
    **dict.fromkeys([all_reduce_coalesced, all_gather_coalesced], BY_FUTURE),
    **dict.fromkeys([reduce_scatter, reduce_scatter_from_one, coalescing, pass_around], BY_WAITING),
}


def issue_with_late_peers(call, key):
    """Rank 0's first wait expires, unless the call needs nothing of the others."""
    store = c10d._get_default_store()
    if call.rank != 0:
        store.wait([key])
    call.issue()
    if call.rank == 0:
        with contextlib.suppress(RuntimeError):
            call.work.wait(timedelta(milliseconds=1))
        store.set(key, "")


def run_program(seed):
    """Returns what this rank saw of each call."""
    draw = random.Random(seed)
    group = dist.new_group(timeout=TIMEOUT)
    seen = {}
    rounds = draw.randint(2, 6)
    for number in range(rounds):
        names = [f"seed {seed}, call {number}.{i}" for i in range(draw.randint(1, 3))]
        calls = [(name, RandomCall(name, group)) for name in names]
        for name, call in calls:
            # Plait's sparse all_reduce waits for its peers in the call.
            if call.ending == "timed wait" and call.make is not all_reduce_sparse:
                issue_with_late_peers(call, name)
            else:
                call.issue()
        draw.shuffle(calls)
        needs_group = any(
            c.ending in ("barrier", "drop") or c.make is pass_around for _, c in calls
        )
        destroyed = number == rounds - 1 and not needs_group
        if destroyed:
            dist.destroy_process_group(group)
        for name, call in calls:
            print(name, call, flush=True)  # Pytest shows the last ones if a rank fails.
            seen[f"{name}: {call}"] = call.end()
    if not destroyed:
        dist.destroy_process_group(group)
    dist.barrier()  # A Gloo group that is freed can fail the last call of its peers.
    return seen


@needs_torch(2, 14)  # Before that Gloo lacks some of the calls.
@pytest.mark.filterwarnings("ignore:.*coalesced.* deprecated")
@pytest.mark.parametrize("size", [2, 3])
def test_programs_do_the_same_as_on_gloo(size):
    def body(seeds):
        return lambda: {name: seen for seed in seeds for name, seen in run_program(seed).items()}

    for start in range(0, len(SEEDS), 50):
        programs = body(SEEDS[start : start + 50])
        on_gloo, on_plait = run(size, programs, "gloo"), run(size, programs, "plait")
        assert on_gloo[0]
        torch.testing.assert_close(on_plait, on_gloo, rtol=0, atol=0)
