"""Runs clang-format, ruff and clang-tidy on all code, and mypy on the Python source."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from plait.torch import _build

BUILD = Path("build/lint")
# Sources that this build may leave out, and that need no flags.
PLAIN = [
    Path(name).resolve()
    for name in ("examples/cpp_training/train.cc", "src/transport/ucx/absent.cc")
]
ADAPTER = Path("python/plait/torch/adapter/adapter.cc")
TIDY = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", "--extra-arg=-Wthread-safety"]
# Clang knows not all of GCC's flags, and finds a deprecated call inside its stable_sort.
TIDY += ["--extra-arg=-Wno-unknown-warning-option", "--extra-arg=-Wno-deprecated-declarations"]
UNGUARDED = """#include "plait/mutex.h"
plait::Mutex mutex;
int count PLAIT_GUARDED_BY(mutex);
void add() { ++count; }
"""


def tracked(*patterns: str) -> list[str]:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *patterns]
    names = subprocess.run(listing, check=True, capture_output=True, text=True).stdout.split("\0")
    return [name for name in names if Path(name).is_file()]


def passes(command: list[str]) -> bool:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        print(f"failed: {shlex.join(command)[:200]}\n{done.stdout}", flush=True)
    return done.returncode == 0


def tidy_commands() -> list[list[str]]:
    options = ["BUILD_TESTS", "BUILD_BENCHMARKS", "BUILD_PYTHON"]
    configure = ["cmake", "-S", ".", "-B", str(BUILD), "-G", "Ninja", "--log-level=WARNING"]
    configure += [f"-DPLAIT_{option}=ON" for option in options]
    configure += ["-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON"]  # Clang cannot read GCC's.
    subprocess.run([*configure, f"-DPython_EXECUTABLE={sys.executable}"], check=True)
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    ours = {Path(name).resolve() for name in tracked("*.cc")}
    unchecked = set(ours)
    commands = []
    for unit in [
        ADAPTER.resolve(),
        *PLAIN,
        *sorted({Path(entry["file"]) for entry in entries}),
    ]:
        # Most units only include their target's sources.
        included = re.findall(r'#include "(.*\.cc)"', unit.read_text())
        sources = ours & {unit, *((unit.parent / name).resolve() for name in included)}
        unchecked -= sources
        if unit == ADAPTER.resolve():
            commands.append([*TIDY, str(unit), "--", *_build.compile_flags()])
        elif unit in PLAIN:
            commands.append([*TIDY, str(unit), "--", "-std=c++20", "-Iinclude", "-Isrc"])
        elif sources:
            commands.append([*TIDY, "-p", str(BUILD), str(unit)])
    for source in sorted(unchecked):
        print(f"clang-tidy: {source.relative_to(Path.cwd())} needs a library that is not here")
    return commands


def checks_locks() -> bool:
    """Whether a missing lock fails the lint. A changed flag or macro would end that in silence."""
    source = BUILD / "unguarded.cc"
    source.write_text(UNGUARDED)
    command = [*TIDY, str(source), "--", "-std=c++20", "-Iinclude"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode and "requires holding mutex" in done.stdout:
        return True
    print(f"failed: clang-tidy does not report the missing lock in {source}\n{done.stdout}")
    return False


def main() -> int:
    quick = [
        ["clang-format", "--dry-run", "--Werror", *tracked("*.cc", "*.h")],
        ["ruff", "format", "--check"],
        ["ruff", "check"],
        ["mypy"],
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, quick + tidy_commands()))
    return 0 if checks_locks() and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
