"""`plait doctor`: the status and the advice of each check."""

import os
import re
import shutil
import sys

import pytest

from plait.cli import main
from plait.doctor import _host, _self_test, _software
from plait.doctor._report import Report
from plait.torch import _build
from plait.torch._installation import Installation
from ranks import Process


def statuses(output):
    found = re.findall(r"^(ok|note|FAIL) +(\S+(?: \S+)?)  ", output, re.MULTILINE)
    return {subject: status for status, subject in found}


def test_a_built_adapter_passes_without_a_compiler_whatever_the_launchers_variables(plait_command):
    pytest.importorskip("torch")
    from plait.torch import build_adapter

    library = build_adapter()
    env = os.environ | {"CXX": "no-such-compiler", "RANK": "7", "PLAIT_SECRET": "never shown"}
    result = plait_command("doctor", env=env, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    found = statuses(result.stdout)
    assert found["Compiler"] == "note"
    for subject in ("Instruction set", "PyTorch", "Adapter", "Self-test", "Backend test"):
        assert found[subject] == "ok"
    assert str(library) in result.stdout
    assert "never shown" not in result.stdout


def test_the_self_test_uses_tls_if_that_is_set(monkeypatch, capsys):
    monkeypatch.setenv("PLAIT_TLS", "1")
    _self_test.check(Report(), "numpy")
    assert re.search(r"ok +Self-test .* through numpy and TLS", capsys.readouterr().out)


def test_an_adapter_that_cannot_be_built_fails_with_advice(plait_command, tmp_path):
    pytest.importorskip("torch")
    env = os.environ | {"CXX": "no-such-compiler", "PLAIT_CACHE_DIR": str(tmp_path)}
    result = plait_command("doctor", env=env, text=True)
    assert (result.returncode, result.stderr) == (1, "")
    assert re.search(r"FAIL +Adapter .*install GCC 12", result.stdout)
    assert result.stdout.endswith("Failed: Adapter.\n")


def doctor_in_a_fork(**variables):
    """Forks, because the doctor loads UCX, which the ranks of later tests would inherit."""
    process = Process(lambda: main(["doctor"]), os.environ | variables, "the doctor")
    return process.result(), process.output()


def test_a_ready_adapter_needs_no_compiler(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    name = _build.ready_name(Installation.imported())
    if name is None:
        pytest.skip("needs PyTorch's own build of a release")
    shutil.copy(_build.build(), tmp_path / name)
    monkeypatch.setattr(_build, "READY", tmp_path)
    env = os.environ | {"CXX": "no-such-compiler", "PLAIT_CACHE_DIR": "/dev/null/cache"}
    process = Process(lambda: _software.check_pytorch(Report()), env, "the doctor")
    assert process.result()
    assert statuses(process.output()) == {"PyTorch": "ok", "Adapter": "ok"}
    assert "ready, from the wheel" in process.output()


def test_pytorch_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    status, output = doctor_in_a_fork(PLAIT_ISA="baseline")
    assert status == 0
    assert (statuses(output)["PyTorch"], statuses(output)["Self-test"]) == ("note", "ok")
    assert re.search(r"Instruction set +baseline", output)


def test_a_malformed_setting_is_named():
    status, output = doctor_in_a_fork(PLAIT_TIMEOUT="soon")
    assert status == 1
    assert re.search(r'FAIL +Settings +PLAIT_TIMEOUT is "soon"', output)


def test_the_self_test_reports_its_ranks_error(monkeypatch, capfd):
    monkeypatch.setenv("PLAIT_THREADS", "many")
    _self_test.check(Report(), "numpy")
    assert re.search(r'FAIL +Self-test +PLAIT_THREADS is "many"', capfd.readouterr().out)


def test_a_tight_quota_gets_a_note(monkeypatch, capsys):
    monkeypatch.setattr(_host, "read_quota", lambda: 0.5)
    _host.check_cores(Report())
    assert re.match(r"note +Cores .*CPU quota: 0.5\n +Ranks", capsys.readouterr().out)


def test_interfaces(tmp_path, capsys):
    def finding(**files):
        for name, text in files.items():
            path = tmp_path / name.replace("_", "/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        _host.check_interfaces(Report(), tmp_path)
        return " ".join(capsys.readouterr().out.split())

    assert finding(net_lo_flags="0x8").startswith("FAIL Interfaces the loopback interface is down")
    assert finding(net_lo_flags="0x9", net_down_flags="0x1002").startswith("note")
    assert (
        finding(
            net_eth_flags="0x1003",
            net_eth_speed="25000",
            net_veth_flags="0x1003",
            net_veth_speed="-1",
            infiniband_mlx_uevent="",
        )
        == "ok Interfaces mlx (RDMA), eth (25 Gbit/s), veth"
    )
