"""`plait bench`, and how bench/run.py compares figures with targets and reports a missing MPI."""

import argparse
import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from plait import cli
from plait.bench._case import Case, WrongValuesError
from plait.bench._plan import OPS, Result, format_size, parse_sizes

BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


def test_measures_every_operation_beside_gloo(tmp_path, capfd):
    results, plot = tmp_path / "results.json", tmp_path / "plot.png"
    words = ["--op", "all", "--dtype", "bfloat16", "--sizes", "8KiB", "--rounds", "2"]
    assert cli.main(["bench", *words, "--json", str(results), "--plot", str(plot)]) == 0

    output = capfd.readouterr().out
    assert "all_to_all of bfloat16, 2 ranks" in output
    assert "Gloo µs" in output
    document = json.loads(results.read_text())
    assert document["api"] == "torch.distributed"
    assert [(row["op"], row["library"], row["size_bytes"]) for row in document["results"]] == [
        (op, library, 0 if op == "barrier" else 8192) for op in OPS for library in ("plait", "gloo")
    ]
    assert all(len(row["round_seconds"]) == 2 and row["seconds"] > 0 for row in document["results"])
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("without_torch")
def test_measures_numpy_alone_without_torch(tmp_path, capfd):
    results = tmp_path / "results.json"
    words = ["--ranks", "3", "--op", "all", "--sizes", "1,4,10000", "--rounds", "1"]
    assert cli.main(["bench", *words, "--json", str(results)]) == 0

    output = capfd.readouterr().out
    assert "PyTorch is not installed" in output
    assert "Gloo" not in output
    rows = json.loads(results.read_text())["results"]
    assert {(row["op"], row["library"]) for row in rows} == {(op, "plait") for op in OPS}
    # Sizes round up to a whole element for each rank, and equal ones count once.
    assert [row["size_bytes"] for row in rows if row["op"] == "all_gather"] == [12, 10008]


class IdleApi:
    """Rank 0 of two, in a library whose calls do nothing."""

    rank = 0
    size = 2

    def array(self, values, dtype):
        return values.astype(dtype)

    def bind(self, *_):
        return lambda: None

    def bind_message(self, *_):
        return self.bind(), self.bind()

    def maximum(self, values):
        return values


@pytest.mark.parametrize("op", [op for op in OPS if op not in ("barrier", "broadcast")])
def test_wrong_values_are_caught(op):
    with pytest.raises(WrongValuesError, match=rf"idle gave \d+ wrong values in {op} of 4 KiB"):
        Case(IdleApi(), op, "float32", 4096).time("idle", 1)


def test_each_call_gets_new_input():
    seen = []

    class RecordingApi(IdleApi):
        def bind(self, library, op, source, target):
            return lambda: op == "barrier" or seen.append(source.copy())

    Case(RecordingApi(), "broadcast", "float32", 64).time("recorder", 2)
    assert not np.array_equal(*seen)


@pytest.mark.usefixtures("without_torch")
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--ranks", "1"], "at least 2"),
        (["--op", "allreduce"], "'allreduce' is not one of all_reduce"),
        (["--dtype", "bfloat16"], "needs PyTorch"),
        (["--sizes", "8,lots"], "'lots'"),
        (["--sizes", "1000000GiB"], "GiB of memory"),
        (["--json", "missing/out.json"], "there is no folder missing"),
        (["--json", "."], "it is a folder"),
        (["--plot", "out.txt"], "must end in"),
        (["--plot", "out.png", "--op", "barrier"], "a barrier has none"),
    ],
)
def test_a_mistake_gets_one_line(words, cause, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["bench", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_sizes_parse_and_print():
    sizes = parse_sizes("25MiB, 8,4k,1000 B,1G,4KiB")
    assert list(map(format_size, sizes)) == ["8 B", "1000 B", "4 KiB", "25 MiB", "1 GiB"]
    for text in ("", "0", "-1", "1.5MiB", "4KB"):
        with pytest.raises(argparse.ArgumentTypeError):
            parse_sizes(text)


@pytest.mark.parametrize(
    ("op", "expected"), [("all_reduce", 750), ("all_gather", 375), ("broadcast", 500)]
)
def test_bus_bandwidth(op, expected):
    assert Result("plait", op, "float32", 4, 1000, [1, 2, 9]).bus_bytes_per_second == expected


def test_help_imports_nothing_heavy():
    code = "import sys, plait.bench; print({'numpy', 'rich', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_driver_compares_with_the_faster_peer(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    rows = importlib.import_module("harness.rows")
    times = {"plait": [1, 2, 4], "slow": [9, 9, 9], "fast": [2, 3, 12]}
    ratios = rows.speed_ups(times, "plait", ["slow", "fast", "absent"])
    assert ratios == [2, 1.5, 3]
    assert rows.Row("all_reduce", 2, 8, ratios, at_least=2).met is True
    assert rows.Row("all_reduce", 2, 8, ratios, at_least=2.1).met is False
    assert rows.Row("all_reduce", 2, 8, ratios, at_most=1.9).met is False
    assert rows.Row("all_reduce", 2, 8, [], at_least=2).met is None


@pytest.mark.parametrize(
    ("words", "cause"),
    [([], "needs micromamba, mamba or conda"), (["--mpich", "."], "has no bin/mpiexec")],
)
def test_driver_says_why_it_has_no_mpi(words, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    command = [sys.executable, BENCH / "run.py", "--libraries", "mpich", "--build-dir", tmp_path]
    done = subprocess.run([*command, *words], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert cause in line
