"""A comm hook for DistributedDataParallel that compresses gradients between hosts."""

import itertools
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.utils.weak import WeakTensorKeyDictionary

from plait._errors import ArgumentError
from plait.torch import _backend

# By group name. All members of a group meet new buckets in the same order.
_key_numbers: dict[str, "itertools.count[int]"] = defaultdict(itertools.count)
# By a bucket's first parameter, and then by group name and the bucket's index.
_keys: Any = WeakTensorKeyDictionary()


class CompressionState:
    """The settings of `compress_hook`.

    `compress` is "int8" or "bfloat16". `group` must be the model's, by default the default group.
    """

    def __init__(self, compress: str = "int8", group: dist.ProcessGroup | None = None) -> None:
        if not isinstance(compress, str) or compress not in ("bfloat16", "int8"):
            raise ArgumentError(f"plait: compress must be 'bfloat16' or 'int8', not {compress!r}")
        self.compress = compress
        self.group = group


def _key_of(bucket: GradBucket, group: Any) -> str:
    """Empty at a bucket's first use, so that DDP's provisional buckets leave no residual."""
    keys = _keys.setdefault(bucket.parameters()[0], {})
    place = (group.group_name, bucket.index())
    if place in keys:
        return str(keys[place])
    keys[place] = f"DDP bucket {next(_key_numbers[group.group_name])}"
    return ""


def compress_hook(
    state: CompressionState, bucket: GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket's gradients, compressed between hosts and with error feedback.

    Example:
        >>> state = plait.torch.CompressionState("int8")
        >>> model.register_comm_hook(state, plait.torch.compress_hook)
    """
    if not isinstance(state, CompressionState):
        raise ArgumentError(
            f"plait: the state of compress_hook must be a CompressionState, not {state!r}"
        )
    backend = _backend.required_backend(state.group, "compress_hook")
    group = state.group or dist.group.WORLD
    gradients = bucket.buffer()
    work: Any
    if gradients.is_sparse:
        work = dist.all_reduce(gradients, dist.ReduceOp.AVG, group, async_op=True)
    else:
        work = backend._average_compressed(bucket, state.compress, _key_of(bucket, group))
    averaged: torch.futures.Future[torch.Tensor] = work.get_future().then(lambda f: f.value()[0])
    return averaged
