"""The model's buffers during a step: every shard starts from the same ones, and shard 0's are kept.

Changes are found by comparing bytes, because batch normalisation does not raise `_version`.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from plait._errors import ArgumentError
from plait._tensors import Bytes, bytes_of


@dataclass(frozen=True)
class Slot:
    """Where a buffer is. A module may put another tensor there."""

    name: str
    module: nn.Module
    key: str

    @property
    def tensor(self) -> Tensor:
        return self.module._buffers[self.key]  # type: ignore[return-value]

    @property
    def is_persistent(self) -> bool:
        return self.key not in self.module._non_persistent_buffers_set

    def fits(self, other: Tensor) -> bool:
        tensor = self.module._buffers.get(self.key)
        return tensor is not None and (tensor.shape, tensor.dtype) == (other.shape, other.dtype)


def buffer_slots(model: nn.Module) -> list[Slot]:
    return [
        Slot(f"{prefix}.{key}".removeprefix("."), module, key)
        for prefix, module in model.named_modules()
        for key, tensor in module._buffers.items()
        if tensor is not None and tensor.layout is torch.strided
    ]


def overwrite(tensor: Tensor, values: Tensor) -> None:
    # An expanded tensor, such as a table of positions, cannot be written to as it is.
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor, values = tensor.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    tensor.data.copy_(values)


class StepBuffers:
    """The buffers as they were when a step began."""

    def __init__(self, slots: list[Slot]) -> None:
        self._slots = slots
        self._tensors = [slot.tensor for slot in slots]
        self._values = [tensor.detach().clone() for tensor in self._tensors]

    def restore(self) -> None:
        for slot, tensor, values in zip(self._slots, self._tensors, self._values, strict=True):
            # A buffer that is not persistent and has a new shape is a cache, and may stay.
            if slot.is_persistent or slot.fits(values):
                slot.module._buffers[slot.key] = tensor
                if tensor.shape != values.shape:
                    tensor.resize_(values.shape)
                overwrite(tensor, values)

    def check_shapes(self) -> None:
        for slot, values in zip(self._slots, self._values, strict=True):
            if slot.is_persistent and not slot.fits(values):
                raise ArgumentError(
                    f"plait: the loss changed the shape or type of the buffer {slot.name!r}; run "
                    "the model once before Elastic(), or register a cache with persistent=False"
                )

    def changes(self) -> dict[int, Bytes]:
        """A copy of each buffer that has changed, by its index."""
        changed = {}
        for index, (slot, values) in enumerate(zip(self._slots, self._values, strict=True)):
            if slot.fits(values):
                now = bytes_of(slot.tensor)
                if not np.array_equal(now, bytes_of(values)):
                    changed[index] = now.copy()
        return changed

    def size_of(self, indices: list[int]) -> int:
        return sum(self._values[index].nbytes for index in indices)

    def apply(self, indices: list[int], data: Bytes) -> None:
        """Sets these buffers from their bytes, which follow one another in `data`."""
        start = 0
        for index in indices:
            old = self._values[index]
            part = torch.from_numpy(data[start : start + old.nbytes].copy())
            overwrite(self._tensors[index], part.view(old.dtype).view(old.shape))
            start += old.nbytes
