"""Compiles ready adapters into the unpacked wheel that PYTHONPATH names, with that wheel's code.

`ready_adapters.py RELEASE ...`. The adapters are kept in build/adapters.
"""

import os
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytorch_releases

from plait.torch import _build
from plait.torch._compiler import BuildError
from plait.torch._installation import Installation

CACHE = Path("build/adapters").absolute()


def installation(release: str) -> Installation:
    folder = pytorch_releases.fetch(release) / "torch"
    facts = runpy.run_path(str(folder / "version.py"))
    # PyTorch has published only builds with the C++11 ABI since 2.7.
    return Installation(
        folder, facts["__version__"], facts["git_version"], facts["debug"], cxx11_abi=True
    )


def add_adapter(release: str) -> None:
    torch = installation(release)
    name = _build.ready_name(torch)
    if name is None:
        sys.exit(f"{torch.version} is not PyTorch's own CPU or CUDA build of a release")
    try:
        _build.build_once(torch, CACHE / name)
    except BuildError as error:
        sys.exit(str(error))
    shutil.copy(CACHE / name, _build.READY)
    # auditwheel must see that libplait is in the wheel.
    subprocess.run(
        ["patchelf", "--set-rpath", "$ORIGIN/../../lib", _build.READY / name], check=True
    )


def main(releases: list[str]) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    _build.READY.mkdir()
    jobs = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0)))
    # Not threads: sysconfig, which decides part of an adapter's name, is not safe in them.
    with ProcessPoolExecutor(jobs) as pool:
        list(pool.map(add_adapter, dict.fromkeys(releases)))


if __name__ == "__main__":
    main(sys.argv[1:])
