"""The guard raises no alarm, and changes no result, in programs that are right."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh

import plait.torch
from guard.jobs import WARN_EARLY, Weight, report_of, run, run_cleanly, site
from guard.random_calls import make_calls
from process_info import status_bytes
from pytorch import jobs
from pytorch.test_training import CASES, network, sharded, train
from ranks import Latch, eventually, held_resources


@pytest.mark.parametrize(("case", "size"), CASES)
def test_training_gives_the_same_results(case, size):
    def body(_rank):
        result = case()
        dist.barrier()
        return result

    torch.testing.assert_close(run_cleanly(size, body), jobs.run(size, case, "gloo"))


@pytest.mark.parametrize(
    ("backend", "mode", "total"),
    [("gloo", "1", 5000), ("gloo", "strict", 1000), ("plait", "1", 20_000)],
)
def test_random_calls(backend, mode, total, where):
    made = run_cleanly(
        3, lambda rank: make_calls(1, rank, 3, total), backend=backend, mode=mode, where=where
    )
    assert sum(made) >= total


def differing_ddp(rank):
    model = torch.nn.parallel.DistributedDataParallel(network())
    if rank == 1:
        model.register_comm_hook(None, lambda _, bucket: future_of(bucket.buffer().int()))
    train(model)


def future_of(tensor):
    future = dist.all_reduce(tensor, async_op=True).get_future()
    return future.then(lambda done: done.value()[0].float())


def differing_fsdp(rank):
    model = sharded(init_device_mesh("cpu", (2,)))
    if rank == 1:
        dist.barrier()
    train(model)


def differing_compiled(rank):
    def reduce(x):
        return functional.all_reduce(x + 1, "max" if rank else "sum", dist.group.WORLD) * 2

    torch.compile(reduce, backend="aot_eager", fullgraph=True)(torch.ones(4))


def differing_in_inference_mode(rank):
    with torch.inference_mode():
        dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)


def differing_coalesced(rank):
    with dist._coalescing_manager():
        for count in (1, 3) if rank else (3, 1):
            dist.all_reduce(torch.ones(count))


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (differing_ddp, "rank 1: all_reduce(int32[569], sum)"),
        (differing_fsdp, "rank 0: all_gather(float32["),
        (differing_compiled, "rank 1: all_reduce(float32[4], max)"),
        (differing_in_inference_mode, "rank 1: all_reduce(float32[4], max)"),
        (differing_coalesced, "the single tensors differ in type or size"),
    ],
)
def test_the_calls_of_those_programs_are_seen(program, words):
    def body(rank):
        program(rank)
        plait.torch.verify_calls()

    report = report_of(run(2, body))
    assert words in report
    assert "site-packages" not in report


def test_a_backward_pass_on_a_thread_without_the_users_code_has_the_callers_line():
    """Autograd runs a GPU's backward pass on such a thread."""

    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(network())
        loss = model(torch.ones(8)).sum()
        if rank == 1:
            dist.barrier()
        with ThreadPoolExecutor() as pool:
            pool.submit(loss.backward).exception()  # backward
        plait.torch.verify_calls()

    assert f"sum) at {site(body, 'backward')}" in report_of(run(2, body))


def test_a_compiled_step_is_gated():
    def body(rank):
        weight = Weight()
        step = torch.compile(lambda: weight.optimizer.step(), backend="eager")
        step()
        dist.barrier()
        with pytest.raises(dist.DistBackendError, match="ranks disagree"):  # noqa: PT012
            dist.all_reduce(torch.ones(1, dtype=torch.int32 if rank else torch.float32))
            step()
        return weight.value.item()

    outcomes = run(2, body)
    assert [outcome.result for outcome in outcomes] == [-1, -1], outcomes


def test_calls_that_are_only_traced_do_not_count():
    def body(rank):
        if rank == 0:
            dist.all_reduce(torch.ones(3, device="meta"))
            with FakeTensorMode():
                dist.all_reduce(torch.ones(5))
        dist.barrier()
        Weight().step()

    run_cleanly(2, body)


