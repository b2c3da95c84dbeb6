"""Starts the benchmark's ranks through the launcher, and reads their results."""

import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from plait.bench._plan import Plan, Result
from plait.launch import run_ranks
from plait.launch._joining import NO_JOINING

RESULTS_FILE = "results.json"


class RanksFailedError(Exception):
    """A rank failed. The launcher has already printed the cause."""

    def __init__(self, status: int) -> None:
        super().__init__(f"the ranks ended with status {status}")
        self.status = status


def collect(
    python_arguments: Sequence[str],
    ranks: int,
    python: str | Path = sys.executable,
    restarts: int = 0,
) -> Any:
    """Runs ranks with a scratch folder as their last argument, and reads RESULTS_FILE there.

    With `restarts`, a rank that dies is started again, up to that often.
    """
    with tempfile.TemporaryDirectory(prefix="plait-bench-") as folder:
        # Otherwise Gloo uses whatever the host's name resolves to.
        env = {"GLOO_SOCKET_IFNAME": "lo", **NO_JOINING}
        command = [str(python), *python_arguments, folder]
        if status := run_ranks(
            command, ranks, env=env, restart=restarts > 0, max_restarts=restarts or None
        ):
            raise RanksFailedError(status)
        return json.loads(Path(folder, RESULTS_FILE).read_text())


def measure(plan: Plan) -> list[Result]:
    found = collect(["-m", "plait.bench._rank", json.dumps(asdict(plan))], plan.ranks)
    return [Result(**fields) for fields in found]
