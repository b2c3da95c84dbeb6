"""Tries a release wheel as a user without a compiler would, in a new venv for each PyTorch.

Each venv runs `plait doctor` and a small job. Then a first all_reduce is timed, as a whole process
with an empty adapter cache, against one that only imports PyTorch. Run nothing else meanwhile.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

import pytorch_releases

LIMIT_S = 3.0
RUNS = 5
IMPORT = "import torch"
ALL_REDUCE = """
import os, sys, torch, torch.distributed as dist
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("plait", f"file://{sys.argv[1]}", rank=rank, world_size=size)
x = torch.ones(4)
dist.all_reduce(x)
assert x.tolist() == [2] * 4
"""
JOB = Path(__file__).absolute().with_name("trial_job.py")


class Trial:
    """A new venv in `home`. Its programs see no other path, home folder or setting."""

    def __init__(self, home: Path, wheel: Path, release: str) -> None:
        self.home = home
        self.bin = home / "venv" / "bin"
        self.env = {"PATH": str(self.bin), "HOME": str(home), "TMPDIR": str(home)}
        venv.create(self.bin.parent, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", self.bin / "python"]
        subprocess.run([*pip, "install", "--quiet", wheel, f"torch=={release}"], check=True)

    def run(self, *arguments: str | Path) -> None:
        subprocess.run([self.bin / "plait", *arguments], env=self.env, cwd=self.home, check=True)

    def seconds(self, program: str, run: int) -> float:
        """How long two ranks take from the launch to their end."""
        script = self.home / "timed.py"
        script.write_text(program)
        start = time.perf_counter()
        self.run("run", "-n", "2", script, self.home / f"store{run}")
        return time.perf_counter() - start


def check(wheel: Path, release: str, home: Path) -> bool:
    print(f"== PyTorch {release}", flush=True)
    trial = Trial(home, wheel, release)
    trial.seconds(IMPORT, 0)  # Reads PyTorch from the disk, which is no cost of Plait's.
    pairs = [(trial.seconds(IMPORT, i), trial.seconds(ALL_REDUCE, i)) for i in range(RUNS)]
    trial.run("doctor")
    trial.run("run", "-n", "2", "--guard", JOB)
    if compiled := list(home.glob(".cache/plait/*")):
        sys.exit(f"Plait tried to compile an adapter: {compiled}")
    imported = statistics.median(alone for alone, _ in pairs)
    extra = [reduced - alone for alone, reduced in pairs]
    print(
        f"PyTorch {release}: `import torch` takes {imported:.2f} s. The first all_reduce adds"
        f" {extra[0]:.2f} s (limit {LIMIT_S:.0f} s; median of {RUNS} runs"
        f" {statistics.median(extra):.2f} s).",
        flush=True,
    )
    return extra[0] <= LIMIT_S


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    supported = pytorch_releases.SUPPORTED
    pytorch_releases.add_argument(parser, default=[supported[0], supported[-1]])
    options = parser.parse_args()
    in_time = []
    for release in options.torch:
        with tempfile.TemporaryDirectory() as home:
            try:
                in_time.append(check(options.wheel, release, Path(home)))
            except subprocess.CalledProcessError as error:
                sys.exit(f"failed: {' '.join(map(os.fspath, error.cmd))}")
    return 0 if all(in_time) else 1


if __name__ == "__main__":
    sys.exit(main())
