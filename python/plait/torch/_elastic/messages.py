"""Small collectives that carry records and JSON."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait import _core


def gather_records(group: _core.Group | None, own: NDArray[Any], timeout: float) -> NDArray[Any]:
    """Every member's record. `own` is a structured array of one. None is this rank alone."""
    if group is None:
        return own
    records = np.empty(group.size, own.dtype)
    group.all_gather(records.view(np.uint8), own.view(np.uint8), timeout=timeout)
    return records


def gather_json(group: _core.Group | None, value: Any, timeout: float) -> list[Any]:
    if group is None:
        return [value]
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    sizes = np.empty(group.size, np.int64)
    group.all_gather(sizes, np.array([len(text)], np.int64), timeout=timeout)
    texts = [np.empty(size, np.uint8) for size in sizes]
    group.all_gather(texts, text, timeout=timeout)
    return [json.loads(each.tobytes()) for each in texts]
