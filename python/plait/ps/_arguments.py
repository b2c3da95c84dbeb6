"""Checks the types of arguments. The native code checks their values."""

import os
import reprlib
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait._checks import integer
from plait._errors import ArgumentError

PathLike: TypeAlias = str | os.PathLike[str]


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
    """`value` as a contiguous array, copied only if needed.

    Any integers become int64, and those from 2**63 on keep their bits. Otherwise only Python
    sequences change type.
    """
    wanted = np.dtype(dtype)
    try:
        found = value if isinstance(value, np.ndarray) else _to_numpy(value, wanted)
    except (TypeError, ValueError, RuntimeError, BufferError, OverflowError) as error:
        raise ArgumentError(f"plait: {what} must be a CPU array of {wanted} ({error})") from None
    if found.dtype != wanted:
        if wanted != np.int64:
            raise ArgumentError(f"plait: {what} must be {wanted}, not {found.dtype}")
        found = _to_int64(what, found)
    return found if found.flags.c_contiguous and found.flags.aligned else found.copy(order="C")


def all_keys(table: str, rows: int | None) -> NDArray[np.int64]:
    """What a call without keys stands for. `rows` is None for a sparse table."""
    if rows is None:
        raise ArgumentError(f"plait: table {table!r} is sparse, so it needs keys")
    return np.arange(rows, dtype=np.int64)


def _to_int64(what: str, found: NDArray[Any]) -> NDArray[np.int64]:
    if found.dtype == np.uint64:
        return found.view(np.int64)
    if found.dtype.kind in "iu":
        return found.astype(np.int64, order="C")
    culprit = str(found.dtype)
    if found.dtype.kind == "O":
        items = found.ravel().tolist()
        wrong = [item for item in items if not _fits_64_bits(item)]
        if not wrong:
            bits = np.array([int(item) % 2**64 for item in items], np.uint64)
            return bits.view(np.int64).reshape(found.shape)
        culprit = reprlib.repr(wrong[0])
    is_text = found.size > 0 and isinstance(found.item(0), str | bytes)
    advice = "; plait.ps.hash_keys() turns strings into keys" if is_text else ""
    raise ArgumentError(
        f"plait: {what} must be int64 or other integers of up to 64 bits, not {culprit}{advice}"
    )


def _fits_64_bits(item: object) -> bool:
    if isinstance(item, bool) or not isinstance(item, int | np.integer):
        return False
    return -(2**63) <= int(item) < 2**64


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
        elif isinstance(value, list | tuple | range) and found.dtype.kind == "f":
            # NumPy makes floats of signed and unsigned integers together, which loses bits.
            found = np.asarray(value, dtype=object)
    return found
