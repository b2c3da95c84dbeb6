"""The `plait` command's own options, its usage errors, and what it imports at the start."""

import os
import subprocess
import sys

import pytest

import plait
from plait.cli import main

COMMANDS = [[], ["run"], ["demo"], ["status"], ["inspect"], ["bench"], ["doctor"]]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_version_work_everywhere(command, capsys):
    usage = " ".join(["usage: plait", *command])
    for option, start in (("--help", usage), ("--version", f"plait {plait.__version__}\n")):
        with pytest.raises(SystemExit, match="0"):
            main([*command, option])
        assert capsys.readouterr().out.startswith(start)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "choose a command"),
        (["fly"], "'fly'"),
        (["--fast"], "--fast"),
        (["run", "true"], "-n"),
        (["run", "-n", "2"], "nothing to run"),
        (["run", "-n", "0", "true"], "'0'"),
        (["run", "-n", "two", "true"], "'two'"),
        (["demo", "--steps", "-1"], "'-1'"),
        (["demo", "--ranks", "13"], "12 rows"),
        (["demo", "--chaos", "--ranks", "1"], "at least 2 ranks"),
        (["demo", "--chaos", "--steps", "5"], "at least 20 steps"),
        (["demo", "--text", "no\nsuch.txt"], "No such file"),
    ],
)
def test_a_mistake_gets_one_line(words, cause, capsys):
    assert main(words) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("plait: ")
    assert cause in line


def test_missing_pytorch_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["demo"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "pip install torch" in line


def test_starting_imports_nothing_heavy():
    code = "import sys, plait.cli, plait.demo, plait.launch; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "rich"} & set(modules)


def test_help_into_a_closed_pipe_is_quiet(start_plait):
    reader, writer = os.pipe()
    os.close(reader)
    process = start_plait("--help", stdout=writer)
    os.close(writer)
    assert process.communicate(timeout=60)[1] == b""


def test_run_passes_the_trace_file_on_as_an_absolute_path(plait_command, tmp_path):
    words = ["run", "-n", "1", "--no-prefix", "--trace", "t.json", "printenv", "PLAIT_TRACE"]
    assert plait_command(*words, cwd=tmp_path).stdout == f"{tmp_path}/t.json\n".encode()
