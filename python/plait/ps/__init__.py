"""A parameter server: tables whose rows live on some ranks, and are trained by others.

Example:
    >>> job = plait.ps.init(servers=1)
    >>> if job.is_server:
    ...     job.serve()
    >>> if job.is_worker:
    ...     items = job.table("items", dim=64, optimizer=plait.ps.Adagrad(lr=0.05))
    ...     rows = items.pull(keys)
    ...     items.push(keys, gradients)
    ...     job.step()
    >>> job.close()
"""

from plait.ps._job import Job, init
from plait.ps._keys import hash_keys
from plait.ps._options import SGD, Adagrad, Adam, Ftrl, Normal, RowwiseAdagrad, Uniform, Zeros
from plait.ps._saved_state import SavedState
from plait.ps._serving import ReadOnlyCheckpoint, ReadOnlyTable
from plait.ps._serving import open as open  # noqa: A004
from plait.ps._table import Prefetch, Table

# Without `open`, which would hide the built-in one after `from plait.ps import *`.
__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Ftrl",
    "Job",
    "Normal",
    "Prefetch",
    "ReadOnlyCheckpoint",
    "ReadOnlyTable",
    "RowwiseAdagrad",
    "SavedState",
    "Table",
    "Uniform",
    "Zeros",
    "hash_keys",
    "init",
]
