"""The installed package ships its type stubs, and a CMake package that C++ programs can use."""

import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

import plait

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(user CXX)
find_package(plait 0.1 REQUIRED)
add_executable(user user.cc)
target_link_libraries(user PRIVATE plait::plait)
"""
PROGRAM = """
#include <plait/plait.h>
#include <cstdio>
int main() {
  const plait::Context context({.rank = 0, .size = 1});
  float x[] = {2};
  context.world().all_reduce(x, {plait::ReduceOp::premul_sum, 3});
  std::printf("%s %g", plait::version(), x[0]);
}
"""


def test_types_are_shipped():
    assert {"py.typed", "_core.pyi"} <= {
        path.name for path in Path(plait.__file__).parent.iterdir()
    }


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_a_cmake_project_builds_against_the_package(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "user.cc").write_text(PROGRAM)
    prefix = Path(find_spec("plait._core").origin).parent
    build = tmp_path / "build"
    subprocess.check_call(["cmake", "-S", tmp_path, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}"])
    subprocess.check_call(["cmake", "--build", build])
    assert subprocess.check_output([build / "user"], text=True) == f"{plait.__version__} 6"
