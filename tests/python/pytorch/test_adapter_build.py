"""The choice of an adapter, its build and its cache. A mock compiler keeps the tests fast."""

import dataclasses
import os
import runpy
import shutil
import sysconfig
import tempfile
from pathlib import Path

import pytest

import plait
from plait.torch import _build, build_adapter
from plait.torch._installation import Installation
from ranks import Latch

from .jobs import fork

WORKS = 'for last; do :; done; echo built > "$last"'
OPTIONS = "include/torch/headeronly/macros/cmake_macros.h"
BINDINGS = "lib/libtorch_python.so"
INTERNALS = "__pybind11_internals_v11_system_libstdcpp_gxx_abi_1xxx_use_cxx11_abi_1__\0"


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Installs a compiler that runs the given shell code, and returns its log of builds."""
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(_build, "READY", tmp_path / "ready")

    def install(build=WORKS, probe="exit 0"):
        script, builds = tmp_path / "cxx", tmp_path / "builds"
        script.write_text(
            f'#!/bin/sh\ncase "$*" in *-fsyntax-only*) {probe};; esac\necho >> {builds}\n{build}\n'
        )
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))
        return builds

    return install


@pytest.fixture
def pytorch(tmp_path, monkeypatch):
    """Installs a mock PyTorch: a CUDA build of a release, with the given differences."""

    def install(files=None, **facts):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        contents = {
            OPTIONS: "/* #undef C10_USE_GLOG */",
            BINDINGS: f"{folder}{INTERNALS}{folder}",  # The rest differs between builds.
            "lib/libtorch_cpu.so": str(facts),
            "include/torch/csrc/distributed/c10d/Backend.hpp": "",
            "include/pybind11/pybind11.h": "",
        }
        for name, text in (contents | (files or {})).items():
            if text is not None:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text)
        release = Installation(folder, "2.14.0+cu130", "abc", debug=False, cxx11_abi=True)
        torch = dataclasses.replace(release, **facts)
        monkeypatch.setattr(Installation, "imported", lambda: torch)
        return torch

    return install


@pytest.fixture
def ready(compiler, pytorch):
    """The wheel's adapter for the mock PyTorch. It is no library."""
    compiler()
    library = _build.READY / _build.ready_name(pytorch())
    library.parent.mkdir()
    library.write_text("ready")
    return library


@pytest.mark.parametrize("version", ["2.14.0+cu130", "2.14.0+cu126", "2.14.0+cpu"])
def test_a_ready_adapter_serves_cpu_and_cuda_builds(version, ready, pytorch, monkeypatch):
    pytorch(version=version)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("PLAIT_CACHE_DIR", "/dev/null/cache")
    assert build_adapter() == ready


@pytest.mark.parametrize(
    "difference",
    [
        {"version": "2.14.2+cu130"},
        {"version": "2.14.0.dev20260701+cu130"},
        {"version": "2.14.0a0+gitabc"},
        {"version": "2.14.0"},
        {"version": "2.14.0+rocm7.2"},
        {"commit": "def"},
        {"debug": True},
        {"cxx11_abi": False},
        {"files": {OPTIONS: "#define C10_USE_GLOG"}},
        {"files": {OPTIONS: None}},
        {"files": {BINDINGS: INTERNALS.replace("v11", "v12")}},
        {"files": {BINDINGS: INTERNALS.replace("libstdcpp", "libcpp")}},
    ],
    ids=str,
)
def test_any_other_pytorch_compiles_its_own(difference, ready, pytorch):
    pytorch(**difference)
    assert build_adapter().read_text() == "built\n"


def test_edited_sources_are_compiled(ready, tmp_path, monkeypatch):
    sources = shutil.copytree(_build.SOURCE.parent, tmp_path / "adapter")
    monkeypatch.setattr(_build, "SOURCE", sources / "adapter.cc")
    assert build_adapter() == ready
    (sources / "version.h").write_text("// Changed.")
    assert build_adapter().read_text() == "built\n"


