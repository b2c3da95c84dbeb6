"""Builds the benchmark program for each library, and installs the peers that are missing."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import BenchError

REPOSITORY = Path(__file__).resolve().parents[2]
_SOURCES = REPOSITORY / "bench/native"
_PACKAGES = {
    "openmpi": ["openmpi=5"],
    "mpich": ["mpich"],
    "peers": ["tbb-devel", "taskflow", "llvm-openmp"],
}
_PEER_FILES = ("include/oneapi/tbb.h", "include/taskflow/taskflow.hpp", "lib/libomp.so")


@dataclass(frozen=True)
class Program:
    library: str
    path: Path
    mpi_prefix: Path | None = None


def _run(command: Sequence[str | Path]) -> None:
    words = list(map(str, command))
    try:
        done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    except OSError as error:
        raise BenchError(f"cannot run {words[0]}: {error.strerror}") from None
    if done.returncode:
        raise BenchError(f"this failed: {shlex.join(words)}\n{done.stdout[-4000:]}")


def _install(library: str, prefix: Path) -> None:
    tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if tool is None:
        raise BenchError(
            f"installing {library} needs micromamba, mamba or conda on the PATH. Get one, give an "
            f"installed copy with --{library} PREFIX, or leave it out with "
            f"{'--sections' if library == 'peers' else '--libraries'}."
        )
    print(f"Installing {library} from conda-forge in {prefix}...", file=sys.stderr)
    channel = ["--override-channels", "--channel", "conda-forge"]
    _run([tool, "create", "--yes", "--prefix", prefix, *channel, *_PACKAGES[library]])


def peers_prefix(prefix: Path | None, build_dir: Path) -> Path:
    """Where oneTBB, Taskflow and LLVM OpenMP are."""
    if prefix is None:
        prefix = build_dir / "peers"
        if not (prefix / _PEER_FILES[0]).exists():
            _install("peers", prefix)
    for needed in _PEER_FILES:
        if not (prefix / needed).exists():
            raise BenchError(f"--peers: {prefix} has no {needed}")
    return prefix.resolve()


def _cmake() -> str:
    return shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"  # pip's, if any.


def configure(folder: Path, option: str) -> None:
    """Configures Plait's CMake project, which finds {fmt} and nlohmann/json through this Python."""
    definitions = [f"-D{option}=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    _run([_cmake(), "-S", REPOSITORY, "-B", folder, *definitions])


def build_target(folder: Path, target: str) -> None:
    jobs = str(len(os.sched_getaffinity(0)))
    _run([_cmake(), "--build", folder, "--target", target, "--parallel", jobs])


def plait_program(build_dir: Path, target: str = "plait_benchmark") -> Program:
    folder = build_dir / "plait"
    if not (folder / "bench/cmake_install.cmake").exists():
        print(f"Building Plait in {folder}...", file=sys.stderr)
        configure(folder, "PLAIT_BUILD_BENCHMARKS")
    build_target(folder, target)
    return Program("plait", folder / "bench" / target)


def mpi_program(library: str, prefix: Path | None, build_dir: Path) -> Program:
    if prefix is None:
        prefix = build_dir / library
        if not (prefix / "bin/mpiexec").exists():
            _install(library, prefix)
    prefix = prefix.resolve()
    for needed in ("bin/mpiexec", "include/mpi.h", "lib/libmpi.so"):
        if not (prefix / needed).exists():
            raise BenchError(f"--{library}: {prefix} has no {needed}")

    program = build_dir / f"{library}_benchmark"
    # The flags are those of CMake's release build.
    command = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++20", "-O3", "-DNDEBUG"]
    command += [str(_SOURCES / name) for name in ("case.cc", "main.cc", "mpi_library.cc")]
    command += [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
    compile_if_stale(command, _SOURCES.iterdir(), program)
    return Program(library, program, prefix)


def compile_if_stale(command: Sequence[str], sources: Iterable[Path], program: Path) -> None:
    stamp = program.with_suffix(".stamp")
    recipe = f"{command} {max(source.stat().st_mtime for source in sources)}"
    if not (program.exists() and stamp.exists() and stamp.read_text() == recipe):
        program.parent.mkdir(parents=True, exist_ok=True)
        _run([*command, "-o", program])
        stamp.write_text(recipe)
