"""Runs functions on the ranks of a ranks.Job, within a default process group of PyTorch's."""

import functools
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from ranks import HANG_TIMEOUT, NO_LAUNCHER, Job

TIMEOUT = timedelta(seconds=HANG_TIMEOUT)  # Of process groups.


def fork(size, body, killed=(), *, launcher=False, capture=True, **variables):
    """Returns each rank's `body(rank, folder)`. The ranks share `folder`, which starts empty.

    Exactly the ranks in `killed` must die, and give None. With `launcher` the ranks get RANK and
    the other variables that `plait.init()` needs. By default they get none, because the backend
    must start from a store alone.
    """

    def main(rank):
        torch.set_num_threads(1)
        return body(rank, Path(folder))

    variables = variables if launcher else NO_LAUNCHER | variables
    with tempfile.TemporaryDirectory() as folder, Job(size, capture=capture, **variables) as job:
        job.fork_all(main)
        # Longer than TIMEOUT, so that a call's own error comes first.
        return job.results(3 * HANG_TIMEOUT, killed)


def run(size, body, backend="plait", killed=(), **variables):
    """Returns each rank's `body()`, called within a default process group."""

    def main(rank, folder):
        store = dist.FileStore(str(folder / "store"), -1)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        result = body()
        if backend == "gloo":
            dist.barrier()  # On Gloo, a rank that exits can fail the last call of the others.
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    return fork(size, main, killed, **variables)


def distributed_test(size, **options):
    """Makes a test run on each of `size` ranks. `options` are those of `run`."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**fixtures):
            run(size, lambda: test(**fixtures), **options)

        return launch

    return decorate


def on_gloo_and_plait(size):
    """Like `distributed_test`, but first runs the test on Gloo, which is the specification."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**fixtures):
            if torch.__version__ >= (2, 14):  # Before that Gloo lacks some calls.
                distributed_test(size, backend="gloo")(test)(**fixtures)
            distributed_test(size)(test)(**fixtures)

        return launch

    return decorate
