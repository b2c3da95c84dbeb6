"""Treats DTensors and plain tensors alike, without importing DTensor where there is none."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from plait._arrays import waited


def is_dtensor(value: Any) -> bool:
    return type(value) not in (Tensor, Parameter) and hasattr(value, "device_mesh")


def local(tensor: Any) -> Any:
    """This rank's part, which shares the tensor's memory."""
    return waited(tensor._local_tensor) if is_dtensor(tensor) else tensor


def whole(value: Any) -> Any:
    """Gathers a DTensor, which all ranks of its mesh must do together."""
    return value.full_tensor() if is_dtensor(value) else value


def shards(tensor: Any) -> int:
    """Into how many different parts it is cut."""
    if not is_dtensor(tensor):
        return 1
    cuts = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in cuts if not placement.is_replicate())


def describe_part(tensor: Any) -> str:
    """Equal for two tensors only if local() gives the same elements of both."""
    if not is_dtensor(tensor):
        return "whole"
    mesh = tensor.device_mesh
    return f"{tensor.placements} at {mesh.get_coordinate()} of {mesh.shape}"


def from_local(part: Tensor, like: Any) -> Tensor:
    """The inverse of local(), for a tensor with the layout of `like`."""
    if not is_dtensor(like):
        return part
    from torch.distributed.tensor import DTensor

    # DTensor.from_local() would move a part that FSDP has offloaded to the CPU.
    spec = like._spec.shallow_copy_with_tensor_meta(
        like._spec.tensor_meta._replace(dtype=part.dtype)
    )
    return DTensor(part, spec, requires_grad=False)


def part_of(full: Tensor, like: Any) -> Tensor:
    """The elements of `full` that this rank holds of `like`. It does not communicate."""
    if not is_dtensor(like):
        return full
    from torch.distributed.tensor import distribute_tensor

    cut = distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None)
    return local(cut)  # type: ignore[no-any-return]


def place_gradient(parameter: Any) -> None:
    """Gives the gradient its parameter's layout. Sequence parallelism leaves partial sums."""
    gradient = parameter.grad
    if is_dtensor(gradient) and gradient.placements != parameter.placements:
        parameter.grad = gradient.redistribute(placements=parameter.placements)


@torch.no_grad()
def multiply(gradients: list[Any], factor: float) -> None:
    """In place. Entries may be None, or DTensors."""
    if factor != 1 and (found := [local(each) for each in gradients if each is not None]):
        torch._foreach_mul_(found, factor)
