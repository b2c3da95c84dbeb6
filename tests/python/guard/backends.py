"""Backends in Python that move nothing, but show the guard what NCCL would and Gloo does not."""

import threading

import pytest
import torch
import torch.distributed as dist

needs_backends_in_python = pytest.mark.skipif(
    torch.__version__ < (2, 16), reason="this PyTorch's backends in Python lack some methods"
)


class Done(dist.Work):
    def wait(self, *_):
        return True


class Backend(torch._C._distributed_c10d.Backend):
    """Like NCCL, it returns no Work for a blocking call, and one for a whole batch."""

    supports_coalescing = _supports_time_estimate = True

    def getBackendName(self):  # noqa: N802
        return "mock-ccl"

    def allreduce(self, _tensors, options):
        return Done() if options.asyncOp else None

    def send(self, *_):
        return Done()

    def start_coalescing(self):
        pass

    def _end_time_estimate(self):
        return 1.0

    recv = end_coalescing = send
    _start_time_estimate = start_coalescing


def mock_group(kind=Backend, device="cpu"):
    kept = []

    def create(_store, rank, size, _timeout):
        kept.append(kind(rank, size))
        return kept[-1]

    dist.Backend.register_backend("mock", create, devices=[device])
    return dist.new_group(backend="mock")


def hanging_group(*, aborts):
    """A group whose all_reduce never ends, as NCCL's does without its peer."""
    aborted = threading.Event()

    class Hanging(Backend):
        def allreduce(self, *_):
            aborted.wait()
            raise RuntimeError("the communicator was aborted")

        def abort(self):
            if aborts:
                aborted.set()

    return mock_group(Hanging)
