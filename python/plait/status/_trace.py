"""`plait status --trace`: copies the trace of a running job to a file."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from plait.cli import UsageError
from plait.status._connection import Question, Topic, ask
from plait.status._model import Job, has_fields

_RANKS_AT_ONCE = 32  # Bounds the pages that are on their way through the job.
_TRACING_IS_OFF = "its tracing is off"


def _fetch(job: Job, problems: dict[int, str]) -> Iterator[list[object]]:
    """Yields pages of events, and notes in `problems` why a rank's trace is incomplete."""
    problems.update({rank.rank: rank.state for rank in job.ranks if not rank.has_answered})
    known = {rank.rank for rank in job.ranks}
    problems.update({rank: "no answer" for rank in range(job.size) if rank not in known})
    ranks = sorted(known - problems.keys())
    token = secrets.randbits(64)
    for start in range(0, len(ranks), _RANKS_AT_ONCE):
        unfinished = ranks[start : start + _RANKS_AT_ONCE]
        for page in count():
            answers = {
                a.rank: a.content for a in ask(job, Question(Topic.TRACE, token, page), unfinished)
            }
            for rank in unfinished:
                answer = answers.get(rank, {})
                if has_fields(answer, events=list, more=bool):
                    yield answer["events"]
                elif answer.get("off"):
                    problems[rank] = _TRACING_IS_OFF
                else:
                    problems[rank] = str(answer.get("error", "no answer"))
            unfinished = [r for r in unfinished if r not in problems and answers[r]["more"]]
            if not unfinished:
                break


def _is_open_in(job: Job, path: Path) -> bool:
    for rank in job.ranks:
        with suppress(OSError):
            for link in Path(f"/proc/{rank.pid}/fd").iterdir() if rank.local else ():
                with suppress(OSError):
                    if link.samefile(path):
                        return True
    return False


def save_trace(job: Job, path: Path) -> dict[int, str]:
    """Writes the job's trace so far. Returns the ranks that gave none or only a part, and why."""
    name = repr(os.fspath(path))
    if os.path.isfile(path) and _is_open_in(job, path):  # noqa: PTH113, as Path.is_file may raise.
        raise UsageError(f"the job itself writes to {name}; choose another file")
    problems: dict[int, str] = {}
    pages = _fetch(job, problems)
    first = next(pages, None)
    if first is None and _TRACING_IS_OFF in problems.values():
        raise UsageError(
            "the job has tracing off; start it with PLAIT_TRACE=FILE or `plait run --trace FILE`"
        )
    if first is None:
        raise UsageError(f"no rank gave its trace: {', '.join(sorted(set(problems.values())))}")
    try:
        with path.open("w") as file:
            separator = "[\n"
            try:
                for events in filter(None, chain([first], pages)):
                    file.write(separator + json.dumps(events, separators=(",", ":"))[1:-1])
                    separator = ",\n"
            finally:  # Ctrl-C leaves a valid file too.
                file.write("\n]\n")
    except OSError as error:
        raise UsageError(f"cannot write {name}: {error.strerror}") from None
    return problems
