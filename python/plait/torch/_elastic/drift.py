"""Notices ranks whose weights differ, by checksums that travel in each step's report."""

import zlib
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from plait._errors import MismatchError
from plait._tensors import bytes_of, memory_order
from plait._text import name_ranks

_SLICE_ELEMENTS = 1 << 15


def parameter_to_check(step: int, parameters: Sequence[Tensor]) -> int:
    """The index of the parameter whose turn it is."""
    return step % len(parameters)


def slice_checksum(step: int, parameters: Sequence[Tensor]) -> int:
    """Each turn of a parameter covers its next slice."""
    flat = _flat(parameters[parameter_to_check(step, parameters)])
    slices = max(1, -(-len(flat) // _SLICE_ELEMENTS))
    start = step // len(parameters) % slices * _SLICE_ELEMENTS
    return zlib.crc32(bytes_of(flat[start : start + _SLICE_ELEMENTS]).data)


def whole_checksums(parameters: Sequence[Tensor]) -> list[int]:
    return [zlib.crc32(bytes_of(_flat(parameter)).data) for parameter in parameters]


def require_equal(checksums: Sequence[int], name: str, step: int) -> None:
    """Raises MismatchError unless the ranks' checksums of the parameter `name` are equal."""
    usual, count = Counter(checksums).most_common(1)[0]
    if count == len(checksums):
        return
    odd = [rank for rank, checksum in enumerate(checksums) if checksum != usual]
    others = [rank for rank, checksum in enumerate(checksums) if checksum == usual]
    raise MismatchError(
        f"plait: the weights have drifted apart by step {step}: {name!r} on {name_ranks(odd)} "
        f"differs from that on {name_ranks(others)}. All ranks must update the model alike, and "
        "whatever an update depends on must be in `state`",
        odd,
    )


def _flat(parameter: Tensor) -> Tensor:
    return parameter.detach().permute(memory_order(parameter)).reshape(-1)
