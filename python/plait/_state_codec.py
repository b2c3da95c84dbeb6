"""Turns state dicts into a note and named arrays of bytes, and back. Nothing is pickled.

plait._values does most of it. This file adds what only state dicts need: the containers that must
keep their type, the layout of tensors, and a name for each array. Elastic and the parameter
server's checkpoints use it. It imports PyTorch only to decode a value that holds tensors.
"""

import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait import _arrays, _values
from plait._errors import ArgumentError

_TAG = "plait.type"  # A dict with this key stands for a value that plait._values cannot describe.
_PLAIN = (type(None), bool, int, float, complex, str)


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: str
    shape: list[int]
    size: int  # In bytes.


@dataclass(frozen=True)
class Snapshot:
    """An encoded value. `data` has the bytes of each entry, in the order of the note."""

    note: str
    entries: list[Entry]
    data: list[NDArray[np.uint8]]

    def copy(self) -> "Snapshot":
        return replace(self, data=[array.copy() for array in self.data])


def encode(state: Any, name: str = "") -> Snapshot:
    """The result shares the memory of contiguous tensors on the CPU. `name` starts each path."""
    paths: list[str] = []
    try:
        note, arrays = _values.encode(_simplify(state, name, paths))
    except RecursionError:
        raise ArgumentError(
            f"plait: {name or 'the state'} contains itself, or is nested too deeply"
        ) from None
    entries, data = [], []
    repeats: Counter[str] = Counter()
    for path, array in zip(paths, arrays, strict=True):
        unique = f"{path}#{repeats[path]}" if repeats[path] else path
        repeats[path] += 1
        if _is_torch(array, "Tensor"):
            data.append(_tensors().bytes_of(array))
        else:
            data.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        dtype = str(array.dtype).removeprefix("torch.")
        entries.append(Entry(unique, dtype, list(array.shape), len(data[-1])))
    return Snapshot(note.decode(), entries, data)


def decode(snapshot: Snapshot) -> Any:
    """The result's tensors are on the CPU, and take over the snapshot's memory."""
    shapes = (entry.shape for entry in snapshot.entries)
    arrays: list[_values.Received] = list(zip(snapshot.data, shapes, strict=True))
    return _restore(_values.decode(snapshot.note.encode(), arrays))


def _is_torch(value: Any, kind: str) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, kind))


def _tensors() -> Any:
    from plait import _tensors

    return _tensors


def _simplify(value: Any, path: str, paths: list[str]) -> Any:
    """Returns what plait._values can encode, and appends the path of each array in it."""

    def within(key: object, part: Any) -> Any:
        return _simplify(part, f"{path}.{key}" if path else str(key), paths)

    if type(value) in _PLAIN:
        return value
    if _is_dense_tensor(value):
        paths.append(path)
        if value.is_contiguous():
            return value.detach()
        return {_TAG: "permuted", "parts": [value.detach(), _tensors().memory_order(value)]}
    if _is_numeric_array(value) or type(value) is bytes:
        paths.append(path)
        return value
    if isinstance(value, dict):
        items = {within("key", key): within(key, part) for key, part in value.items()}
        if isinstance(value, Counter):
            return {_TAG: "Counter", "parts": [items]}
        if isinstance(value, OrderedDict):  # A module's state dict has the versions of its parts.
            versions = within("_metadata", getattr(value, "_metadata", None))
            return {_TAG: "OrderedDict", "parts": [items, versions]}
        return {_TAG: "dict", "parts": [list(items.items())]} if _TAG in items else items
    if isinstance(value, list | tuple | set | frozenset | deque):
        parts = [within(index, part) for index, part in enumerate(value)]
        if isinstance(value, list):
            return parts
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(parts)
        if isinstance(value, deque):
            return {_TAG: "deque", "parts": [parts, value.maxlen]}
        return {_TAG: "set" if isinstance(value, set) else "frozenset", "parts": [parts]}
    if _is_torch(value, "dtype") or _is_torch(value, "device"):
        return {_TAG: type(value).__name__, "parts": [str(value).removeprefix("torch.")]}
    kind = type(value).__name__
    if _is_torch(value, "Tensor"):
        kind = f"sparse, nested, quantised or wrapped {kind}"
    raise ArgumentError(
        f"plait: cannot copy or save {path}, which is a {kind}; a state_dict() may hold dense "
        "tensors, numeric arrays, numbers, strings, bytes and None, in dicts, lists, tuples, sets "
        "and deques"
    )


def _is_dense_tensor(value: Any) -> bool:
    torch: Any = sys.modules.get("torch")
    return (
        _is_torch(value, "Tensor")
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_meta)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _is_numeric_array(value: Any) -> bool:
    is_array = type(value) is np.ndarray or isinstance(value, np.generic)
    return is_array and value.dtype.name in _arrays.TYPE_NAMES and value.dtype.isnative


def _restore(value: Any) -> Any:
    if isinstance(value, dict):
        if _TAG in value:
            return _CONSTRUCTORS[value[_TAG]](*_restore(value["parts"]))
        return {key: _restore(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(_restore, value))
    return value


def _ordered_dict(items: dict[Any, Any], versions: Any) -> Any:
    result: Any = OrderedDict(items)
    if versions is not None:
        result._metadata = versions
    return result


def _permuted(values: Any, order: list[int]) -> Any:
    # The layout decides which elements a kernel vectorises, and so it can change bits.
    return _tensors().arranged(values.new_empty(values.numel()), values.shape, order).copy_(values)


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "Counter": Counter,
    "OrderedDict": _ordered_dict,
    "deque": deque,
    "device": lambda name: import_module("torch").device(name),
    "dict": dict,
    "dtype": _values.torch_dtype,
    "frozenset": frozenset,
    "permuted": _permuted,
    "set": set,
}
