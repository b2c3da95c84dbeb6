"""Tracks the gradients that PyTorch's layers send ahead of the step that applies them."""

from collections.abc import Collection
from typing import Any

import numpy as np

_LARGEST = float(np.finfo(np.float32).max)


class LookupGradients:
    """One lookup's gradients, ready to send; or the `error` that says why they are not finite."""

    __slots__ = ("_error", "_native", "_tables", "job")

    def __init__(self, tables: Collection[Any], native: Any = None, error: str = "") -> None:
        self._tables = tables
        self._native = native
        self._error = error
        self.job = next(iter(tables))._job

    def send(self, scale: float = 1.0) -> None:
        deferred = next(iter(self._tables))._deferred
        if deferred is not None:
            deferred.append(self)
            return
        waiting = self.job._waiting
        waiting.tables.update(self._tables)
        if self._native is None:
            waiting.errors.update(dict.fromkeys(self._tables, self._error))
        else:
            self._native.send(scale)


class Waiting:
    """What one worker's layers have sent since its last step.

    Attributes:
        tables: Those that have gradients.
        errors: For each table whose gradient is not finite, the message that says so. The next step
            raises it, unless the table's gradients are discarded first.
    """

    def __init__(self) -> None:
        self.tables: set[Any] = set()
        self.errors: dict[Any, str] = {}

    def clear(self) -> None:
        self.tables.clear()
        self.errors.clear()

    def forget(self, table: Any) -> None:
        self.tables.discard(table)
        self.errors.pop(table, None)

    def scale(self, table: Any, factor: float) -> None:
        if factor == 1 or table not in self.tables:
            return
        if abs(factor) <= _LARGEST:
            table.scale_gradients(factor)
        else:
            message = f"plait: the gradients of table {table.name!r} were multiplied by {factor}"
            self.errors.setdefault(table, message)

    def norms(self, job: Any, tables: list[Any]) -> list[float]:
        """Job.gradient_norms(), but not finite for a table that has an error on any worker."""
        if not tables:
            return []
        # The servers refuse infinite values, so a product that overflows there tells the others.
        failed = [table for table in tables if table in self.errors]
        try:
            for table in failed:
                values = np.full(table.dim, _LARGEST, np.float32)
                table._native.prepare(np.zeros(1, np.int64), values).send()
                table._native.scale_gradients(_LARGEST)
            norms: list[float] = job.gradient_norms(tables)
        finally:
            for table in failed:
                table._native.discard()  # The error stays, so the step would drop them anyway.
        return norms
