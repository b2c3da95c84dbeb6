"""The user's state as a checkpoint holds it: each named value as bytes."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait import _core, _state_codec
from plait._errors import Error, quote

_MAGIC = b"PLAITPY\n"
_ALIGNMENT = 64  # As of any tensor. Some kernels' bits depend on it.


def name_bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def name_text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def pack(name: str, value: Any) -> bytes:
    """Bytes stay as they are, so that C++ can read them. docs/formats.md describes the rest."""
    if type(value) is bytes and not value.startswith(_MAGIC):
        return value
    snapshot = _state_codec.encode(value, name)
    arrays = [[entry.name, entry.dtype, entry.shape, entry.size] for entry in snapshot.entries]
    header = json.dumps({"note": snapshot.note, "arrays": arrays}, separators=(",", ":")).encode()
    size = len(header).to_bytes(8, "little")
    return b"".join([_MAGIC, size, header, *(array.data for array in snapshot.data)])


def unpack(name: str, packed: NDArray[np.uint8]) -> Any:
    """The result has memory of its own."""
    if packed[:8].tobytes() != _MAGIC:
        return packed.tobytes()
    try:
        start = 16 + int.from_bytes(packed[8:16].tobytes(), "little")
        header = json.loads(packed[16:start].tobytes())
        entries = [_state_codec.Entry(*fields) for fields in header["arrays"]]
        data = []
        for entry in entries:
            data.append(_aligned_copy(packed[start : start + entry.size]))
            start += len(data[-1])
        return _state_codec.decode(_state_codec.Snapshot(header["note"], entries, data))
    except ImportError as error:
        raise Error(f"plait: state {name!r} holds tensors, so it needs PyTorch") from error
    except MemoryError:
        raise
    except Exception as error:
        raise Error(f"plait: cannot read state {name!r}: {quote(error)}") from error


def _aligned_copy(source: NDArray[np.uint8]) -> NDArray[np.uint8]:
    memory = np.empty(len(source) + _ALIGNMENT, np.uint8)
    copy = memory[-memory.ctypes.data % _ALIGNMENT :][: len(source)]
    copy[:] = source
    return copy


class SavedState(Mapping[str, Any]):
    """A checkpoint's values by name. An object's value is its state dict.

    A value is decoded at its first use, so only those with tensors need PyTorch.
    """

    __module__ = "plait.ps"

    def __init__(self, native: _core.PsState) -> None:
        self._native = native
        self._names = dict.fromkeys(map(name_text, native.names()))
        self._values: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        if name not in self._values:
            self._values[name] = unpack(name, self._native.view(name_bytes(name)))
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<plait.ps.SavedState of {list(self._names)}>"
