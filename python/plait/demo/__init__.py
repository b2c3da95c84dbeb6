"""`plait demo`: trains a small character-level GPT with DDP. Only the ranks import PyTorch."""

import argparse
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

from plait.cli import UsageError, positive_int
from plait.demo._recipe import BATCH_SIZE
from plait.demo._text import builtin_text, read_text
from plait.launch import run_ranks

__all__: list[str] = []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="text to learn, in UTF-8 or UTF-16 (default: Python's own help topics)",
    )
    parser.add_argument(
        "--ranks",
        type=positive_int,
        default=2,
        metavar="N",
        help=f"processes, at most {BATCH_SIZE} (default: %(default)s)",
    )
    parser.add_argument(
        "--steps",
        type=positive_int,
        default=600,
        metavar="N",
        help="training steps (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    if args.ranks > BATCH_SIZE:
        raise UsageError(
            f"--ranks is {args.ranks}, but a batch has only {BATCH_SIZE} rows to share"
        )
    text = builtin_text() if args.text is None else read_text(args.text)
    if importlib.util.find_spec("torch") is None:
        raise UsageError(f"the demo needs PyTorch: run `{sys.executable} -m pip install torch`")
    return _launch(text, args.ranks, args.steps)


def _launch(text: str, ranks: int, steps: int) -> int:
    # The ranks read a copy, as the user's file may be a pipe. It is unnamed, so none is left.
    with tempfile.TemporaryFile() as copy:
        copy.write(text.encode())
        copy.flush()
        path = f"/proc/{os.getpid()}/fd/{copy.fileno()}"
        # Unlike -m, this keeps files in the current folder from hiding modules such as `random`.
        script = str(Path(__file__).with_name("_rank.py"))
        status = run_ranks(
            [sys.executable, script, path, str(steps)],
            ranks,
            prefix=False,
            env={"GLOO_SOCKET_IFNAME": "lo"},  # Else Gloo needs a host name that resolves.
        )
    if status != 0 and os.isatty(1):
        os.write(1, b"\x1b[?25h\n")  # Show the cursor, which an unfinished progress bar leaves off.
    return status
