"""`plait status` and the trace of a rank that the backend has opened, while Gloo blocks it."""

import signal

import torch
import torch.distributed as dist

from live_status import await_status, functions, main_stacks, spans
from pytorch.helpers import start_backend
from ranks import Job, Latch, eventually


def test_a_rank_that_is_stuck_in_gloo_gives_its_stack_and_its_trace(tmp_path):
    def main(rank):
        start_backend(tmp_path / "store")
        gloo = dist.new_group(backend="gloo")
        dist.all_reduce(torch.ones(3))
        dist.barrier(gloo) if rank == 0 else Latch().wait()

    def is_in_gloo(job):
        return functions(main_stacks(job).get((0,), {"frames": []}))[-1:] == ["barrier"]

    with Job(2, PLAIT_TRACE=tmp_path / "trace") as job:
        first, _ = job.fork_all(main)
        await_status(first, is_in_gloo, "--stacks")
        first.send(signal.SIGTERM)
        eventually(first.ended, "the end")
        assert first.exit_code == -signal.SIGTERM
    assert [span["pid"] for span in spans(tmp_path / "trace", "all_reduce")] == [0]
