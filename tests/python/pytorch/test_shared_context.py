"""The backend, plait.init(), pipelines and the parameter server in one process."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

import plait
import plait.ps
from plait.torch import Pipeline, split_sequential
from process_info import threads_named
from ranks import Job, Latch, assert_released, die, eventually, held_resources
from ranks import assert_usable as assert_group_usable

from .helpers import (
    assert_usable,
    cpu_backend,
    issue_before_peer,
    start_backend,
)
from .jobs import TIMEOUT, fork


def runtimes():
    """How many runtimes this process has. Each has one loop thread, and contexts may share it."""
    return len(threads_named("plait-loop"))


def launch(size, body, killed=(), launcher=True):
    """Returns each rank's `body(rank, store)`, where `store` is a path for a FileStore."""
    return fork(size, lambda rank, folder: body(rank, folder / "store"), killed, launcher=launcher)


def assert_trains(pipe):
    assert pipe.step(torch.ones(2, 2), torch.ones(2, 2)).isfinite()


def make_pipeline(**options):
    return Pipeline(nn.Linear(2, 2), 2, mse_loss, **options)


@pytest.mark.parametrize("first", ["backend", "init"])
def test_all_parts_share_one_context_and_keep_their_own_order(first):
    def body(rank, store):
        if first == "init":
            plait.init(timeout=77)
        start_backend(store)
        # The ranks are at different points of the backend's calls meanwhile.
        x = torch.ones(1)
        early = dist.all_reduce(x, async_op=True) if rank == 0 else None

        world = plait.init(timeout=77).world
        assert (world.rank, world.size, world.name) == (rank, 2, "world")
        assert (world.timeout, world.sequence_number) == (77, 0)
        assert_group_usable(world)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        pipe = Pipeline(split_sequential(model, 2, torch.ones(1, 2))[rank], 2, mse_loss)
        assert_trains(pipe)
        with plait.ps.init(layout="colocated") as job:
            assert job.table("t", 3).pull([1]).shape == (1, 3)
            assert runtimes() == 1

        (early or dist.all_reduce(x, async_op=True)).wait()
        assert x.item() == 2
        assert cpu_backend()._get_sequence_number_for_group() == 1
        assert cpu_backend().options._timeout == TIMEOUT
        plait.init().cluster_sync()

    launch(2, body)


def test_each_part_outlives_the_others_and_the_last_releases_all():
    def body(_, store):
        before = held_resources()
        start_backend(store)
        with plait.init() as context:
            kept = context.world.subgroup([0, 1])
            done = []
            context.engine.submit(lambda: (time.sleep(0.1), done.append(None)))
        assert done
        for use in (kept.barrier, context.cluster_sync, lambda: context.empty(1, "f")):
            with pytest.raises(plait.CancelledError, match="closed"):
                use()
        assert_usable()

        context, pipe = plait.init(), make_pipeline()
        dist.destroy_process_group()
        assert_group_usable(context.world)
        start_backend(store.with_name("second"))
        context.close()
        assert_usable()
        dist.destroy_process_group()
        assert_trains(pipe)
        assert runtimes() == 1
        pipe.close()
        assert_released(before | {"mappings": held_resources()["mappings"]})

    launch(2, body)


def test_a_context_has_an_engine_of_its_own():
    def body(rank, store):
        start_backend(store)
        x, release = torch.zeros(1), threading.Event()
        receive = dist.irecv(x, 1 - rank)

        def issue():
            future = dist.barrier(async_op=True).get_future()
            return future.then(lambda _: release.wait()) if rank == 0 else future

        blocked = issue_before_peer(issue)
        with plait.init() as context:  # Neither the sync nor the close waits for the backend.
            context.cluster_sync()
            context.engine.submit(lambda: 1 / 0)
        plait.init().rank_sync()  # The new context does not inherit the failure.
        release.set()
        blocked.wait()
        dist.send(torch.ones(1), 1 - rank)
        receive.wait()

    launch(2, body)


def test_closing_a_shared_context_stops_its_workers():
    def body(rank, store):
        start_backend(store)
        with plait.init():
            role = plait.Worker() if rank else plait.Controller()
            if rank:
                role.serve()
        assert_usable()

    launch(2, body)


def test_closing_a_shared_context_ends_its_serving_on_another_thread():
    def body(rank, store):
        start_backend(store)
        if rank == 1:
            with ThreadPoolExecutor() as pool:
                with plait.init():
                    serving = pool.submit(plait.Worker().serve)
                    dist.barrier()
                assert isinstance(serving.exception(), plait.CancelledError)
        else:
            plait.init()
            controller = plait.Controller()
            controller.cluster_sync()
            dist.barrier()
        assert_usable()

    launch(2, body)


