"""Process groups from a store or a plait.Group, which PyTorch's tables do not list."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store, _DistributedBackendOptions
from torch.distributed.constants import default_pg_timeout

from plait import _core
from plait._checks import as_integer
from plait._errors import ArgumentError
from plait.torch._names import NAME

_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM


def create(
    source: Store | _core.Group, rank: int | None, size: int | None, timeout: timedelta | None
) -> dist.ProcessGroup:
    """Checks the arguments first, since loading the adapter may mean compiling it."""
    timeout = default_pg_timeout if timeout is None else timeout
    store = source
    if isinstance(source, _core.Group):
        if (rank, size) != (None, None):
            raise _refusal("a plait.Group has its own rank and size, so give none")
        store, rank, size = HashStore(), source.rank, source.size
    if not isinstance(store, Store):
        found = type(store).__name__
        raise _refusal(f"store must be a torch.distributed.Store or a plait.Group, not {found}")
    rank = as_integer("process_group: rank", rank, 64)
    size = as_integer("process_group: size", size, 64)
    if not 0 <= rank < size < 2**31:
        raise _refusal(f"there is no rank {rank} in a group of size {size}")
    if not isinstance(timeout, timedelta) or timeout < timedelta(milliseconds=1):
        raise _refusal(f"timeout must be a timedelta of at least 1 ms, not {timeout!r}")

    from plait.torch import _backend  # noqa: F401  DDP and the exit handler need what it sets up.
    from plait.torch._adapter import adapter

    request = _DistributedBackendOptions()
    request.store, request.timeout = store, timeout
    request.group_rank, request.group_size = rank, size
    backend = adapter.create(NAME, request, store is source)
    if isinstance(source, _core.Group):
        backend._connect_within(_core.capsule_of(source))
    group = dist.ProcessGroup(store, rank, size)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), _CUSTOM, backend)
    group._set_default_backend(_CUSTOM)
    return group


def _refusal(cause: str) -> ArgumentError:
    return ArgumentError(f"plait: process_group: {cause}")
