"""Instructions on streams, ordered by the arrays that they read and write."""

from __future__ import annotations

import atexit
import weakref
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from plait import _core
from plait._checks import require_callable
from plait._errors import ArgumentError
from plait._pool import Pool


@dataclass(frozen=True, eq=False, slots=True)
class Instruction:
    """Work for an Engine, with exactly one body: `run` or `start`. It fails by raising.

    Attributes:
        run: Called without arguments on an engine thread. It may block.
        start: Called with a Done. The instruction lasts until any thread calls that.
        reads: An array, or a list or tuple of them. A read waits for earlier writes that overlap
            it, on any stream.
        writes: The same. A write waits for all earlier accesses, and may also read.
        stream: By default the engine's own, which orders by reads and writes alone.
        name: For errors, stall reports and the trace. By default the body's.
    """

    run: Callable[[], object] | None = None
    _: KW_ONLY
    start: Callable[[_core.Done], object] | None = None
    reads: Any = ()
    writes: Any = ()
    stream: _core.Stream | None = None
    name: str | None = None

    def _fields(self) -> tuple[object, ...]:
        return _fields(self.run, self.start, self.reads, self.writes, self.stream, self.name)


Instruction.__module__ = "plait"  # Set late: dataclass() looks names up in that module.


def _fields(
    run: object, start: object, reads: object, writes: object, stream: object, name: object
) -> tuple[object, ...]:
    if (run is None) == (start is None):
        raise ArgumentError("plait: an instruction needs exactly one of run and start")
    body = run if start is None else start
    require_callable("run" if start is None else "start", body)
    if name is None:
        name = str(getattr(getattr(body, "func", body), "__name__", ""))
    return body, start is not None, name, stream, reads, writes


class Engine:
    """Runs instructions in the background, with the results of running them in program order.

    A failure skips the instructions that use what the failed one writes, spares the rest, and is
    raised by the next wait(). Only ctx.engine is ordered against collectives.

    Args:
        pool: Sets how many instructions run at once. By default a new Pool().
        high_water: Once a stream has this many unfinished instructions, its submitters wait
        low_water: until it has this many; by default half.

    Example:
        >>> ctx.engine.submit(backward, reads=[x], writes=[grad])
        >>> ctx.world.all_reduce(grad, async_op=True)
        >>> ctx.engine.submit(step, reads=[grad], writes=[weight])
        >>> ctx.rank_sync()
    """

    __module__ = "plait"

    def __init__(
        self, pool: Pool | None = None, *, high_water: int = 1024, low_water: int | None = None
    ) -> None:
        if not isinstance(pool, Pool | None):
            raise ArgumentError(f"plait: pool must be a plait.Pool, not {type(pool).__name__}")
        if low_water is None:
            low_water = high_water // 2 if isinstance(high_water, int) else 0
        self._native = _core.Engine((pool or Pool())._native, high_water, low_water)
        _own_engines.add(self)

    @classmethod
    def _wrap(cls, native: _core.Engine) -> Engine:
        engine = cls.__new__(cls)
        engine._native = native
        return engine

    def make_stream(self, name: str, *, ordered: bool = True) -> _core.Stream:
        """An ordered stream also runs each instruction after the one before has ended."""
        return self._native.make_stream(name, bool(ordered))

    def submit(
        self,
        run: Callable[[], object] | None = None,
        *,
        start: Callable[[_core.Done], object] | None = None,
        reads: Any = (),
        writes: Any = (),
        stream: _core.Stream | None = None,
        name: str | None = None,
    ) -> None:
        """Submits an Instruction with these fields, and keeps its arrays alive.

        Returns at once, unless the stream is at its high water mark.
        """
        self._native.submit((_fields(run, start, reads, writes, stream, name),), False)

    def submit_all(self, instructions: Iterable[Instruction]) -> None:
        """Submits all of them together or, if it raises, none."""
        chosen = []
        for instruction in instructions:
            if not isinstance(instruction, Instruction):
                kind = type(instruction).__name__
                raise ArgumentError(f"plait: submit_all takes plait.Instruction, not {kind}")
            chosen.append(instruction._fields())
        self._native.submit(tuple(chosen), False)

    def submit_after_all(self, run: Callable[[], object], *, name: str | None = None) -> None:
        """Queues `run` for when all earlier instructions have ended, well or badly."""
        self._native.submit((_fields(run, None, (), (), None, name),), True)

    def copy(self, to: Any, source: Any, *, stream: _core.Stream | None = None) -> None:
        """Submits a copy between arrays of one type and count. It runs without the GIL."""
        self._native.copy(to, source, stream)

    def wait(self, timeout: float | None = None) -> None:
        """Waits for all earlier instructions, and raises InstructionError if one has failed.

        A TimeoutError, which holds a stall report, or Ctrl-C changes nothing.
        """
        self._native.wait(timeout)

    def stall_report(self) -> str:
        """The oldest unfinished instructions and what each waits for, one a line."""
        return self._native.stall_report()

    def shutdown(self) -> None:
        """Runs what needs no further Done, skips the rest and ends the threads."""
        if self not in _own_engines:
            raise ArgumentError("plait: a context's engine ends with it; call ctx.close()")
        self._native.shutdown()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Waits, so that no failure goes unseen, and shuts down."""
        try:
            if error_type is None:
                self.wait()
        finally:
            self.shutdown()


_own_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _shut_down_at_exit() -> None:
    # Bodies need the interpreter, so the threads must end before it does.
    for engine in list(_own_engines):
        engine.shutdown()
