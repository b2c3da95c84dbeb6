"""Runs a small job of two ranks. As a script, `_self_test.py API FOLDER`, this is one of them."""

import os
import signal
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import plait
from plait.doctor._report import Report
from plait.launch import run_ranks
from plait.launch._joining import NO_JOINING

_RANKS = 2
_TIMEOUT_S = 120
_COUNTS = (1, 1 << 20)  # Small and large calls take different paths.
_SUBJECTS = {"numpy": "Self-test", "torch": "Backend test"}
# The user's own jobs may set these, but this one stays on this host and writes no trace.
_UNSET = ("PLAIT_FILE", "PLAIT_LEADER", "PLAIT_SECRET", "PLAIT_SHM", "PLAIT_TRACE")


def _tls_variables() -> dict[str, str]:
    """With PLAIT_TLS=1 the ranks talk over loopback, so that the test uses TLS too."""
    if os.environ.get("PLAIT_TLS") != "1":
        return {}
    return {"PLAIT_SECRET": os.urandom(16).hex(), "PLAIT_SHM": "0", "PLAIT_IFNAME": "lo"}


def check(report: Report, api: str) -> None:
    tls = _tls_variables()
    with tempfile.TemporaryDirectory(prefix="plait-doctor-") as folder:
        env = dict.fromkeys(_UNSET, "") | NO_JOINING | tls
        status = run_ranks([__file__, api, folder], _RANKS, env=env)
        errors = [path.read_text("utf-8") for path in sorted(Path(folder).glob("error*"))]
    if status == 0:
        path = f"{api} and TLS" if tls else api
        report.ok(_SUBJECTS[api], f"{_RANKS} ranks got the right sums through {path}")
    elif status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    else:
        cause = errors[0] if errors else f"the ranks ended with status {status}"
        report.fail(_SUBJECTS[api], cause, "docs/troubleshooting.md has each error's cure.")


def _require(right: bool, count: int) -> None:
    if not right:
        raise plait.Error(f"plait: the sum of {count} values is wrong")


def _reduce_with_numpy(rank: int) -> None:
    import numpy as np

    with plait.init(timeout=_TIMEOUT_S) as context:
        for count in _COUNTS:
            values = np.arange(1, count + 1, dtype=np.float32)
            for array in (np.empty_like(values), context.empty(count, np.float32)):
                array[:] = values * (rank + 1)
                context.world.all_reduce(array)
                _require(np.array_equal(array, 3 * values), count)


def _reduce_with_torch(rank: int, folder: Path) -> None:
    import torch
    import torch.distributed as dist

    store = dist.FileStore(str(folder / "store"), _RANKS)  # type: ignore[attr-defined]
    timeout = timedelta(seconds=_TIMEOUT_S)
    dist.init_process_group("plait", store=store, rank=rank, world_size=_RANKS, timeout=timeout)
    for count in _COUNTS:
        values = torch.arange(1.0, count + 1)
        tensor = values * (rank + 1)
        dist.all_reduce(tensor)
        _require(tensor.equal(3 * values), count)
    dist.destroy_process_group()


def _run_rank(api: str, folder: Path) -> int:
    rank = int(os.environ["RANK"])
    try:
        if api == "torch":
            _reduce_with_torch(rank, folder)
        else:
            _reduce_with_numpy(rank)
    except Exception as error:
        (folder / f"error{rank}").write_text(str(error), "utf-8", "backslashreplace")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_run_rank(sys.argv[1], Path(sys.argv[2])))
