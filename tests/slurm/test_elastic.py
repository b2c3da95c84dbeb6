"""The manual's elastic job array, on three nodes of a real Slurm and one spare."""

import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from private_slurm import HANG_TIMEOUT, private_slurm, wait_until

from manual import code_block
from ranks import clean_environment

PROGRAM = Path(__file__).with_name("elastic_train.py")
SCRIPT = code_block("slurm.md", "--restart")


@pytest.fixture(scope="module")
def undisturbed_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    (folder / "hurry").touch()
    command = [sys.executable, PROGRAM]
    subprocess.run(command, cwd=folder, env=clean_environment(), check=True, timeout=HANG_TIMEOUT)
    return (folder / "weights").read_text()


@pytest.fixture
def slurm():
    with private_slurm(nodes=4) as cluster:
        shutil.copy(PROGRAM, cluster.home / "train.py")
        (cluster.home / ".plait-secret").write_text(secrets.token_hex(32))
        yield cluster


def submit(slurm):
    """Three tasks of one rank each."""
    return slurm.submit(SCRIPT, "--array=0-2", "--cpus-per-task=8")


def wait_for_sizes(slurm, *latest):
    def sizes():
        path = slurm.home / "sizes"
        return tuple(map(int, path.read_text().split())) if path.exists() else ()

    wait_until(lambda: sizes()[-len(latest) :] == latest, f"the job's sizes to be {latest}")


def finish(slurm, job, weights):
    """Returns what the tasks have written."""
    (slurm.home / "hurry").touch()
    assert slurm.wait(job) == ["COMPLETED"] * 3
    assert (slurm.home / "weights").read_text() == weights
    return "".join(slurm.output(f"{job}_{index}") for index in range(3))


def test_the_listening_node_vanishes(slurm, undisturbed_weights):
    job = submit(slurm)
    wait_for_sizes(slurm, 3)
    [node] = slurm.query(f"{job}_0", "NodeList")
    slurm.power_off(node)
    wait_for_sizes(slurm, 3, 2, 3)
    assert slurm.query(f"{job}_0", "RestartCnt") == ["1"]
    assert "resuming" not in finish(slurm, job, undisturbed_weights)


def test_the_listening_node_is_preempted(slurm, undisturbed_weights):
    job = submit(slurm)
    wait_for_sizes(slurm, 3)
    [node] = slurm.query(f"{job}_0", "NodeList")
    urgent = slurm.submit("#!/bin/sh\n", "--exclusive", f"--nodelist={node}")
    wait_for_sizes(slurm, 3, 2, 3)
    assert slurm.query(urgent, "State") != ["PENDING"]
    assert slurm.query(f"{job}_0", "RestartCnt") == ["1"]
    assert ") left; going on with 2 ranks" in finish(slurm, job, undisturbed_weights)


def test_a_cancelled_job_saves_and_the_next_resumes(slurm, undisturbed_weights):
    cancelled = submit(slurm)
    wait_for_sizes(slurm, 3)
    slurm.run("scancel", cancelled)
    assert slurm.wait(cancelled) == ["CANCELLED"] * 3
    assert list(slurm.home.glob("checkpoints/*.safetensors"))
    (slurm.home / "sizes").unlink()
    job = submit(slurm)
    wait_for_sizes(slurm, 3)
    assert "resuming from" in finish(slurm, job, undisturbed_weights)
