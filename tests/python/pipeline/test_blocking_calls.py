"""Every blocking call of a pipeline ends by its deadline and on Ctrl-C, and shows in status."""

# ruff: noqa: E402

import os
from dataclasses import replace
from datetime import timedelta

import pytest

import plait
from blocking_calls import BlockingCall, await_waiting, check_blocking_call, waits_of
from plait.pipeline import Graph, Runner
from ranks import Job, Latch, eventually

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

from plait.torch import Pipeline, split_sequential

X = torch.ones(2, 2)


def chain(source=lambda _: 1, sink=lambda *_: None, **placement):
    graph = Graph()
    graph.connect(graph.source("from", source, rank=1), graph.sink("to", sink, **placement))
    return graph


def make_pipeline(**options):
    return Pipeline(nn.Linear(2, 2), 2, mse_loss, **options)


def stepped_pipeline():
    pipe = make_pipeline()
    pipe.step(X, X)
    return pipe


def split():
    split_sequential(nn.Sequential(nn.Linear(2, 2)), 1, X)


def calling(action, make=lambda: None):
    """All ranks call `make()`, and rank 0 goes on to `action(made, timeout)`."""

    def prepare(rank, timeout):
        torch.set_num_threads(1)
        world = plait.init().world
        made = make()
        world.barrier()
        world.timeout = timeout
        return (lambda: action(made, timeout)) if rank == 0 else lambda: (made, Latch().wait())

    return BlockingCall(prepare, timeout=0.05)


def on_pipeline(action, make=make_pipeline, **options):
    def with_timeout(pipe, timeout):
        pipe._timeout = timeout
        for group in pipe._groups._owned:
            group.timeout = timeout
        action(pipe)

    return calling(with_timeout, lambda: make(**options))


CALLS = {
    "Runner": calling(lambda *_: Runner(chain())),
    "Runner.step": calling(lambda r, t: r.step(timeout=t), lambda: Runner(chain())),
    "Runner.step on a thread": calling(
        lambda r, t: r.step(timeout=t), lambda: Runner(chain(thread=1))
    ),
    "Pipeline": calling(lambda *_: make_pipeline()),
    "split_sequential": calling(lambda *_: split()),
    "step": on_pipeline(lambda pipe: pipe.step(X, X)),
    "step of a replica": on_pipeline(lambda pipe: pipe.step(X, X), replicas=2),
    "evaluate": on_pipeline(lambda pipe: pipe.evaluate(X, X)),
    "predict": on_pipeline(lambda pipe: pipe.predict(X)),
    "clip_grad_norm_": on_pipeline(lambda pipe: pipe.clip_grad_norm_(1)),
    "timeline": on_pipeline(lambda pipe: pipe.timeline(), stepped_pipeline),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_blocking_call_is_bounded_and_visible(name):
    check_blocking_call(CALLS[name])


@pytest.mark.parametrize(
    ("backend", "waiter", "action"),
    [
        ("plait", 0, "Pipeline"),
        ("plait", 1, "split_sequential"),
        ("gloo", 0, "split_sequential"),
        ("gloo", 1, "Pipeline"),  # The store is frozen with rank 0.
    ],
)
def test_joining_on_a_torch_group_is_bounded_and_visible(backend, waiter, action):
    if backend == "plait":
        pytest.importorskip("plait.torch._backend")  # Builds the adapter.

    def prepare(rank, timeout):
        if rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, 2, is_master=True, wait_for_workers=False)
            os.eventfd_write(port, store.port)
        else:
            store = dist.TCPStore("127.0.0.1", os.eventfd_read(port), 2)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
        )
        if rank != waiter:
            return None
        if action == "Pipeline":
            return lambda: make_pipeline(timeout=timeout)
        os.environ["PLAIT_TIMEOUT"] = str(timeout)
        return split

    port = os.eventfd(0)
    # On Gloo the ranks meet through the store, so they notice a death only if the store dies too.
    call = BlockingCall(prepare, waiter, 1 - waiter, ends_with_peer=backend == "plait")
    if (backend, waiter) == ("gloo", 1):
        call = replace(call, ends_with_peer=True, error=plait.Error)
    try:
        check_blocking_call(replace(call, variables={"GLOO_SOCKET_IFNAME": "lo"}))
    finally:
        os.close(port)


def test_a_rank_whose_node_runs_is_not_shown_as_waiting():
    shown, firing = Latch(), Latch()

    def sink(*_):
        firing.arrive()
        Latch().wait()

    with Job(2) as job:
        ranks = job.start(lambda _: Runner(chain(lambda _: shown.wait(), sink)).step(1))
        await_waiting(ranks[0], 1)
        shown.arrive()
        firing.wait()
        assert waits_of(ranks[0]) == []
        await_waiting(ranks[1], 0)


def test_a_timeout_blames_the_rank_at_the_end_of_the_chain():
    def body(world):
        graph = Graph()
        first = graph.source("first", lambda _: Latch().wait(), rank=2)
        middle = graph.compute("middle", lambda _, x: x, rank=1)
        graph.connect(first, middle)
        graph.connect(middle, graph.sink("last", lambda *_: None))
        runner = Runner(graph)
        if world.rank == 0:
            waiting.wait()
        with pytest.raises(plait.TimeoutError) as raised:
            runner.step(1, timeout=0.6 if world.rank == 0 else None)
        return str(raised.value), raised.value.ranks

    waiting = Latch()
    with Job(3) as job:
        ranks = job.start(body)
        eventually(lambda: any(w["seconds"] > 0.2 for w in waits_of(ranks[1])), "a long wait")
        waiting.arrive()
        text, blamed = ranks[0].result()
        assert blamed == [2]
        assert "held up by rank 2" in text
