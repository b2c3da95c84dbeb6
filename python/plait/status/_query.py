"""Finds this user's jobs by their status sockets, and reads what each of their ranks is doing."""

import time
from contextlib import ExitStack, closing
from typing import Any

from plait.status._connection import Connection, Question, Topic, ask, list_sockets
from plait.status._cycles import find_holdups
from plait.status._model import Job, Json, Rank, has_fields

_ANSWER_TIMEOUT_S = 1.0


def _is_wait(wait: Any) -> bool:
    return (
        has_fields(wait, subject=str, group=str | None, call=str, call_site=str, awaited=bool)
        and has_fields(wait, seconds=int | float, missing=list)
        and all(isinstance(rank, int) for rank in wait["missing"])
    )


def _take_report(rank: Rank, report: Json) -> None:
    """Leaves the rank as it is if the report is malformed."""
    # A rank that is still starting reports only its waits.
    report = {"host": "", "role": "", "groups": [], "collectives": 0, **report}
    if not has_fields(report, waits=list, host=str, role=str, groups=list, collectives=int):
        return
    # A job that was started before an upgrade reports less.
    waits = [
        {"call_site": "", "awaited": wait.get("blocking"), **wait} if has_fields(wait) else None
        for wait in report["waits"]
    ]
    groups = report["groups"]
    if not all(map(_is_wait, waits)) or not all(has_fields(g, error=str | None) for g in groups):
        return
    rank.waits, rank.groups = list(filter(None, waits)), groups
    rank.host, rank.role, rank.collectives = report["host"], report["role"], report["collectives"]
    failed = any(group["error"] for group in groups)
    rank.state = "waiting" if rank.waits else "failed" if failed else "running"


def _read_local_ranks(connections: list[tuple[Connection, Rank]], deadline: float) -> None:
    for connection, rank in connections:
        if connection.is_stopped():
            rank.state = "stopped"
        else:
            _take_report(rank, connection.read_report(deadline))


def _add_other_ranks(job: Job) -> dict[int, float]:
    """Adds the ranks that have no socket here, and returns when the answer of each came."""
    arrivals = {}
    others = set(range(job.size)) - {rank.rank for rank in job.ranks}
    for answer in ask(job, Question(Topic.REPORT), others):
        arrivals[answer.rank] = time.monotonic()
        rank = Rank(answer.rank, answer.pid, host=answer.host, local=False)
        if answer.state == "answered":
            _take_report(rank, answer.content)
        else:
            rank.state = answer.state
        job.ranks.append(rank)
    job.ranks.sort(key=lambda rank: rank.rank)
    return arrivals


def query_jobs(pid: int | None = None) -> list[Job]:
    """The jobs that have a rank on this host; with `pid`, only those of that process."""
    start = time.monotonic()
    found: dict[tuple[str, int], Job] = {}
    with ExitStack() as stack:
        # Connect to all before reading from any, so that the reports describe the same moment.
        asked = []
        for job_id, number, size in list_sockets():
            job = found.setdefault((job_id, size), Job(job_id, size))
            connection = stack.enter_context(closing(Connection(job, number)))
            if connection.is_alive:
                job.ranks.append(Rank(number, connection.pid))
                asked.append((job, connection, job.ranks[-1]))
        jobs = [job for job in found.values() if any(pid in (None, r.pid) for r in job.ranks)]
        wanted = [(connection, rank) for job, connection, rank in asked if job in jobs]
        _read_local_ranks(wanted, time.monotonic() + _ANSWER_TIMEOUT_S)
    local_arrival = time.monotonic()
    for job in jobs:
        arrivals = _add_other_ranks(job)
        delays = {rank.rank: arrivals.get(rank.rank, local_arrival) - start for rank in job.ranks}
        find_holdups(job, delays)
    return jobs
