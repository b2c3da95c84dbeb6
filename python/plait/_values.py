"""Turns a Python value into a JSON note and a list of arrays, and back. Nothing is pickled.

Pipelines send their messages this way, and the controller its arguments and results. In the note a
string, a number, a truth value or None stands for itself. Anything else is a list that starts with
its kind. Arrays are taken from their list in the order in which the note mentions them.
"""

import json
import sys
from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait import _arrays
from plait._errors import ArgumentError, Error

Received = tuple[NDArray[np.uint8], Sequence[int]]  # An array's bytes, and its shape.

_JSON_TYPES = frozenset({type(None), bool, float, str})
_BASE_TYPES = (np.ndarray, int, float, complex, str, bytes, bytearray)
_DECIMAL_BITS = 2048  # Python may refuse to write a longer integer in decimal.
# Tensors of these types go by way of NumPy, which is the cheapest way in and out.
_NUMPY_TYPES = {
    name: np.dtype(name)
    for name in ("float32", "float64", "float16", "int64", "int32", "uint8", "bool")
}
_to_json = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
_from_json = json.JSONDecoder().raw_decode


def encode(value: Any, simplify: bool = False) -> tuple[bytes, list[Any]]:
    """Returns the note, and the arrays that it refers to. They share the value's memory.

    By default a named tuple keeps its fields, a torch.Size its type and a tensor its
    `requires_grad`; a subclass of anything but a container or a tensor is refused. With `simplify`,
    which the controller uses, each arrives as its base type, and tensors arrive detached.
    """
    arrays: list[Any] = []
    try:
        return _to_json(_describe(value, arrays, simplify)).encode(), arrays
    except RecursionError:
        raise ArgumentError("plait: a value contains itself, or is nested too deeply") from None


def decode(note: bytes, arrays: list[Received]) -> Any:
    return _rebuild(_from_json(note.decode())[0], iter(arrays))


def _describe(value: Any, arrays: list[Any], simplify: bool) -> Any:
    """Returns the value's part of the note, and appends its arrays."""
    kind = type(value)
    if kind in _JSON_TYPES or (kind is int and value.bit_length() <= _DECIMAL_BITS):
        return value
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = value if simplify else _arrays.waited(value)
        name = _type_name(value.dtype)
        if simplify and not value.is_quantized:
            arrays.append(value)  # The native code refuses all but dense tensors on the CPU.
            return "tensor", name, False
        if name in _NUMPY_TYPES and kind is torch.Tensor and value.layout is torch.strided:
            arrays.append(value.numpy(force=True))
        elif not value.is_quantized:
            arrays.append(value.detach().resolve_conj().resolve_neg().cpu())
        elif simplify:
            raise _unsupported(kind, simplify)
        else:
            raise TypeError("a quantised tensor cannot go to another rank without its scale")
        return "tensor", name, value.requires_grad
    if isinstance(value, (tuple, list)):
        items = [_describe(item, arrays, simplify) for item in value]
        if hasattr(kind, "_fields") and not simplify:
            return ["record", kind.__name__, kind._fields, *items]
        if torch is not None and kind is torch.Size and not simplify:
            return ["size", *items]
        return ["list" if isinstance(value, list) else "tuple", *items]
    if isinstance(value, dict):
        parts = [_describe(part, arrays, simplify) for pair in value.items() for part in pair]
        return ["dict", *parts]
    return _describe_leaf(value, arrays, simplify)


def _describe_leaf(value: Any, arrays: list[Any], simplify: bool) -> Any:
    kind = type(value)
    if kind is np.ndarray or (isinstance(value, np.generic) and not isinstance(value, str | bytes)):
        arrays.append(np.asarray(value))
        return ["array" if kind is np.ndarray else "scalar", value.dtype.name]
    if simplify and not isinstance(value, np.ma.MaskedArray):  # That would lose its mask.
        kind = next((base for base in _BASE_TYPES if isinstance(value, base)), kind)
    if kind is np.ndarray:
        return _describe_leaf(np.asarray(value), arrays, simplify)
    if kind is int:
        return ["int", hex(value)]
    if kind in _JSON_TYPES:
        return value
    if kind is bytes or (simplify and kind is bytearray):
        arrays.append(np.frombuffer(value, np.uint8))
        return ["bytes"]
    if kind is complex:
        return ["complex", value.real, value.imag]
    raise _unsupported(kind, simplify)


def _unsupported(kind: type, simplify: bool) -> Exception:
    """The controller raises it to its caller. A pipeline quotes it in a NodeError."""
    if simplify:
        return ArgumentError(
            f"plait: cannot send a {kind.__name__}; only None, numbers, strings, bytes, NumPy "
            "arrays, tensors, and lists, tuples and dicts of them travel"
        )
    return TypeError(
        f"a {kind.__name__} cannot go to another rank; use arrays, tensors, numbers, strings, "
        "bytes and None, in tuples, lists and dicts"
    )


def _rebuild(described: Any, arrays: Iterator[Received]) -> Any:
    if type(described) is not list:
        return described
    kind, *parts = described
    if kind == "tensor":
        memory, shape = next(arrays)
        dtype = torch_dtype(parts[0])
        if memory.size and parts[0] in _NUMPY_TYPES:
            array = np.ndarray(shape, _NUMPY_TYPES[parts[0]], memory)
            tensor = sys.modules["torch"].from_numpy(array)
        else:
            tensor = _arrays.view_bytes(memory, shape, dtype)
        return tensor.requires_grad_() if parts[1] else tensor
    if kind in ("array", "scalar"):
        if parts[0] not in _arrays.TYPE_NAMES:
            raise Error(f"plait: received an array of the unsupported type {parts[0]!r}")
        array = _arrays.from_bytes(*next(arrays), parts[0])
        return array if kind == "array" else array[()]
    if kind == "bytes":
        return next(arrays)[0].tobytes()
    if kind == "record":
        record = _record_type(parts[0], tuple(parts[1]))
        return record._make([_rebuild(part, arrays) for part in parts[2:]])
    if kind not in _CONSTRUCTORS:
        raise Error(f"plait: received a value of the unknown kind {kind!r}")
    return _CONSTRUCTORS[kind]([_rebuild(part, arrays) for part in parts])


# For the other kinds: what makes the value from its rebuilt parts.
_CONSTRUCTORS: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "dict": lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    "size": lambda items: import_module("torch").Size(items),
    "complex": lambda items: complex(*items),
    "int": lambda items: int(items[0], 16),
}


@lru_cache(maxsize=64)
def _type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@lru_cache(maxsize=64)
def torch_dtype(name: str) -> Any:
    torch = import_module("torch")
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"plait: received a tensor of the unknown type {name!r}")
    return dtype


@lru_cache(maxsize=256)
def _record_type(name: str, fields: tuple[str, ...]) -> Any:
    """Replaces the sender's named tuple type: a message never makes this rank import a module."""
    return namedtuple(name if name.isidentifier() else "Record", fields, rename=True)
