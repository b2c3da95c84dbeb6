"""plait.init() on one host: its arguments and variables, and which processes rank 0 admits."""

import multiprocessing
import os
import subprocess
import sys

import pytest

import plait
from ranks import NO_LAUNCHER, Job, Latch, assert_usable, die, eventually, on_ranks


def join(**arguments):
    """This process's rank and size in a working world, or the error."""
    try:
        with plait.init(**arguments) as context:
            assert_usable(context.world)
            return context.world.rank, context.world.size
    except plait.Error as error:
        return error


def test_importing_the_package_loads_nothing_else():
    code = (
        "import importlib.machinery, sys; before = set(sys.modules); import plait;"
        "assert set(sys.modules) - before == {'plait'}, set(sys.modules) - before;"
        "[getattr(plait, name) for name in plait.__all__]; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_alone_a_process_is_a_world_of_one():
    with Job(1) as job:
        assert job.fork(0, join, **NO_LAUNCHER).result() == (0, 1)


def test_init_returns_the_open_context_unless_contradicted():
    @on_ranks(2, PLAIT_TIMEOUT=50)
    def _(world):
        context = plait.init()
        assert context.world is world
        assert plait.init(rank=world.rank, size=2, timeout=50) is context
        for name in ("rank", "size", "timeout"):
            with pytest.raises(plait.ArgumentError, match=f"{name}=7"):
                plait.init(**{name: 7})


def test_a_job_may_close_and_start_again():
    with Job(3) as job:
        for rank in range(3):
            job.fork(rank, lambda: [join() for _ in range(10)])
        assert job.results() == [[(rank, 3)] * 10 for rank in range(3)]


def test_ranks_may_arrive_in_any_order_and_jobs_stay_apart():
    with Job(3) as first, Job(2) as second:
        for job, rank in [(first, 2), (second, 1), (first, 0), (second, 0), (first, 1)]:
            job.fork(rank, join)
        assert first.results() == [(2, 3), (0, 3), (1, 3)]
        assert second.results() == [(1, 2), (0, 2)]


def test_torchruns_variables_are_enough():
    port = 1024 + os.getpid() % 60_000
    with Job(2, PLAIT_JOB=None, MASTER_ADDR="127.0.0.1", MASTER_PORT=port) as job:
        for rank in range(2):
            job.fork(rank, join, LOCAL_RANK=rank, LOCAL_WORLD_SIZE=2)
        assert job.results() == [(0, 2), (1, 2)]


@pytest.mark.parametrize("name", ["PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"])
def test_a_rank_without_a_size_is_no_world_of_one(name):
    with Job(2, **NO_LAUNCHER) as job:
        error = job.fork(1, join, **{name: 1}).result()
    assert isinstance(error, plait.ArgumentError)
    assert f"{name} is set, but" in str(error)


def test_a_broadcast_function_replaces_the_variables():
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver, sender, Job(2, **NO_LAUNCHER) as job:
        job.fork(0, lambda: join(rank=0, size=2, broadcast=lambda text: sender.send(text) or text))
        job.fork(1, lambda: join(rank=1, size=2, broadcast=lambda _: receiver.recv()))
        assert job.results() == [(0, 2), (1, 2)]


def test_a_broadcast_function_that_fails():
    def main():
        with pytest.raises(ZeroDivisionError):
            plait.init(broadcast=lambda _: 1 / 0)
        for answer in (None, "nonsense"):
            with pytest.raises(plait.ArgumentError, match="broadcast"):
                plait.init(broadcast=lambda _, answer=answer: answer)

    with Job(2) as job:
        job.fork(1, main).result()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("RANK", value) for value in ("one", "-1", "2", "0.5", "1 1", None)],
        *[("WORLD_SIZE", value) for value in ("two", "0", "-2", "9" * 30, None)],
        *[("PLAIT_TIMEOUT", value) for value in ("soon", "-1", "nan", "10s")],
        ("PLAIT_WARN_AFTER", "never"),
    ],
)
def test_a_malformed_variable_is_named(name, value):
    with Job(2) as job:
        error = job.fork(0, join, **{name: value}).result()
    assert isinstance(error, plait.ArgumentError)
    assert name in str(error)
    assert (value or "") in str(error)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"rank": 0}, "size"),
        ({"size": 2}, "rank"),
        ({"rank": 2, "size": 2}, "rank"),
        ({"rank": -1, "size": 2}, "rank"),
        ({"rank": "0", "size": 1}, "rank"),
        ({"rank": 0, "size": 0}, "size"),
        ({"timeout": -1}, "timeout"),
        ({"broadcast": "mpi"}, "broadcast"),
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(arguments, cause):
    with Job(1) as job:
        error = job.fork(0, lambda: join(**arguments), **NO_LAUNCHER).result()
    assert isinstance(error, plait.ArgumentError)
    assert cause in str(error)


@pytest.mark.parametrize("present", [0, 1])
def test_the_start_times_out_and_names_who_is_missing(present):
    with Job(2) as job:
        error = job.fork(present, lambda: join(timeout=0.1)).result()
    assert isinstance(error, plait.TimeoutError)
    assert error.ranks == [1 - present]
    assert f"rank {1 - present}" in str(error)


def test_a_wrong_size_is_refused():
    with Job(2) as job:
        job.fork(0, join)
        error = job.fork(1, join, WORLD_SIZE=3).result()
    assert isinstance(error, plait.Error)
    for fact in ("rank 1", "size", "2", "3"):
        assert fact in str(error)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_duplicate_rank_is_refused(rank):
    with Job(3) as job:
        duplicates = [job.fork(rank, join) for _ in range(2)]
        job.fork(1 - rank, join)
        eventually(lambda: any(each.ended() for each in duplicates), "a refusal")
        error = next(each for each in duplicates if each.ended()).result()
    assert isinstance(error, plait.Error)
    assert f"rank {rank}" in str(error)


def test_a_restarted_process_is_refused_and_the_others_go_on():
    refused = Latch()

    def body(world):
        world.barrier()
        if world.rank == 2:
            die()
        refused.wait()
        assert_usable(world.shrink())

    with Job(3) as job:
        job.start(body)[2].result()
        error = job.fork(2, lambda: join(timeout=20)).result()
        refused.arrive()
        job.results()
    assert isinstance(error, plait.Error)
    assert "rank 2" in str(error)
    assert "restart" in str(error)


def test_members_that_give_one_name_must_give_the_same_ranks():
    @on_ranks(2)
    def _(world):
        with pytest.raises(plait.MismatchError, match="pair"):
            world.subgroup([1, 0] if world.rank else [0, 1], name="pair")
        assert_usable(world)
