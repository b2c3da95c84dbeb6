"""Fixtures that run the `plait` command, and that write programs for its ranks."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest

PLAIT = [sys.executable, "-m", "plait"]


@pytest.fixture
def plait_command():
    """Runs `plait` and waits for it to exit."""

    def run(*words, **options):
        return subprocess.run(
            [*PLAIT, *map(str, words)], capture_output=True, timeout=300, check=False, **options
        )

    return run


@pytest.fixture
def start_plait():
    """Starts `plait` in a process group of its own, as a shell would, and kills it afterwards."""
    with contextlib.ExitStack() as stack:

        def start(*words, ignoring=(), **options):
            def set_signals():  # The test run itself may be under nohup, or in the background.
                for name in ("SIGHUP", "SIGINT", "SIGTSTP"):
                    number = signal.Signals[name]
                    signal.signal(number, signal.SIG_IGN if number in ignoring else signal.SIG_DFL)
                os.setpgid(0, 0)

            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = subprocess.Popen(
                [*PLAIT, *map(str, words)], preexec_fn=set_signals, bufsize=0, **pipes | options
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def script(tmp_path):
    """Writes a rank's program and returns its path.

    The program has `RANK` and the helpers below. Ranks synchronise through files: `write_pid(name)`
    creates one, and `read_pid(name)` waits for it.
    """
    preamble = f"""
        import os, pathlib, signal, subprocess, sys, time
        RANK = int(os.environ["RANK"])
        HERE = pathlib.Path({str(tmp_path)!r})

        def write_pid(name):
            (HERE / f"{{name}}.new").write_text(str(os.getpid()))
            (HERE / f"{{name}}.new").rename(HERE / name)

        def until(condition):
            deadline = time.monotonic() + 60
            while not condition():
                assert time.monotonic() < deadline
                time.sleep(0.002)

        def read_pid(name):
            until((HERE / name).exists)
            return int((HERE / name).read_text())

        def wait_until_reaped(name):
            pid = read_pid(name)
            until(lambda: not os.path.exists(f"/proc/{{pid}}"))

        def hang():
            until(lambda: False)
    """

    def write(body):
        path = tmp_path / "rank.py"
        path.write_text(textwrap.dedent(preamble) + textwrap.dedent(body))
        return str(path)

    return write
