"""Starts a command as several ranks on this host: `plait run`, and `run_ranks` under it."""

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from plait.cli import UsageError, positive_int
from plait.launch._exec_rank import exec_rank, under_launcher
from plait.launch._job import run_job
from plait.launch._joining import join_variables
from plait.launch._plan import Job, RestartPolicy

__all__ = ["run_ranks"]


def run_ranks(
    command: Sequence[str],
    ranks: int,
    *,
    prefix: bool = True,
    env: Mapping[str, str] | None = None,
    restart: bool = False,
    max_restarts: int | None = None,
    listen: str | None = None,
    join: str | None = None,
) -> int:
    """Runs `command` as `ranks` processes, as `plait run` does, and returns its exit status.

    The ranks get this process's environment, then `env`, then the launcher's variables. With
    `prefix=False` they write straight to this process's standard output and error. A call on
    the main thread forwards signals to the ranks for as long as it lasts. `restart`,
    `max_restarts`, `listen` and `join` are the options of those names.

    >>> run_ranks(["train.py", "--epochs", "3"], 4)
    0
    """
    if isinstance(command, str) or not command:
        raise ValueError(f"command must be a list of one or more words, got {command!r}")
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1, got {ranks}")
    if max_restarts is not None and not restart:
        raise ValueError("max_restarts needs restart=True")
    if max_restarts is not None and (not isinstance(max_restarts, int) or max_restarts < 1):
        raise ValueError(f"max_restarts must be a whole number from 1 up, got {max_restarts!r}")
    env = dict(env or {})
    env |= join_variables({**os.environ, **env}, listen, join, restart)
    policy = _restart_policy(restart, max_restarts)
    return run_job(Job(command, ranks, prefix=prefix, env=env, restart=policy))


def _restart_policy(restart: bool, max_restarts: int | None) -> RestartPolicy | None:
    return RestartPolicy(limit=max_restarts or RestartPolicy.limit) if restart else None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-n N] [options] COMMAND [ARGUMENT ...]"
    parser.add_argument(
        "-n",
        "--ranks",
        type=positive_int,
        metavar="N",
        help="ranks to start; leave it out under mpirun or srun",
    )
    parser.add_argument(
        "--keep-going", action="store_true", help="when a rank fails, let the others continue"
    )
    parser.add_argument(
        "--restart", action="store_true", help="replace ranks that die, until one exits with 0"
    )
    parser.add_argument(
        "--max-restarts",
        type=positive_int,
        metavar="N",
        help="restarts in a row of a rank that fails soon after each start "
        f"(default: {RestartPolicy.limit})",
    )
    parser.add_argument(
        "--listen",
        metavar="WHERE",
        help="take newcomers at a name or HOST[,HOST...]:PORT, and join a job that runs there",
    )
    parser.add_argument(
        "--join", metavar="WHERE", help="add the ranks to the job there, and never start one"
    )
    parser.add_argument("--no-bind", action="store_true", help="do not bind ranks to cores")
    parser.add_argument(
        "--no-prefix", action="store_true", help="let ranks write straight to the output"
    )
    parser.add_argument(
        "--replace-gloo", action="store_true", help="use Plait wherever PyTorch would use Gloo"
    )
    parser.add_argument(
        "--guard", action="store_true", help="check the calls of any PyTorch backend, such as NCCL"
    )
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write a timeline of all ranks")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="a program, or a .py file to run with this Python, and its arguments",
    )


def _guard_setting() -> str:
    """Keeps a mode that the environment has chosen."""
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        raise UsageError(
            "--guard needs PyTorch to load its plugins, which TORCH_DEVICE_BACKEND_AUTOLOAD turns "
            "off; call plait.torch.guard() in the script instead"
        )
    setting = os.environ.get("PLAIT_GUARD") or "0"
    return "1" if setting == "0" else setting


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if args.ranks is None and not under_launcher():
        raise UsageError("-n is required, unless mpirun or srun has started this process")
    if not command:
        count = f" -n {args.ranks}" if args.ranks else ""
        raise UsageError(f"nothing to run: add a command, as in `plait run{count} x.py`")
    if args.max_restarts and not args.restart:
        raise UsageError("--max-restarts needs --restart")
    if args.restart and args.ranks is None:
        raise UsageError(
            "--restart needs -n: have mpirun or srun start one `plait run -n N` on each host"
        )
    try:
        env = join_variables(os.environ, args.listen, args.join, args.restart, dashes="--")
    except ValueError as error:
        raise UsageError(str(error)) from None
    if args.replace_gloo:
        env["PLAIT_REPLACE_GLOO"] = "1"
    if args.guard:
        env["PLAIT_GUARD"] = _guard_setting()
    if args.trace:
        env["PLAIT_TRACE"] = str(args.trace.absolute())
    if args.ranks is None:
        if args.keep_going:
            raise UsageError("--keep-going needs -n: without it, the launcher decides that")
        return exec_rank(command, env)
    return run_job(
        Job(
            command,
            args.ranks,
            prefix=not args.no_prefix,
            env=env,
            bind=not args.no_bind,
            keep_going=args.keep_going,
            restart=_restart_policy(args.restart, args.max_restarts),
        )
    )
