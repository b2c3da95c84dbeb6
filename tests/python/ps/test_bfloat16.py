"""Tables that store their weights as bfloat16. tests/cpp/ps/rows_test.cc checks the rounding."""

import numpy as np
import pytest

import plait
from plait import ps

from .jobs import batch, counter, on_workers, run, spread

KEYS = spread(range(60))


def declare(job, name="items", **options):
    return job.table(name, dim=37, optimizer=ps.Adam(0.01), dtype="bfloat16", **options)


def train(job, table, steps):
    for step in steps:
        table.push(*batch(step, table.dim, count=1 if step == 2 else 40))  # Some servers get none.
        job.step()
    return table.pull(KEYS)


def test_rows_have_the_same_bits_at_any_number_of_servers():
    def work(job):
        return train(job, declare(job), range(6))

    (one,) = run(work, layout="colocated")
    (three,) = run(work, servers=3, mode="async", variables={"PLAIT_ISA": "baseline"})
    assert one.dtype == np.float32
    assert not (one.view(np.uint32) & 0xFFFF).any()
    assert one.tobytes() == three.tobytes()


@on_workers(layout="colocated")
def test_rounding_depends_on_the_name_and_loses_no_small_updates(job):
    keys = np.arange(100)
    tables = [
        job.table(name, 40, optimizer=ps.SGD(1), init=ps.Normal(1, 0), dtype="bfloat16")
        for name in "ab"
    ]
    for _ in range(50):
        for table in tables:
            table.push(keys, np.full((100, 40), -1e-3, np.float32))  # The gap above 1 is 7.8e-3.
        job.step()
    first, second = (table.pull(keys) for table in tables)
    assert first.mean() == pytest.approx(1.05, abs=0.0015)
    assert (first != second).mean() > 0.5


def test_another_seed_rounds_differently():
    def rounded(job, seed):
        table = counter(job, dim=64, seed=seed, dtype="bfloat16")
        table.push([0], np.full((1, 64), 1 + 2**-8, np.float32))
        job.step()
        return table.pull([0]).tolist()

    first, second = (run(lambda job, s=s: rounded(job, s), layout="colocated") for s in (0, 1))
    assert first != second


@on_workers(layout="colocated")
def test_the_type_is_part_of_a_declaration_and_halves_the_weights_memory(job):
    assert job.table("wide", dim=2, dtype=np.float32).dtype == "float32"
    with pytest.raises(plait.MismatchError, match="here: dim=2, dtype=bfloat16"):
        job.table("wide", dim=2, dtype="bfloat16")
    for dtype in ("float16", np.float64, float, None):
        with pytest.raises(plait.ArgumentError, match="dtype must be float32 or bfloat16"):
            job.table("other", dim=2, dtype=dtype)
    table = counter(job, dim=64, dtype="bfloat16", max_bytes=10 * (128 + 32))
    assert table.dtype == "bfloat16"
    table.pull(range(10))
    with pytest.raises(plait.Error, match="a row takes 160"):
        table.pull([10])


@on_workers(servers=2)
def test_an_import_rounds_to_nearest_and_an_export_is_exact(job, tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    weights = np.random.default_rng(0).normal(size=(60, 37)).astype(np.float32)
    expected = weights.astype(bfloat16).astype(np.float32)
    safetensors.save_file({"keys": np.arange(60), "weights": weights}, tmp_path / "in")
    for rows in (None, 60):
        table = job.table(str(rows), dim=37, optimizer=ps.Adam(), rows=rows, dtype=bfloat16)
        table.import_safetensors(tmp_path / "in")
        np.testing.assert_array_equal(table.pull(range(60)), expected)
        table.export_safetensors(tmp_path / "out")
        found = safetensors.load_file(tmp_path / "out")
        np.testing.assert_array_equal(found["weights"], expected[found["keys"]], strict=True)


def test_a_run_that_resumes_from_a_checkpoint_has_an_unbroken_runs_bits(tmp_path):
    def first(job):
        table = declare(job)
        train(job, table, range(2))
        job.save(tmp_path)
        train(job, table, range(2, 4))
        job.save(tmp_path, delta=True)
        return train(job, table, range(4, 6))

    def resumed(job):
        job.load(tmp_path)
        with pytest.raises(plait.MismatchError, match="dtype=bfloat16"):
            job.table("items", dim=37, optimizer=ps.Adam(0.01))
        return train(job, declare(job), range(4, 6))

    (unbroken,) = run(first, servers=2)
    (rows,) = run(resumed, layout="colocated")
    assert rows.tobytes() == unbroken.tobytes()
