"""plait.Pool: runs Python tasks and loops on the library's fork-join threads."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from plait import _core
from plait._checks import require_callable


class Pool:
    """Fork-join threads. The caller takes part, and idle threads steal from the others.

    Threads start on first need. Calls may be nested and may come from many threads. Python tasks
    run side by side only while they release the GIL, as NumPy and PyTorch do.

    A task fails by raising, or by returning False or an exception. KeyboardInterrupt is passed on
    as it is, and leaves out the tasks that have not begun.

    Args:
        threads: Counting the caller. 0 takes what affinity and the CPU quota allow.
        pin: Binds each thread that the pool starts to one core.

    Example:
        >>> pool = plait.Pool()  # Or ctx.pool.
        >>> pool.parallel_for(len(x), lambda i, j: numpy.exp(x[i:j], out=x[i:j]), grain=4096)
    """

    __module__ = "plait"

    def __init__(self, threads: int = 0, *, pin: bool = False) -> None:
        self._native = _core.Pool(threads, bool(pin))

    @classmethod
    def _wrap(cls, native: _core.Pool) -> Pool:
        pool = cls.__new__(cls)
        pool._native = native
        return pool

    @property
    def size(self) -> int:
        """The most threads that work on one call, counting the caller."""
        return self._native.size()

    def run(self, tasks: Iterable[Callable[[], object]]) -> None:
        """Runs every task and returns when all are done. Raises TaskError."""
        chosen = tuple(tasks)
        for index, task in enumerate(chosen):
            require_callable(f"tasks[{index}]", task)
        self._native.run(chosen)

    def parallel_for(
        self, count: int, body: Callable[[int, int], object], *, grain: int = 1
    ) -> None:
        """Calls `body(begin, end)` on disjoint pieces that cover range(count).

        Pieces begin at multiples of `grain`. TaskError lists failed pieces by their `begin`.
        """
        require_callable("body", body)
        self._native.parallel_for(count, grain, body)

    def resize(self, threads: int) -> None:
        """Ends the threads and sets the size. Raises Error while a call is using them."""
        self._native.resize(threads)

    def shutdown(self) -> None:
        """Ends the threads, until a call needs them again."""
        self.resize(self.size)

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        return f"<plait.Pool of size {self.size}>"
