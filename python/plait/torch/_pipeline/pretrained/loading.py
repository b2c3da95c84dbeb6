"""Reads one rank's weights into the skeleton, through Transformers' conversions of their keys."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from plait._errors import ArgumentError
from plait.torch._pipeline.pretrained.conversions import to_model
from plait.torch._pipeline.pretrained.source import Weights

# For a name in the model: the checkpoint's keys that make it, each with its converter's pattern.
_Sources = dict[str, list[tuple[str, str | None]]]


def load_parts(model: Any, weights: Weights, parts: Sequence[str], device: torch.device) -> None:
    """Loads the modules at the paths `parts`. A tied weight is set in all its places."""
    conversions = get_model_conversion_mapping(model)
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    sources = _find_sources(model, weights, conversions)
    # save_pretrained reverses these.
    model._weight_conversions = [each for each in conversions if each.was_used()]
    _untie_differing(model, weights, sources)

    empty = model.state_dict(keep_vars=True)
    places = aliases(empty)
    prefixes = tuple(f"{path}." for path in parts)
    missing = {id(tensor): name for name, tensor in empty.items() if name.startswith(prefixes)}
    for name, keys in sources.items():
        if id(empty[name]) not in missing:
            continue
        dtype = _dtype_of(model, name, empty[name])
        key, pattern = keys[0]
        if pattern is None:
            values = {name: weights.read(key, dtype, device)}
        else:
            try:
                values = to_model(
                    model, by_pattern[pattern], name, keys, weights, dtype=dtype, device=device
                )
            except (ArgumentError, OSError):
                raise
            except Exception as error:
                raise ArgumentError(
                    f"plait: the tensors of {weights.name} do not fit together as {name}: {error}"
                ) from error
        for target, value in values.items():
            if (old := empty.get(target)) is None:
                continue
            if value.shape != old.shape:
                raise ArgumentError(
                    f"plait: {target} has shape {tuple(value.shape)} in {weights.name}, but the "
                    f"configuration needs {tuple(old.shape)}"
                )
            assign(model, places[id(old)], old, value.contiguous())
            missing.pop(id(old), None)
    if missing:
        first, *more = missing.values()
        raise ArgumentError(
            f"plait: {weights.name} lacks {first}" + (f" and {len(more)} more" if more else "")
        )


def aliases(tensors: Mapping[str, Tensor]) -> dict[int, list[str]]:
    """The names of each tensor, by its id."""
    names = defaultdict(list)
    for name, tensor in tensors.items():
        names[id(tensor)].append(name)
    return names


def _find_sources(model: Any, weights: Weights, conversions: list[Any]) -> _Sources:
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    state, prefix = model.state_dict(), model.base_model_prefix
    sources: _Sources = defaultdict(list)
    ignored = ["rotary_emb.inv_freq", *(model._keys_to_ignore_on_load_unexpected or ())]
    unused = []
    for key in sorted(weights.files, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state:
            sources[name].append((key, pattern))
        elif not any(re.search(each, name) for each in ignored):
            unused.append(key)
    if unused:
        warnings.warn(
            f"plait: {type(model).__name__} has no place for {len(unused)} tensors of "
            f"{weights.name}, such as {unused[0]}",
            stacklevel=1,
        )
    return dict(sources)


def _untie_differing(model: Any, weights: Weights, sources: _Sources) -> None:
    """Like Transformers, unties a weight for which the checkpoint holds two different values."""
    state = model.state_dict(keep_vars=True)
    for names in aliases(state).values():
        stored = [name for name in names if name in sources]
        for name in stored[1:]:
            if not weights.are_equal(sources[stored[0]][0][0], sources[name][0][0]):
                assign(model, [name], state[name], torch.empty_like(state[name]))


def _dtype_of(model: Any, name: str, empty: Tensor) -> torch.dtype:
    """A model may ask for float32 in some modules."""
    plan = model._get_dtype_plan(model.config.dtype)
    kept = (dtype for glob, dtype in plan.items() if re.search(glob.replace("*", ".*"), name))
    return next(kept, empty.dtype)


def assign(model: nn.Module, names: list[str], old: Tensor, value: Tensor) -> None:
    if isinstance(old, nn.Parameter):
        value = nn.Parameter(value, requires_grad=value.is_floating_point())
    for name in names:
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, value)
