"""Defers the gradients of a pipeline's embedding tables until the step's scale is known."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn

from plait.ps._waiting import Gradients
from plait.torch._table_layer import tables_in


@contextmanager
def deferring_pushes(modules: nn.Module) -> Iterator[Callable[[float], None]]:
    """Holds back what the embeddings' backward passes would send, since its scale is not final.

    Yields a function that takes the scale and sends. The scaled gradients are already this worker's
    part of a mean over all workers, so it also multiplies by the number that the servers divide by.
    """
    tables = tables_in(modules)
    held: list[Gradients] = []

    def send(scale: float) -> None:
        for gradients in held:
            job = gradients.job
            gradients.send(scale * job.num_workers if job._mode == "sync" else scale)

    for table in tables:
        table._deferred = held
    try:
        yield send
    finally:
        for table in tables:
            table._deferred = None
