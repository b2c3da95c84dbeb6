"""The options of one run of run.py, and the interleaved timing that the C++ sections share."""

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from harness import build
from harness.job import Case, Job
from harness.rows import Times

KIB = 1 << 10
MIB = 1 << 20
SIZES = (8, 4 * KIB, 64 * KIB, MIB, 25 * MIB, 256 * MIB)
MPIS = ("openmpi", "mpich")

_TURN_SECONDS = 0.04
_MAX_CALLS = 2000


@dataclass
class Session:
    """Where `ops`, `sizes` or `ranks` is None, each section uses its own default."""

    libraries: Sequence[str]
    ops: Sequence[str] | None
    sizes: Sequence[int] | None
    ranks: Sequence[int] | None
    rounds: int
    build_dir: Path
    mpi_prefixes: Mapping[str, Path | None]
    peers_prefix: Path | None = None
    programs: dict[str, build.Program] = field(default_factory=dict)

    def cells(self, ops: Sequence[str], sizes: Sequence[int]) -> Iterator[tuple[str, int]]:
        """Each operation and size to measure. The arguments are the section's defaults."""
        for op in self.ops or ops:
            for size_bytes in [0] if op == "barrier" else self.sizes or sizes:
                yield op, size_bytes

    def program(self, library: str) -> build.Program:
        if library not in self.programs:
            self.programs[library] = (
                build.plait_program(self.build_dir)
                if library == "plait"
                else build.mpi_program(library, self.mpi_prefixes[library], self.build_dir)
            )
        return self.programs[library]

    def peers(self) -> Path:
        return build.peers_prefix(self.peers_prefix, self.build_dir)

    @contextmanager
    def jobs(
        self, libraries: Sequence[str], ranks: int, *, tcp: bool = False
    ) -> Iterator[dict[str, Job]]:
        """Starts those of `libraries` that this run includes."""
        programs = [self.program(library) for library in libraries if library in self.libraries]
        with ExitStack() as stack:
            jobs = {
                each.library: stack.enter_context(Job(each, ranks, tcp=tcp)) for each in programs
            }
            for job in jobs.values():
                job.start()
            yield jobs

    def time_in_turns(self, contenders: Mapping[str, tuple[Job, Case]]) -> Times:
        """Gives the contenders short turns, round after round, so that noise affects all alike."""
        turns = []
        for name, (job, case) in contenders.items():
            index, _ = job.prepare(case)
            turns.append((name, job, index, _calls_per_turn(job, index)))
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(self.rounds):
            for name, job, index, calls in turns:
                # The first calls of a turn warm the caches.
                times[name].append(statistics.median(job.time(index, calls)[calls // 4 :]))
            turns = turns[1:] + turns[:1]
        for job in {job for job, _ in contenders.values()}:
            job.request("release")
        return times


def _calls_per_turn(job: Job, index: int) -> int:
    """How many calls take about _TURN_SECONDS. Finding that out also warms the case up."""
    job.time(index, 1)
    calls = 1
    while True:
        start = time.perf_counter()
        job.time(index, calls)
        elapsed = time.perf_counter() - start
        if elapsed > _TURN_SECONDS / 4 or calls >= _MAX_CALLS:
            return max(2, min(_MAX_CALLS, int(calls * _TURN_SECONDS / elapsed)))
        calls *= 4
