"""Checks the native library, PyTorch, the compiler and the adapter."""

import os
import platform
import shlex
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from plait._errors import ArgumentError
from plait.doctor._report import Report
from plait.torch import _build
from plait.torch._compiler import BuildError, find_compiler
from plait.torch._installation import Installation

_PIP = f"{shlex.quote(sys.executable)} -m pip"
_OPTIONAL_LIBRARIES = {
    "UCX": "For RDMA fabrics, put libucp.so.0 on the library path. A build from source also needs "
    "libucx-dev or ucx-devel.",
    "PMIx": "For Open MPI on several hosts, put libpmix.so.2 on the library path. A build from "
    "source also needs libpmix-dev or pmix-devel. Or set PLAIT_LEADER and PLAIT_SECRET.",
}


def check_native_library(report: Report) -> bool:
    try:
        core = import_module("plait._core")
    except ImportError as error:
        report.fail("Plait", str(error), "Install Plait again, with this Python's pip.")
        return False
    home = Path(__file__).parents[1]
    report.ok("Plait", f"{core.__version__} on Python {platform.python_version()}, in {home}")

    try:
        instruction_set, libraries = core.features()
    except ArgumentError as error:
        report.fail("Settings", str(error), "Correct the variable, or unset it.")
        return False
    settings = sorted(name for name in os.environ if name.startswith("PLAIT_"))
    report.ok("Settings", ", ".join(settings) or "the defaults")  # Values may be secret.
    report.ok("Instruction set", f"{instruction_set} on {platform.machine()}")
    versions = dict(library.split(" ", 1) for library in libraries)
    for name, fix in _OPTIONAL_LIBRARIES.items():
        if name in versions:
            report.ok(name, versions[name])
        else:
            report.note(name, "not found", fix)
    return True


def check_pytorch(report: Report) -> bool:
    """Says whether the backend is ready for use."""
    if find_spec("torch") is None:
        report.note("PyTorch", "not installed", f"For the backend, run `{_PIP} install torch`.")
        return False
    try:
        import torch
    except Exception as error:
        fix = f"Run `{_PIP} install --force-reinstall torch`."
        report.fail("PyTorch", f"`import torch` raises {error!r}", fix)
        return False
    if not torch.distributed.is_available():
        fix = "Install a build with USE_DISTRIBUTED=1, such as PyPI's."
        report.fail("PyTorch", f"{torch.__version__} lacks torch.distributed", fix)
        return False
    report.ok("PyTorch", f"{torch.__version__}, GPUs: {torch.cuda.device_count()}")
    try:
        ready = _build.ready_adapter(Installation.imported())
        if ready is None:
            _check_compiler(report)
        library = import_module("plait.torch._backend").adapter.__file__
    except BuildError as error:
        report.fail("Adapter", error.cause)
        return False
    report.ok("Adapter", f"{'ready, from the wheel' if ready else 'compiled here'}: {library}")
    return True


def _check_compiler(report: Report) -> None:
    """Gives at worst a note: the adapter's check fails if the compiler is really needed."""
    try:
        command = find_compiler()
    except BuildError as error:
        report.note("Compiler", error.cause, "Only the first build of the adapter needs one.")
        return
    version = subprocess.run([*command, "--version"], capture_output=True, check=False).stdout
    report.ok("Compiler", os.fsdecode(version).partition("\n")[0] or shlex.join(command))
