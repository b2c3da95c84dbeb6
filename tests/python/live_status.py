"""Runs `plait status` on a job that a test has started."""

import json
import subprocess
import sys

from ranks import eventually


def status(process, *options):
    command = [sys.executable, "-m", "plait", "status", "--pid", str(process.pid), *options]
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout


def await_status(process, condition):
    """Polls until `condition` holds for the JSON status of the process's job, and returns that."""
    jobs = []

    def holds():
        jobs[:] = json.loads(status(process, "--json"))["jobs"]
        return jobs and condition(jobs[0])

    eventually(holds, "the status")
    return jobs[0]


def states(job):
    return [rank["state"] for rank in job["ranks"]]
