"""plait.init() and its Context. The lock `_opening` serialises opening the process's context."""

from __future__ import annotations

import atexit
import math
import operator
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from plait import _arrays, _core, _sharing
from plait._engine import Engine
from plait._errors import ArgumentError
from plait._pool import Pool


class Context:
    """This process's place in a job. plait.init() makes it.

    Leaving a `with` block closes it, and so does the interpreter's exit.
    """

    __module__ = "plait"

    def __init__(self, native: _core.Context) -> None:
        self._native = native
        self._world = native.world()
        self._pool = Pool._wrap(_core.Pool.of(native))
        self._engine = Engine._wrap(_core.Engine.of(native))
        self._is_implicit = False  # Only default_world() has asked for it, never the program.

    @property
    def world(self) -> _core.Group:
        """The group of all ranks."""
        return self._world

    @property
    def joined(self) -> bool:
        """Whether this process has joined a running job, which has grown to `world`."""
        return self._native.joined()

    @property
    def pool(self) -> Pool:
        """The threads that this context's collectives use."""
        return self._pool

    @property
    def engine(self) -> Engine:
        """The engine whose instructions are ordered against the calls of this context's groups."""
        return self._engine

    def rank_sync(self, timeout: float | None = None) -> None:
        """Waits for the instructions and calls that this rank has issued so far.

        Args:
            timeout: Seconds; by default the world's timeout.

        Raises:
            InstructionError: One of them failed.
            TimeoutError: It says which instruction blocks which. Nothing has changed.
        """
        self._native.rank_sync(timeout)

    def cluster_sync(self, timeout: float | None = None) -> None:
        """Waits for the earlier work of every rank. All call it, or else a Controller alone.

        Args:
            timeout: Seconds; by default the world's timeout.

        Raises:
            InstructionError: An instruction failed on the ranks that it names.
            PeerError: A rank is gone.
            TimeoutError: It names the late ranks. The call does not count, and may be repeated.

        Example:
            >>> ctx.cluster_sync(timeout=30)
        """
        self._native.cluster_sync(timeout)

    @property
    def leader_ip(self) -> str:
        """The IP address at which this rank reaches rank 0's host; 127.0.0.1 on that host."""
        return self._native.leader_ip()

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """Returns an uninitialised array that this host's ranks reduce with no staging copy.

        It is a torch tensor if `dtype` is torch's, and else a NumPy array. Views of it work as
        well, and it stays valid after close().

        Example:
            >>> gradients = ctx.empty((1024, 1024), "float32")
        """
        extents = _extents(shape)
        dtype = _arrays.resolve_dtype(dtype)
        size_bytes = math.prod(extents) * dtype.itemsize
        if size_bytes > sys.maxsize:
            raise ArgumentError(f"plait: shape {extents} is too large")
        return _arrays.view_bytes(self._native.empty_bytes(size_bytes), extents, dtype)

    def close(self) -> None:
        """Closes every group and releases threads, sockets and staging. Local and bounded.

        A torch process group that shares those keeps them, and goes on working.
        """
        global _open
        if _open is self:
            _open = None
        self._native.close()

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<plait.Context: rank {self.world.rank} of {self.world.size}>"


_open: Context | None = None
_opening = threading.Lock()


def init(
    *,
    rank: int | None = None,
    size: int | None = None,
    timeout: float | None = None,
    broadcast: Callable[[str], str] | None = None,
    join: str | None = None,
    join_only: bool | None = None,
) -> Context:
    """Joins the job and waits for all its ranks, or returns the context that is already open.

    If Plait serves torch's default group and that has the same ranks, the two share threads,
    connections and failure detection. Each has groups of its own.

    Args:
        rank: With `size`, this process's place. By default from the launcher's variables;
            without those, a world of one.
        size: The number of ranks.
        timeout: Seconds that bound the start and become the world's timeout. By default
            PLAIT_TIMEOUT, or 30 minutes.
        broadcast: How ranks find rank 0 without a launcher's variables. Every rank calls it once,
            and it returns the string that rank 0 passed in.
        join: Where the job takes newcomers: a name for a job on one host, or "host,host:port"
            with PLAIT_SECRET. If a job runs there, this process waits until that calls grow().
            Otherwise it starts the job with the other ranks. By default PLAIT_JOIN.
        join_only: Never start the job, but wait for it. By default PLAIT_JOIN_ONLY.

    Raises:
        ArgumentError: An argument or variable is wrong, or contradicts the open context.

    Example:
        >>> ctx = plait.init()
        >>> ctx = plait.init(rank=comm.rank, size=comm.size, broadcast=comm.bcast)  # mpi4py
    """
    global _open
    with _opening:
        context = _open
        if context is None:
            share = _sharing.backend_group()
            native = _core.Context.open(rank, size, timeout, broadcast, share, join, join_only)
            context = _open = Context(native)
            return context
        context._is_implicit = False
    if join and not context.world.takes_newcomers:
        raise ArgumentError(
            f"plait: init(join={join!r}) contradicts the open context, which takes no newcomers; "
            "close that first"
        )
    if context.joined:  # The job has given it its place and its timeout.
        return context
    for name, wanted in (("rank", rank), ("size", size), ("timeout", timeout)):
        actual = getattr(context.world, name)
        if wanted is not None and wanted != actual:
            raise ArgumentError(
                f"plait: init({name}={wanted!r}) contradicts the open context, whose {name} is "
                f"{actual}; close that first"
            )
    return context


def default_world() -> _core.Group:
    """The world of init(), for a part of Plait that was given no group.

    If the program never called init() itself, the context is replaced by a new one once torch's
    default group has been shrunk.
    """
    context = _open
    if context is not None and context._is_implicit:
        survivors = _sharing.backend_group()
        if survivors and survivors.size < context.world.size and context.world.failed_ranks():
            context.close()
            context = None
    if context is None:
        context = init()
        context._is_implicit = True
    return context.world


def _extents(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if hasattr(shape, "__iter__") else [shape]))
    except TypeError:
        raise ArgumentError(f"plait: shape must consist of integers, not {shape!r}") from None
    if any(extent < 0 for extent in extents):
        raise ArgumentError(f"plait: shape {extents} has a negative extent")
    return extents


def _close_at_exit() -> None:
    # Callbacks and array owners need the interpreter, so Plait's threads must end before it does.
    _core.begin_exit()
    if _open is not None:
        _open.close()


def _forget_parents_context() -> None:
    global _open, _opening
    _open = None
    _opening = threading.Lock()


atexit.register(_close_at_exit)
os.register_at_fork(after_in_child=_forget_parents_context)
