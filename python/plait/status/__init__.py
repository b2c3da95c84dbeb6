"""`plait status`: what the ranks on this host are doing."""

import argparse
import json
import time
from dataclasses import asdict

from rich.console import Console
from rich.live import Live

from plait.cli import positive_int
from plait.status._query import Job, query_jobs
from plait.status._view import render

_WATCH_SECONDS = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="look again each second, until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each look")
    parser.add_argument("--pid", type=positive_int, help="show only the jobs of this process")


def _jobs_of(pid: int | None) -> list[Job]:
    return [
        job for job in query_jobs() if pid is None or any(rank.pid == pid for rank in job.ranks)
    ]


def run(args: argparse.Namespace) -> int:
    console = Console(highlight=False)
    if args.watch and console.is_terminal and not args.json:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(render(_jobs_of(args.pid)), refresh=True)
                time.sleep(_WATCH_SECONDS)
    if not console.is_terminal:
        console.width = 200
    while True:
        jobs = _jobs_of(args.pid)
        if args.json:
            print(json.dumps({"jobs": [asdict(job) for job in jobs]}), flush=True)
        else:
            console.print(render(jobs))
        if not args.watch:
            return 0
        time.sleep(_WATCH_SECONDS)
