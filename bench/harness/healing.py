"""The sections in which a training job loses and gains ranks, under Elastic and under torchft."""

import itertools
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from harness import replicas
from harness.environments import python_with
from harness.links import GIGABIT, virtual_hosts
from harness.pytorch import require_torch
from harness.replicas import Event, Replicas, Torchft
from harness.rows import Row
from harness.session import Session

_PACKAGES = ["torchft>=0.2", "opentelemetry-sdk<1.46"]  # As in pyproject.toml.
_WARM_UP_STEPS = 5
_QUICK = Torchft(heartbeat_timeout_ms=500, quorum_tick_ms=10)
# A short join timeout is no better. Once a replica has waited that long, each quorum leaves out
# another one, which must then heal.
KILL_CONTENDERS = {
    "Plait": None,
    "torchft": Torchft(),
    "torchft 0.5 s": _QUICK,
}
# With an asynchronous quorum torchft would load the state only after the step's all-reduce.
NEWCOMER_CONTENDERS = {
    "Plait": None,
    "torchft, HTTP": replace(_QUICK, async_quorum=False),
    "torchft, PGTransport": replace(_QUICK, async_quorum=False, transport="PGTransport"),
}


def _python(session: Session) -> Path:
    require_torch()
    return Path(sys.executable) if find_spec("torchft") else python_with(_PACKAGES, session)


def recovery_seconds(events: Sequence[Event], killed: float, size: int) -> tuple[float, float]:
    """From the kill until the last survivor begins, and finishes, a step without the dead rank."""
    earlier = {event.pid for event in events if event.time < killed}
    firsts: dict[int, Event] = {}
    for event in events:
        without_it = event.kind == "step" and event.time > killed and event.members < size
        if without_it and event.pid in earlier:
            firsts.setdefault(event.pid, event)
    # A survivor that keeps its results from before the kill may have nothing more to compute.
    began = max([killed, *(step.began for step in firsts.values() if step.began is not None)])
    return began - killed, max(step.time for step in firsts.values()) - killed


def batches_per_second(events: Sequence[Event], start: float, end: float) -> float:
    """Each step counts once, as the last rank to finish it had it."""
    steps = {event.step: event for event in events if event.kind == "step"}
    return sum(step.batches for step in steps.values() if start < step.time <= end) / (end - start)


def _train_for(job: Replicas, start: float, seconds: float) -> None:
    """Also waits until all ranks train together, however long that takes."""
    job.wait_for_steps(1)
    time.sleep(max(0, start + seconds - time.monotonic()))
    job.read_events()


def kill_rows(name: str, python: Path, size: int, kills: int, seconds: float) -> Iterator[Row]:
    torchft = KILL_CONTENDERS[name]
    secret = os.urandom(12).hex()
    variables = {"WORLD_SIZE": str(size), "PLAIT_JOB": secret, "PLAIT_JOIN": secret}
    with (
        virtual_hosts(1) as hosts,
        replicas.job(hosts, python, torchft, optimizer="SGD", shards=size) as job,
    ):
        for rank in range(size):
            job.start(rank, hosts[0], variables)
        job.wait_for_steps(_WARM_UP_STEPS)
        marks = [time.monotonic()]
        _train_for(job, marks[-1], seconds)
        for kill in range(kills):
            marks.append(job.kill(kill % size))
            job.start(kill % size, hosts[0], variables)
            _train_for(job, marks[-1], seconds)
        marks.append(time.monotonic())

    calm, *rates = (batches_per_second(job.events, *span) for span in itertools.pairwise(marks))
    began, finished = zip(
        *(recovery_seconds(job.events, at, size) for at in marks[1:-1]), strict=True
    )
    figures = {
        "ms until survivors compute": [1e3 * each for each in began],
        "ms until they finish a step": [1e3 * each for each in finished],
        "% of a calm run's batches": [100 * rate / calm for rate in rates],
        "batches a second, with kills": rates,
        "batches a second, calm": [calm],
    }
    for figure, values in figures.items():
        limit = 100 if torchft is None and figure == "ms until survivors compute" else None
        yield Row(f"{name}: {figure}", size, 0, values, at_most=limit)


def kills(session: Session, *, kills: int, kill_every: float) -> Iterator[Row]:
    python = _python(session)
    for size in session.ranks or [2, 3]:
        for name in KILL_CONTENDERS:
            yield from kill_rows(name, python, size, kills, kill_every)


def copy_seconds(events: Sequence[Event], newcomer: int) -> float:
    """From a member's reading of its state until the newcomer's first forward pass."""
    began = next(event.began for event in events if event.pid == newcomer and event.began)
    reads = [event.time for event in events if event.kind == "state" and event.pid != newcomer]
    return began - max(read for read in reads if read < began)


def newcomer_row(name: str, python: Path, rounds: int) -> Row:
    torchft = NEWCOMER_CONTENDERS[name]
    variables = {
        "WORLD_SIZE": "1",
        "PLAIT_JOIN": "host0:29600",
        "PLAIT_SECRET": os.urandom(12).hex(),
    }
    seconds = []
    with (
        virtual_hosts(2, GIGABIT) as hosts,
        replicas.job(hosts, python, torchft, optimizer="AdamW", shards=2) as job,
    ):
        job.start(0, hosts[0], variables)
        for _ in range(rounds):
            job.wait_for_steps(1)
            pid = job.start(1, hosts[1], variables | {"PLAIT_JOIN_ONLY": "1"})
            job.wait_for_steps(1)
            seconds.append(copy_seconds(job.events, pid))
            job.kill(1)
    size = job.events[0].bytes
    shares = [100 * 8 * size / each / GIGABIT.bits_per_second for each in seconds]
    target = 80 if torchft is None else None
    return Row(name, 2, size, shares, at_least=target, round_seconds={"copy": seconds})


def newcomer(session: Session) -> Iterator[Row]:
    python = _python(session)
    for name in NEWCOMER_CONTENDERS:
        yield newcomer_row(name, python, min(session.rounds, 3))
