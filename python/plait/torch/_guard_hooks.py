"""Tells the guard what does not pass PyTorch's dispatcher: batches, simulations, shutdowns."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def follow_batches(adapter: Any) -> None:
    """A program waits for a batch, as of `batch_isend_irecv`, through one Work made at its end."""
    group_class: Any = dist.ProcessGroup
    start, end = group_class._start_coalescing, group_class._end_coalescing

    def start_batch(group: Any, *arguments: Any, **options: Any) -> None:
        start(group, *arguments, **options)
        adapter.begin_batch()

    def end_batch(group: Any, *arguments: Any, **options: Any) -> Any:
        work = None
        try:
            work = end(group, *arguments, **options)
        finally:
            work = adapter.end_batch(work) or work
        return work

    group_class._start_coalescing, group_class._end_coalescing = start_batch, end_batch


def abort_before_shutdown(adapter: Any) -> None:
    """NCCL's shutdown waits for stuck calls, and holds a lock that its abort needs."""
    group_class: Any = dist.ProcessGroup
    shutdown = group_class.shutdown

    def await_aborts_and_shut_down(group: Any) -> None:
        if any("ccl" in group._get_backend(device).name() for device in group._device_types):
            adapter.await_aborts()
        shutdown(group)

    group_class.shutdown = await_aborts_and_shut_down


def hide_estimates(adapter: Any) -> None:
    """Inductor has NCCL simulate calls to time them, perhaps on some ranks only."""
    estimator = c10d._time_estimator

    @functools.wraps(estimator)
    @contextlib.contextmanager
    def unwatched_estimator(*arguments: Any, **options: Any) -> Iterator[Any]:
        with estimator(*arguments, **options) as estimate:
            adapter.suspend_guard(True)
            try:
                yield estimate
            finally:
                adapter.suspend_guard(False)

    for module in (c10d, dist):
        module._time_estimator = unwatched_estimator  # type: ignore[attr-defined]
