"""Tracks the gradients that PyTorch's layers send ahead of the step that applies them."""

import math
from collections.abc import Collection, Iterable
from typing import Any


class Gradients:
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
        errors: For each table whose gradient is not finite, the message that says so. The servers
            never get such values, so this is their only trace.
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
        if math.isfinite(factor):
            table.scale_gradients(factor)
        else:
            message = f"plait: the gradients of table {table.name!r} were multiplied by {factor}"
            self.errors.setdefault(table, message)

    def norms(self, job: Any, tables: Iterable[Any]) -> list[float]:
        tables = list(tables)
        norms = job.gradient_norms(tables) if tables else []
        return [math.inf if t in self.errors else n for t, n in zip(tables, norms, strict=True)]
