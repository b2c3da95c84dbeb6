"""Turns a job into each rank's command, environment and cores."""

import errno
import os
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from plait.launch._cores import read_nodes, read_quota, share_cores, threads_per_rank

_LOOPBACK = "127.0.0.1"


# Names the file in which a rank's library lists the job's processes; see `_members`.
MEMBERS_VARIABLE = "PLAIT_MEMBERS_FILE"


@dataclass(frozen=True)
class RestartPolicy:
    """A failure is *early* if the rank had not run for long. Only early ones in a row count."""

    limit: int = 5  # Restarts of one rank after early failures.
    long_run_s: float = 300  # For a rank that fails by itself, which a slow start can delay.
    long_killed_run_s: float = 20  # For one that SIGKILL or SIGTERM ends, as pre-emption does.
    first_delay_s: float = 0.1  # Doubles with each early failure.
    max_delay_s: float = 10
    frozen_s: float = 10  # How long a finished job waits for a member that is stopped.
    announce: bool = True


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    ranks: int
    prefix: bool = True
    env: Mapping[str, str] = field(default_factory=dict)
    bind: bool = True
    keep_going: bool = False
    restart: RestartPolicy | None = None
    failure_grace_s: float = 5  # From the first failure to SIGTERM: time to print an error.
    terminate_grace_s: float = 5  # From that SIGTERM to SIGKILL.
    signal_grace_s: float = 30  # From a forwarded signal to SIGKILL: time to save a checkpoint.


@dataclass(frozen=True)
class RankPlan:
    """How to start one rank."""

    rank: int
    command: list[str]
    env: dict[str, str]
    cpus: set[int] | None = None  # None leaves the affinity as it is.


def resolve_command(command: Sequence[str], search_path: str | None) -> list[str]:
    program, *arguments = map(os.fspath, command)
    if not program.endswith(".py"):
        return [program, *arguments]
    script = program if Path(program).is_file() else shutil.which(program, path=search_path)
    if script is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), program)
    return [sys.executable, script, *arguments]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])


def _job_variables(ranks: int) -> dict[str, str]:
    token = os.urandom(16).hex()
    return {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(_free_port()),
        "TORCHELASTIC_RUN_ID": os.urandom(8).hex(),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # Rank 0 serves PyTorch's store.
        "PLAIT_JOB": token,
    }


def plan_ranks(job: Job) -> list[RankPlan]:
    """Raises FileNotFoundError for a script that does not exist."""
    env = {"PYTHONUNBUFFERED": "1", **os.environ, **job.env, **_job_variables(job.ranks)}
    env.pop(MEMBERS_VARIABLE, None)  # That of an outer job.
    command = resolve_command(job.command, env.get("PATH"))
    nodes = read_nodes(os.sched_getaffinity(0))
    shares = share_cores(nodes, job.ranks) if job.bind else None
    if not env.get("OMP_NUM_THREADS"):
        # The same count on every rank, so that all round alike and none is waited for.
        cores = min(map(len, shares)) if shares else sum(map(len, nodes)) // job.ranks
        env["OMP_NUM_THREADS"] = str(threads_per_rank(cores, read_quota(), job.ranks))
    return [
        RankPlan(
            rank,
            command,
            env | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
            {cpu for core in shares[rank] for cpu in core} if shares else None,
        )
        for rank in range(job.ranks)
    ]
