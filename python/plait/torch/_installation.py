"""What the adapter's binary depends on in one copy of PyTorch, which need not be importable."""

import mmap
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from plait.torch._compiler import BuildError

# How PyTorch names its own CPU and CUDA builds of a release. Nightlies, builds from source,
# conda-forge's, and those for ROCm and XPU are named otherwise.
_RELEASE_BUILD = re.compile(r"\d+\.\d+\.\d+\+(cpu|cu\d+)")
_BUILD_OPTIONS = "include/torch/headeronly/macros/cmake_macros.h"


@dataclass(frozen=True)
class Installation:
    folder: Path
    version: str
    commit: str
    debug: bool
    cxx11_abi: bool

    @staticmethod
    def imported() -> "Installation":
        import torch

        if torch.__version__ < "2.11.0.dev0":
            raise BuildError(f"it needs PyTorch 2.11 or newer, and this is {torch.__version__}")
        return Installation(
            folder=Path(torch.__file__).parent,
            version=str(torch.__version__),
            commit=torch.version.git_version,
            debug=torch.version.debug,
            cxx11_abi=torch.compiled_with_cxx11_abi(),
        )

    @property
    def release(self) -> str:
        return self.version.partition("+")[0]

    @property
    def lib(self) -> Path:
        return self.folder / "lib"

    def include_folders(self) -> list[Path]:
        # PyPI's package holds its headers. conda-forge's has them in the prefix, beside the real
        # lib/.
        prefix = (self.lib / "libtorch_cpu.so").resolve().parents[1]
        places = [self.folder / "include", prefix / "include", Path(sys.prefix) / "include"]
        folders = []
        for header, fix in (
            ("torch/csrc/distributed/c10d/Backend.hpp", "reinstall PyTorch"),
            ("pybind11/pybind11.h", "install the pybind11 that PyTorch was built with"),
        ):
            found = next((folder for folder in places if (folder / header).exists()), None)
            if found is None:
                raise BuildError(f"{header} is in neither {places[0]} nor {places[2]}; {fix}")
            folders.append(found)
        return list(dict.fromkeys(folders))

    def release_abi(self) -> tuple[object, ...] | None:
        """Facts that are equal for builds that can share an adapter. None if they are not known.

        The commit decides all the headers that the adapter includes, except the one that lists the
        build's options. None of them depends on CUDA: the adapter reaches devices through c10's
        virtual interfaces. A debug build has other members in some classes.
        """
        if not _RELEASE_BUILD.fullmatch(self.version):
            return None
        try:
            options = (self.folder / _BUILD_OPTIONS).read_bytes()
            internals = self._pybind11_internals()
        except FileNotFoundError:
            return None
        return (self.commit, self.debug, self.cxx11_abi, options, internals)

    def _pybind11_internals(self) -> bytes:
        """The name of pybind11's registry of classes, in which the adapter must find c10d's.

        It spells out the registry's version, the C++ library and the compiler's ABI.
        """
        with (
            (self.lib / "libtorch_python.so").open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
        ):
            start = library.find(b"__pybind11_internals_v")
            return b"" if start < 0 else library[start : library.find(b"\0", start)]
