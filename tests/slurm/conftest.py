"""These tests need a real Slurm. `make test-slurm` runs them, and `make test` does not."""

import os
import shutil
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "python"))
pytest.register_assert_rewrite("private_slurm")

PACKAGES = {
    "slurmctld": "slurm-wlm",
    "slurmd": "slurm-wlm",
    "sbatch": "slurm-wlm",
    "munged": "munge",
    "ip": "iproute2",
    "nft": "nftables",
    "openssl": "openssl",
}


@pytest.fixture(scope="session", autouse=True)
def _requirements():
    from private_slurm import PATH

    missing = {package for name, package in PACKAGES.items() if not shutil.which(name, path=PATH)}
    if missing:
        pytest.exit(f"first run: apt-get install {' '.join(sorted(missing))}", returncode=1)
    if os.geteuid() != 0:
        pytest.exit("the tests of Slurm need root, as slurmd does", returncode=1)
