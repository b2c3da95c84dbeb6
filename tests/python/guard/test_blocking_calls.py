"""The wait before a step, with a frozen peer: it ends by its deadline, and on Ctrl-C."""

import signal

import pytest
import torch
import torch.distributed as dist

from guard.backends import mock_group, needs_backends_in_python
from guard.jobs import WARN_EARLY, Weight, started
from ranks import Latch, eventually

pytestmark = needs_backends_in_python


@pytest.mark.parametrize("frozen", [0, 1], ids=["coordinator", "other"])
@pytest.mark.parametrize("interrupted", [False, True], ids=["timeout", "ctrl-c"])
def test_a_step_that_waits_for_a_frozen_rank_ends(frozen, interrupted):
    ready, go = Latch(2), Latch()

    def body(rank):
        group, weight = mock_group(), Weight()
        ready.arrive(rank)
        go.wait()
        dist.all_reduce(torch.ones(1), group=group)
        try:
            weight.step()
        except KeyboardInterrupt:
            return "interrupted"

    limits = {} if interrupted else {"timeout": 3, "PLAIT_TIMEOUT": 3}
    with started(2, body, **WARN_EARLY, **limits) as job:
        ready.wait()
        job.processes[frozen].stop()
        go.arrive()
        waiter = job.processes[1 - frozen]
        if interrupted:
            eventually(lambda: f"rank {frozen} (" in waiter.output(), "the warning")
            waiter.send(signal.SIGINT)
        result, error = waiter.result()
        assert "stepped" not in waiter.output()
    if interrupted:
        assert result == "interrupted"
    else:
        assert error.startswith(f"plait: rank {1 - frozen} gave up")
        assert f"rank {frozen} (host" in error
        assert f" at {__file__}:" in error
