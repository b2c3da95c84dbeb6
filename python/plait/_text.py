"""Wording that messages share, and their way to the terminal."""

import contextlib
import sys
from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` with Python's escapes in place of control codes and other unprintable characters."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str, plural_ending: str = "s") -> str:
    """Such as "1 rank" and "1,024 ranks"."""
    return f"{count:,} {noun}{'' if count == 1 else plural_ending}"


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def say(text: str) -> None:
    """Writes one line to standard error."""
    with contextlib.suppress(OSError):  # The launcher that read this rank's output may be gone.
        sys.stderr.write(f"plait: {text}\n")
        sys.stderr.flush()


def warn(text: str) -> None:
    say(f"warning: {text}")
