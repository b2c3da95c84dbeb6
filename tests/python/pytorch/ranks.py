"""Runs a function on forked ranks, which saves an `import torch` for each."""

import functools
import multiprocessing
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

FORK = multiprocessing.get_context("fork")
TIMEOUT = timedelta(seconds=60)
DEADLINE_S = 180


def needs_torch(*version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs PyTorch {version}")


def fork(size, body, killed=()):
    """Returns each `body(rank, folder)`. The ranks in `killed` must die, and give None."""

    def main(rank, folder):
        torch.set_num_threads(1)
        try:
            (folder / f"result{rank}").write_bytes(pickle.dumps(body(rank, folder)))
        except BaseException:
            (folder / f"error{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
            sys.exit(1)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [FORK.Process(target=main, args=(rank, folder)) for rank in range(size)]
        for process in processes:
            process.start()
        try:
            _await(processes, folder)
        finally:
            for process in processes:
                process.kill()
                process.join()
        if errors := [path.read_text() for path in sorted(folder.glob("error*"))]:
            pytest.fail("\n".join(errors), pytrace=False)
        assert [p.exitcode for p in processes] == [-9 * (r in killed) for r in range(size)]
        return [
            None if rank in killed else pickle.loads((folder / f"result{rank}").read_bytes())
            for rank in range(size)
        ]


def _await(processes, folder):
    deadline = time.monotonic() + DEADLINE_S
    while running := [process.sentinel for process in processes if process.is_alive()]:
        if any(folder.glob("error*")):
            return
        assert time.monotonic() < deadline, "the ranks hang"
        wait(running, timeout=1)


def run(size, body, backend="plait", killed=()):
    """Returns each rank's `body()`, called within a default process group."""

    def main(rank, folder):
        store = dist.FileStore(str(folder / "store"), -1)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        result = body()
        if backend == "gloo":
            dist.barrier()  # There a rank that leaves can fail the others' last call.
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    return fork(size, main, killed)


def on_ranks(size, **options):
    """Makes a test run on each of `size` ranks."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**fixtures):
            run(size, lambda: test(**fixtures), **options)

        return launch

    return decorate


def like_gloo(size):
    """Like on_ranks, but first on Gloo, which is the specification."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**fixtures):
            if torch.__version__ >= (2, 14):  # Before that Gloo lacks some calls.
                on_ranks(size, backend="gloo")(test)(**fixtures)
            on_ranks(size)(test)(**fixtures)

        return launch

    return decorate


def cpu_backend(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("cpu"))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_usable(group=None):
    x = torch.ones(3)
    dist.all_reduce(x, group=group)
    assert x.tolist() == [dist.get_world_size(group)] * 3


# PyTorch 2.14 renamed these.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
