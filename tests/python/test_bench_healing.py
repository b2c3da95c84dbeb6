"""The sections of bench/run.py in which a job loses and gains ranks."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest

from hosts.cluster import virtual_hosts
from ranks import run_command

BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture
def healing(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module("harness.healing")


@pytest.fixture
def can_run(needs_packages):
    needs_packages("torch", "torchft")
    with virtual_hosts(1):
        pass


def test_figures_follow_from_the_events(healing):
    def step(pid, time, number, members, began):
        return healing.Event("step", pid, time, 0, number, members, members, began)

    events = [step(pid, 1, 0, 3, 0) for pid in (1, 2, 3)]
    # Rank 3 is killed at 2. It has done its part of step 1, and only rank 1 finishes that.
    events += [step(1, 2.25, 1, 3, 1), step(1, 4, 2, 2, 2.5), step(2, 4.5, 2, 2, 2.75)]
    events += [healing.Event("state", 1, 4.75), healing.Event("state", 1, 5)]
    events += [healing.Event("state", 4, 5.25), step(4, 7, 3, 2, 5.5), step(1, 7, 3, 2, 5.5)]
    events += [healing.Event("state", 1, 8)]
    assert healing.recovery_seconds(events, killed=2, size=3) == (0.75, 2.5)
    assert healing.batches_per_second(events, 2, 10) == (3 + 2 + 2) / 8
    assert healing.copy_seconds(events, newcomer=4) == 0.5


@pytest.mark.usefixtures("can_run")
@pytest.mark.parametrize("name", ["Plait", "torchft 0.5 s"])
def test_a_kill_is_measured(healing, name):
    compute, step, *rates = healing.kill_rows(name, Path(sys.executable), 2, kills=1, seconds=0.1)
    assert 0 <= compute.value < step.value
    assert compute.at_most == (100 if name == "Plait" else None)
    assert all(row.value > 0 for row in rates)


@pytest.mark.skipif(os.environ.get("PLAIT_LONG_TESTS") != "1", reason="needs PLAIT_LONG_TESTS=1")
@pytest.mark.usefixtures("can_run")
def test_the_sections_run(tmp_path):
    words = ["--sections", "elastic,healing,newcomer", "--ranks", "2", "--rounds", "1"]
    words += ["--kills", "1", "--kill-every", "1", "--json", tmp_path / "results.json"]
    run_command(sys.executable, BENCH / "run.py", *words)
    sections = json.loads((tmp_path / "results.json").read_text())["sections"]
    assert [len(rows) for rows in sections.values()] == [1, 15, 3]
    assert all(0 < row["value"] <= 100 for row in sections["newcomer"])
