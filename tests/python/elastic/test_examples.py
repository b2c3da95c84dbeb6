"""The example prints one hash, whatever happens to its ranks."""

import runpy
import sys

from elastic.jobs import start
from example_jobs import EXAMPLES, run_example
from ranks import Job


def test_the_example_prints_the_same_hash_when_ranks_die():
    def main(_rank):
        sys.argv = ["elastic_training.py", "--steps=20", "--kill-every=7"]
        runpy.run_path(str(EXAMPLES / sys.argv[0]), run_name="__main__")

    [calm] = run_example("elastic_training.py", 1, "--steps=20")
    with Job(3) as job:
        processes = [start(job, rank, main) for rank in range(3)]
        job.wait(killed=[0, 1])
        last_line = processes[2].output().splitlines()[-1]
    assert last_line.startswith("weights ")
    assert last_line == calm.splitlines()[-1]
