"""Starts and stops the guard with torch's default group, and gates the optimiser's step.

Only a process that has asked for the guard imports this. The adapter loads with the first group.
"""

import atexit
import functools
import math
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch._compile import _disable_dynamo
from torch.distributed import distributed_c10d as c10d
from torch.optim.optimizer import register_optimizer_step_pre_hook

from plait._errors import ArgumentError, Error
from plait._text import say, warn
from plait.torch import _guard_hooks
from plait.torch._group_timeouts import timeouts_of
from plait.torch._names import GUARD

_MODES = {"1": "stop", "warn": "warn", "strict": "strict"}
_BOOTSTRAP_INFO_BYTES = 1024

_setting: str | None = None  # A value of PLAIT_GUARD, once the guard has been asked for.
_adapter: Any = None  # Once the kernels are installed.
_is_running = False


def enable(setting: str) -> None:
    """Guards the default groups to come. A wrong `setting` is refused when the first is made."""
    global _setting
    if _setting is None:
        _follow_default_group()
        register_optimizer_step_pre_hook(_gate_step)
        atexit.register(_stop_at_exit)
        os.register_at_fork(after_in_child=_forget_parents_guard)
    _setting = setting


def guard(mode: str | None) -> None:
    if mode is not None and mode not in _MODES:
        raise ArgumentError(f'plait: mode is {mode!r}, but must be "1", "warn" or "strict"')
    if _is_running:
        if mode not in (None, _setting):
            raise ArgumentError(f'plait: the guard already runs in the mode "{_setting}"')
        return
    variable = os.environ.get(GUARD) or "0"
    enable(mode or _setting or ("1" if variable == "0" else variable))
    if dist.is_initialized():
        _start(dist.group.WORLD)


@_disable_dynamo
def verify() -> None:
    if _is_running:
        _adapter.verify_calls()


def describe_group(group: dist.ProcessGroup) -> tuple[str, str, list[int]] | None:
    """For the adapter: what tells `group` apart on all its members, its name, and the members."""
    description = group.group_desc
    name = group.group_name if description in ("", "undefined") else description
    if group is dist.group.WORLD:  # After a shrink, torch still lists it by the ranks from before.
        return "default", name, list(range(group.size()))
    places = c10d._world.pg_group_ranks.get(group)
    if places is None:
        warn(f"the guard does not watch the group {name!r}, since torch does not list its ranks")
        return None
    return group.group_name, name, sorted(places, key=places.__getitem__)


def longest_timeout() -> float:
    """For the adapter: the longest timeout of any backend, in seconds."""
    groups = list(c10d._world.pg_map)
    return max((timeout for group in groups for timeout in timeouts_of(group)), default=0.0)


def _follow_default_group() -> None:
    """Wraps three of torch's private functions, so that it does not matter how the program has
    imported the public ones."""
    update = c10d._update_default_pg
    finish_shrink = c10d._finalize_shrunk_group
    unregister_all = c10d._unregister_all_process_groups  # type: ignore[attr-defined]

    def update_and_start(group: Any) -> None:
        update(group)
        if group in c10d._world.pg_map:  # A shrunk group is not there yet.
            _start(group)

    def finish_shrink_and_start(*arguments: Any, **options: Any) -> Any:
        group = finish_shrink(*arguments, **options)
        if group is dist.group.WORLD:
            _stop()
            _start(group, has_store=False)  # The store may have died with rank 0.
        return group

    def unregister_all_and_stop() -> None:
        unregister_all()
        if report := _stop():
            c10d._world.group_count = 0  # All that destroy_process_group() has left to do.
            raise dist.DistBackendError(f"plait: {report}")

    c10d._update_default_pg = update_and_start  # type: ignore[assignment]
    c10d._finalize_shrunk_group = finish_shrink_and_start
    c10d._unregister_all_process_groups = unregister_all_and_stop  # type: ignore[attr-defined]


def _start(group: Any, *, has_store: bool = True) -> None:
    if _setting not in _MODES:
        raise ArgumentError(f'plait: {GUARD} is "{_setting}", but must be 0, 1, warn or strict')
    backend, store = c10d._world.pg_map[group]
    if backend == "fake" or type(group) is not dist.ProcessGroup:
        why = "has no real peers" if backend == "fake" else "takes its calls past the dispatcher"
        warn(f'the guard is off, since the default group of the backend "{backend}" {why}')
        return
    try:
        if has_store and backend != "mpi":
            _open(group, PrefixStore("plait-guard", store), None)
        else:
            _open(group, None, functools.partial(_broadcast_text, group))
    except (Error, RuntimeError) as error:
        cause = str(error).removeprefix("plait: ")
        if _setting != "warn":
            raise dist.DistBackendError(f"plait: the guard cannot start: {cause}") from error
        warn(f"the guard is off, since it cannot start: {cause}")


def _open(group: Any, store: Store | None, broadcast: Callable[[str], str] | None) -> None:
    global _adapter, _is_running
    if _adapter is None:
        from plait.torch._adapter import adapter

        for name in adapter.install_guard_kernels():
            warn(f"the guard does not know {name} of PyTorch {torch.__version__}, and skips it")
        _guard_hooks.follow_batches(adapter)
        _guard_hooks.abort_before_shutdown(adapter)
        _guard_hooks.hide_estimates(adapter)
        _adapter = adapter
    mode, timeout = _MODES[str(_setting)], longest_timeout() or math.inf
    _adapter.start_guard(mode, group.rank(), group.size(), timeout, store, broadcast)
    _is_running = True
    if multiprocessing.parent_process() is not None:  # A forked one runs no atexit handler.
        multiprocessing.util.Finalize(None, _stop_at_exit, exitpriority=-100)


def _broadcast_text(group: Any, text: str) -> str:
    padded = bytearray(text.encode().ljust(_BOOTSTRAP_INFO_BYTES, b"\0"))
    data = torch.frombuffer(padded, dtype=torch.uint8).to(c10d._get_object_coll_device(group))
    dist.broadcast(data, group=group, group_src=0)
    return bytes(data.tolist()).rstrip(b"\0").decode()


def _stop() -> str | None:
    """Returns the report of a finding that this rank has not raised."""
    global _is_running
    if not _is_running:
        return None
    _is_running = False
    report: str | None = _adapter.stop_guard()
    return report


def _stop_at_exit() -> None:
    """A job whose last calls disagreed must not look like a success."""
    if report := _stop():
        say(report)
        sys.stdout.flush()
        os._exit(1)


def _forget_parents_guard() -> None:
    global _is_running
    _is_running = False


def _gate_step(
    _optimizer: object, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A step with a closure runs the backward pass itself, so the gate follows the closure too."""
    verify()
    if callable(options.get("closure")):
        options = {**options, "closure": _gated(options["closure"])}
    elif len(arguments) > 1 and callable(arguments[1]):  # The first is the optimiser.
        arguments = (arguments[0], _gated(arguments[1]), *arguments[2:])
    return arguments, options


def _gated(closure: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(closure)
    def run_and_verify(*arguments: Any, **options: Any) -> Any:
        result = closure(*arguments, **options)
        verify()
        return result

    return run_and_verify
