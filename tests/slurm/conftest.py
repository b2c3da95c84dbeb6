"""These tests need a real Slurm. `make test-slurm` runs them, and `make test` does not."""

import os
import shutil
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "python"))
pytest.register_assert_rewrite("private_slurm")

# The Debian package of each program that the tests run.
PACKAGES = {
    "ip": "iproute2",
    "munged": "munge",
    "nft": "nftables",
    "openssl": "openssl",
    "sbatch": "slurm-wlm",
    "slurmctld": "slurm-wlm",
    "slurmd": "slurm-wlm",
}


def pytest_configure():
    from private_slurm import PATH

    missing = {package for name, package in PACKAGES.items() if not shutil.which(name, path=PATH)}
    if missing:
        raise pytest.UsageError(f"first run `apt-get install {' '.join(sorted(missing))}`")
    if os.geteuid() != 0:
        raise pytest.UsageError("run the tests of Slurm as root, which slurmd needs")
