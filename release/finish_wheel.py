"""Makes a release wheel of a plain one: adds ready adapters and licences, and runs auditwheel.

`make wheel` and cibuildwheel run it in the repository's root, with the wheel's own Python.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import licenses
import pytorch_releases

# The adapters name these without a path. `import torch` has loaded them by then.
_LEFT_TO_PYTORCH = ["--exclude=libtorch_cpu.so", "--exclude=libc10.so"]


def python(*arguments: str | Path, **variables: str) -> None:
    command = [sys.executable, "-B", *arguments]
    if status := subprocess.call(command, env=os.environ | variables):
        sys.exit(status)


def finish(plain: Path, destination: Path, releases: list[str], scratch: Path) -> None:
    python("-m", "wheel", "unpack", "--dest", scratch, plain)
    (tree,) = scratch.iterdir()
    python(Path(__file__).with_name("ready_adapters.py"), *releases, PYTHONPATH=str(tree))
    (metadata,) = tree.glob("*.dist-info")
    licenses.collect(metadata / "licenses" / "bundled", pytorch_releases.fetch(releases[-1]))
    python("-m", "wheel", "pack", "--dest-dir", scratch, tree)
    (filled,) = scratch.glob("*.whl")
    repair = ["-m", "auditwheel", "repair", *_LEFT_TO_PYTORCH, "--wheel-dir"]
    python(*repair, destination, filled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plain", type=Path, help="the wheel that pip built")
    parser.add_argument("destination", type=Path, help="the folder for the release wheel")
    pytorch_releases.add_argument(parser, default=pytorch_releases.SUPPORTED)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        finish(options.plain, options.destination, options.torch, Path(scratch))


if __name__ == "__main__":
    main()