def test_a_damaged_ready_adapter_is_named_with_a_cure_that_works(ready):
    with pytest.raises(plait.Error, match=f"install Plait again, or delete {ready} to build"):
        runpy.run_path(str(Path(_build.__file__).with_name("_adapter.py")))
    ready.unlink()
    assert build_adapter().read_text() == "built\n"


def test_eight_ranks_build_once_and_print_one_line(compiler, capfd):
    builds = compiler()
    started = Latch(8)

    def body(rank, _):
        started.arrive(rank)
        started.wait()
        return build_adapter().read_text()

    assert fork(8, body, capture=False) == ["built\n"] * 8
    assert builds.read_text() == "\n"
    out, err = capfd.readouterr()
    assert out == ""
    assert err.startswith("plait: compiling")
    assert err.count("\n") == 1


def test_ranks_that_waited_for_a_failed_build_share_its_error(compiler, tmp_path):
    # Fails once all ranks have reached the lock.
    waiting = f"""[ "$(ls {tmp_path} | grep -c ^waiting)" = 4 ]"""
    builds = compiler(f"until {waiting}; do :; done; echo 'x.cc: error: no luck'; exit 1")

    def body(rank, _):
        lock = _build.fcntl.flock

        def announce_and_lock(*arguments):
            (tmp_path / f"waiting{rank}").touch()
            lock(*arguments)

        _build.fcntl.flock = announce_and_lock
        with pytest.raises(plait.Error, match="error: no luck; the full log is") as caught:
            build_adapter()
        assert "no luck" in Path(str(caught.value).split()[-1]).read_text()

    fork(4, body)
    assert builds.read_text() == "\n"

    compiler()
    assert build_adapter().exists()


def test_a_cached_adapter_needs_no_compiler(compiler, monkeypatch):
    compiler()
    library = build_adapter()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build_adapter() == library


def test_new_sources_get_a_new_build(compiler, tmp_path, monkeypatch):
    compiler()
    first = build_adapter()
    monkeypatch.setattr(_build, "SOURCE", tmp_path / "adapter.cc")
    _build.SOURCE.write_text("// Changed.")
    assert build_adapter() != first


def test_only_included_headers_cause_a_new_build(compiler, tmp_path, monkeypatch):
    compiler()
    first = build_adapter()
    shutil.copytree(_build._plait_folder() / "include", tmp_path / "include")
    monkeypatch.setattr(_build, "_plait_folder", lambda: tmp_path)
    (tmp_path / "include/plait/plait.h").write_text("// Not included.")
    assert build_adapter() == first
    (tmp_path / "include/plait/export.h").write_text("// Included through others.")
    assert build_adapter() != first


def test_failures_name_their_cause(compiler, tmp_path, monkeypatch):
    def fails(cause):
        with pytest.raises(plait.Error, match=f"cannot build the PyTorch adapter: .*{cause}"):
            build_adapter()

    compiler(probe="exit 1")
    fails("too old.*GCC 12")
    compiler('for last; do :; done; echo half > "$last"; kill -9 $$')
    fails("status -9; the full log is")
    assert not list(tmp_path.glob("cache/**/*.so"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    fails(r"no C\+\+ compiler named 'no-such-compiler'")
    compiler()
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    fails("no Python.h.*python3-dev")
    monkeypatch.setenv("PLAIT_CACHE_DIR", "/dev/null/cache")
    fails("cannot write to /dev/null/cache")


def test_cache_folders(compiler, tmp_path, monkeypatch):
    compiler()
    monkeypatch.delenv("PLAIT_CACHE_DIR")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert build_adapter().parent == tmp_path / "xdg" / "plait"

    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert build_adapter().parent == tmp_path / "home" / ".cache" / "plait"

    monkeypatch.setenv("HOME", "/dev/null")  # Unwritable even for root.
    private = tmp_path / f"plait-{os.getuid()}"
    assert build_adapter().parent == private

    private.chmod(0o777)
    with pytest.raises(plait.Error, match="not private"):
        build_adapter()
