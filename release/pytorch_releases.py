"""The releases of PyTorch that get a ready adapter, and the files of each that its build needs."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from zipfile import ZipFile

SUPPORTED = ["2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0"]

_CACHE = Path("build/pytorch").absolute()
_NEEDED = (
    "torch/include/",
    "torch/lib/libc10.so",
    "torch/lib/libtorch_cpu.so",
    "torch/lib/libtorch_python.so",
    "torch/version.py",
)
# The headers are the same for every Python, so all share one download. Every release has this one.
_PYTHON = "3.12"


def add_argument(parser: argparse.ArgumentParser, default: list[str]) -> None:
    text = f"releases of PyTorch, by default {' '.join(default)}"
    parser.add_argument("--torch", nargs="+", choices=SUPPORTED, default=default, help=text)


def fetch(release: str) -> Path:
    """A folder with part of the release's wheel: headers, libraries to link, and licences."""
    folder = _CACHE / release
    if folder.exists():
        return folder
    _CACHE.mkdir(parents=True, exist_ok=True)
    print(f"Fetching PyTorch {release}", flush=True)
    with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--no-cache-dir", "--only-binary=:all:", f"--python-version={_PYTHON}"]
        if subprocess.call([*command, "--dest", scratch, f"torch=={release}"]) != 0:
            sys.exit(f"pip cannot fetch PyTorch {release}")
        unpacked = Path(scratch, "unpacked")
        with ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            names = wheel.namelist()
            wheel.extractall(unpacked, [n for n in names if n.startswith(_NEEDED) or "-info/" in n])
        unpacked.rename(folder)
    return folder
