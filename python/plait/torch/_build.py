"""Finds the C++ adapter for a PyTorch: a ready one from the wheel, or one compiled into a cache."""

import contextlib
import fcntl
import hashlib
import os
import re
import shlex
import stat
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from plait.torch._compiler import BuildError, find_compiler
from plait.torch._installation import Installation

SOURCE = Path(__file__).parent / "adapter" / "adapter.cc"
# Only `make wheel` makes this folder.
READY = Path(__file__).parent / "ready"

_OPTIONS = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-pthread"]


def build() -> Path:
    """Returns the installed PyTorch's adapter. If several processes lack it, one compiles it."""
    torch = Installation.imported()
    if ready := ready_adapter(torch):
        return ready
    name = _cached_name(torch)
    problems = []
    for folder in _cache_folders():
        library = folder / name
        try:
            if library.exists():
                return library
            folder.mkdir(parents=True, exist_ok=True)
            build_once(torch, library)
        except OSError as error:
            problems.append(f"{folder} ({error.strerror})")
        else:
            return library
    raise BuildError(
        f"cannot write to {' or '.join(problems)}; set PLAIT_CACHE_DIR to a writable folder"
    )


def ready_adapter(torch: Installation) -> Path | None:
    """The wheel's adapter for `torch`, if one fits."""
    name = ready_name(torch) if READY.exists() else None
    return READY / name if name and (READY / name).exists() else None


def ready_name(torch: Installation) -> str | None:
    """The name of the ready adapter that fits `torch`, or None if it must have one of its own."""
    abi = torch.release_abi()
    return None if abi is None else f"torch-{torch.release}-{_fingerprint(*abi)}.so"


def build_once(torch: Installation, library: Path) -> None:
    """Compiles the adapter for `torch` into the file `library`, unless that exists."""
    # The lock file lists the causes of failed builds, so that ranks that waited for one share its
    # error instead of repeating it in turn.
    with library.with_suffix(".lock").open("a+", encoding="utf-8") as lock:
        earlier_failures = lock.tell()
        with contextlib.suppress(OSError):  # Without locks each rank builds, which is still safe.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():
            return
        lock.seek(earlier_failures)
        if failure := lock.read().strip():
            raise BuildError(failure)
        try:
            _compile(torch, library)
        except BuildError as error:
            print(error.cause, file=lock)
            raise


def compile_flags(torch: Installation) -> list[str]:
    """The compiler's flags for SOURCE, without the linker's. They also suit clang-tidy."""
    abi = int(torch.cxx11_abi)
    flags = [*_OPTIONS, f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{_plait_folder() / 'include'}"]
    for folder in (*torch.include_folders(), _python_include_folder()):
        # Naming a folder that is searched anyway would break libstdc++'s #include_next.
        if folder != Path("/usr/include"):
            flags += ["-isystem", str(folder)]
    return flags


def _plait_folder() -> Path:
    spec = find_spec("plait._core")
    if spec is None or spec.origin is None:
        raise BuildError("Plait's native library is not installed; run `pip install` again")
    return Path(spec.origin).parent


def _python_include_folder() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").exists():
        raise BuildError(f"there is no Python.h in {folder}; install python3-dev or python3-devel")
    return folder


def _cached_name(torch: Installation) -> str:
    size = (torch.lib / "libtorch_cpu.so").stat().st_size  # Tells builds of one version apart.
    return f"torch-{torch.version}-{_fingerprint(torch.commit, torch.cxx11_abi, size)}.so"


def _fingerprint(*about_torch: object) -> str:
    """Covers all that the binary depends on, and no path, so that a cache can be moved."""
    facts = (*about_torch, sysconfig.get_config_var("SOABI"), _OPTIONS)
    digest = hashlib.sha256(repr(facts).encode())
    for text in _sources():
        digest.update(text)
    return digest.hexdigest()[:16]


def _sources() -> Iterator[bytes]:
    """The adapter's files, and the headers of Plait that they include, directly or not."""
    include = _plait_folder() / "include"
    paths = sorted([*SOURCE.parent.glob("*.h"), *SOURCE.parent.glob("*.cc")])
    for path in paths:  # The list grows as headers are found.
        text = path.read_bytes()
        yield text
        for name in re.findall(rb'^#include [<"](plait/.+?)[>"]', text, re.MULTILINE):
            if (header := include / name.decode()) not in paths:
                paths.append(header)


def _cache_folders() -> Iterator[Path]:
    if chosen := os.environ.get("PLAIT_CACHE_DIR"):
        yield Path(chosen).absolute()
        return
    with contextlib.suppress(RuntimeError):  # The user has no home folder.
        xdg = Path(os.environ.get("XDG_CACHE_HOME", ""))
        yield (xdg if xdg.is_absolute() else Path.home() / ".cache") / "plait"
    yield _private_temp_folder()


def _private_temp_folder() -> Path:
    """Code is loaded from here, so nobody else may have been able to write to it."""
    try:
        folder = Path(tempfile.gettempdir()) / f"plait-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        info = folder.lstat()
    except OSError as error:
        raise BuildError(f"no cache folder is writable ({error}); set PLAIT_CACHE_DIR") from None
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise BuildError(f"{folder} is not private to this user; set PLAIT_CACHE_DIR")
    return folder


def _compile(torch: Installation, library: Path) -> None:
    command = [*find_compiler(), *compile_flags(torch), "-shared", str(SOURCE)]
    # No run path: these libraries are loaded before the adapter, wherever they then lie.
    command += [f"-L{torch.lib}", "-ltorch_cpu", "-lc10"]
    command += [f"-L{_plait_folder() / 'lib'}", "-lplait"]
    log = library.with_suffix(".log")
    with (
        tempfile.TemporaryDirectory(dir=library.parent) as scratch,
        log.open("w", encoding="utf-8") as output,
    ):
        sys.stderr.write(
            f"plait: compiling the adapter for PyTorch {torch.version} into {library.parent}"
            " (once, about a minute)\n"
        )
        sys.stderr.flush()
        partial = Path(scratch) / library.name
        command += ["-o", str(partial)]
        print(shlex.join(command), file=output, flush=True)
        status = subprocess.run(command, stdout=output, stderr=output, check=False).returncode
        if status != 0 or not partial.exists():
            raise BuildError(f"{_first_error(log, status)}; the full log is {log}")
        partial.replace(library)


def _first_error(log: Path, status: int) -> str:
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()[1:]
    first = next((line.strip() for line in lines if "error" in line), None)
    return first or f"the compiler ended with status {status}"
