"""Tries a release wheel as a user without a compiler would, in a new venv for each PyTorch.

Each venv times a first all_reduce, and then runs `plait doctor` and a small job. Run nothing else
meanwhile.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pytorch_releases

HERE = Path(__file__).absolute().parent


def install(home: Path, wheel: Path, release: str) -> None:
    venv.create(home / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "venv/bin/python"]
    subprocess.run([*pip, "install", "--quiet", wheel, f"torch=={release}"], check=True)


def try_out(home: Path) -> None:
    """The programs see only the venv's commands, an empty adapter cache, and no setting."""
    env = {"PATH": str(home / "venv/bin"), "HOME": str(home), "TMPDIR": str(home)}
    for arguments in (
        ["run", "-n", "2", HERE / "first_all_reduce.py"],
        ["doctor"],
        ["run", "-n", "2", "--guard", HERE / "trial_job.py"],
    ):
        subprocess.run(["plait", *arguments], env=env, cwd=home, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    supported = pytorch_releases.SUPPORTED
    pytorch_releases.add_argument(parser, default=[supported[0], supported[-1]])
    options = parser.parse_args()
    for release in options.torch:
        print(f"== PyTorch {release}", flush=True)
        with tempfile.TemporaryDirectory() as home:
            try:
                install(Path(home), options.wheel, release)
                try_out(Path(home))
            except subprocess.CalledProcessError as error:
                sys.exit(f"failed: {shlex.join(map(str, error.cmd))}")


if __name__ == "__main__":
    main()
