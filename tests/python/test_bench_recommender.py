"""The sections of bench/run.py on 26 tables and on replicas, at a tiny size."""

import importlib
import os
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"

pytestmark = pytest.mark.skipif(
    os.environ.get("PLAIT_LONG_TESTS") != "1", reason="needs PLAIT_LONG_TESTS=1"
)


@pytest.fixture
def recommender(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(BENCH)
    module = importlib.import_module("harness.recommender")
    for name, value in {"ROWS": 100, "KEYS": 1_100_000, "LOADS": [(8, 2, 2)]}.items():
        monkeypatch.setattr(module, name, value)
    return module


@pytest.fixture
def session(recommender, tmp_path):
    return recommender.Session([], None, None, None, 1, tmp_path, {})


def test_the_collection_is_measured_without_fbgemm(recommender, session, monkeypatch, capsys):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    rows = list(recommender.collection(session))
    assert "skipping FBGEMM: pip failed" in capsys.readouterr().err
    assert [row.op for row in rows if not row.value] == [
        "bags of 2, speed over FBGEMM: not measured"
    ]
    assert len(rows) == 5


def test_replicas_and_kills_are_measured(recommender, session):
    rows = list(recommender.replicas(session, kills=2))
    assert [len(row.values) for row in rows] == [1, 1, 2, 1, 2, 1, 2, 2, 2]
    assert all(value > 0 for row in rows for value in row.values)
