"""The tests' one rank runner: it starts ranks, limits their time, collects results and kills them.

Each rank is a process forked from this one, which saves it the imports. A test usually needs only
`run` or `on_ranks`, and `Job` when it sends signals or reads a rank's output. These add to it:

- hosts/cluster.py puts each rank into a network namespace;
- pytorch/jobs.py gives the ranks a default process group;
- ps/jobs.py makes them the servers and workers of a parameter server;
- example_jobs.py runs a program from examples/ on them.

`run_commands` is for tests in which a real launcher, such as torchrun, starts the ranks.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import uuid
from functools import partial
from pathlib import Path

import numpy as np

import plait

init = plait.init  # Loads the native code once, before any fork.

HANG_TIMEOUT = 60  # Seconds after which a test counts as hung.
NO_LAUNCHER = dict.fromkeys(["RANK", "WORLD_SIZE", "PLAIT_JOB"])  # Unsets what a Job sets.

_LAUNCHER_PREFIXES = ("PLAIT_", "MASTER_", "LOCAL_", "TORCHELASTIC_", "OMPI_", "PMI", "SLURM_")
_COMMAND_TIMEOUT = 400  # Seconds. A command may have to compile the PyTorch adapter.
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None, use_errno=True)


def eventually(condition, what, *, timeout=HANG_TIMEOUT, details=lambda: ""):
    """Polls until `condition()` holds. A failure names `what`, and ends with `details()`."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}{details()}"
        time.sleep(0.001)


def process_state(pid):
    """The state letter in /proc: R (running), S (sleeping), T (stopped), Z (zombie)."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    """Stops this process until another sends it SIGCONT."""
    signal.raise_signal(signal.SIGSTOP)


def await_stopped(pid):
    eventually(lambda: process_state(pid) == "T", f"process {pid} to stop")


def stop(pid):
    """Stops a process that is not a child of this one. For a child, use `Process.stop`."""
    os.kill(pid, signal.SIGSTOP)
    await_stopped(pid)


def interrupt_soon():
    """Sends this process Ctrl-C in 0.2 s. Call it inside `pytest.raises(KeyboardInterrupt)`."""
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()


def clean_environment():
    """This process's variables without those of launchers and of Plait, except PLAIT_CACHE_DIR."""
    return {
        name: value
        for name, value in os.environ.items()
        if name == "PLAIT_CACHE_DIR"
        or not (name in ("RANK", "WORLD_SIZE") or name.startswith(_LAUNCHER_PREFIXES))
    }


def _environment(variables):
    return clean_environment() | {k: str(v) for k, v in variables.items() if v is not None}


class Latch:
    """Opens for good once `arrive` has been called with each index below `count`.

    Make it before forking. It holds no lock, so a process may be killed while it uses the latch.
    """

    def __init__(self, count=1):
        self._fds = [os.eventfd(0) for _ in range(count)]

    def arrive(self, index=0):
        os.eventfd_write(self._fds[index], 1)

    def wait(self):
        for fd in self._fds:
            poller = select.poll()
            poller.register(fd, select.POLLIN)
            assert poller.poll(HANG_TIMEOUT * 1000), "a latch never opened"

    def __del__(self):
        for fd in self._fds:
            os.close(fd)


