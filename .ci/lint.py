"""Runs clang-format, ruff and clang-tidy on all code, and mypy on the Python source.

It also checks the release workflow and cibuildwheel's configuration.
"""

import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from common import all_pass, compile_commands, tracked

from plait.torch import _build
from plait.torch._installation import Installation

BUILD = Path("build/lint")
# Sources that this build may leave out, and that need only include paths: the example, and the
# stand-ins for optional libraries.
PLAIN = [Path(name).resolve() for name in tracked("examples/*.cc", "src/*absent.cc")]
# The benchmark programs that CMake does not build, each with a peer's header that it needs.
PEER_HEADERS = {
    "bench/actor_hop.cc": "peers/include/oneapi",
    "bench/native/mpi_library.cc": "mpich/include/mpi.h",
    "bench/threads/openmp.cc": "peers/include/omp.h",
    "bench/threads/taskflow.cc": "peers/include/taskflow",
    "bench/threads/tbb.cc": "peers/include/oneapi",
}
ADAPTER = Path("python/plait/torch/adapter/adapter.cc")
TIDY = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", "--extra-arg=-Wthread-safety"]
# Clang does not know all of GCC's flags, and finds a deprecated call in libstdc++'s stable_sort.
TIDY += ["--extra-arg=-Wno-unknown-warning-option", "--extra-arg=-Wno-deprecated-declarations"]
UNGUARDED = """#include "plait/mutex.h"
plait::Mutex mutex;
int count PLAIT_GUARDED_BY(mutex);
void add() { ++count; }
"""


def plain_flags(units: dict[Path, list[str]]) -> list[str]:
    """The flags for PLAIN. They include the folders in which CMake found the libraries' headers."""
    pairs = (pair for command in units.values() for pair in itertools.pairwise(command))
    folders = sorted({folder for flag, folder in pairs if flag == "-isystem"})
    return ["-std=c++20", "-Iinclude", "-Isrc", *(f"-isystem{folder}" for folder in folders)]


def tidy_commands() -> list[list[str]]:
    units = compile_commands(BUILD)
    ours = {Path(name).resolve() for name in tracked("*.cc")}
    unchecked = set(ours)
    commands = []
    for unit in [ADAPTER.resolve(), *PLAIN, *sorted(units)]:
        # Most units are unity files, which only include their target's sources.
        included = re.findall(r'#include "(.*\.cc)"', unit.read_text())
        sources = ours & {unit, *((unit.parent / name).resolve() for name in included)}
        unchecked -= sources
        if unit == ADAPTER.resolve():
            flags = _build.compile_flags(Installation.imported())
            commands.append([*TIDY, str(unit), "--", *flags])
        elif unit in PLAIN:
            commands.append([*TIDY, str(unit), "--", *plain_flags(units)])
        elif sources:
            commands.append([*TIDY, "-p", str(BUILD), str(unit)])
    for name, needed in PEER_HEADERS.items():
        header = Path("build/bench", needed)
        if header.exists():
            unchecked.remove(Path(name).resolve())
            commands.append([*TIDY, name, "--", *plain_flags(units), f"-isystem{header.parent}"])
    for source in sorted(unchecked):
        print(f"clang-tidy: {source.relative_to(Path.cwd())} needs a library that is not here")
    return commands


def checks_locks() -> bool:
    """Whether clang-tidy reports a missing lock. A changed flag or macro could stop that unseen."""
    source = BUILD / "unguarded.cc"
    source.write_text(UNGUARDED)
    command = [*TIDY, str(source), "--", "-std=c++20", "-Iinclude"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode and "requires holding mutex" in done.stdout:
        return True
    print(f"failed: clang-tidy does not report the missing lock in {source}\n{done.stdout}")
    return False


def release_commands() -> list[list[str]]:
    # PyPI has no build of actionlint, so .ci/run installs conda-forge's.
    path = f"build/actionlint/bin:{os.environ['PATH']}"
    commands = []
    for name, *arguments in (
        ["actionlint", *tracked(".github/workflows")],
        ["cibuildwheel", "--platform=linux", "--print-build-identifiers"],
    ):
        if program := shutil.which(name, path=path):
            commands.append([program, *arguments])
        else:
            print(f"{name} is not installed, so its check is left out")
    return commands


def main() -> int:
    quick = [
        ["clang-format", "--dry-run", "--Werror", *tracked("*.cc", "*.h")],
        ["ruff", "format", "--check"],
        ["ruff", "check"],
        ["mypy"],
    ]
    passed = all_pass(quick + release_commands() + tidy_commands())
    return 0 if checks_locks() and passed else 1


if __name__ == "__main__":
    sys.exit(main())
