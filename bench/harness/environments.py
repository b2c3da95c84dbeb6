"""Provides the Python environments and the models that the peers need, under the build folder."""

import os
import shlex
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from harness import SkipSectionError
from harness.pytorch import require_torch
from harness.session import Session

_DOWNLOAD = """
import sys, huggingface_hub
_, model, cache = sys.argv
patterns = ["*.json", "*.model", "*.safetensors", "*.txt"]
try:
    print(huggingface_hub.snapshot_download(model, cache_dir=cache, allow_patterns=patterns))
except Exception as error:
    sys.exit(f"{type(error).__name__}: {error}".splitlines()[0])
"""

Command = Sequence[str | Path]


def run(command: Command) -> subprocess.CompletedProcess[str]:
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PLAIT_REPLACE_GLOO": "0"}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _pip_install(command: Command) -> None:
    done = run(command)
    if done.returncode:
        raise SkipSectionError(
            f"pip failed ({_last_line(done.stderr)}); run `{shlex.join(map(str, command))}`"
        )


def python_with(packages: Sequence[str], session: Session) -> Path:
    """A Python that sees this one's packages, and has `packages` in a folder of its own."""
    require_torch()
    folder = session.build_dir / f"python{sysconfig.get_python_version()}"
    python = folder / "bin/python"
    if not python.exists():
        venv.create(folder, symlinks=True)
    own = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (own / "inherited.pth").write_text("".join(lines))
    print(f"Providing {' and '.join(packages)} in {folder}...", file=sys.stderr)
    _pip_install([python, "-m", "pip", "install", *packages, f"torch=={version('torch')}"])
    return python


def separate_python(name: str, packages: Sequence[str], session: Session) -> Path:
    """A Python that sees only `packages`, for a peer that needs another PyTorch than this one's."""
    folder = session.build_dir / name
    python = folder / "bin/python"
    if not python.exists():
        venv.create(folder, symlinks=True)
    print(f"Providing {' and '.join(packages)} in {folder}...", file=sys.stderr)
    _pip_install([sys.executable, "-m", "pip", "--python", python, "install", *packages])
    return python


def model_folder(model: str, python: Path, session: Session) -> str:
    if Path(model).is_dir():
        return model
    done = run([python, "-c", _DOWNLOAD, model, session.build_dir / "models"])
    if done.returncode:
        raise SkipSectionError(
            f"cannot download {model} ({_last_line(done.stderr)}); give a copy with --model FOLDER"
        )
    return _last_line(done.stdout)
