"""Makes ShardedTensor treat a Plait group as it treats Gloo's.

ShardedTensor takes every backend but Gloo for an accelerator's, and asks CUDA for the current
device even on a host without a GPU. It tells them apart by name, in two ways.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor.api import ShardedTensor


def prefer_the_cpu(backend_of: Callable[[dist.ProcessGroup | None], Any]) -> None:
    """Groups for which `backend_of` finds nothing keep PyTorch's answers."""
    name_of = dist.ProcessGroup._get_backend_name
    preferred_device_of = ShardedTensor._get_preferred_device

    def stands_for_gloo(group: dist.ProcessGroup) -> bool:
        return (
            backend_of(group) is not None
            and name_of(group) == "custom"
            and torch.device("cpu") in group._device_types
        )

    def name(group: dist.ProcessGroup) -> str:
        return "gloo" if stands_for_gloo(group) else name_of(group)

    def preferred_device(tensor: ShardedTensor) -> torch.device:
        if stands_for_gloo(tensor._process_group):
            return torch.device("cpu")
        return preferred_device_of(tensor)

    dist.ProcessGroup._get_backend_name = name  # type: ignore[assignment,method-assign]
    ShardedTensor._get_preferred_device = preferred_device  # type: ignore[assignment,method-assign]
