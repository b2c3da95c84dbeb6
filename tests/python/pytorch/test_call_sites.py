"""The backend's errors name the user's line, whatever lies between that and the call."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from call_sites import line_marked, sites_in
from ranks import Latch

from .jobs import distributed_test, run


@distributed_test(2)
def test_a_mismatch_of_asynchronous_calls_names_the_line_above_a_library():
    source = "lambda x: dist.all_reduce(x, async_op=True)"
    library = eval(compile(source, "/venv/site-packages/trainer.py", "eval"), {"dist": dist})
    work = library(torch.ones(1 + dist.get_rank()))  # library
    with pytest.raises(dist.DistBackendError) as raised:
        work.wait()
    assert sites_in(raised.value) == [line_marked("library")] * 2


@distributed_test(2)
def test_a_mismatch_of_a_message_names_both_lines():
    def send():
        dist.send(torch.ones(1), 1)  # send

    def receive():
        dist.irecv(torch.ones(2), 0).wait()  # receive

    with pytest.raises(dist.DistBackendError) as raised:
        [send, receive][dist.get_rank()]()
    assert sites_in(raised.value) == [line_marked("send"), line_marked("receive")]


def test_a_timeout_of_ddp_names_the_backward_pass():
    timed_out = Latch()

    def body():
        group = dist.new_group()
        model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
        if dist.get_rank() == 1:
            return timed_out.wait()
        group._get_backend(torch.device("cpu")).options._timeout = timedelta(seconds=0.3)
        with pytest.raises(RuntimeError) as raised:
            model(torch.ones(2)).sum().backward()  # backward
        assert f" at {line_marked('backward')} for rank 1" in str(raised.value)
        return timed_out.arrive()

    run(2, body, PLAIT_CHECK_CALL_SITES=1)


def test_the_check_passes_training_and_catches_a_skipped_call():
    def log(rank):
        if rank == 0:
            dist.all_reduce(torch.ones(1))  # loss
        dist.all_reduce(torch.ones(1))  # accuracy

    def body():
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
        with pytest.raises(dist.DistBackendError, match="only the lines differ") as raised:
            log(dist.get_rank())
        assert sites_in(raised.value) == [line_marked("loss"), line_marked("accuracy")]

    run(2, body, PLAIT_CHECK_CALL_SITES=1)
