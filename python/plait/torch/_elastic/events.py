"""What Elastic tells the program about its job."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Kind = Literal["joined", "left", "lost", "dropped", "left_out", "refused", "resumed"]


@dataclass(frozen=True)
class ElasticEvent:
    """A change in an elastic job, as `on_change` gets it.

    Attributes:
        kind: What happened.
        step: The step that the job is at.
        size: How many ranks train now.
        ranks: Those concerned. Ranks that are gone have the numbers that they had before.
        message: One line for a log.
    """

    __module__ = "plait.torch"

    kind: Kind
    step: int
    size: int
    ranks: tuple[int, ...]
    message: str

    def __str__(self) -> str:
        return self.message


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # The launcher that read this rank's output may be gone.
        sys.stderr.write(f"plait: {text}\n")


def warn(text: str) -> None:
    say(f"warning: {text}")


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"
