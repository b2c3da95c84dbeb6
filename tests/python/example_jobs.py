"""Runs a program from examples/ on the ranks of a ranks.Job."""

import runpy
import sys
from pathlib import Path

from ranks import HANG_TIMEOUT, Job

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, size, *arguments, timeout=HANG_TIMEOUT):
    """Returns what each rank printed."""

    def main(_rank):
        if torch := sys.modules.get("torch"):  # It has read OMP_NUM_THREADS before the fork.
            torch.set_num_threads(1)
        sys.argv = [name, *map(str, arguments)]
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    with Job(size, OMP_NUM_THREADS=1) as job:
        processes = job.fork_all(main)
        job.wait(timeout, killed=[])
        return [process.output() for process in processes]
