"""The sections on the pool, the engine and cluster_sync. Each turn is a process of its own."""

import os
import shlex
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from harness import BenchError, build
from harness.job import is_oversubscribed, physical_cores
from harness.rows import Row, Times, speed_ups
from harness.session import MIB, Session

_SOURCES = build.REPOSITORY / "bench/threads"
_TURN_SECONDS = 120


def _plait(session: Session) -> Path:
    return build.plait_program(session.build_dir, "plait_threads_benchmark").path


def _peer(session: Session, name: str) -> Path:
    prefix = session.peers()
    link = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    source, flags = {
        "GNU OpenMP": ("openmp.cc", ["-fopenmp"]),
        # LLVM's runtime comes first in the link order, so it serves the compiler's OpenMP calls.
        "LLVM OpenMP": ("openmp.cc", ["-fopenmp", *link, "-lomp", "-Wl,--as-needed"]),
        "oneTBB": ("tbb.cc", [f"-I{prefix}/include", *link, "-ltbb"]),
        "Taskflow": ("taskflow.cc", [f"-I{prefix}/include", "-pthread"]),
    }[name]
    program = session.build_dir / f"{name.lower().replace(' ', '_')}_threads_benchmark"
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, "-std=c++20", "-O3", "-DNDEBUG", str(_SOURCES / source), *flags]
    build.compile_if_stale(command, _SOURCES.iterdir(), program)
    return program


def _run_case(program: Path, case: str, ranks: int = 1) -> float:
    """Returns the largest figure that a rank prints. One rank gets two cores; two get one each."""
    if is_oversubscribed(2):
        raise BenchError("this section needs two cores; choose others with --sections")
    cores = physical_cores()[:2]
    job = {"WORLD_SIZE": str(ranks), "PLAIT_JOB": os.urandom(12).hex()}
    with ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            process = subprocess.Popen(
                [program, case],
                env=os.environ | job | {"RANK": str(rank)},
                stdout=subprocess.PIPE,
                preexec_fn=partial(os.sched_setaffinity, 0, cores[rank::ranks]),
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        try:
            outputs = [process.communicate(timeout=_TURN_SECONDS)[0] for process in processes]
        except subprocess.TimeoutExpired:
            raise BenchError(f"{program.name} {case} took over {_TURN_SECONDS} s") from None
    if any(process.returncode for process in processes):
        raise BenchError(f"{program.name} {case} failed")
    return max(map(float, outputs))


def _time_in_turns(session: Session, contenders: Mapping[str, Callable[[], float]]) -> Times:
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(session.rounds):
        for name in names:
            times[name].append(contenders[name]())
        names = names[1:] + names[:1]
    return times


def _against(session: Session, case: str, peers: Sequence[str], target: float) -> Row:
    programs = {"plait": _plait(session)} | {name: _peer(session, name) for name in peers}
    times = _time_in_turns(
        session, {name: partial(_run_case, each, case) for name, each in programs.items()}
    )
    return Row(case, 1, 0, speed_ups(times, "plait", peers), at_least=target, round_seconds=times)


def pool(session: Session) -> Iterator[Row]:
    yield _against(session, "fork-join", ["GNU OpenMP", "LLVM OpenMP"], 1)
    for shape in ("rising", "front-loaded"):
        yield _against(session, shape, ["oneTBB"], 1)


def engine(session: Session) -> Iterator[Row]:
    yield _against(session, "chains", ["Taskflow"], 2)


def cluster_sync(session: Session) -> Iterator[Row]:
    program = _plait(session)
    calls = ("cluster_sync", "barrier")
    times = _time_in_turns(session, {call: partial(_run_case, program, call, 2) for call in calls})
    ratios = speed_ups(times, "barrier", ["cluster_sync"])
    yield Row("cluster_sync", 2, 0, ratios, at_most=5, round_seconds=times)


def engine_memory(session: Session) -> Iterator[Row]:
    yield Row("chains", 1, 0, [_run_case(_plait(session), "memory") / MIB], at_most=4)


def idle(session: Session) -> Iterator[Row]:
    yield Row("idle", 2, 0, [100 * _run_case(_plait(session), "idle", 2)], at_most=0.1)
