"""One operation at one size on one rank: its buffers, its timing and its expected result."""

import statistics
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.bench._apis import ROOT, Api, Call
from plait.bench._plan import ELEMENT_BYTES, OPS_WITH_PARTS, format_size

_PERIOD = 1021  # Values repeat after a prime count, so that a misplaced chunk does not match.
_SHIFTS = 7  # Each call's values are shifted by one more element, so that a stale result shows.


class WrongValuesError(Exception):
    pass


class Case:
    def __init__(self, api: Api, op: str, dtype: str, size_bytes: int) -> None:
        self._api = api
        self._op = op
        self._dtype = dtype
        self._shift = 0
        self._partner = api.rank ^ 1
        parts = api.size if op in OPS_WITH_PARTS else 1
        self._count = max(1, -(-size_bytes // (parts * ELEMENT_BYTES[dtype])))  # Of one part.
        self.size_bytes = 0 if op == "barrier" else parts * self._count * ELEMENT_BYTES[dtype]

        source_count = self._count * (1 if op in ("all_gather", "gather") else parts)
        target_count = self._count * (1 if op in ("scatter", "reduce_scatter") else parts)
        values = api.array(self._values(api.rank, 0, source_count + _SHIFTS), dtype)
        self._inputs = [values[shift : shift + source_count] for shift in range(_SHIFTS)]
        self._source = api.array(np.zeros(source_count, np.int16), dtype)
        in_place = op in ("all_reduce", "reduce", "broadcast")
        self._target = (
            self._source if in_place else api.array(np.zeros(target_count, np.int16), dtype)
        )

    def _values(self, rank: int, start: int, count: int) -> NDArray[np.int16]:
        limit = max(2, min(16, 256 // self._api.size))  # Keeps sums exact in bfloat16.
        period = np.random.default_rng(rank).integers(limit, size=_PERIOD, dtype=np.int16)
        return np.tile(np.roll(period, -start), -(-count // _PERIOD))[:count]

    def _expected(self) -> NDArray[Any] | None:
        """This rank's correct result, or None if the operation gives it none."""
        op, rank, ranks = self._op, self._api.rank, self._api.size
        if op == "barrier" or (op in ("reduce", "gather") and rank != ROOT):
            return None
        part = rank if op in ("scatter", "reduce_scatter", "all_to_all") else 0
        start = self._shift + part * self._count
        if op == "send_recv":
            return self._values(self._partner, start, self._count) if self._has_partner() else None
        if op in ("broadcast", "scatter"):
            return self._values(ROOT, start, self._count)
        pieces = [self._values(source, start, self._count) for source in range(ranks)]
        return np.asarray(sum(pieces)) if "reduce" in op else np.concatenate(pieces)

    def _check(self, library: str) -> None:
        expected = self._expected()
        if expected is None:
            return
        if wrong := int((self._target != self._api.array(expected, self._dtype)).sum()):
            raise WrongValuesError(
                f"{library} gave {wrong} wrong values in {self._op} of "
                f"{format_size(self.size_bytes)} of {self._dtype}"
            )

    def _has_partner(self) -> bool:
        return self._partner < self._api.size

    def _steps(self, library: str) -> tuple[Call, ...]:
        if self._op != "send_recv":
            return (self._api.bind(library, self._op, self._source, self._target),)
        if not self._has_partner():
            return ()
        send, receive = self._api.bind_message(library, self._source, self._target, self._partner)
        return (send, receive) if self._api.rank < self._partner else (receive, send)

    def time(self, library: str, calls: int) -> float:
        """The median of the slowest rank's seconds; for send_recv, of half a round trip."""
        steps = self._steps(library)
        # One barrier for all libraries, so that each starts from the same small skew.
        barrier = self._api.bind("plait", "barrier", None, None)
        seconds = []
        for _ in range(calls):
            self._shift = (self._shift + 1) % _SHIFTS
            self._source[...] = self._inputs[self._shift]
            barrier()
            start = time.perf_counter()
            for step in steps:
                step()
            seconds.append((time.perf_counter() - start) / max(1, len(steps)))
        slowest = self._api.maximum(seconds)
        self._check(library)
        return statistics.median(slowest[calls // 4 :])  # The first calls warm the caches.
