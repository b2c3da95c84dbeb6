"""A rank of run.py's links and compress sections: `link_calls.py PLAN FOLDER`.

PLAN is JSON: `round_trip` in seconds, `size_bytes`, `calls`, and `cases`, each a list of an
operation, a type and the contenders. A contender is plait, gloo, or a value of `compress`.
"""

import json
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import turns

import plait
from plait.bench._apis import ROOT, Call, TorchApi
from plait.bench._plan import OPS_WITH_PARTS


class LinkCase:
    """Normally distributed values, since the size of narrow partial sums depends on them."""

    def __init__(self, api: TorchApi, op: str, dtype: str, size_bytes: int) -> None:
        self._api = api
        self._op = op
        kind = getattr(torch, dtype)
        part = size_bytes // kind.itemsize // api.size
        random = torch.Generator().manual_seed(api.rank)
        source_parts = 1 if op in ("all_gather", "gather") else api.size
        self._values = torch.randn(part * source_parts, generator=random).to(kind)
        self._source = self._values.clone()
        target_parts = 1 if op in ("scatter", "reduce_scatter") else api.size
        has_target = op in OPS_WITH_PARTS
        self._target = torch.zeros(part * target_parts, dtype=kind) if has_target else self._source

    def _bind(self, contender: str) -> Call:
        api = self._api
        if contender not in api.groups:
            world: Any = plait.init().world
            return partial(world.all_reduce, self._source, compress=contender, key="gradient")
        if self._op != "send_recv":
            return api.bind(contender, self._op, self._source, self._target)
        last = api.size - 1
        send, receive = api.bind_message(contender, self._source, self._target, last - api.rank)
        return {0: send, last: receive}.get(api.rank, lambda: None)

    def time(self, contender: str, calls: int, round_trip: float) -> list[float]:
        """The ranks share a clock, and start at one moment. The first call is not counted."""
        call = self._bind(contender)
        seconds = []
        for _ in range(1 + calls):
            self._source.copy_(self._values)
            start = self._api.maximum([time.monotonic()])[0] + 1.25 * round_trip + 0.01
            time.sleep(max(0, start - time.monotonic()))
            call()
            seconds.append(time.monotonic() - start)
        return self._api.maximum(seconds[1:])

    def result(self) -> torch.Tensor:
        has_result = self._op not in ("reduce", "gather") or self._api.rank == ROOT
        return self._target.clone() if has_result else torch.zeros(1)


def main(plan: dict[str, Any], folder: Path) -> None:
    api = turns.join(folder)
    found: list[dict[str, Sequence[float]]] = []
    for op, dtype, contenders in plan["cases"]:
        case = LinkCase(api, op, dtype, plan["size_bytes"])
        found.append({})
        results = []
        for contender in contenders:
            found[-1][contender] = case.time(contender, plan["calls"], plan["round_trip"])
            results.append(case.result())
        is_exact = dtype == "float32" and set(contenders) <= set(api.groups)
        for result in results[1:]:
            assert (result - results[0]).abs().max() <= (1e-5 if is_exact else 0.25), (op, dtype)
    turns.finish(api, folder, found)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
