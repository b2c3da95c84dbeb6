"""Creates Plait's process groups. Importing this builds and loads the adapter."""

import os
import traceback
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed import distributed_c10d as c10d

from plait._errors import ArgumentError
from plait.torch import _buckets, _sharded
from plait.torch._adapter import adapter
from plait.torch._names import NAME, served_names

_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM
_RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def create(request: Any) -> Any:
    """The backend for a new group; `request` is PyTorch's _DistributedBackendOptions."""
    caller = _variables_of_caller()
    name, group = str(caller.get("backend_str", NAME)), caller.get("pg")
    if config := caller.get("backend_config"):
        _refuse_other_custom_backends(config, name)
    if group is not None and group.name() in ("gloo", "undefined"):  # "cpu:plait" before 2.14.
        group._set_default_backend(_CUSTOM)
    if getattr(request, "enable_reconfigure", False):
        return adapter.create(name, request, False)
    world = backend_of(dist.group.WORLD) if request.global_ranks_in_group else None
    if world is None:
        return adapter.create(name, request, True)
    return adapter.create_subgroup(world, name, request)


def _variables_of_caller() -> dict[str, Any]:
    """The local variables of the PyTorch function that is creating the group.

    PyTorch passes on neither the backend's name nor, before 2.14, the group itself.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_new_process_group_helper":
            return dict(frame.f_locals)
    return {}


def _refuse_other_custom_backends(config: Any, name: str) -> None:
    """A group holds one backend of each type, and would silently give it both devices."""
    for other in config.get_device_backend_map().values():
        is_custom = dist.Backend.backend_type_map.get(other) == _CUSTOM
        if is_custom and other not in {name, *served_names}:
            raise ArgumentError(
                f'plait: PyTorch cannot keep the custom backends "{name}" and "{other}" apart in '
                "one group; give each a group of its own"
            )


def backend_of(group: dist.ProcessGroup | None) -> Any:
    """The Plait backend that serves `group`, or None."""
    if not isinstance(group, dist.ProcessGroup):
        return None
    for backend in map(group._get_backend, group._device_types):
        backend = getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.
        if isinstance(backend, adapter.PlaitBackend):
            return backend
    return None


def required_backend(group: dist.ProcessGroup | None, caller: str) -> Any:
    """The Plait backend that serves `group`, by default the default group."""
    backend = backend_of(dist.group.WORLD if group is None else group)
    if backend is None:
        raise ArgumentError(f"plait: {caller} needs a process group that Plait serves")
    return backend


class _PossiblyNoRanks(list[int]):
    """Passes PyTorch's check that a shrink excludes somebody, which only NCCL needs."""

    def __bool__(self) -> bool:
        return True


def shrink(
    group: dist.ProcessGroup | None, excluded: list[int], timeout: timedelta | None
) -> dist.ProcessGroup:
    """dist.shrink_group, for any number of `excluded` ranks."""
    options = None if timeout is None else torch._C._distributed_c10d.Backend.Options(NAME, timeout)
    return c10d.shrink_group(_PossiblyNoRanks(excluded), group, pg_options=options)


def _wrap_shrunk_backend(
    backend: Any, ranks: list[int], metadata: Any, is_default_group: bool
) -> dist.ProcessGroup:
    """Replaces the step of dist.shrink_group that puts the new backend into a group.

    PyTorch's version labels every CPU backend as Gloo, and DDP then casts it to Gloo's class. It
    also reconnects to a store that may have died with rank 0.
    """
    if not isinstance(backend, adapter.PlaitBackend):
        return _wrap_other_shrunk_backend(backend, ranks, metadata, is_default_group)
    # The caller registers `ranks` as the members. Plait may have left out more than it was told to.
    ranks[:] = backend._global_ranks() or range(backend.size())
    name = metadata["new_group_name"]
    store = PrefixStore(f"{name}/", metadata["store"])
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group.bound_device_id = metadata["bound_device_id"]
    config = c10d.BackendConfig(metadata["backend_config"])
    for device, served_by in config.get_device_backend_map().items():
        if served_by in {backend.name(), *served_names}:
            group._register_backend(torch.device(device), _CUSTOM, backend)
    group._set_default_backend(_CUSTOM)
    group._set_group_name(name)
    group._set_group_desc(f"{metadata['original_group_name']}:shrunk")
    return group


def _attach_flight_recorder_on_request(group: dist.ProcessGroup, *arguments: Any) -> None:
    """Attaches PyTorch's flight recorder to a Plait group only if a variable asks for it.

    In PyTorch 2.16 it takes a traceback at every call, which costs more than a small collective.
    It watches a whole group, so this choice also applies to a second backend in the group.
    """
    backend = backend_of(group)
    if backend is None or any(map(os.environ.get, _RECORDER_VARIABLES)):
        _attach_flight_recorder(group, *arguments)
    if backend is not None and group in c10d._world.pg_flight_recorder_hooks:
        backend._set_recorded()


if hasattr(c10d, "_maybe_attach_flight_recorder"):
    _attach_flight_recorder = c10d._maybe_attach_flight_recorder
    c10d._maybe_attach_flight_recorder = _attach_flight_recorder_on_request  # type: ignore[assignment]
_buckets.share_buckets()
_sharded.prefer_the_cpu(backend_of)
_wrap_other_shrunk_backend = c10d._create_shrunk_process_group
c10d._create_shrunk_process_group = _wrap_shrunk_backend  # type: ignore[assignment]
