"""Checks the types of arguments. The native code checks their values."""

import operator
import os
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait._errors import ArgumentError

PathLike: TypeAlias = str | os.PathLike[str]


def integer(name: str, value: Any, bits: int = 64) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentError(f"plait: {name} must be an integer, not {value!r}")
    whole: int = operator.index(value)
    if not -(2 ** (bits - 1)) <= whole < 2 ** (bits - 1):
        raise ArgumentError(f"plait: {name} is {whole}, which does not fit int{bits}")
    return whole


def optional_integer(name: str, value: Any, bits: int = 64) -> int | None:
    return None if value is None else integer(name, value, bits)


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise ArgumentError(f"plait: {name} must be a number, not {value!r}")
    return float(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> int:
    if value not in choices:
        raise ArgumentError(f"plait: {name} must be one of {', '.join(choices)}, not {value!r}")
    return choices.index(value)


def path_bytes(path: Any) -> bytes:
    try:
        return os.fsencode(path)
    except (TypeError, UnicodeError):
        raise ArgumentError(f"plait: path must be a string or a path, not {path!r}") from None


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def array(what: str, value: Any, dtype: type[np.generic]) -> NDArray[Any]:
    """`value` as a contiguous array, copied only if needed. Only Python sequences change type."""
    wanted = np.dtype(dtype)
    try:
        found = value if isinstance(value, np.ndarray) else _to_numpy(value, wanted)
    except (TypeError, ValueError, RuntimeError, BufferError, OverflowError) as error:
        raise ArgumentError(f"plait: {what} must be a CPU array of {wanted} ({error})") from None
    if found.dtype != wanted:
        raise ArgumentError(f"plait: {what} must be {wanted}, not {found.dtype}")
    return found if found.flags.c_contiguous and found.flags.aligned else found.copy(order="C")


def _to_numpy(value: Any, wanted: np.dtype[Any]) -> NDArray[Any]:
    found: NDArray[Any]
    if is_tensor(value):
        found = value.detach().resolve_neg().numpy()
    elif hasattr(value, "__dlpack__"):
        found = np.from_dlpack(value)
    else:
        found = np.asarray(value)
        floats = wanted.kind == "f" and found.dtype.kind in "if"
        if isinstance(value, list | tuple | range) and (floats or found.size == 0):
            with np.errstate(over="ignore"):
                found = found.astype(wanted)
    return found
