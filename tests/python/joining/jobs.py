"""Jobs that take newcomers."""

import uuid

import numpy as np

import plait
from ranks import Job, assert_usable, eventually


def open_job(size, **variables):
    """A job on this host. Its name is unique, so that tests which run side by side stay apart."""
    return Job(size, **{"PLAIT_JOIN": uuid.uuid4().hex, **variables})


def await_newcomers(group, count=1):
    """A collective that returns once some member has `count` newcomers waiting."""

    def have_come():
        waiting = np.array([group.waiting])
        group.all_reduce(waiting, op="max")
        return waiting[0] >= count

    eventually(have_come, "newcomers")


def grow_to(group, size):
    """Takes in newcomers until the group has `size` members, and checks that it works."""
    while group.size < size:
        await_newcomers(group)
        group = group.grow()
    assert_usable(group)
    return group


def member(size):
    """Starts or joins the job, lets it grow to `size`, and returns (joined, rank, size)."""
    with plait.init() as context:
        group = grow_to(context.world, size)
        return context.joined, group.rank, group.size


def shrunk_after_a_loss(group):
    try:
        while True:
            group.barrier()
    except plait.PeerError:
        return group.shrink()
