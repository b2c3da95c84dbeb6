"""The examples of training in C++ and with a single controller."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from example_jobs import EXAMPLES, run_example
from ranks import run_command


def output_of(*words):
    return run_command(*words)[1]


def losses_in(output):
    return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]


def test_cpp_training_builds_against_the_installed_package(tmp_path):
    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    plait = [sys.executable, "-m", "plait"]
    folder = output_of(*plait, "--cmake-dir").strip()
    output_of(cmake, "-S", EXAMPLES / "cpp_training", "-B", tmp_path, f"-Dplait_DIR={folder}")
    output_of(cmake, "--build", tmp_path)
    output = output_of(*plait, "run", "-n", "2", tmp_path / "train")
    losses = losses_in(output)
    assert losses[-1] < 0.01 < losses[0]
    assert "weights are identical" in output


def test_a_controller_drives_pytorch_workers():
    pytest.importorskip("torch")
    output = run_example("single_controller.py", 3)[0]
    losses = losses_in(output)
    assert losses[-1] < losses[0] / 3
    assert re.search(r'a wrong batch: .*"step" failed: RuntimeError: .*shapes', output)
    assert "weights are identical" in output
