"""Copies the training state from a rank that has it to ranks that lack it.

The source sends the size of an index, the index as JSON, all small arrays in one piece, and then
the large arrays straight from their tensors. Several pieces are in flight, so the link stays busy,
and each has its own deadline, so a copy of any size notices a frozen peer.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import astuple

import numpy as np

from plait import _core
from plait._errors import Error, summarize
from plait._state_codec import Entry, Snapshot
from plait._tensors import Bytes, empty_bytes
from plait.torch._elastic.state import TrainingState
from plait.torch._elastic.timeouts import transfer_time

_TAG = 0x656C6173746963  # Keeps these sends apart from the program's own.
_SMALL_BYTES = 64 << 10
_PIECE_BYTES = 4 << 20
_BYTES_IN_FLIGHT = 16 << 20


def send_state(group: _core.Group, peers: list[int], state: TrainingState, timeout: float) -> None:
    try:
        snapshot = state.capture()
        index = {"note": snapshot.note, "entries": [astuple(e) for e in snapshot.entries]}
        small = [array for array in snapshot.data if len(array) <= _SMALL_BYTES]
        pieces = _pieces(np.concatenate([empty_bytes(0), *small]), snapshot.data)
    except Exception as error:  # The newcomer raises it. The job goes on.
        index, pieces = {"error": summarize(error)}, []
    text = np.frombuffer(json.dumps(index).encode(), np.uint8)
    size = np.array([len(text)], "<i8").view(np.uint8)
    sends = ((piece, peer) for piece in [size, text, *pieces] for peer in peers)
    _move(group.send, sends, timeout)


def receive_state(group: _core.Group, source: int, timeout: float) -> Snapshot:
    """Receives into new memory, so a copy that fails leaves this rank's own state whole."""
    size = np.empty(8, np.uint8)
    _move(group.recv, [(size, source)], timeout)
    text = np.empty(size.view("<i8")[0], np.uint8)
    _move(group.recv, [(text, source)], timeout)
    index = json.loads(text.tobytes())
    if "error" in index:
        raise Error(f"plait: rank {source} cannot copy the job's state: {index['error']}", [source])
    entries = [Entry(*fields) for fields in index["entries"]]
    data = [empty_bytes(entry.size) for entry in entries]
    small = [array for array in data if len(array) <= _SMALL_BYTES]
    packed = empty_bytes(sum(map(len, small)))
    _move(group.recv, ((piece, source) for piece in _pieces(packed, data)), timeout)
    start = 0
    for array in small:
        array[:] = packed[start : start + len(array)]
        start += len(array)
    return Snapshot(index["note"], entries, data)


def _pieces(packed: Bytes, data: list[Bytes]) -> list[Bytes]:
    large = [array for array in data if len(array) > _SMALL_BYTES]
    return [
        array[start : start + _PIECE_BYTES]
        for array in [packed, *large]
        for start in range(0, len(array), _PIECE_BYTES)
    ]


def _move(
    call: Callable[..., _core.Work], moves: Iterable[tuple[Bytes, int]], timeout: float
) -> None:
    pending: deque[tuple[_core.Work, int]] = deque()
    in_flight = 0

    def finish_oldest() -> None:
        nonlocal in_flight
        work, size = pending.popleft()
        work.wait(timeout + transfer_time(in_flight))
        in_flight -= size

    for piece, peer in moves:
        pending.append((call(piece, peer, tag=_TAG, async_op=True), len(piece)))
        in_flight += len(piece)
        while in_flight > _BYTES_IN_FLIGHT:
            finish_oldest()
    while pending:
        finish_oldest()
