"""A pipeline's embedding tables: their gradients wait for the step's scale, and can be clipped."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import nn

from plait._errors import ArgumentError
from plait.ps import Table, _job
from plait.ps._waiting import LookupGradients
from plait.torch._pipeline.groups import PipelineGroups
from plait.torch._table_layer import TableLayer, layers_in, tables_in


def deferring_pushes(
    modules: list[nn.Module], pending: list[LookupGradients]
) -> AbstractContextManager[None]:
    """Appends to `pending` what the embeddings' backward passes would send."""
    tables = [t for each in modules if isinstance(each, TableLayer) for t in each._trainable_tables]
    return _deferring(tables, pending) if tables else nullcontext()


@contextmanager
def _deferring(tables: list[Table], pending: list[LookupGradients]) -> Iterator[None]:
    for table in tables:
        table._deferred = pending
    try:
        yield
    finally:
        for table in tables:
            table._deferred = None


def push(pending: list[LookupGradients], factors: list[float]) -> None:
    """Sends each at its final scale, which makes it this worker's part of a mean over all workers.

    So it also multiplies by the number that the servers divide by.
    """
    for gradients, factor in zip(pending, factors, strict=True):
        job = gradients.job
        gradients.send(factor * job.num_workers if job._mode == "sync" else factor)


def to_clip(modules: nn.Module) -> list[str]:
    """The names of the tables that a TableOptimizer trains."""
    layers = [layer for layer in layers_in(modules) if layer.rows.owner() is not None]
    return [table.name for layer in layers for table in layer._trained_tables()]


def find(modules: nn.Module, names: list[str]) -> list[Table]:
    """Those of the named tables that this process has declared, in its stages or not."""
    if not names:
        return []
    known = {name: table for job in _job._open for name, table in job._tables.items()}
    known |= {table.name: table for table in tables_in(modules)}
    return [known[name] for name in names if name in known]


def refuse_missing(
    groups: PipelineGroups, found: list[Table], names: list[str]
) -> ArgumentError | None:
    """All workers of a job in sync mode take a table's norm together, so all need the table."""
    missing = sorted(set(names) - {table.name for table in found})
    is_sync = any(table._job._mode == "sync" for table in found)
    missing, is_sync = groups.combine(
        [missing, is_sync], lambda pairs: [max(each) for each in zip(*pairs, strict=True)]
    )
    if not (missing and is_sync):
        return None
    return ArgumentError(
        f"plait: to clip the gradient of table {missing[0]!r}, every worker must declare it with "
        "job.table(), even those whose stages do not use it"
    )


def squared_norm(groups: PipelineGroups, tables: list[Table]) -> float:
    """In sync mode each worker measures the whole gradient, and in the others its own part."""
    shared = own = 0.0
    for job in dict.fromkeys(table._job for table in tables):
        norms = job._waiting.norms(job, [table for table in tables if table._job is job])
        squares = sum(norm * norm for norm in norms)
        shared, own = (shared + squares, own) if job._mode == "sync" else (shared, own + squares)
    return shared + float(groups.combine(own, sum))
