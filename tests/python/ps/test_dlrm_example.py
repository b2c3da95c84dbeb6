"""The DLRM example, and the Criteo files that it reads."""

import gzip
import re
import runpy

import pytest

import plait.ps
import ranks
from example_jobs import EXAMPLES, run_example

torch = pytest.importorskip("torch")

LINES = [
    "\t".join([str(n % 2), "", "-1", *["7"] * 11, "", "00000010", *[f"{n:08x}"] * 24]) + "\n"
    for n in range(12)
]


@pytest.fixture(autouse=True)
def _needs_duckdb(needs_packages):
    needs_packages("duckdb")


def test_dlrm_learns_and_a_resumed_run_ends_like_an_unbroken_one(tmp_path):
    pytest.importorskip("torch._dynamo")  # An optimiser would import it after the fork, slowly.
    pytest.importorskip("plait.torch").build_adapter()

    def train(*arguments):
        options = ["--samples", 10_000, "--servers", 2, "--replicas", 2, *arguments]
        return "".join(run_example("dlrm.py", 4, *options))

    train("--epochs", 1, "--checkpoint", tmp_path / "run")
    resumed = train("--epochs", 2, "--checkpoint", tmp_path / "run")
    assert "resumed after step 18" in resumed
    area = re.search(r"AUC ([\d.]+), on 1000 samples", resumed)
    assert area[0] in train("--epochs", 2)
    assert float(area[1]) > 0.68  # The effect of the counts alone gives 0.65.


def test_dlrm_reads_criteo_files_and_computes_the_auc(tmp_path):
    def check(_world):  # In a child, since DuckDB starts threads and later tests fork.
        example = runpy.run_path(str(EXAMPLES / "dlrm.py"))
        path = tmp_path / "day_0.gz"

        def read(lines, limit=None):
            path.write_bytes(gzip.compress("".join(lines).encode()))
            return example["read_samples"](path, limit)

        labels, counts, keys = read(LINES)
        assert labels.tolist() == [0, 1] * 6
        assert counts.tolist() == [[0, -1, *[7] * 11]] * 12
        assert keys[11, :3].tolist() == plait.ps.hash_keys(["", "00000010", "0000000b"]).tolist()
        assert len(read(LINES, limit=5).labels) == 5
        for line, message in [("1\t2\n", "line 13"), ("2" + LINES[0][1:], "label of sample 13")]:
            with pytest.raises(SystemExit, match=message):
                read([*LINES, line])

        scores, clicks = torch.tensor([0.1, 0.5, 0.5, 0.9]), torch.tensor([0, 0, 1, 1])
        assert example["auc"](scores, clicks) == 3.5 / 4

    ranks.run(1, check)
