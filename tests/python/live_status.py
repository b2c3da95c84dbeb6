"""Runs `plait status` on a job that a test has started."""

import json
import subprocess
import sys

from ranks import eventually


def run_status(process, *options, host=None):
    """Runs the command here, or on `host`, a network namespace. Returns the finished command."""
    command = [sys.executable, "-m", "plait", "status", "--pid", str(process.pid), *options]
    command = command if host is None else host.command(command)
    return subprocess.run(command, check=False, capture_output=True, text=True, timeout=60)


def status(process, *options, host=None):
    result = run_status(process, *options, host=host)
    assert result.returncode == 0, result.stderr
    return result.stdout


def await_status(process, condition, *options, host=None):
    """Polls until `condition` holds for the JSON status of the process's job, and returns that."""
    jobs = []

    def holds():
        jobs[:] = json.loads(status(process, "--json", *options, host=host))["jobs"]
        return jobs and condition(jobs[0])

    eventually(holds, "the status", details=lambda: f"; the last was {jobs}")
    return jobs[0]


def states(job):
    return [rank["state"] for rank in job["ranks"]]


def main_stacks(job):
    """The groups of `--stacks` for the main thread, by their ranks."""
    return {tuple(stack["ranks"]): stack for stack in job["stacks"] if stack["main"]}


def functions(stack):
    return [frame["function"] for frame in stack["frames"]]


def spans(path, name):
    """The spans of that name in a trace file."""
    events = json.loads(path.read_text())
    return [event for event in events if event["ph"] == "X" and event["name"] == name]
