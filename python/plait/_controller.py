"""The single controller: rank 0 submits named instructions, and the other ranks run them."""

from __future__ import annotations

import atexit
import contextlib
import operator
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex, TypeVar

from plait import _core, _values
from plait._checks import require_callable
from plait._context import Context, init
from plait._errors import ArgumentError, Error, TimeoutError  # noqa: A004
from plait._worker_processes import WorkerProcesses

_Body = TypeVar("_Body", bound=Callable[..., object])

_GRACE_SECONDS = 2.0


def _checked_context(context: Context | None) -> Context:
    if not isinstance(context, Context | None):
        raise ArgumentError(f"plait: context must be a plait.Context, not {type(context).__name__}")
    context = context or init()
    if context.world.members != list(range(context.world.size)):
        raise ArgumentError(
            "plait: a controller and its workers cannot use a world that was shrunk"
        )
    return context


class Future:
    """The results of one Controller.submit()."""

    __module__ = "plait"

    def __init__(self, native: _core.Future, *, single: bool) -> None:
        self._native = native
        self._single = single

    def result(self, timeout: float | None = None) -> Any:
        """Returns a list with each rank's result, or the one result if `ranks` was a number.

        Args:
            timeout: Seconds; by default the world's timeout.

        Raises:
            InstructionError: As soon as it has failed on one rank, with that rank's traceback.
            PeerError: One of its ranks is gone. sent() tells whether the others run it.
            TimeoutError: It names the late ranks. The instruction keeps running.
        """
        results = [_values.decode(*each) for each in self._native.result(timeout)]
        return results[0] if self._single else results

    def done(self) -> bool:
        """Says whether result() would not wait."""
        return self._native.done()

    def sent(self) -> bool:
        """False if one of its ranks was known to be dead at submit(). Then it has run nowhere.

        Otherwise every living rank runs it, even if another dies and result() raises PeerError.
        """
        return self._native.sent()


class Controller:
    """Rank 0's handle on the other ranks, each of which runs Worker.serve().

    Leaving a `with` block waits for the workers to run everything, raises a failure that no
    Future has raised, and closes it.

    Args:
        context: By default plait.init().

    Example:
        >>> with plait.Controller() as controller:
        ...     losses = controller.submit("step", batch, lr=0.1).result()
    """

    __module__ = "plait"

    def __init__(self, context: Context | None = None) -> None:
        self._context = _checked_context(context)
        self._native = _core.Controller(self._context._native)
        self._processes: WorkerProcesses | None = None
        self._replaced: list[int] = []  # Until replace() returns them, which Ctrl-C may delay.
        self._closed = False
        _open.add(self)

    @classmethod
    def launch(cls, command: Sequence[Any], workers: int, *, timeout: float = 300) -> Controller:
        """Starts `command` as ranks 1 to `workers` of a new job on this host, and drives them.

        This is for a process that no launcher started, such as a notebook. close() ends the job.

        Args:
            command: A program and its arguments. A first word that ends in .py runs in this Python.
            workers: How many.
            timeout: Seconds that the workers may take to call plait.init() or Worker().

        Example:
            >>> controller = plait.Controller.launch(["worker.py"], workers=4)
        """
        processes = WorkerProcesses(command, workers, timeout)
        controller = cls(processes.context)
        controller._processes = processes
        return controller

    @property
    def workers(self) -> list[int]:
        """The workers' ranks."""
        return list(range(1, self._context.world.size))

    @property
    def dead_workers(self) -> list[int]:
        """The workers that have died, left or become unreachable, until they are replaced."""
        return self._native.dead_workers()

    def replace(self, timeout: float | None = None) -> list[int]:
        """Gives the ranks of all dead workers to new processes, and returns those ranks.

        After launch() it starts the processes. Otherwise it takes those that wait at PLAIT_JOIN,
        such as the ones that `plait run --restart` starts. It first waits for the survivors to run
        what they were given. After an error or Ctrl-C they go on serving, and it may be repeated.

        Args:
            timeout: Seconds; by default the world's timeout.

        Raises:
            ArgumentError: The job takes no newcomers.
            PeerError: A process that it started has ended before it joined, three times.
            TimeoutError: Too few new processes have come, or it names the late survivors.

        Example:
            >>> for rank in controller.replace():
            ...     controller.submit("load", state, ranks=rank)
        """
        processes = self._processes
        self._native.replace(timeout, processes.supplier() if processes else None, self._replaced)
        replaced = sorted(set(self._replaced))
        if processes:
            processes.mark_as_joined(replaced)
        self._replaced = []
        return replaced

    def submit(
        self,
        name: str,
        /,
        *args: object,
        ranks: SupportsIndex | Iterable[int] | None = None,
        **kwargs: object,
    ) -> Future:
        """Has `ranks`, or else all workers, run the instruction `name` after all earlier ones.

        Arguments may be None, numbers, strings, bytes, NumPy arrays, CPU tensors, and lists, tuples
        and dicts of them. They are copied before this returns, which is at once unless a worker is
        1,024 instructions or 256 MiB behind.

        If one of those workers is dead, none gets the instruction and the future has failed.
        """
        single = False
        chosen: object = ranks
        with contextlib.suppress(TypeError):
            chosen, single = [operator.index(ranks)], True  # type: ignore[arg-type]
        note, arrays = _values.encode([list(args), kwargs], simplify=True)
        return Future(self._native.submit(name, note, arrays, chosen), single=single)

    def cluster_sync(self, timeout: float | None = None) -> None:
        """Waits for all that was submitted, and for each rank's own instructions and calls.

        It raises a failure that no Future has raised. ctx.cluster_sync() does the same.
        """
        if self._closed:
            raise ArgumentError("plait: cluster_sync: the controller is closed")
        self._context.cluster_sync(timeout)

    def close(self, timeout: float | None = None) -> None:
        """Lets the workers return from serve() once they have run everything, and waits for that.

        Workers from launch() are killed if `timeout`, by default the world's, passes first.
        """
        self._closed = True
        try:
            self._native.close(timeout)
        except BaseException:
            self._end_processes(0)
            raise
        self._end_processes(self._context.world.timeout if timeout is None else timeout)

    def _end_processes(self, timeout: float) -> None:
        if self._processes is not None:
            self._processes.end(timeout)

    def _close_with_grace(self, error: BaseException | None) -> None:
        # A launcher that restarts ranks would take a worker's clean exit for the job's success.
        may_restart = self._processes is None and self._context.world.takes_newcomers
        is_clean = isinstance(error, SystemExit) and not error.code
        with contextlib.suppress(TimeoutError):
            if may_restart and error is not None and not is_clean:
                self._closed = True
                self._native.fail(_summary(error), _GRACE_SECONDS)
            else:
                self.close(_GRACE_SECONDS)

    def __enter__(self) -> Controller:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, *_: object) -> None:
        if error_type is not None:
            return self._close_with_grace(error)
        try:
            if not self._closed:
                self.cluster_sync()
        except BaseException as failure:
            self._close_with_grace(failure)
            raise
        return self.close()


