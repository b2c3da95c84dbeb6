"""Arrays that the buffer protocol cannot describe, and arrays over memory that Plait made."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait._errors import ArgumentError, Error

# What keeps the memory alive, address, type name, shape, strides in bytes, read-only.
Layout = tuple[object, int, str, Sequence[int], Sequence[int], bool]

TYPE_NAMES = frozenset(
    {"bool", "bfloat16", "complex32", "complex64", "complex128"}
    | {f"{family}{bits}" for family in ("int", "uint") for bits in (8, 16, 32, 64)}
    | {f"float{bits}" for bits in (16, 32, 64)}
    | {f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")}
)


def describe(x: Any) -> object:
    """Returns a Layout, a DLPack capsule, or the rest of a sentence on why `x` is no array."""
    try:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(x, torch.Tensor):
            return _describe_tensor(torch, x)
        if isinstance(x, np.ndarray):
            return _describe_ndarray(x)
        if hasattr(x, "__dlpack__"):
            return _export_dlpack(x)
    except Exception as error:
        return f"cannot be used as an array ({type(error).__name__}: {error})"
    return f"must be a NumPy, torch or DLPack array, not {type(x).__name__}"


def tensor_reader_parts() -> tuple[object, ...] | None:
    """What the extension needs to read plain tensors by itself, once PyTorch has been imported."""
    torch: Any = sys.modules.get("torch")
    try:
        table = torch.Tensor.__dlpack_c_exchange_api__
        return table, torch.Tensor, torch.nn.Parameter, torch.UntypedStorage.nbytes
    except AttributeError:
        return None


def _describe_ndarray(x: NDArray[Any]) -> Layout | str:
    if not x.dtype.isnative:
        return f"has a byte order that is not this machine's ({x.dtype.str})"
    if x.dtype.name not in TYPE_NAMES:
        return f"has the unsupported type {x.dtype}"
    return x, x.ctypes.data, x.dtype.name, x.shape, x.strides, not x.flags.writeable


def _describe_tensor(torch: Any, x: Any) -> Layout | str:
    # Unlike DLPack, this takes every type and tensors that require grad.
    if not x.is_cpu:
        return f"is on {x.device}, not on the CPU"
    if x.layout is not torch.strided or x.is_nested:
        return "is a sparse or nested tensor; only dense ones can be used"
    if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(x).__name__}, whose values are not its memory; pass a plain tensor"
    if x.is_conj():
        return "is a conjugate view; call resolve_conj() first"
    if x.is_neg():
        return "is a negative view; call resolve_neg() first"
    name, item_bytes = _tensor_type(x.dtype)
    if name is None:
        return f"has the unsupported type {x.dtype}"
    storage = x.untyped_storage()
    if storage.nbytes() == 0 and x.numel() > 0:
        return "has no memory: its storage was freed"
    strides_bytes = [stride * item_bytes for stride in x.stride()]
    return storage, x.data_ptr(), name, tuple(x.shape), strides_bytes, False


@cache
def _tensor_type(dtype: Any) -> tuple[str | None, int]:
    name = str(dtype).removeprefix("torch.")
    if name in TYPE_NAMES:
        return name, dtype.itemsize
    # Those two pack several values into a byte, so they have less memory than their shapes say.
    if name in ("quint4x2", "quint2x4") or dtype.itemsize not in (1, 2, 4):
        return None, dtype.itemsize
    return f"bits{8 * dtype.itemsize}", dtype.itemsize


def _export_dlpack(x: Any) -> object:
    try:
        return x.__dlpack__(max_version=(1, 1), copy=False)
    except TypeError:  # A producer from before DLPack 1.0.
        return x.__dlpack__()


def waited(tensor: Any) -> Any:
    """The plain result of a functional collective, detached. Anything else stays as it is."""
    if not hasattr(tensor, "trigger_wait"):
        return tensor
    return tensor.trigger_wait().detach().requires_grad_(tensor.requires_grad)


def resolve_dtype(dtype: Any) -> Any:
    """Returns a torch dtype as it is and anything else as a NumPy dtype."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(dtype, torch.dtype):
        return dtype
    try:
        resolved = np.dtype(dtype)
    except (TypeError, ValueError):
        raise ArgumentError(f"plait: dtype {dtype!r} is neither NumPy's nor torch's") from None
    if resolved.name not in TYPE_NAMES or not resolved.isnative:
        raise ArgumentError(f"plait: dtype {resolved} is not supported")
    return resolved


def view_bytes(memory: NDArray[np.uint8], shape: Sequence[int], dtype: Any) -> Any:
    """Returns `memory` as a NumPy array or a torch tensor, as `dtype` is NumPy's or torch's."""
    if isinstance(dtype, np.dtype):
        return np.ndarray(shape, dtype, buffer=memory)
    torch = sys.modules["torch"]
    if memory.size == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # Detached, the tensor is no view in autograd's eyes.
    return torch.frombuffer(memory, dtype=dtype).view(shape).detach()


def tensor_from_dlpack(capsule: Any, requires_grad: bool) -> Any:
    tensor = (sys.modules.get("torch") or import_module("torch"))._C._from_dlpack(capsule)
    return tensor.requires_grad_() if requires_grad else tensor


def from_bytes(memory: NDArray[np.uint8], shape: Sequence[int], type_name: str) -> Any:
    """Returns a NumPy array if NumPy knows the type, and else a torch tensor."""
    if type_name in np.sctypeDict:
        return view_bytes(memory, shape, np.dtype(type_name))
    if type_name.startswith("bits"):
        return view_bytes(memory, shape, np.dtype(type_name.replace("bits", "uint")))
    try:
        import torch
    except ImportError:
        raise Error(f"plait: an array of {type_name} needs PyTorch or ml_dtypes") from None
    return view_bytes(memory, shape, getattr(torch, type_name))
