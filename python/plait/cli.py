"""The `plait` command.

A subcommand is a module with `add_arguments(parser)` and `run(args) -> int`. Only the one that
was asked for is imported, so that each starts quickly and may import this module.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import plait

__all__ = ["UsageError", "main"]

_SUBCOMMANDS = {
    "demo": ("plait.demo", "train a small GPT on several ranks"),
    "run": ("plait.launch", "start a command as several ranks on this host"),
    "status": ("plait.status", "show what the ranks of this host's jobs are doing"),
    "inspect": ("plait.ps._inspect", "list and verify a checkpoint of the parameter server"),
    "bench": ("plait.bench", "measure latency and bandwidth beside Gloo"),
    "doctor": ("plait.doctor", "check this installation, and build the PyTorch adapter"),
}


class UsageError(Exception):
    """A user's mistake: `main` prints it as one line and exits with status 2."""


def positive_int(text: str) -> int:
    """An argparse type for counts."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


class _PrintVersion(argparse.Action):
    """Looks the version up only on request, because that loads the native library."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print("plait", plait.__version__)
        parser.exit()


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later option shares its letters.
        super().__init__(allow_abbrev=False, **options)
        self.add_argument(
            "--version",
            action=_PrintVersion,
            nargs=0,
            default=argparse.SUPPRESS,
            help="show Plait's version and exit",
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


class _PrintCmakeDir(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(plait.cmake_dir())
        parser.exit()


def _dispatch(argv: Sequence[str]) -> int:
    parser = _Parser(prog="plait", description="Checked, fast collectives for training.")
    parser.add_argument(
        "--cmake-dir",
        action=_PrintCmakeDir,
        nargs=0,
        default=argparse.SUPPRESS,
        help="show the folder that find_package(plait) needs as plait_DIR, and exit",
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    chosen = next((word for word in argv if not word.startswith("-")), None)
    for name, (package, summary) in _SUBCOMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = subparsers.add_parser(name, help=summary, description=description)
        if name == chosen:
            module = importlib.import_module(package)
            module.add_arguments(subparser)
            subparser.set_defaults(_run=module.run)
    args = parser.parse_args(argv)
    if "_run" not in args:
        parser.error(f"choose a command: {', '.join(_SUBCOMMANDS)}")
    return int(args._run(args))


def _open_standard_streams() -> None:
    """Fills any of descriptors 0 to 2 that is closed, before a pipe or socket lands there."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, by default `sys.argv[1:]`, and returns its exit status."""
    _open_standard_streams()
    try:
        try:
            return _dispatch(sys.argv[1:] if argv is None else argv)
        finally:
            print(end="", flush=True)  # Notice a closed pipe here, not at the interpreter's exit.
    except UsageError as error:
        print("plait:", *str(error).splitlines(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The interpreter flushes once more.
        return 128 + signal.SIGPIPE
