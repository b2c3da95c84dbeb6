"""Collects the licences of the code that a release wheel holds, from the copies that built it.

{fmt}'s licence asks for no notice in compiled code. Of UCX and PMIx the wheel holds no code.
"""

import shutil
import sys
from importlib.metadata import distribution
from pathlib import Path

# Debian's place, and Red Hat's.
_OPENSSL = ("doc/libssl-dev/copyright", "licenses/openssl-libs/LICENSE*")
_ROBIN_MAP = "nanobind/ext/robin_map/include/tsl/robin_map.h"


def collect(folder: Path, pytorch: Path) -> None:
    """`pytorch` is a fetched release. Its licences include pybind11's."""
    shutil.copytree(next(pytorch.glob("*.dist-info")) / "licenses", folder / "pytorch")

    for name in ("nanobind", "nlohmann-json"):
        text = distribution(name).read_text("licenses/LICENSE")
        if text is None:
            sys.exit(f"the package {name} holds no licenses/LICENSE")
        (folder / f"{name}.txt").write_text(text)

    # nanobind's hash table has its licence only in the comment that opens each header.
    header = distribution("nanobind").locate_file(_ROBIN_MAP).read_text()
    (folder / "robin-map.txt").write_text(header[: header.index("*/")] + "*/\n")

    found = [path for pattern in _OPENSSL for path in Path("/usr/share").glob(pattern)]
    if not found:
        sys.exit(
            f"the wheel needs OpenSSL's licence, and /usr/share has no {' or '.join(_OPENSSL)}"
        )
    shutil.copy(found[0], folder / "openssl.txt")
