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
    tidy = ["clang-tidy", "--quiet", "--config-file=.clang-tidy"]
    # Clang knows not all of GCC's flags, and finds a deprecated call inside its stable_sort.
    tidy += [
        f"--extra-arg=-Wno-{name}" for name in ("unknown-warning-option", "deprecated-declarations")
    ]
    tidy += ["--extra-arg=-Wthread-safety"]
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
            commands.append([*tidy, str(unit), "--", *_build.compile_flags()])
        elif unit in PLAIN:
            commands.append([*tidy, str(unit), "--", "-std=c++20", "-Iinclude", "-Isrc"])
        elif sources:
            commands.append([*tidy, "-p", str(BUILD), str(unit)])
    for source in sorted(unchecked):
        print(f"clang-tidy: {source.relative_to(Path.cwd())} needs a library that is not here")
    return commands


def main() -> int:
    quick = [
        ["clang-format", "--dry-run", "--Werror", *tracked("*.cc", "*.h")],
        ["ruff", "format", "--check"],
        ["ruff", "check"],
        ["mypy"],
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(passes, quick + tidy_commands()))) else 1


if __name__ == "__main__":
    sys.exit(main())
