"""Tensors as raw bytes. Importing it imports PyTorch."""

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def bytes_of(tensor: torch.Tensor) -> Bytes:
    """The elements in row-major order. They share the memory of a contiguous tensor on the CPU."""
    if tensor.numel() == 0:
        return np.empty(0, np.uint8)
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous().cpu()
    # Unlike view(-1), this also resets the arbitrary stride of a single element.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def empty_bytes(size: int) -> Bytes:
    """Memory that is aligned like any tensor's. Some kernels' bits depend on the alignment."""
    return torch.empty(size, dtype=torch.uint8, device="cpu").numpy()


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost, as in a dense copy."""
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    strides = torch.empty_like(tensor, device="meta").stride()
    return sorted(range(tensor.dim()), key=lambda dim: -strides[dim])


def arranged(flat: torch.Tensor, shape: torch.Size, order: list[int]) -> torch.Tensor:
    """A view of `flat` that has this shape and this memory_order()."""
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return flat.view([shape[dim] for dim in order]).permute(inverse)
