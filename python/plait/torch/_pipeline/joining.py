"""Gives a pipeline a Plait group of the ranks that it was told to use."""

import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from plait import _core, _sharing
from plait._context import init
from plait._errors import ArgumentError, Error
from plait.torch._group_timeouts import timeouts_of

AnyGroup = _core.Group | dist.ProcessGroup | None

_STORE_WAIT_S = 0.05


def join(
    group: AnyGroup, name: str, timeout: float | None = None
) -> tuple[_core.Group, Callable[[], None]]:
    """Returns a Plait group of the same ranks, and the function that releases it.

    A ProcessGroup sees none of its calls. `timeout` bounds the wait for such a group's ranks; by
    default that is its own timeout or PLAIT_TIMEOUT, whichever is shorter.
    """
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if group is None:
        group = init().world
    if isinstance(group, _core.Group):
        return group, lambda: None
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(
            f"plait: group must be a plait.Group or a ProcessGroup of this rank, not {group!r}"
        )
    usual = _core.default_timeout()
    if timeout is None:
        timeout = min([usual, *timeouts_of(group)])
    if served := _sharing.backend_group(group):
        context = _core.Context.within(served, name, timeout)
    else:
        context = _meet(group.get_group_store(), group.rank(), group.size(), name, timeout)
    world = context.world()
    world.timeout = usual
    return world, context.close


def join_ranks(
    ranks: list[int], name: str, timeout: float | None
) -> tuple[_core.Group, Callable[[], None]]:
    """Like join(), for ranks of torch's default group. Only they call it."""
    world = dist.distributed_c10d._get_default_group()
    if timeout is None:
        timeout = min([_core.default_timeout(), *timeouts_of(world)])
    store = PrefixStore(f"plait {name} {ranks}", world.get_group_store())
    context = _meet(store, ranks.index(world.rank()), len(ranks), f"{name} {ranks}", timeout)
    return context.world().split(0, name=name), context.close


def _meet(store: Store, rank: int, size: int, name: str, timeout: float) -> _core.Context:
    with _NonBlockingStore(store, name) as polled:
        share = _sharing.open_world() or _sharing.backend_group()
        return _core.Context.open_with_store(rank, size, timeout, polled, f"join the {name}", share)


class _NonBlockingStore:
    """A torch store whose calls never block for long.

    A helper thread runs them, as a TCPStore blocks for as long as the process that holds it is
    stopped. A key that is not answered soon counts as absent, until a later find() of it.
    """

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name
        self._finds: dict[str, futures.Future[Any]] = {}
        self._latest: futures.Future[Any] | None = None
        self._error: Exception | None = None
        self._calls: SimpleQueue[tuple[Callable[[], Any], futures.Future[Any]] | None]
        self._calls = SimpleQueue()

    def __enter__(self) -> "_NonBlockingStore":
        try:
            threading.Thread(target=self._serve, name="plait-store", daemon=True).start()
        except RuntimeError as error:
            raise Error(f"plait: cannot start thread plait-store: {error}") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._calls.put(None)

    def set(self, key: str, value: str) -> None:
        self._call(lambda: self._store.set(key, value))

    def find(self, key: str) -> str | None:
        if key not in self._finds:
            self._finds[key] = self._call(lambda: self._holds(key) and self._store.get(key))
        self._raise_if_failed()
        value = self._finds.pop(key).result() if self._finds[key].done() else None
        return value.decode() if value else None

    def _holds(self, key: str) -> bool:
        try:
            return self._store.check([key])
        except RuntimeError as error:
            if "pure virtual function" not in str(error):
                raise
        with suppress(Exception):  # Gloo needs no check(), so a Python store may lack it.
            self._store.wait([key], timedelta(milliseconds=10))
            return True
        return False

    def _call(self, function: Callable[[], Any]) -> futures.Future[Any]:
        is_stalled = self._latest is not None and not self._latest.done()
        self._latest = futures.Future()
        self._calls.put((function, self._latest))
        futures.wait([self._latest], 0 if is_stalled else _STORE_WAIT_S)
        self._raise_if_failed()
        return self._latest

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise Error(
                f"plait: cannot join the {self._name}: the process group's store has failed, as it "
                f"does when the process that holds it, usually rank 0, has ended: {self._error}"
            ) from self._error

    def _serve(self) -> None:
        for function, outcome in iter(self._calls.get, None):
            try:
                outcome.set_result(function())
            except Exception as error:
                self._error = error
                outcome.set_result(None)
