"""Counts the bytes that a forward pass leaves for the backward one.

It reads the autograd graph's saved tensors without unpacking them, so it calls no hook, recomputes
nothing and waits for no collective.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import Tensor, UntypedStorage, nn

from plait.torch._pipeline.backward import graph_below, saved_tensors
from plait.torch._pipeline.batches import tensors_in


def activation_bytes(inputs: list[Tensor], outputs: list[Tensor], others: Iterable[Tensor]) -> int:
    """Of the storages that the tensors and their graph keep, except parameters and `others`."""
    kept = [*inputs, *outputs]
    for node in graph_below(each.grad_fn for each in outputs if each.grad_fn is not None):
        with suppress(RuntimeError):  # An output may come from a graph that has been freed.
            # With hooks, `data` is whatever they packed the tensor into.
            kept += tensors_in([each.data for each in saved_tensors(node) if each is not None])
    # A parameter need not be the stage's own: it may be the loss's, or one that FSDP has gathered.
    weights = [x for x in kept if isinstance(x, nn.Parameter) or isinstance(x._base, nn.Parameter)]
    left_out = _storages([*weights, *others])
    return sum(each.nbytes() for key, each in _storages(kept).items() if key not in left_out)


def _storages(tensors: Iterable[Any]) -> dict[int, UntypedStorage]:
    found: dict[int, UntypedStorage] = {}
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):  # A wrapper, such as a DTensor around its shard.
            parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
            found |= _storages(tensors_in(parts))
        else:
            with suppress(RuntimeError, ValueError):  # Sparse and lazy tensors have no storage.
                storage = tensor.untyped_storage()
                found[id(storage)] = storage
    return found
