"""`plait demo --chaos`: a calm run, a run in which ranks are killed, and their weights compared.

The launcher has the main thread. A second thread follows the ranks' journal, shows it and kills.
"""

import contextlib
import os
import signal
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from rich.console import Console

from plait._text import counted
from plait.demo._chaos_plan import SHARDS, Round, count_rounds, plan_rounds
from plait.demo._chaos_view import RunView
from plait.demo._journal import Entry, Journal
from plait.launch._job import run_job
from plait.launch._joining import NO_JOINING, join_variables
from plait.launch._plan import Job, RestartPolicy

_POLL_S = 0.02


class _FaultInjector:
    """Kills each round's victims once those of the round before are back."""

    def __init__(self, rounds: Sequence[Round], view: RunView) -> None:
        self.hashes: set[str] = set()
        self.kills = self.returns = 0
        self._rounds, self._view = list(rounds), view
        self._pids: dict[int, int] = {}
        self._killed_at: dict[int, float] = {}  # For the ranks that are away.
        self._step = 0

    def follow(self, journal: Journal, ended: threading.Event) -> None:
        try:
            while True:
                is_last = ended.wait(_POLL_S)
                for entry in journal.read():
                    self._on_entry(entry)
                if is_last:
                    return
                self._kill_if_due()
                self._view.refresh()
        except BaseException:
            if not ended.is_set():
                os.kill(os.getpid(), signal.SIGTERM)  # The launcher then ends the ranks.
            raise

    def _on_entry(self, entry: Entry) -> None:
        if entry.kind == "done":
            self.hashes.add(entry.value)
        if entry.kind != "step":
            return
        if entry.rank in self._killed_at and entry.pid != self._pids[entry.rank]:
            self.returns += 1
            away_s = time.monotonic() - self._killed_at.pop(entry.rank)
            self._view.show_return(entry.rank, entry.pid, entry.step, away_s)
        self._pids[entry.rank] = entry.pid
        self._step = max(self._step, entry.step)
        self._view.show_step(entry.rank, entry.step, float(entry.value))

    def _kill_if_due(self) -> None:
        if not self._rounds or self._killed_at or self._step < self._rounds[0].kill_step:
            return
        if not self._pids.keys() >= set(self._rounds[0].victims):
            return
        for rank in self._rounds.pop(0).victims:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pids[rank], signal.SIGKILL)
            self.kills += 1
            self._killed_at[rank] = time.monotonic()
            self._view.show_kill(rank, self._pids[rank], self._step + 1)


def _run(
    command: Sequence[str], ranks: int, steps: int, rounds: int, console: Console
) -> tuple[int, _FaultInjector]:
    # The bits depend on the number of threads, so both runs have the same.
    env = {"OMP_NUM_THREADS": "1", **NO_JOINING} | join_variables({}, None, None, rounds > 0)
    restart = RestartPolicy(announce=False) if rounds else None
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile())
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        journal = stack.enter_context(contextlib.closing(Journal(path)))
        view = stack.enter_context(RunView(console, ranks, steps))
        injector, ended = _FaultInjector(plan_rounds(rounds, ranks, steps), view), threading.Event()
        following = stack.enter_context(ThreadPoolExecutor(1)).submit(
            injector.follow, journal, ended
        )
        try:
            words = [*command, path, str(rounds)]
            status = run_job(Job(words, ranks, env=env, bind=False, restart=restart))
        finally:
            ended.set()
        following.result()
    return status, injector


def compare(calm: set[str], chaos: set[str], console: Console) -> int:
    """Prints the ranks' hashes of both runs, and returns the exit status."""
    console.print("\n[bold]SHA-256 of the weights[/]")
    for name, hashes in (("calm", calm), ("chaos", chaos)):
        for each in sorted(hashes) or ["none"]:
            console.print(f"  {name:6}{each}")
    if len(calm) == 1 and calm == chaos:
        console.print("[bold green]The weights are the same, bit for bit.[/]")
        return 0
    console.print("[bold red]The weights differ.[/]")
    return 1


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True
        raise BrokenPipeError  # `plait` ends quietly on that, with the usual status.


def run_chaos(command: Sequence[str], ranks: int, steps: int) -> int:
    """`command` starts one rank, given the journal's path and the number of rounds."""
    console = _Console(highlight=False, soft_wrap=True)
    console.print(
        f"Training a GPT twice with plait.torch.Elastic: {steps} steps of {SHARDS} shards"
    )
    console.print(f"\n[bold]Calm:[/] {counted(ranks - 1, 'rank')}, left in peace")
    status, calm = _run(command, ranks - 1, steps, 0, console)
    if status != 0:
        return status
    console.print(f"\n[bold]Chaos:[/] {ranks} ranks, killed with SIGKILL and started again")
    status, chaos = _run(command, ranks, steps, count_rounds(steps), console)
    if status != 0:
        return status
    console.print(f"{counted(chaos.kills, 'kill')}, {counted(chaos.returns, 'return')}")
    return compare(calm.hashes, chaos.hashes, console)
