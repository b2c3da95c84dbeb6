"""The sections on a recommender's 26 tables, and on replicas. They measure the installed Plait."""

import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from harness import SkipSectionError
from harness.build import REPOSITORY
from harness.environments import separate_python
from harness.pytorch import require_torch
from harness.rows import Row, speed_ups
from harness.session import Session
from plait.bench._measure import collect

# Each release of FBGEMM is built for one release of PyTorch.
_FBGEMM = ["fbgemm-gpu-cpu==1.9.*", "torch==2.14.*"]
_ROW_BYTES = 64 * 4
_TABLES = 26
_SINGLE_BATCH = 16_384
ROWS = 100_000
KEYS = 4_000_000
# The batch, the ids in a bag, and the steps in a row.
LOADS = [(2048, 1, 16), (2048, 10, 8)]
SMALL_LOAD = (4, 1, 500)


def _run(program: str, ranks: int, restarts: int = 0, **plan: object) -> Any:
    return collect(
        [str(REPOSITORY / "bench" / program), json.dumps(plan)], ranks, restarts=restarts
    )


def _bytes_of(load: tuple[int, int, int]) -> int:
    batch, bag, _ = load
    return _TABLES * batch * bag * _ROW_BYTES


def collection(session: Session) -> Iterator[Row]:
    require_torch()
    peers = {"nn.EmbeddingBag": sys.executable}
    try:
        peers["FBGEMM"] = str(separate_python("fbgemm", _FBGEMM, session))
    except SkipSectionError as error:
        print(f"bench: skipping FBGEMM: {error}", file=sys.stderr)
    plan = {"rows": ROWS, "loads": LOADS, "small_load": SMALL_LOAD, "peers": peers}
    large, small = _run(
        "ps_collection.py", 2, rounds=session.rounds, cpus=sorted(os.sched_getaffinity(0)), **plan
    )
    for load, times in zip(LOADS, large, strict=True):
        for peer, target in (("EmbeddingBag", None), ("nn.EmbeddingBag", 3), ("FBGEMM", 1)):
            title = f"bags of {load[1]}, speed over {peer}" + (
                "" if peer in times else ": not measured"
            )
            ratios = speed_ups(times, "collection", [peer])
            shown = {name: times[name] for name in ("collection", peer) if name in times}
            yield Row(title, 2, _bytes_of(load), ratios, at_least=target, round_seconds=shown)
    for name, times in small.items():
        title = f"batch of {SMALL_LOAD[0]}, {name}: time over one table's"
        ratios = speed_ups(times, "one table", ["collection"])
        yield Row(title, 2, _bytes_of(SMALL_LOAD), ratios, at_most=2, round_seconds=times)


def replicas(session: Session, *, kills: int) -> Iterator[Row]:
    require_torch()
    plan = {"rounds": session.rounds, "keys": KEYS}
    workloads = {"one table": _SINGLE_BATCH * _ROW_BYTES}
    workloads |= {f"collection, bags of {load[1]}": _bytes_of(load) for load in LOADS}
    found = _run("ps_replicas.py", 5, rows=ROWS, loads=LOADS, **plan)
    for (name, size), times in zip(workloads.items(), found, strict=True):
        ratios = speed_ups(times, "2 copies", ["1 copy"])
        yield Row(f"{name}: rate over 1 copy's", 3, size, ratios, at_least=0.6, round_seconds=times)

    found = _run("ps_replicas.py", 3, restarts=kills, kills=kills, **plan)
    size = workloads["one table"]
    for name, when in (("first pause", "at a kill"), ("pause", "until the copy is whole again")):
        pauses = [1e3 * each[name] for each in found]
        yield Row(f"longest step {when}, ms", 3, size, pauses, at_most=500)
        yield Row("the worst of those, ms", 3, size, [max(pauses)], at_most=500)
    yield Row("until a replacement serves, s", 3, size, [each["restart"] for each in found])
    yield Row("then until it is filled, s", 3, size, [each["fill"] for each in found])
    yield Row("rate meanwhile over the calm rate", 3, size, [each["rate"] for each in found])
