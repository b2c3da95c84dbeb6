"""How a rank ended, and which rank's failure caused the others'."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# How Plait, Gloo and PyTorch's store say that another rank went away.
_LOST_PEER = re.compile(
    rb"PeerError|rank \d+ \([^()]*pid \d+\)|gloo.*(?:by peer|Broken pipe)|DistNetworkError"
)


@dataclass(frozen=True)
class Exit:
    rank: int
    pid: int  # 0 for a replacement that could not be started.
    returncode: int  # Minus the signal's number, if one ended the rank.

    @property
    def status(self) -> int:
        """As a shell would give it."""
        return self.returncode if self.returncode >= 0 else 128 - self.returncode

    def __str__(self) -> str:
        if not self.pid:
            return f"rank {self.rank} could not be started"
        who = f"rank {self.rank} (pid {self.pid})"
        if self.returncode >= 0:
            return f"{who} exited with code {self.returncode}"
        number = -self.returncode
        name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
        return f"{who} was killed by {name}"


def first_failure(exits: Sequence[Exit], stderr_tails: Mapping[int, bytes]) -> Exit | None:
    """Picks from `exits`, oldest first, given the end of each rank's standard error.

    The order alone can mislead: a failing rank closes its connections and then takes a while to
    exit, so the ranks that fail because they lost it often exit sooner.
    """
    failures = [ended for ended in exits if ended.returncode != 0]
    causes = [
        ended for ended in failures if not _LOST_PEER.search(stderr_tails.get(ended.rank, b""))
    ]
    return next(iter(causes or failures), None)
