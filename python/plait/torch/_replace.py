"""Puts Plait in Gloo's place. Only a process with PLAIT_REPLACE_GLOO imports this."""

import functools
import sys
from typing import Any

from torch.distributed import distributed_c10d as c10d

from plait._errors import ArgumentError
from plait._text import say
from plait.torch._names import NAME, REPLACE_GLOO, served_names

_announced = False


def replace_gloo(setting: str) -> None:
    """Groups keep the name "gloo", by which libraries decide what they may call."""
    served_names.add("gloo")
    if setting == "1" and c10d.is_gloo_available():
        _announce_real_gloo()
    if hasattr(c10d.Backend, "_ensure_backend_registered"):
        c10d.Backend.register_backend(
            "gloo",
            functools.partial(_create_as_gloo, setting),
            extended_api=True,
            devices=c10d.Backend.backend_capability[NAME],
        )
    else:  # Before 2.14 Gloo is no plugin.
        c10d._new_process_group_helper = functools.partial(
            _make_renamed_group, setting, c10d._new_process_group_helper
        )


def _announce_real_gloo() -> None:
    """Plait cannot replace an object of Gloo's own class, so the first such group says so."""
    construct = c10d.ProcessGroupGloo.__init__
    announced = False

    def construct_and_announce(group: Any, *arguments: Any, **options: Any) -> None:
        nonlocal announced
        construct(group, *arguments, **options)
        if group.rank() == 0 and not announced:
            caller = sys._getframe(1)
            say(
                f"{caller.f_code.co_filename}:{caller.f_lineno} constructs ProcessGroupGloo "
                f"itself, so that group runs on Gloo despite {REPLACE_GLOO}=1"
            )
        announced = True

    c10d.ProcessGroupGloo.__init__ = construct_and_announce  # type: ignore[assignment,method-assign]


def _create_as_gloo(setting: str, request: Any, _options: object) -> Any:
    _announce(setting, request.group_rank)
    from plait.torch import _backend  # Only now: importing it builds the adapter.

    return _backend.create(request)


def _make_renamed_group(
    setting: str,
    make_group: Any,
    size: int,
    rank: int | None,
    global_ranks: list[int],
    backend: Any,
    *arguments: Any,
    **options: Any,
) -> Any:
    """Has PyTorch make a Plait group, and records it under the backend that was asked for."""
    asked = c10d.BackendConfig(backend)
    names = asked.get_device_backend_map()
    if "gloo" not in names.values() or rank is None:  # This process is no member.
        return make_group(size, rank, global_ranks, backend, *arguments, **options)
    _announce(setting, rank)
    served = ",".join(f"{key}:{NAME if name == 'gloo' else name}" for key, name in names.items())
    group, store = make_group(size, rank, global_ranks, served, *arguments, **options)
    c10d._world.pg_map[group] = (backend, store)
    c10d._world.pg_backend_config[group] = str(asked)
    return group, store


def _announce(setting: str, rank: int) -> None:
    """Checks the setting. Rank 0 of the process's first group prints one line for all members."""
    global _announced
    if setting != "1":  # Not earlier: `import torch` must succeed.
        raise ArgumentError(f'plait: {REPLACE_GLOO} is "{setting}", but must be 0 or 1')
    if rank == 0 and not _announced:
        say(f"running in place of Gloo ({REPLACE_GLOO}=1)")
    _announced = True
