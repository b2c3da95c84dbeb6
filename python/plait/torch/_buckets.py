"""Has DistributedDataParallel take its gradient buckets from Plait's shared memory.

The ranks of a host then reduce the buckets in place, with no staging copy. PyTorch asks a backend
for buckets only if a variable says so. That variable would also change NCCL's buckets, so Plait
sets it only while all process groups are its own or have no allocator.
"""

import functools
import os
from typing import Any

from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from plait.torch._names import NAME, served_names

_VARIABLE = "DDP_DISABLE_COMM_MEM"
# Any value but 1 will do. This one is told from a user's, also in a child process.
_OWN_VALUE = "0 (set by Plait)"
_WITHOUT_ALLOCATOR = {"gloo", "fake"}


def _choose_allocator() -> None:
    """The variable stays set, since DDP builds its buckets anew in a model's second step."""
    if os.environ.get(_VARIABLE, _OWN_VALUE) != _OWN_VALUE:
        return
    configs = c10d._world.pg_backend_config.values()
    backends = {pair.rpartition(":")[2] for config in configs for pair in config.split(",")}
    if backends <= {NAME, *served_names, *_WITHOUT_ALLOCATOR}:
        os.environ[_VARIABLE] = _OWN_VALUE
    else:
        os.environ.pop(_VARIABLE, None)


def share_buckets() -> None:
    create_reducer = DistributedDataParallel._ddp_init_helper

    @functools.wraps(create_reducer)
    def choose_and_create(*arguments: Any, **options: Any) -> Any:
        _choose_allocator()
        return create_reducer(*arguments, **options)  # type: ignore[no-untyped-call]

    DistributedDataParallel._ddp_init_helper = choose_and_create  # type: ignore[method-assign]
