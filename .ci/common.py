"""What lint.py and check_includes.py share. Both run in the repository's root."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def tracked(*patterns: str) -> list[str]:
    """The matching files that Git does not ignore."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *patterns]
    names = subprocess.run(listing, check=True, capture_output=True, text=True).stdout.split("\0")
    return [name for name in names if Path(name).is_file()]


def compile_commands(build: Path, *definitions: str) -> dict[Path, list[str]]:
    """Configures all targets in `build`, and returns each translation unit's compiler command.

    Precompiled headers are off: they hide missing includes, and Clang cannot read GCC's.
    """
    command = ["cmake", "-S", ".", "-B", str(build), "-G", "Ninja", "--log-level=WARNING"]
    command += [f"-DPLAIT_BUILD_{part}=ON" for part in ("TESTS", "BENCHMARKS", "PYTHON")]
    command += ["-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    command += ["-DCMAKE_UNITY_BUILD_RELOCATABLE=OFF"]  # lint.py reads the paths in unity files.
    subprocess.run([*command, *definitions], check=True)
    entries = json.loads((build / "compile_commands.json").read_text())
    return {Path(entry["file"]): shlex.split(entry["command"]) for entry in entries}


def all_pass(commands: Iterable[list[str]]) -> bool:
    """Runs all commands, one on each core at a time, and prints the output of those that fail."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(_passes, commands))
    return all(results)


def _passes(command: list[str]) -> bool:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        print(f"failed: {shlex.join(command)[:200]}\n{done.stdout}", flush=True)
    return done.returncode == 0
