"""A process group for torchft's Manager. Only this module needs the package torchft."""

import logging
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torchft.process_group import ProcessGroupWrapper

from plait.torch import build_adapter, process_group

__all__ = ["ProcessGroupPlait"]

_logger = logging.getLogger(__name__)


class _FirstError:
    """The first failed all-reduce of one quorum's group."""

    def __init__(self) -> None:
        self.error: Exception | None = None

    def record(self, error: Exception) -> None:
        if self.error is None:
            # The traceback's frames would keep the failed step's tensors alive.
            self.error = error.with_traceback(None)
            _logger.warning("torchft will not commit this step: %s", error)


class _RecordedWork(dist.Work):
    """An all-reduce that records its failure instead of raising it.

    The comm hook of torchft 0.2's DistributedDataParallel fails an assertion if `wait()` raises.
    The Manager asks `errored()` before each commit, which is also how it learns of NCCL's failures.
    """

    def __init__(self, work: dist.Work, tensors: list[torch.Tensor], failure: _FirstError) -> None:
        super().__init__()
        self._work = work
        self._tensors = tensors
        self._failure = failure

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            return self._work.wait(timeout or timedelta(0))
        except dist.DistBackendError as error:
            self._failure.record(error)
            return True

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def get_future(self) -> Any:
        tensors, failure = self._tensors, self._failure

        def record(future: torch.futures.Future[Any]) -> list[torch.Tensor]:
            try:
                future.wait()
            except RuntimeError as error:
                failure.record(error)
            return tensors

        return self._work.get_future().then(record)


class ProcessGroupPlait(ProcessGroupWrapper):
    """Takes the place of `torchft.ProcessGroupGloo`. Each quorum gets a new Plait group.

    `timeout` bounds the forming of that group, and then each call. An asynchronous all-reduce that
    fails does not raise: `errored()` has its error until the next quorum.

    Example:
        >>> manager = torchft.Manager(ProcessGroupPlait(), load, save, min_replica_size=2)
    """

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        super().__init__(timeout)
        self._failure = _FirstError()
        build_adapter()  # Compiling it within the first quorum could outlast the peers' timeout.

    def _create_pg(self, store: Store, rank: int, world_size: int) -> dist.ProcessGroup:
        self._failure = _FirstError()
        return process_group(store, rank, world_size, self._timeout)

    def allreduce(self, tensors: list[torch.Tensor], opts: object) -> Any:
        work = super().allreduce(tensors, opts)
        # A blocking call has no work, and has raised its own error.
        return None if work is None else _RecordedWork(work, tensors, self._failure)

    def errored(self) -> Exception | None:
        return self._failure.error

    def getBackendName(self) -> str:  # noqa: N802
        return "torchft-plait"