class Process:
    """Runs `function()` in a forked child, and keeps its result and what it printed.

    Without `capture` the child prints to this process's stdout and stderr, where capfd sees them.
    """

    def __init__(self, function, environment, label, *, capture=True):
        self.label = label
        self.exit_code = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._result = tempfile.TemporaryFile()  # noqa: SIM115
        self.pid = os.fork()
        if self.pid == 0:
            self._run(function, environment, capture)

    def _run(self, function, environment, capture):
        code = 1
        try:
            _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            gc.freeze()  # Collecting the parent's heap would stall the rank and copy its pages.
            if capture:
                os.dup2(self._log.fileno(), 1)
                os.dup2(self._log.fileno(), 2)
                sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1)
            faulthandler.enable(2)
            faulthandler.register(signal.SIGUSR2, 2)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            for name in os.environ.keys() - environment.keys():
                del os.environ[name]
            os.environ.update(environment)
            pickle.dump(function(), self._result)
            self._result.flush()
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def ended(self):
        if self.exit_code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid != 0:
                self.exit_code = os.waitstatus_to_exitcode(status)
        return self.exit_code is not None

    def failed(self):
        """Whether it has ended with an error. SIGKILL is none, because only tests send it."""
        return self.ended() and self.exit_code not in (0, -signal.SIGKILL)

    def send(self, signal_number):
        if not self.ended():
            os.kill(self.pid, signal_number)

    def kill(self):
        self.send(signal.SIGKILL)
        eventually(self.ended, f"{self.label} to die")

    def stop(self):
        self.send(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def output(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")

    def result(self):
        """What the function returned; None if the process was killed."""
        eventually(self.ended, f"{self.label} to end")
        assert not self.failed(), f"{self.label} ended with {self.exit_code}:\n{self.output()}"
        self._result.seek(0)
        return pickle.load(self._result) if self.exit_code == 0 else None

    def close(self):
        self.kill()
        self._log.close()
        self._result.close()


class Job:
    """The processes of one job. Leaving the `with` block kills those that still run.

    Each rank gets RANK, WORLD_SIZE and PLAIT_JOB, and `variables`, which may override those.
    """

    def __init__(self, size, *, capture=True, **variables):
        self.size = size
        self.processes = []
        self._capture = capture
        self._variables = {"WORLD_SIZE": size, "PLAIT_JOB": uuid.uuid4().hex, **variables}

    def fork(self, rank, function, *, host=None, **variables):
        """Runs `function()` with the variables of `rank`. A variable that is None stays unset.

        With `host`, one of hosts.cluster.virtual_hosts(), the process first enters that host.
        """

        def main():
            if host is not None:
                host.enter()
            return function()

        environment = _environment({"RANK": rank, **self._variables, **variables})
        process = Process(main, environment, f"rank {rank}", capture=self._capture)
        self.processes.append(process)
        return process

    def fork_all(self, main):
        """Runs `main(rank)` on every rank, and returns the processes."""
        return [self.fork(rank, partial(main, rank)) for rank in range(self.size)]

    def start(self, body):
        """Runs `body(world)` on every rank within `plait.init()`, and returns the processes."""

        def main(_rank):
            with init() as context:
                return body(context.world)

        return self.fork_all(main)

    def remove(self, process):
        """Kills the process if it still runs. `wait` and `results` then leave it out."""
        self.processes.remove(process)
        process.close()

    def wait(self, timeout=HANG_TIMEOUT, killed=None):
        """Waits for all processes. If one fails or hangs, shows what each printed.

        `killed` lists, by index, exactly the processes that must have died of SIGKILL. By default
        any may.
        """
        deadline = time.monotonic() + timeout
        while not all(process.ended() for process in self.processes):
            if any(process.failed() for process in self.processes):
                deadline = min(deadline, time.monotonic() + 1)
            if time.monotonic() > deadline:
                raise AssertionError(self.report())
            time.sleep(0.002)
        if any(process.failed() for process in self.processes):
            raise AssertionError(self.report())
        dead = [index for index, process in enumerate(self.processes) if process.exit_code != 0]
        assert killed is None or dead == sorted(killed), self.report()

    def results(self, timeout=HANG_TIMEOUT, killed=None):
        """Waits like `wait`, and returns each process's result; None for one that was killed."""
        self.wait(timeout, killed)
        return [process.result() for process in self.processes]

    def report(self):
        """What each process has printed, with the stacks of those that still run."""
        running = [process for process in self.processes if not process.ended()]
        for process in running:
            process.send(signal.SIGUSR2)
        if running:
            time.sleep(0.2)  # Gives them time to print their stacks for the report.
        return "".join(
            f"\n--- {p.label}: {'hung' if p in running else f'exit code {p.exit_code}'}\n"
            + p.output()
            for p in self.processes
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.close()


def run(size, body, **variables):
    """Runs `body(world)` on `size` ranks and returns their results."""
    with Job(size, **variables) as job:
        job.start(body)
        return job.results()


def on_ranks(size, **variables):
    """Runs the decorated function at once, and puts the ranks' results in its place."""
    return lambda body: run(size, body, **variables)


def run_commands(*commands, check=True, **variables):
    """Runs the commands side by side, and returns the exit status and the output of each.

    With `check`, a status other than 0 fails the test.
    """
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(_started(words, variables)) for words in commands]
        results = []
        for process in processes:
            output, _ = process.communicate(timeout=_COMMAND_TIMEOUT)
            assert not check or process.returncode == 0, output
            results.append((process.returncode, output))
        return results


def run_command(*words, **options):
    """Like `run_commands`, for one command."""
    return run_commands(words, **options)[0]


@contextlib.contextmanager
def _started(words, variables):
    with subprocess.Popen(
        list(map(str, words)),
        env=_environment(variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            # SIGTERM comes first, because it lets a launcher end its ranks.
            for number in (signal.SIGTERM, signal.SIGKILL):
                if process.returncode is None:
                    os.killpg(process.pid, number)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.communicate(timeout=HANG_TIMEOUT)


def held_resources():
    """Counts this process's file descriptors, threads and shared mappings."""
    gc.collect()
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "threads": len(list(Path("/proc/self/task").iterdir())),
        "mappings": sum("/memfd:" in line for line in maps),
    }


def assert_released(before):
    """Polls until no count exceeds `before`, because a joined thread stays listed for a moment."""
    eventually(
        lambda: all(count <= before[kind] for kind, count in held_resources().items()),
        f"resources to return to {before}",
        details=lambda: f", from {held_resources()}",
    )


def assert_usable(group):
    """Checks one all_reduce on the group. All members must call it."""
    x = np.full(3, group.rank + 1, np.int64)
    group.all_reduce(x)
    assert x.tolist() == [group.size * (group.size + 1) // 2] * 3
