"""What each rank of `plait bench` runs: `python -m plait.bench._rank PLAN FOLDER`."""

import gc
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from plait.bench._apis import Api, NumpyApi, TorchApi
from plait.bench._case import Case, WrongValuesError
from plait.bench._measure import RESULTS_FILE
from plait.bench._plan import Plan, Result

_TURN_SECONDS = 0.04
_MIN_CALLS = 3
_MAX_CALLS = 400


def _measure_size(api: Api, plan: Plan, op: str, size_bytes: int) -> list[Result]:
    """Lets every library and type take turns, so that all see the same noise."""
    dtypes = plan.dtypes[:1] if op == "barrier" else plan.dtypes
    cases = {dtype: Case(api, op, dtype, size_bytes) for dtype in dtypes}
    calls = {}
    for dtype, case in cases.items():
        for library in api.libraries:
            estimate = case.time(library, _MIN_CALLS)  # The same on every rank.
            calls[dtype, library] = max(_MIN_CALLS, min(_MAX_CALLS, int(_TURN_SECONDS / estimate)))
    seconds: dict[tuple[str, str], list[float]] = {turn: [] for turn in calls}
    for _ in range(plan.rounds):
        for (dtype, library), count in calls.items():
            seconds[dtype, library].append(cases[dtype].time(library, count))
    return [
        Result(library, op, dtype, api.size, cases[dtype].size_bytes, rounds)
        for (dtype, library), rounds in seconds.items()
    ]


def main(plan: Plan, folder: Path) -> None:
    rank = int(os.environ["RANK"])
    api: Api = TorchApi(folder, rank, plan.ranks) if plan.use_torch else NumpyApi()
    gc.disable()
    results = {}  # Small sizes may round up to the same one.
    for op in plan.ops:
        for size_bytes in [0] if op == "barrier" else plan.sizes:
            for result in _measure_size(api, plan, op, size_bytes):
                results[op, result.dtype, result.size_bytes, result.library] = asdict(result)
    if rank == 0:
        (folder / RESULTS_FILE).write_text(json.dumps(list(results.values())))
    api.close()


if __name__ == "__main__":
    try:
        main(Plan(**json.loads(sys.argv[1])), Path(sys.argv[2]))
    except WrongValuesError as error:
        sys.exit(f"plait: {error}")