class Worker:
    """A rank other than 0, which runs a Controller's instructions.

    It waits for the other workers, unless this process replaces one.

    Args:
        context: By default plait.init().

    Example:
        >>> worker = plait.Worker()
        >>> @worker.define
        ... def total(x):
        ...     worker.group.all_reduce(x)
        ...     return x
        >>> worker.serve()
    """

    __module__ = "plait"

    def __init__(self, context: Context | None = None) -> None:
        self._native = _core.Worker(_checked_context(context)._native)
        self._group = self._native.group()

    @property
    def group(self) -> _core.Group:
        """All workers, for their collectives. The world's rank 1 is its rank 0.

        The same object works again once Controller.replace() has replaced a dead member.
        """
        return self._group

    def define(self, body: _Body, *, name: str | None = None) -> _Body:
        """Registers `body` as an instruction type, by default under its own name."""
        require_callable("body", body)
        name = getattr(body, "__name__", None) if name is None else name
        if name is None:
            raise ArgumentError(f"plait: a {type(body).__name__} has no name; pass name=")

        def run_body(note: bytes, arrays: Any) -> tuple[bytes, list[object]] | str:
            try:
                args, kwargs = _values.decode(note, arrays)
                return _values.encode(body(*args, **kwargs), simplify=True)
            except Exception as error:
                return _format_failure(error)

        self._native.define(name, run_body)
        return body

    def serve(self) -> None:
        """Runs instructions on this thread, in the controller's order, until that closes.

        Raises:
            PeerError: The controller died, or failed in a job that takes newcomers.
        """
        self._native.serve()


def _summary(error: BaseException) -> str:
    return traceback.format_exception_only(error)[-1].strip().partition("\n")[0]


def _format_failure(error: Exception) -> str:
    """The error's own line, then its traceback from the body down."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    summary = _summary(error)
    return f"{summary}\n{''.join(traceback.format_exception(type(error), error, frames))}".rstrip()


_open: weakref.WeakSet[Controller] = weakref.WeakSet()


@atexit.register
def _close_at_exit() -> None:
    for controller in list(_open):
        with contextlib.suppress(Error):
            controller._close_with_grace(getattr(sys, "last_value", None))
