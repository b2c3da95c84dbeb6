"""Runs Transformers' conversions between a checkpoint's tensors and a model's, with few copies.

They matter most for experts, which a checkpoint holds one by one and a model as one large stack.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import Concatenate, MergeModulelist, revert_weight_conversion

from plait.torch._pipeline.pretrained.source import Weights


def to_model(
    model: Any,
    converter: Any,
    name: str,
    keys: Sequence[tuple[str, Any]],
    weights: Weights,
    **kind: Any,
) -> dict[str, Tensor]:
    """Makes the model's tensor `name`, and any that come with it, from keys and their patterns.

    `kind` has the result's dtype and device.
    """
    first, *rest = converter.operations
    is_stack = type(first) is MergeModulelist and first.dim == 0
    if is_stack and [type(each) for each in rest] in ([], [Concatenate]):
        lists = [[key for key, own in keys if own == each] for each in converter.source_patterns]
        if rest or len(lists) == 1:
            return {name: _read_stacks(weights, lists, rest[0].dim if rest else 0, kind)}
    converter = copy.deepcopy(converter)
    for key, pattern in keys:
        converter.add_tensor(name, key, pattern, partial(weights.read, key, **kind))
    values = converter.convert(name, model=model, config=model.config)
    return {key: each[0] if isinstance(each, list) else each for key, each in values.items()}


def _read_stacks(weights: Weights, lists: list[list[str]], dim: int, kind: Any) -> Tensor:
    """Stacks each list, and joins the stacks along `dim`. Each tensor is read into its place."""
    stacks = [torch.stack([weights.describe(key) for key in keys]) for keys in lists]
    result = torch.empty(torch.cat(stacks, dim).shape, **kind)
    places = result.split_with_sizes([stack.shape[dim] for stack in stacks], dim)
    for keys, place in zip(lists, places, strict=True):
        for key, target in zip(keys, place, strict=True):
            weights.read_into(key, target)
    return result


def to_checkpoint(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The results are views where that is possible, and need not be contiguous."""
    with _KeepingViews():
        stored: dict[str, Tensor] = revert_weight_conversion(model, tensors)
    return stored


class _KeepingViews(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.contiguous else func(*args, **kwargs or {})