def test_a_receive_and_a_barrier_may_stay_open_across_steps():
    stepped = Latch()

    def body(rank):
        x, other = torch.zeros(1), dist.new_group()
        if rank == 0:
            works = [dist.irecv(x, 1), dist.barrier(other, async_op=True)]
            Weight().step()
            stepped.arrive()
        else:
            stepped.wait()
            works = [dist.isend(x + 7, 0), dist.barrier(other, async_op=True)]
        for work in works:
            work.wait()
        dist.barrier()
        return x.item()

    assert run_cleanly(2, body) == [7, 0]


def test_a_thread_that_can_still_end_a_cycle_is_waited_for():
    def body(rank):
        def send_twice():
            dist.send(torch.ones(1), 1)
            time.sleep(2)
            dist.send(torch.ones(1), 1)

        if rank == 0:
            threading.Thread(target=send_twice).start()
            dist.recv(torch.ones(1), 1)
        else:
            for _ in range(2):
                dist.recv(torch.ones(1), 0)
            dist.send(torch.ones(1), 0)
        dist.barrier()

    assert [outcome.error for outcome in run(2, body, **WARN_EARLY)] == [None, None]


@pytest.mark.parametrize("gone", [0, 1])
def test_a_rank_may_end_without_a_goodbye_after_its_last_call(gone):
    done = Latch()

    def body(rank):
        dist.all_reduce(torch.ones(1))
        if rank == gone:
            done.wait()
            os._exit(3)
        done.arrive()
        time.sleep(1)
        Weight().step()

    outcome = run(2, body, **WARN_EARLY)[1 - gone]
    assert outcome.error is None
    assert outcome.output.endswith("stepped\n")
    assert "cannot finish" not in outcome.output


def test_memory_is_bounded_however_far_a_rank_runs_ahead():
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    def body(rank):
        group, x, sizes = dist.new_group(backend="fake"), torch.ones(1), []
        for ahead in (0, 1):
            for _ in range(3 if rank == ahead else 0):
                for _ in range(40_000):
                    group.allreduce([x])
                sizes.append(status_bytes("VmRSS") / 2**20)
            dist.barrier()
        plait.torch.verify_calls()
        return sizes[-1] - sizes[0]

    assert max(run_cleanly(2, body)) < 12  # To keep 80,000 calls would take over 20.


def test_destroying_the_default_group_releases_the_guard(tmp_path):
    def body(rank):
        def cycle(name):
            dist.destroy_process_group()
            dist.init_process_group("gloo", f"file://{tmp_path}/{name}", rank=rank, world_size=2)
            dist.barrier(dist.new_group())
            dist.barrier()

        cycle("first")
        before = held_resources()
        for name in "abcde":
            cycle(name)
        # Rings between ranks come with their first message, so a count may differ by a few.
        eventually(
            lambda: all(n < before[kind] + 5 for kind, n in held_resources().items()), before
        )
        dist.barrier()

    run_cleanly(2, body)


def test_a_destroyed_group_ends_its_threads_and_its_name_may_come_again():
    def body(_rank):
        dist.barrier()
        before = held_resources()["threads"]
        for attempt in range(2):
            group = dist.new_group()
            group._set_group_name("same")
            dist.all_reduce(torch.ones(1 + attempt), group=group)
            Weight().step()
            dist.barrier()
            dist.destroy_process_group(group)
            del group
            eventually(lambda: held_resources()["threads"] == before, "the group's threads to end")
        dist.barrier()

    run_cleanly(2, body)


def test_a_step_waits_as_long_as_the_group_would():
    def body(rank):
        time.sleep(3 * rank)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        Weight().step()
        work.wait()
        dist.barrier()

    run_cleanly(2, body, PLAIT_TIMEOUT=2)
