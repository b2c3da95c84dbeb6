"""Cuts batches into micro-batches. A batch is tensors and plain values, nested in any way."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from plait._errors import ArgumentError


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return tensors_in(list(value.values())) if isinstance(value, Mapping) else []


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Visits the tensors in the order of tensors_in(). Any Mapping becomes a dict."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (tuple, list)):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        if isinstance(value, list):
            return items
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def _row_counts(value: Any) -> list[int]:
    return [tensor.shape[0] for tensor in tensors_in(value) if tensor.dim() > 0]


def _split_rows(value: Any, counts: list[int]) -> list[Any]:
    if isinstance(value, Tensor) and value.dim() > 0:
        return list(value.split_with_sizes(counts))
    pieces = [
        tensor.split_with_sizes(counts) if tensor.dim() > 0 else [tensor] * len(counts)
        for tensor in tensors_in(value)
    ]

    def part(index: int) -> Any:
        own = (each[index] for each in pieces)
        return map_tensors(lambda _: next(own), value)

    return [part(index) for index in range(len(counts))]


def split_inputs(inputs: Any, parts: int) -> tuple[list[Any], list[int]]:
    """Returns the micro-batches and their counts of rows.

    A list is taken as it is. Anything else is cut by rows, into parts that are never empty.
    """
    if isinstance(inputs, list):
        return inputs, [next(iter(_row_counts(each)), 1) for each in inputs]
    found = _row_counts(inputs)
    if not found:
        raise ArgumentError(
            "plait: inputs must hold a tensor with rows, or be a list of micro-batches, but this "
            f"{type(inputs).__name__} holds none"
        )
    if len(set(found)) > 1:
        raise ArgumentError(
            f"plait: the tensors of inputs have {found} rows; give them equally many, or pass a "
            "list of micro-batches"
        )
    least, longer = divmod(found[0], parts)
    counts = [least + (part < longer) for part in range(min(parts, found[0]))]
    return _split_rows(inputs, counts) if counts else [], counts


def split_targets(targets: Any, counts: list[int]) -> list[Any]:
    if isinstance(targets, list):
        if len(targets) != len(counts):
            raise ArgumentError(
                f"plait: targets is a list of {len(targets)}, but the step has {len(counts)} "
                "micro-batches"
            )
        return targets
    if wrong := [found for found in _row_counts(targets) if found != sum(counts)]:
        raise ArgumentError(f"plait: targets has {wrong[0]} rows, but inputs has {sum(counts)}")
    return _split_rows(targets, counts)