def test_rpcs_that_a_closed_context_never_served_reach_no_later_one():
    def echo(value):
        return value

    def body(rank, store):
        start_backend(store)
        with plait.init():
            if rank == 0:
                controller = plait.Controller()
                with pytest.raises(plait.PeerError, match=r"rank 1 .* left the job"):
                    controller.submit("echo", 1).result()
        with plait.init():
            if rank == 0:
                with plait.Controller() as controller:
                    assert controller.submit("echo", 2).result() == [2]
            else:
                worker = plait.Worker()
                worker.define(echo)
                worker.serve()

    launch(2, body)


@pytest.mark.parametrize("alone", [False, True], ids=["shared", "no longer shared on rank 0"])
def test_a_sync_ends_when_a_rank_closes_its_shared_context(alone):
    done = Latch()

    def body(rank, store):
        start_backend(store)
        with plait.init() as context:
            if rank == 0:
                if alone:
                    dist.destroy_process_group()
                with pytest.raises(plait.PeerError, match=r"cluster_sync: rank 1 .* left"):
                    context.cluster_sync()
                done.arrive()
        done.wait()

    launch(2, body)


def test_init_keeps_to_the_job_that_its_arguments_describe():
    def body(rank, store):
        start_backend(store)
        with plait.init(rank=rank, size=3) if rank else plait.init() as context:
            assert runtimes() == 1
            assert_group_usable(context.world)
        swapped = [0, 2, 1][rank]
        with plait.init(rank=swapped, size=3) as context:
            assert (context.world.rank, runtimes()) == (swapped, 2)
            assert_group_usable(context.world)

        def broadcast(text):
            box = [text]
            dist.broadcast_object_list(box, 0)
            return box[0]

        with plait.init(rank=rank, size=3, broadcast=broadcast) as context:
            assert_group_usable(context.world)
        if rank == 1:
            assert plait.init(rank=0, size=1).world.size == 1
        assert_usable()

    launch(3, body)


def test_without_a_launcher_one_rank_may_init_alone():
    def body(rank, store):
        start_backend(store, rank=rank, world_size=2)
        if rank == 1:
            assert plait.init().world.members == [0]
        assert_usable()

    launch(2, body, launcher=False)


def test_ranks_may_init_on_either_side_of_destroying_the_backend():
    def body(rank, store):
        start_backend(store)
        assert_usable()
        if rank == 1:
            dist.destroy_process_group()
        assert_group_usable(plait.init().world)

    launch(3, body)


@pytest.mark.parametrize("sharers", [(0, 1), (1,)])
def test_a_backend_with_other_ranks_shares_only_what_all_have(sharers):
    def body(rank, store):
        if rank in sharers:
            plait.init() if len(sharers) == 2 else plait.init(rank=0, size=1)
        start_backend(store, rank=1 - rank)
        ranks = [None, None]
        dist.all_gather_object(ranks, rank)
        assert ranks == [1, 0]
        return runtimes()

    assert launch(2, body) == [1, 3 - len(sharers)]


def test_a_forked_child_starts_afresh_and_leaves_its_parent_alone():
    def body(_, store):
        start_backend(store)
        context = plait.init()
        with Job(1) as job:

            def child():
                context.close()
                return plait.init().world.size

            job.fork(0, child)
            assert job.results() == [1]
        assert_usable()
        assert_group_usable(context.world)

    launch(2, body)


def test_the_survivors_share_the_shrunk_backend():
    def body(rank, store):
        start_backend(store)
        assert_usable()
        if rank == 0:
            die()
        with pytest.raises(plait.PeerError, match=r"rank 0 .* died"):
            plait.init()
        dist.shrink_group([0])
        world = plait.init().world
        assert (world.rank, world.members) == (rank - 1, [1, 2])
        assert_group_usable(world)
        assert_trains(make_pipeline())
        with pytest.raises(plait.ArgumentError, match="shrunk"):
            plait.Worker()
        assert runtimes() == 1

    launch(3, body, killed=[0])


def test_tables_start_anew_after_a_recovery():
    def train(victim):
        with plait.ps.init(layout="colocated") as job:
            job.step()
            if victim:
                die()
            job.step()
            return job.num_workers

    def body(rank, store):
        start_backend(store)
        with pytest.raises(plait.PeerError, match="rank 2"):
            train(rank == 2)
        plait.torch.recover()
        return train(False)

    assert launch(3, body, killed=[2]) == [2, 2, None]


