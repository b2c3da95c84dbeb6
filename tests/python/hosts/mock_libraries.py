"""Builds small shared libraries that imitate other software. A rank loads one with ctypes."""

import subprocess
from pathlib import Path

import pytest

from plait import _core


def build_library(path, source):
    """Compiles C++. Once a process has loaded the result, dlopen() of its name finds it."""
    command = ["c++", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True, timeout=300)
    return str(path)


def skip_without_pmix():
    """Skips the test if this build of Plait has found no header of PMIx."""
    [library] = Path(_core.__file__).parent.glob("lib*/libplait.so")
    if b"PMIx_Init" not in library.read_bytes():
        pytest.skip("this build has no PMIx; install libpmix-dev and build again")
