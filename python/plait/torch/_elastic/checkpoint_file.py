"""One checkpoint: a safetensors file with a version and a checksum. See docs/formats.md."""

import json
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from plait._errors import Error
from plait._state_codec import Entry, Snapshot
from plait._tensors import Bytes, empty_bytes
from plait.torch._elastic.state import Description

VERSION = 1
# Every version starts like this, so that a newer one is told from a damaged file.
_START = re.compile(rb'\{"__metadata__":\{"plait.elastic":"([1-9]\d{0,8})",(?:"crc32":"(\w{8})")?')
_TYPES = {"bool": "BOOL", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_TYPES |= {f"float{bits}": f"F{bits}" for bits in (16, 32, 64)}
_TYPES |= {f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)}
_TYPES |= {f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)}


class DamagedError(Exception):
    """The file is not what was written."""


def write(file: BinaryIO, snapshot: Snapshot, description: Description) -> None:
    metadata = {
        "plait.elastic": str(VERSION),
        "crc32": "0" * 8,
        "format": "pt",
        "description": _to_json(description),
        "note": snapshot.note,
        "arrays": _to_json([[entry.name, entry.dtype, entry.shape] for entry in snapshot.entries]),
    }
    fields: dict[str, Any] = {"__metadata__": metadata}
    # The format allows no gaps. In this order every array is aligned to its elements without them.
    arrays = sorted(
        zip(snapshot.entries, snapshot.data, strict=True),
        key=lambda pair: -(pair[0].size & -pair[0].size),
    )
    start = 0
    for entry, _ in arrays:
        fields[entry.name] = {
            "dtype": _TYPES.get(entry.dtype, "U8"),
            "shape": entry.shape if entry.dtype in _TYPES else [entry.size],
            "data_offsets": [start, start + entry.size],
        }
        start += entry.size
    header = _to_json(fields).encode()
    header += b" " * (-len(header) % 8)
    checksum = _checksum(header, (data for _, data in arrays))
    file.write(len(header).to_bytes(8, "little"))
    file.write(header.replace(b"0" * 8, checksum, 1))
    for _, data in arrays:
        file.write(data.data)


def read(path: Path) -> tuple[Snapshot, Description]:
    """Raises DamagedError, OSError, or Error for a newer version."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        header_size = int.from_bytes(file.read(8), "little")
        if 8 + header_size > size:
            raise DamagedError("it is cut short, or is no checkpoint")
        header = file.read(header_size)
        start = _START.match(header)
        if start is None:
            raise DamagedError("it does not start like a checkpoint")
        if (version := int(start[1])) > VERSION:
            raise Error(
                f"plait: the checkpoint {path} has format version {version}, and this Plait reads "
                f"only version {VERSION}; upgrade Plait"
            )
        try:
            fields = json.loads(header)
            metadata = fields["__metadata__"]
            note, description = metadata["note"], json.loads(metadata["description"])
            entries, offsets = [], []
            for name, dtype, shape in json.loads(metadata["arrays"]):
                begin, end = map(int, fields[name]["data_offsets"])
                entries.append(Entry(name, dtype, shape, abs(end - begin)))
                offsets.append(begin)
        except (ValueError, LookupError, TypeError, OverflowError):
            raise DamagedError("its header is malformed") from None
        expected = 8 + header_size + sum(entry.size for entry in entries)
        if size != expected:
            raise DamagedError(f"it has {size} bytes instead of {expected}")
        data = [empty_bytes(entry.size) for entry in entries]
        in_file_order = [data[i] for i in sorted(range(len(data)), key=offsets.__getitem__)]
        for array in in_file_order:
            file.readinto(array.data)
    if start[2] is None or start[2] != _checksum(
        header[: start.start(2)] + b"0" * 8 + header[start.end(2) :], in_file_order
    ):
        raise DamagedError("its checksum is wrong")
    return Snapshot(note, entries, data), description


def _checksum(header: bytes, arrays: Iterable[Bytes]) -> bytes:
    value = zlib.crc32(header)
    for array in arrays:
        value = zlib.crc32(array.data, value)
    return b"%08x" % value


def _to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
