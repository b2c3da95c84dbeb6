"""Seeded, valid programs of random calls on overlapping groups. By hand, for a long run:

PYTHONPATH=tests/python python -m guard.random_calls BACKEND RANKS CALLS
"""

import random
import sys

import torch
import torch.distributed as dist

from guard.jobs import started
from pytorch.helpers import all_gather_single, reduce_scatter_single

DTYPES = [torch.float32, torch.float64, torch.int32, torch.int64]
REDUCTIONS = [dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MIN]


def collective(shared, rank, members, **options):
    """Draws from `shared` the same numbers on every member."""
    dtype, count = shared.choice(DTYPES), shared.choice([0, 1, 2, 5, 33])
    root, op = shared.choice(members), shared.choice(REDUCTIONS)
    size, me = len(members), members.index(rank)

    def new(length=count):
        return torch.zeros(length, dtype=dtype)

    def parts(wanted=True):
        return [new() for _ in members] if wanted else None

    def uneven():
        splits = [[shared.randrange(4) for _ in members] for _ in members]
        sends, receives = splits[me], [row[me] for row in splits]
        return dist.all_to_all_single(
            new(sum(receives)), new(sum(sends)), receives, sends, **options
        )

    return shared.choice(
        [
            lambda: dist.all_reduce(new(), op, **options),
            lambda: dist.reduce(new(), root, op, **options),
            lambda: dist.broadcast(new(), root, **options),
            lambda: dist.all_gather(parts(), new(), **options),
            lambda: all_gather_single(new(count * size), new(), **options),
            lambda: dist.gather(new(), parts(rank == root), root, **options),
            lambda: dist.scatter(new(), parts(rank == root), root, **options),
            lambda: reduce_scatter_single(new(), new(count * size), op, **options),
            lambda: dist.all_to_all_single(new(count * size), new(count * size), **options),
            uneven,
            lambda: dist.barrier(**options),
        ]
    )()


def message(shared, rank, members, group):
    source, target = shared.sample(members, 2)
    x, tag = torch.zeros(shared.randrange(1, 9), dtype=shared.choice(DTYPES)), shared.randrange(3)
    if rank == source:
        return dist.isend(x, target, group, tag)
    return dist.irecv(x, source, group, tag) if rank == target else None


def make_calls(seed, rank, size, total):
    """Returns how many calls this rank has made, once all ranks together have made `total`."""
    plan, own = random.Random(seed), random.Random(f"{seed} {rank}")
    memberships = [list(range(size)), *(sorted(plan.sample(range(size), 2)) for _ in range(3))]
    groups = [(members, dist.new_group(members)) for members in [memberships[0], *memberships]]
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    made = made_by_all = 0
    pending = []
    while made_by_all < total:
        members, group = plan.choice(groups)
        is_message, shared = plan.random() < 0.2, random.Random(plan.getrandbits(32))
        made_by_all += 2 if is_message else len(members)
        if rank not in members:
            continue
        # Each rank decides by itself what it waits for, and when it steps.
        if is_message:
            pending.append(message(shared, rank, members, group))
            made += pending[-1] is not None
        else:
            pending.append(
                collective(shared, rank, members, group=group, async_op=own.random() < 0.7)
            )
            made += 1
        while len(pending) > own.randrange(16):
            if work := pending.pop(own.randrange(len(pending))):
                work.wait()
        if own.random() < 0.01:
            optimizer.step()
    for work in filter(None, pending):
        work.wait()
    dist.barrier()
    return made


if __name__ == "__main__":
    backend, size, total = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    with started(size, lambda rank: make_calls(0, rank, size, total), backend=backend) as job:
        results = job.results(timeout=float("inf"))
        printed = "".join(process.output() for process in job.processes)
    print(f"each rank's calls and error: {results}\n{printed}")
    sys.exit(any(error for _, error in results))