@pytest.mark.parametrize("first", ["backend", "init"])
def test_ctrl_c_and_call_sites_work_in_the_backend_and_in_the_context(first):
    interrupted = Latch()

    def assert_interrupted(call):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            call()

    def body(rank, store):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        if first == "init":
            plait.init()
        start_backend(store)
        world, inner = plait.init().world, dist.new_group()
        with pytest.raises(plait.MismatchError, match=r"test_shared_context\.py:\d+"):
            world.all_reduce(np.ones(rank + 1))
        with pytest.raises(dist.DistBackendError, match=r"test_shared_context\.py:\d+"):
            dist.all_reduce(torch.ones(rank + 1))
        if rank == 1:
            return interrupted.wait()
        alone = world.subgroup([0])
        assert_interrupted(world.barrier)
        assert_interrupted(dist.barrier)

        # The backend is called from Python code that the extension has called.
        graph = plait.pipeline.Graph()
        source = graph.source("s", lambda _: assert_interrupted(lambda: dist.barrier(inner)))
        graph.connect(source, graph.sink("k", lambda *_: None))
        plait.pipeline.Runner(graph, alone).step(1)
        return interrupted.arrive()

    launch(2, body)


@pytest.mark.parametrize("backend", ["plait", "gloo"])
@pytest.mark.parametrize("fate", ["late", "dead"])
def test_a_pipeline_names_a_rank_that_does_not_join(backend, fate):
    started, given_up = Latch(), Latch()

    def body(rank, store):
        start_backend(store, backend)
        if rank == 1:
            started.wait()
            return die() if fate == "dead" else given_up.wait()
        started.arrive()
        expected = plait.PeerError if (backend, fate) == ("plait", "dead") else plait.TimeoutError
        with pytest.raises(expected, match="rank 1") as raised:
            make_pipeline(timeout=0.2)
        assert raised.value.ranks == [1]
        os.environ["PLAIT_TIMEOUT"] = "0.2"
        with pytest.raises(expected, match="rank 1"):
            split_sequential(nn.Sequential(nn.Linear(2, 2)), 1, torch.ones(1, 2))
        return given_up.arrive()

    launch(2, body, killed=[1] if fate == "dead" else [])


def test_a_rank_learns_through_the_store_who_is_late_and_may_try_again():
    given_up = Latch()

    def names_rank_2():
        with pytest.raises(plait.TimeoutError) as raised:
            make_pipeline(timeout=0.2)
        return raised.value.ranks == [2]

    def body(rank, store):
        start_backend(store, "gloo")
        if rank == 1:
            eventually(names_rank_2, "rank 0 to say who is late")
            store = dist.group.WORLD.get_group_store()
            request = f"plait/{store.get('plait/round').decode()}/1"
            old = store.get(request)

            def admit_rank_2():
                eventually(lambda: store.get(request) != old, "the second request")
                given_up.arrive()

            threading.Thread(target=admit_rank_2).start()
        if rank == 2:
            given_up.wait()
        assert_trains(make_pipeline())
        dist.barrier()

    launch(3, body)


def test_a_pipeline_on_gloo_shares_the_open_context():
    def body(_, store):
        plait.init()
        start_backend(store, "gloo")
        pipe = make_pipeline()
        assert runtimes() == 1
        assert_trains(pipe)
        dist.barrier()

    launch(2, body)


class PlainStore(dist.Store):
    """A store with the methods that Gloo needs, which do not include check()."""

    def __init__(self, folder):
        super().__init__()
        folder.mkdir(exist_ok=True)
        self._path = lambda key: folder / key.encode().hex()

    def set(self, key, value):
        draft = self._path(f"{key} {os.getpid()}")
        draft.write_bytes(value if isinstance(value, bytes) else value.encode())
        draft.rename(self._path(key))

    def get(self, key):
        eventually(self._path(key).exists, key)
        return self._path(key).read_bytes()

    def wait(self, keys, timeout=timedelta(seconds=60)):
        deadline = time.monotonic() + timeout.total_seconds()
        while not all(self._path(key).exists() for key in keys):
            if time.monotonic() > deadline:
                raise TimeoutError(keys)
            time.sleep(0.001)


@pytest.mark.parametrize("backend", ["plait", "gloo"])
def test_a_python_store_needs_no_check(backend):
    def body(_, folder):
        store = PlainStore(folder)
        start_backend(store, backend)
        assert_usable()
        assert_trains(make_pipeline())
        dist.barrier()

    launch(2, body)
