"""`plait status`: what the ranks of this host's jobs are doing."""

import argparse
import json
import time
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.live import Live

from plait.cli import UsageError, positive_int
from plait.status._model import Job
from plait.status._query import query_jobs
from plait.status._stacks import Stack, query_stacks
from plait.status._trace import save_trace
from plait.status._view import render, render_saved_trace

_WATCH_SECONDS = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="look again each second, until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each look")
    parser.add_argument("--pid", type=positive_int, help="show only the jobs of this process")
    parser.add_argument("--stacks", action="store_true", help="group the ranks by Python stack")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="write the job's trace so far to FILE instead"
    )


def _look(args: argparse.Namespace) -> tuple[list[Job], list[list[Stack]]]:
    jobs = query_jobs(args.pid)
    return jobs, [query_stacks(job) if args.stacks else [] for job in jobs]


def _as_json(jobs: list[Job], stacks: list[list[Stack]]) -> str:
    objects = [
        asdict(job) | ({"stacks": list(map(asdict, found))} if found else {})
        for job, found in zip(jobs, stacks, strict=True)
    ]
    return json.dumps({"jobs": objects})


def _only_job(args: argparse.Namespace) -> Job:
    if args.watch or args.json or args.stacks:
        raise UsageError("--trace cannot be combined with --watch, --json or --stacks")
    jobs = query_jobs(args.pid)
    if not jobs:
        raise UsageError("no job of yours runs on this host")
    if len(jobs) > 1 and args.pid is None:
        raise UsageError(f"{len(jobs)} jobs run on this host; choose one with --pid")
    return max(jobs, key=lambda job: job.size)  # A process may be in several.


def run(args: argparse.Namespace) -> int:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    if args.trace is not None:
        job = _only_job(args)
        console.print(render_saved_trace(job, args.trace, save_trace(job, args.trace)))
        return 0
    if args.watch and console.is_terminal and not args.json:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(render(*_look(args)), refresh=True)
                time.sleep(_WATCH_SECONDS)
    while True:
        if args.json:
            print(_as_json(*_look(args)), flush=True)
        else:
            console.print(render(*_look(args)))
        if not args.watch:
            return 0
        time.sleep(_WATCH_SECONDS)
