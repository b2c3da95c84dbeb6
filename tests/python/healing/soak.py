"""Kills, stops, adds and cuts off the ranks of an elastic job, and checks that no bit changes.

    PYTHONPATH=tests/python python -m healing.soak [--faults 1000] [--hosts 3] [--seed 0]

A seed fixes the faults, their victims and their delays; the scheduler decides the rest.
"""

import argparse
import collections
import contextlib
import random
import signal
import sys
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path

import torch._dynamo  # noqa: F401 - an optimiser imports it, and each forked rank would.

from healing import checks
from healing.log import Log
from healing.training import PHASES, train
from hosts.cluster import virtual_hosts
from ranks import Job, eventually

RECOVERY_TIMEOUT = 120  # Seconds within which all ranks must train together again.
SHARD_SECONDS = 0.01
HOST_TIMEOUT = 3


class Soak:
    """Injects the faults, and keeps one process in each slot by replacing those that end."""

    def __init__(self, job, hosts, folder, log, seed):
        self.counts = collections.Counter()
        self.steps = []
        self._job, self._hosts, self._folder, self._log = job, hosts, folder, log
        self._rng = random.Random(seed)
        self._slots = range(2 * len(hosts) if hosts else job.size)
        self._processes = {}
        self._planned = []  # Times and actions.
        self._stepping = set()  # The processes that have lately made a step with all others.
        self._leaving = set()  # The processes that have got SIGTERM.
        self._phases = {}  # For each phase, the pid that last began it.
        self._may_end = False  # The present faults may leave the job without a majority.
        self._has_resumed = False
        self._recent_faults = []  # Since the last recovery. A failure lists them.
        for slot in self._slots:
            self._start(slot)

    def _start(self, slot):
        joins_only = slot >= self._job.size
        self._processes[slot] = self._job.fork(
            0 if joins_only else slot,
            partial(train, self._log, 10**9, self._folder, SHARD_SECONDS),
            host=self._hosts[slot // 2] if self._hosts else None,
            PLAIT_JOIN_ONLY=int(joins_only),
        )
        self.counts["join"] += 1

    def _plan(self, seconds, action):
        self._planned.append((time.monotonic() + seconds, action))

    def _poll(self):
        for pid, kind, words in self._log.read():
            if kind == "step":
                self.steps.append(step := checks.Step(pid, *map(int, words)))
                if step.size == len(self._slots):
                    self._stepping.add(pid)
            elif kind == "phase":
                self._phases[words[0]] = pid
            elif words[0] == "resumed":
                assert self._may_end, f"the job lost its state{self._details()}"
                self._has_resumed = True
            elif words[0] == "left_out":
                self.counts["ranks left out"] += 1
        for slot, process in list(self._processes.items()):
            if process.ended():
                # A rank that is still starting has no handler for SIGTERM.
                is_expected = process.pid in self._leaving and process.exit_code == -signal.SIGTERM
                has_failed = process.failed() and not is_expected
                assert self._may_end or not has_failed, f"a rank failed{self._details()}"
                self._leaving.discard(process.pid)
                del self._processes[slot]
                self._job.remove(process)
                self._plan(self._rng.choice([0, 0.05, 0.3]), partial(self._start, slot))
        for entry in [entry for entry in self._planned if entry[0] <= time.monotonic()]:
            self._planned.remove(entry)
            entry[1]()

    def _await(self, condition, what):
        def holds():
            self._poll()
            return condition()

        eventually(holds, what, timeout=RECOVERY_TIMEOUT, details=self._details)

    def _details(self):
        return f", after {', '.join(self._recent_faults)}{self._job.report()}"

    def await_recovery(self):
        def has_recovered():
            if self._planned or self._leaving:
                self._stepping.clear()
            pids = {each.pid for each in self._processes.values()}
            return len(self._stepping & pids) == len(self._slots)

        self._stepping.clear()
        self._await(has_recovered, "all ranks to train together")
        self.counts["resumed from a checkpoint"] += self._has_resumed
        self._may_end, self._has_resumed, self._recent_faults = False, False, []

    def _signal(self, slot, number):
        if slot in self._processes:
            process = self._processes[slot]
            process.kill() if number == signal.SIGKILL else process.send(number)
            if number == signal.SIGTERM:
                self._leaving.add(process.pid)

    def _inject(self, kind, slot):
        self.counts[kind] += 1
        seconds = self._rng.choice([0.05, 0.5, 2, 4.5])
        self._recent_faults.append(
            f"{kind} of slot {slot} for {seconds} s at {time.monotonic():.2f}"
        )
        if kind == "stop":
            self._signal(slot, signal.SIGSTOP)
            self._plan(seconds, partial(self._signal, slot, signal.SIGCONT))
        elif kind == "partition":
            heal = partial(self._heal, time.monotonic())
            self._hosts.cut(self._hosts[slot // 2])
            self._plan(seconds, heal)
        else:
            self._signal(slot, signal.SIGKILL if kind == "kill" else signal.SIGTERM)

    def _heal(self, cut_at):
        self._hosts.heal()
        # Some links have then timed out and others have not, which can split the majority too.
        self._may_end |= HOST_TIMEOUT / 2 < time.monotonic() - cut_at < 1.5 * HOST_TIMEOUT

    def _await_phase(self, phase):
        """Waits until a process begins the phase. Returns its slot, or None if it has ended."""
        if phase in ("join", "copy"):
            leaver = self._rng.choice(self._slots[:-1])
            pid = self._processes[leaver].pid
            self._signal(leaver, signal.SIGTERM)
            self._await(lambda: self._pid_of(leaver) not in (pid, None), "a rank to be replaced")
        self._phases.clear()
        self._await(lambda: phase in self._phases, f"a {phase}")
        return next((s for s in self._slots if self._pid_of(s) == self._phases[phase]), None)

    def _pid_of(self, slot):
        return self._processes[slot].pid if slot in self._processes else None

    def disturb(self):
        """Injects one or two faults, and returns how many. It never kills the last slot."""
        rng = self._rng
        kinds = ["kill"] * 4 + ["stop", "stop", "SIGTERM"] + ["partition"] * 2 * bool(self._hosts)
        faults = [rng.choice(kinds) for _ in range(rng.choice([1, 1, 2]))]
        phase = rng.choice([None, *PHASES])
        self._recent_faults.append(f"phase {phase}")
        self._may_end = "partition" in faults and len(faults) > 1
        self.counts[f"during a {phase}" if phase else "at any moment"] += len(faults)
        self.counts["two at once"] += len(faults) > 1
        actor = self._await_phase(phase) if phase else None
        time.sleep(rng.uniform(0, 0.003 if phase else 0.05))
        for kind in faults:
            slots = self._slots if kind in ("stop", "partition") else self._slots[:-1]
            self._inject(
                kind, actor if actor in slots and rng.random() < 0.5 else rng.choice(slots)
            )
            time.sleep(rng.choice([0, 0.002, 0.02]))
        self._poll()  # Steps that were logged before the faults must not count.
        self.await_recovery()
        return len(faults)

    def kill_all(self):
        self._await_phase("save")
        self._may_end = True
        self.counts["whole job killed during a save"] += 1
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for slot in self._slots:
                self._signal(slot, number)
        self.await_recovery()


def run(faults, host_count, seed):
    """Returns the problems, and a summary."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context(contextlib.closing(Log(folder / "log")))
        hosts = stack.enter_context(virtual_hosts(host_count)) if host_count > 1 else None
        variables = {"PLAIT_JOIN": uuid.uuid4().hex, "PLAIT_SECRET": uuid.uuid4().hex}
        if hosts:
            variables["PLAIT_JOIN"] = ",".join(host.name for host in hosts) + ":29400"
        with Job(1 if hosts else 5, PLAIT_HOST_TIMEOUT=HOST_TIMEOUT, **variables) as job:
            soak = Soak(job, hosts, folder / "checkpoints", log, seed)
            soak.await_recovery()
            done = 0
            while done < faults:
                done += soak.disturb()
            problems, resources = checks.growth(soak.steps)
            for _ in range(1 + faults // 100):
                soak.kill_all()

        log.read()
        with Job(1) as job:
            job.fork(0, partial(train, log, max(each.step for each in soak.steps) + 1))
            job.wait(timeout=3600)
        reference = [checks.Step(pid, *map(int, words)) for pid, _, words in log.read()]
    problems = problems if faults >= 100 else []  # A short run is all warm-up.
    problems += checks.wrong_bits(soak.steps, reference) + checks.second_jobs(soak.steps)
    counts = ", ".join(f"{name}: {count}" for name, count in sorted(soak.counts.items()))
    return problems, f"{done} faults in {len(reference):,} steps; {counts}; {resources}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--hosts", type=int, default=1, help="network namespaces, if more than 1")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    problems, summary = run(options.faults, options.hosts, options.seed)
    print(*problems, summary, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
