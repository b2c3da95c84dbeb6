"""Every blocking call of plait.ps ends by its deadline and on Ctrl-C, and shows in status."""

import os
import signal
import threading

import numpy as np
import pytest

import plait
import plait.ps
import plait.torch
from blocking_calls import BlockingCall, await_waiting, check_blocking_call, waits_of
from plait.status._query import query_jobs
from ranks import Job, Latch, eventually


def started(timeout, **options):
    """Returns the job and, on a worker, a table."""
    job = plait.ps.init(**options)
    table = job.table("t", 4) if job.is_worker else None
    job.timeout = timeout
    assert job.timeout == timeout
    return job, table


def with_the_server_frozen(action):
    """The only worker calls `action(job, table)`."""

    def prepare(_, timeout):
        job, table = started(timeout)
        if job.is_worker:
            return lambda: action(job, table)
        serving = threading.Thread(target=job.serve, daemon=True)
        serving.start()
        return serving.join

    return BlockingCall(prepare, waiter=1, peer=0, timeout=0.02)


def with_a_worker_frozen(action, **options):
    """Both ranks are workers, and rank 0, which also serves, calls `action(job, table)`."""

    def prepare(rank, timeout):
        job, table = started(timeout, layout="colocated", servers=1)
        return (lambda: action(job, table)) if rank == 0 else lambda: (job, Latch().wait())

    return BlockingCall(prepare, **options)


def on_the_server(action):
    """A worker may compute for any time, so a server has no deadline."""

    def prepare(rank, _timeout):
        job = plait.ps.init()
        return (lambda: action(job)) if rank == 0 else lambda: (job, Latch().wait())

    return BlockingCall(prepare, has_deadline=False)


def joining(rank, timeout):
    world = plait.init().world
    world.barrier()
    world.timeout = timeout
    return plait.ps.init if rank == 0 else None


def push_until_blocked(_, table):
    while True:
        table.push([1], np.ones((1, 4), np.float32))


def discard_until_blocked(job, _):
    while True:
        job.discard()


def set_rates_until_blocked(_, table):
    while True:
        table.lr = 0.5


def looking_up(layer_name):
    def action(_, table):
        import torch

        getattr(plait.torch, layer_name)(table)(torch.ones(1, 1, dtype=torch.int64))

    return action


def pooling(_, table):
    import torch

    plait.torch.EmbeddingBagCollection({"item": table})({"item": torch.ones(1, dtype=torch.int64)})


def optimizing(call):
    def action(_, table):
        layer = plait.torch.Embedding(table)
        call(layer, plait.torch.TableOptimizer(layer))

    return action


def train_until_blocked(_, table):
    import torch

    layer = plait.torch.Embedding(table)
    layer._take_prefetched = lambda _: torch.ones(4).numpy()  # The frozen server would not answer.
    rows = layer(torch.ones(1, dtype=torch.int64))
    while True:
        rows.sum().backward(retain_graph=True)


PATH = "/nonexistent/never-reached"
COLLECTIVE_CALLS = {
    "step": lambda job, _: job.step(),
    "barrier": lambda job, _: job.barrier(),
    "save": lambda job, _: job.save(PATH),
    "load": lambda job, _: job.load(PATH),
    "evict": lambda _, table: table.evict(max_age=1),
    "export_safetensors": lambda _, table: table.export_safetensors(PATH),
    "import_safetensors": lambda _, table: table.import_safetensors(PATH),
}
REQUESTS = {
    "table": lambda job, _: job.table("other", 4),
    "tables": lambda job, _: job.tables(),
    "pull": lambda _, table: table.pull([1]),
    "Prefetch.wait": lambda _, table: table.prefetch([1]).wait(),
    "push": push_until_blocked,
    "lr": set_rates_until_blocked,
    "copies": lambda job, _: job.copies(),
    "open_workers": lambda job, _: job.open_workers(),
    "gradient_norms": lambda job, table: job.gradient_norms([table]),
    "discard": discard_until_blocked,
    "len": lambda _, table: len(table),
    "close": lambda job, _: job.close(),
}
CALLS = {
    "init": BlockingCall(joining),
    **{
        name: with_the_server_frozen(action)
        for name, action in (REQUESTS | COLLECTIVE_CALLS).items()
    },
    **{
        f"{name} among workers": with_a_worker_frozen(COLLECTIVE_CALLS[name])
        for name in ("step", "save")
    },
    "close of a colocated server": with_a_worker_frozen(REQUESTS["close"], has_deadline=False),
    "serve": on_the_server(plait.ps.Job.serve),
    "barrier of a server": on_the_server(plait.ps.Job.barrier),
    "close of a server": on_the_server(plait.ps.Job.close),
}
LAYERS = {
    "Embedding": looking_up("Embedding"),
    "EmbeddingBag": looking_up("EmbeddingBag"),
    "EmbeddingBagCollection": pooling,
    "TableOptimizer.step": optimizing(lambda _, optimizer: optimizer.step()),
    "norm of a gradient": optimizing(lambda layer, _: layer.rows.grad.norm()),
    "backward": train_until_blocked,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_blocking_call_is_bounded_and_visible(name):
    check_blocking_call(CALLS[name])


@pytest.mark.parametrize("name", LAYERS)
def test_the_wait_of_a_layer_is_bounded_and_visible(name):
    pytest.importorskip("torch")
    pytest.importorskip("plait.torch._embedding_collection")
    pytest.importorskip("torch._dynamo")  # An optimiser would import it after the fork, slowly.
    check_blocking_call(with_the_server_frozen(LAYERS[name]))


@pytest.mark.parametrize(
    ("size", "options", "late"),
    [(3, {}, 2), (2, {"layout": "colocated"}, 0), (2, {"layout": "colocated"}, 1)],
)
def test_status_blames_only_the_worker_that_a_step_waits_for(size, options, late):
    def main(world):
        job = plait.ps.init(**options)
        if world.rank == late:
            Latch().wait()
        job.step() if job.is_worker else job.serve()

    def is_blamed_alone():
        jobs = [each for each in query_jobs() if each.ranks[0].pid == processes[0].pid]
        states = ["running" if rank == late else "waiting" for rank in range(size)]
        return any([r.state for r in j.ranks] == states and j.stragglers == [late] for j in jobs)

    with Job(size) as job:
        processes = job.start(main)
        eventually(is_blamed_alone, "status to blame the late worker")


def test_the_close_of_a_colocated_server_warns_of_a_silent_worker():
    warned = Latch()

    def main(world):
        with plait.ps.init(layout="colocated", servers=1):
            if world.rank == 1:
                warned.wait()

    with Job(2, PLAIT_WARN_AFTER=0.1) as job:
        closing = job.start(main)[0]
        eventually(lambda: "in close() for rank 1 (" in closing.output(), "a warning")
        warned.arrive()
        job.results()


def test_ctrl_c_ends_the_wait_for_another_threads_call():
    stepping = Latch()

    def main(world):
        job = plait.ps.init(layout="colocated", servers=1)
        if world.rank == 1:
            Latch().wait()
        threading.Thread(target=job.step, daemon=True).start()
        stepping.wait()
        with pytest.raises(KeyboardInterrupt):
            job.barrier()
        os._exit(7)  # The other thread is still in its step.

    with Job(2) as job:
        waiter = job.start(main)[0]
        await_waiting(waiter, 1)
        stepping.arrive()
        eventually(lambda: any(w["call"] == "barrier()" for w in waits_of(waiter)), "the call")
        waiter.send(signal.SIGINT)
        eventually(waiter.ended, "the call to end")
        assert waiter.exit_code == 7, waiter.output()
