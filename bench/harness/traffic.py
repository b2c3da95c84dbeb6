"""The section on traffic between hosts, which the simulator's scale test counts."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from harness import BenchError, SkipSectionError, build
from harness.rows import Row
from harness.session import MIB, Session

_RANKS = (16, 128, 1024)
# Maps the label of a line that the test prints to its operation and bytes.
_CASES = {
    "Start": ("start", 0),
    "`all_reduce`": ("all_reduce", 8),
    "`all_reduce`, 1 MiB": ("all_reduce", MIB),
}
_COUNTS = (
    "rounds",
    "most bytes that a host sends",
    "most connections, but rank 0's",
    "rank 0's messages",
)


def _build(folder: Path) -> Path:
    """Builds the test in a folder of its own, so that the other sections need no GoogleTest."""
    if not (folder / "tests/cpp/simulator/cmake_install.cmake").exists():
        print(f"Building the simulator in {folder}...", file=sys.stderr)
        try:
            build.configure(folder, "PLAIT_BUILD_TESTS")
        except BenchError as error:
            raise SkipSectionError(
                "it needs CMake and GoogleTest, or a built simulator_test with --simulator FILE; "
                f"{error}"
            ) from None
    build.build_target(folder, "simulator_test")
    return folder / "tests/cpp/simulator/simulator_test"


def _count(program: Path, ranks: int) -> dict[str, list[int]]:
    """The counts of each line that the test prints; empty if it has no case for `ranks`."""
    command = [program, f"--gtest_filter=*Scale*/{ranks}"]
    env = os.environ | {"PLAIT_LONG_TESTS": "1"}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    except OSError as error:
        raise BenchError(f"cannot run {program}: {error.strerror}") from None
    if done.returncode:
        raise BenchError(f"{program} failed:\n{(done.stdout + done.stderr)[-4000:]}")
    lines = re.findall(rf"^\| (.*?) \| {ranks} \| (.*) \|$", done.stdout, re.MULTILINE)
    return {case: [int(cell) for cell in cells.split("|")] for case, cells in lines}


def between_hosts(session: Session, *, simulator: Path | None) -> Iterator[Row]:
    """Runs once, because the counts do not vary."""
    program = simulator.absolute() if simulator else _build(session.build_dir / "simulator")
    found = {
        ranks: counts for ranks in session.ranks or _RANKS if (counts := _count(program, ranks))
    }
    if not found:
        raise SkipSectionError(f"the simulator's test has other numbers of ranks, such as {_RANKS}")
    for case, (op, size_bytes) in _CASES.items():
        for column, name in enumerate(_COUNTS):
            for ranks, counts in found.items():
                yield Row(f"{op}: {name}", ranks, size_bytes, [counts[case][column]])
