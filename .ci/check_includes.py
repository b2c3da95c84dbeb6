"""Parses each C++ source on its own: `check_includes.py [FILE or FOLDER ...]`, by default all.

The ordinary build compiles a target as one unit, in which a source can rely on what an earlier one
has included. This check finds the includes that are missing for that reason. It generates no code.
"""

import os
import sys
from pathlib import Path

from common import all_pass, compile_commands, tracked


def parse_only(command: list[str]) -> list[str]:
    # CMake leaves a launcher, such as ccache, out of the commands that it lists.
    launcher = os.environ.get("CMAKE_CXX_COMPILER_LAUNCHER", "").replace(";", " ").split()
    at = command.index("-o")
    # -w, because the ordinary build reports the warnings.
    return [*launcher, *command[:at], *command[at + 2 :], "-fsyntax-only", "-w"]


def main(paths: list[str]) -> int:
    chosen = {Path(name).resolve() for name in tracked(*paths)}
    units = compile_commands(Path("build/includes"), "-DCMAKE_UNITY_BUILD=OFF")
    commands = [parse_only(units[unit]) for unit in units if unit.resolve() in chosen]
    if not commands:
        print(f"check_includes: the build has no source in {' '.join(paths)}")
        return 1
    print(f"Parsing {len(commands)} sources, each on its own", flush=True)
    return 0 if all_pass(commands) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
