"""What Elastic tells the program about its job."""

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
