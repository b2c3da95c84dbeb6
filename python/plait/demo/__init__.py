"""`plait demo`: trains a small character-level GPT with DDP, or with Elastic while it kills ranks.

Only the ranks import PyTorch.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

from plait.cli import UsageError, positive_int
from plait.demo._chaos_plan import MIN_STEPS
from plait.demo._recipe import BATCH_SIZE
from plait.demo._text import builtin_text, read_text
from plait.launch import run_ranks
from plait.launch._joining import NO_JOINING

__all__: list[str] = []

_RANKS, _STEPS = 2, 600
_CHAOS_RANKS, _CHAOS_STEPS = 3, 240


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--chaos",
        action="store_true",
        help="kill ranks during the training, and compare the weights with those of a calm run",
    )
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="text to learn, in UTF-8 or UTF-16 (default: Python's own help topics)",
    )
    parser.add_argument(
        "--ranks",
        type=positive_int,
        metavar="N",
        help=f"processes, at most {BATCH_SIZE} (default: {_RANKS}, or {_CHAOS_RANKS} with --chaos)",
    )
    parser.add_argument(
        "--steps",
        type=positive_int,
        metavar="N",
        help=f"training steps (default: {_STEPS}, or {_CHAOS_STEPS} with --chaos)",
    )


def run(args: argparse.Namespace) -> int:
    ranks = args.ranks or (_CHAOS_RANKS if args.chaos else _RANKS)
    steps = args.steps or (_CHAOS_STEPS if args.chaos else _STEPS)
    if ranks > BATCH_SIZE:
        raise UsageError(f"--ranks is {ranks}, but a batch has only {BATCH_SIZE} rows to share")
    if args.chaos and ranks < 2:
        raise UsageError("--chaos needs at least 2 ranks, so that one survives")
    if args.chaos and steps < MIN_STEPS:
        raise UsageError(f"--chaos needs at least {MIN_STEPS} steps, so that a rank can return")
    text = builtin_text() if args.text is None else read_text(args.text)
    if importlib.util.find_spec("torch") is None:
        raise UsageError(f"the demo needs PyTorch: run `{sys.executable} -m pip install torch`")
    # The ranks read a copy, as the user's file may be a pipe. It is unnamed, so none is left.
    with tempfile.TemporaryFile() as copy:
        copy.write(text.encode())
        copy.flush()
        path = f"/proc/{os.getpid()}/fd/{copy.fileno()}"
        # Unlike -m, this keeps files in the current folder from hiding modules such as `random`.
        script = str(Path(__file__).with_name("_rank.py"))
        command = [sys.executable, script, path, str(steps)]
        if args.chaos:
            from plait.demo._chaos import run_chaos

            return run_chaos(command, ranks, steps)
        return _launch(command, ranks)


def _launch(command: list[str], ranks: int) -> int:
    env = {"GLOO_SOCKET_IFNAME": "lo"}  # Else Gloo needs a host name that resolves.
    status = run_ranks(command, ranks, prefix=False, env=env | NO_JOINING)
    if status != 0 and os.isatty(1):
        os.write(1, b"\x1b[?25h\n")  # Show the cursor, which an unfinished progress bar leaves off.
    return status
