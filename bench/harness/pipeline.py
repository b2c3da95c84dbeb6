"""The sections on pipelines and actors. They measure the installed Plait."""

import json
import os
import shlex
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from harness import BenchError, build
from harness.pytorch import require_torch
from harness.rows import Row, speed_ups
from harness.session import Session
from plait import _core
from plait.bench._measure import collect


def _time_steps(session: Session, workload: str) -> dict[str, list[float]]:
    require_torch()
    script = str(build.REPOSITORY / "bench/pipeline_step.py")
    times: dict[str, list[float]] = collect([script, str(session.rounds), workload], 2)
    return times


def steps(session: Session) -> Iterator[Row]:
    targets = {"wide": {"limit": 0.95}, "narrow": {"1F1B on gloo": 4}}
    for workload, target in targets.items():
        times = _time_steps(session, workload)
        for peer in ("limit", "1F1B on gloo"):
            ratios = speed_ups(times, "1f1b", [peer])
            name = f"{workload}, over {peer}"
            yield Row(name, 2, 0, ratios, at_least=target.get(peer), round_seconds=times)


def schedules(session: Session) -> Iterator[Row]:
    times = _time_steps(session, "short")
    theirs = [name for name in times if " on " in name]
    best = min(theirs, key=lambda name: statistics.median(times[name]))
    for name in [name for name in times if name not in ("1f1b", "limit")]:
        shares = speed_ups(times, "1f1b", [name])
        target = None if name in theirs else 0.9
        shown = {"its": times[name], "other's": times["1f1b"]}
        yield Row(f"{name}, of 1f1b", 2, 0, shares, at_most=target, round_seconds=shown)
    for name in ("zero-bubble", "zero-bubble-v"):
        shares = speed_ups(times, best, [name])
        shown = {"its": times[name], "other's": times[best]}
        yield Row(f"{name}, of {best}", 2, 0, shares, at_most=1, round_seconds=shown)


def _hop_program(session: Session) -> Path:
    source, program = build.REPOSITORY / "bench/actor_hop.cc", session.build_dir / "actor_hop"
    installed = Path(_core.__file__).parent
    command = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++20", "-O3", "-DNDEBUG"]
    for prefix in (installed, session.peers()):
        command += [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    inputs = [source, *(installed / "include/plait").iterdir()]
    build.compile_if_stale([*command, str(source), "-lplait", "-ltbb"], inputs, program)
    return program


def hops(session: Session) -> Iterator[Row]:
    command = [str(_hop_program(session)), str(session.rounds)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise BenchError(f"this failed: {shlex.join(command)}\n{done.stderr}")
    found: dict[str, list[float]] = json.loads(done.stdout)
    for threads in "12":
        times = {name[2:]: seconds for name, seconds in found.items() if name[0] == threads}
        ratios = speed_ups(times, "plait", ["tbb", "tbb lightweight"])
        yield Row(f"hop, threads: {threads}", 1, 0, ratios, at_least=1, round_seconds=times)
