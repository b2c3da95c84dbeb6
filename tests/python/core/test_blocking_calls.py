"""Every blocking call of the core ends by its deadline and on Ctrl-C, and shows in status."""

import contextlib
import uuid
from dataclasses import replace

import numpy as np
import pytest

import plait
from blocking_calls import BlockingCall, check_blocking_call
from hosts.cluster import FORCED_TCP
from ranks import eventually


def x(count=2):
    return np.ones(count)


def on_world(action, **options):
    """The waiter calls `action(context, world)`, bounded by the world's timeout."""

    def prepare(rank, timeout):
        context = plait.init()
        context.world.barrier()
        context.world.timeout = timeout
        return (lambda: action(context, context.world)) if rank == call.waiter else None

    call = BlockingCall(prepare, **options)
    return call


def on_controller(action):
    """Rank 0 calls `action(controller)`, and rank 1 is its worker."""

    def prepare(rank, timeout):
        world = plait.init().world
        if rank == 1:
            return plait.Worker().serve
        controller = plait.Controller()
        world.timeout = timeout
        return lambda: action(controller)

    return BlockingCall(prepare)


def joining(rank, timeout):
    return (lambda: plait.init(timeout=timeout)) if rank == 0 else None


def finding_rank_0(rank, timeout):
    return (lambda: plait.init(timeout=timeout)) if rank == 1 else None


def serving(rank, _timeout):
    plait.init()
    return plait.Worker().serve if rank == 1 else None


def replacing(rank, timeout):
    context = plait.init()
    if rank == 1:
        return context.close()
    controller = plait.Controller()
    eventually(lambda: controller.dead_workers, "rank 1 to leave")
    return lambda: controller.replace(timeout)


def syncing_with_a_call_pending(context, world):
    world.barrier(async_op=True, timeout=600)
    context.rank_sync()


def awaiting_the_engine(context, world):
    work = world.barrier(async_op=True, timeout=600)
    with contextlib.suppress(plait.InstructionError):
        context.engine.wait(world.timeout)
    work.wait()


def polling(_context, world):
    work = world.recv(x(), 1, async_op=True)
    work.wait_for(world.timeout)
    work.wait(0)


def filling_the_backlog(controller):
    while True:
        controller.submit("anything")


def behind_another_call(_context, world):
    world.barrier(async_op=True)
    world.barrier()


CALLS = {
    "barrier": on_world(lambda _, w: w.barrier()),
    "all_reduce": on_world(lambda _, w: w.all_reduce(x())),
    "all_reduce of a shared array": on_world(lambda c, w: w.all_reduce(c.empty(1 << 18, "f"))),
    "reduce": on_world(lambda _, w: w.reduce(x(), 1)),
    "broadcast": on_world(lambda _, w: w.broadcast(x(), 0)),
    "all_gather": on_world(lambda _, w: w.all_gather(x(4), x())),
    "gather": on_world(lambda _, w: w.gather(x(4), x(), 0)),
    "scatter": on_world(lambda _, w: w.scatter(x(), x(4), 0)),
    "reduce_scatter": on_world(lambda _, w: w.reduce_scatter(x(), x(4))),
    "all_to_all": on_world(lambda _, w: w.all_to_all(x(), x())),
    "a collective behind another": on_world(behind_another_call),
    "a keyed call of the leader": on_world(lambda _, w: w.all_reduce(x(), key="k")),
    "a keyed call": on_world(lambda _, w: w.all_reduce(x(), key="k"), waiter=1, peer=0),
    "send": on_world(lambda _, w: w.send(x(), 1)),
    "recv": on_world(lambda _, w: w.recv(x(), 1)),
    "wait": on_world(lambda _, w: w.all_reduce(x(), async_op=True).wait()),
    "wait for a receive": on_world(lambda _, w: w.recv(x(), 1, async_op=True).wait()),
    "wait_for": on_world(polling),
    "subgroup": on_world(lambda _, w: w.subgroup([0, 1])),
    "subgroup of a frozen leader": on_world(lambda _, w: w.subgroup([0, 1]), waiter=1, peer=0),
    "split": on_world(lambda _, w: w.split(0)),
    # A shrink goes on without a rank that dies.
    "shrink": on_world(lambda _, w: w.shrink(), waiter=1, peer=0, ends_with_peer=False),
    "grow": on_world(
        lambda _, w: w.grow(),
        waiter=1,
        peer=0,
        ends_with_peer=False,
        variables={"PLAIT_JOIN": uuid.uuid4().hex},
    ),
    "cluster_sync": on_world(lambda c, _: c.cluster_sync()),
    "cluster_sync with a frozen leader": on_world(lambda c, _: c.cluster_sync(), waiter=1, peer=0),
    "rank_sync": on_world(syncing_with_a_call_pending, error=plait.Error),
    "Engine.wait": on_world(awaiting_the_engine, error=plait.Error),
    # The death of a process that has never joined cannot be detected.
    "init": BlockingCall(joining, ends_with_peer=False),
    "init without rank 0": BlockingCall(finding_rank_0, waiter=1, peer=0, ends_with_peer=False),
    "Worker": on_world(lambda _, w: plait.Worker(), waiter=1, peer=2, size=3),
    # A worker may idle for ever.
    "Worker.serve": BlockingCall(serving, waiter=1, peer=0, has_deadline=False),
    "Future.result": on_controller(lambda c: c.submit("anything").result()),
    "Controller.cluster_sync": on_controller(lambda c: c.cluster_sync()),
    "Controller.replace": BlockingCall(
        replacing, ends_with_peer=False, variables={"PLAIT_JOIN": uuid.uuid4().hex}
    ),
}
# The death of a worker fails its futures, and makes neither submit() nor close() raise.
for name, action in (("submit", filling_the_backlog), ("close", lambda c: c.close())):
    CALLS[f"Controller.{name}"] = on_controller(action)
    CALLS[f"Controller.{name}"].ends_with_peer = False


@pytest.mark.parametrize("name", CALLS)
def test_a_blocking_call_is_bounded_and_visible(name):
    check_blocking_call(CALLS[name])


@pytest.mark.parametrize("name", ["all_reduce", "a keyed call", "recv", "subgroup", "cluster_sync"])
def test_a_blocking_call_is_bounded_and_visible_over_tcp(name):
    check_blocking_call(replace(CALLS[name], variables=FORCED_TCP))
