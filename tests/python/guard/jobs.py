"""Runs functions on guarded ranks of real Gloo, and collects how each ended."""

import contextlib
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import plait.torch
from call_sites import line_marked
from hosts.cluster import cluster
from ranks import HANG_TIMEOUT, Job, eventually

# Makes the guard act on a deadlock after this many seconds, and not after 5.
WARN_EARLY = {"PLAIT_WARN_AFTER": 0.5}


@dataclass
class Outcome:
    result: object
    error: str | None  # The text of the DistBackendError that the body raised.
    exit_code: int
    output: str


@contextlib.contextmanager
def started(size, body, *, where="one host", mode="1", backend="gloo", timeout=None, **variables):
    """Starts `body(rank)` on each rank, in a guarded default group. With `where="hosts"` the last
    rank is on a host of its own."""

    def main(rank):
        torch.set_num_threads(1)
        if mode is not None:
            plait.torch.guard(mode)
        store = dist.FileStore(str(Path(folder, "store")), -1)
        limit = timedelta(seconds=timeout or 2 * HANG_TIMEOUT)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        try:
            return body(rank), None
        except dist.DistBackendError as error:
            return None, str(error)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()

    if where == "hosts":
        place = cluster([size - 1, 1], GLOO_SOCKET_IFNAME="eth0", PLAIT_LEADER=None, **variables)
    else:
        place = Job(size, GLOO_SOCKET_IFNAME="lo", **variables)
    with tempfile.TemporaryDirectory() as folder, place as job:
        job.fork_all(main)
        yield job


def outcomes_of(job):
    eventually(
        lambda: all(p.ended() for p in job.processes), "the ranks to end", details=job.report
    )
    return [
        Outcome(*(p.result() if p.exit_code == 0 else (None, None)), p.exit_code, p.output())
        for p in job.processes
    ]


def run(size, body, **options):
    with started(size, body, **options) as job:
        return outcomes_of(job)


def run_cleanly(size, body, **options):
    """Returns the ranks' results. None may raise, and the guard must print nothing."""
    outcomes = run(size, body, **options)
    for outcome in outcomes:
        assert (outcome.exit_code, outcome.error) == (0, None), outcomes
        assert "plait:" not in outcome.output, outcome.output
    return [outcome.result for outcome in outcomes]


def report_of(outcomes):
    """The report that all ranks have raised, without the error of each rank's backend."""
    assert all(outcome.error for outcome in outcomes), outcomes
    reports = {outcome.error.split("\n  the backend's own error")[0] for outcome in outcomes}
    assert len(reports) == 1, reports
    return reports.pop()


def site(function, marker):
    """The "file:line" of the line of `function` that ends with the comment `marker`."""
    return line_marked(marker, within=function)


class Weight:
    """A parameter with an optimiser, each of whose steps lowers it by 1 and says so."""

    def __init__(self):
        self.value = torch.nn.Parameter(torch.zeros(1))
        self.value.grad = torch.ones(1)
        self.optimizer = torch.optim.SGD([self.value], lr=1)
        self.optimizer.register_step_post_hook(lambda *_: print("stepped", flush=True))
        self.step = self.optimizer.step
