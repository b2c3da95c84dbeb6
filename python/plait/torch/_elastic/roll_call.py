"""The roll call, in which members compare their positions, and what follows from it.

It is the first collective of every new group. All members see the same records, and decide() reads
nothing else, so their next calls pair up.
"""

import hashlib
import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

NO_STATE = -1

RECORD = np.dtype(
    [
        ("process", "<u8"),  # Random.
        ("host", "<u8"),
        ("label", "S64"),  # For messages.
        ("description", "<u8"),  # A hash.
        ("step", "<i8"),  # Or NO_STATE.
        ("timeouts", "<f8", 3),
        ("in_step", "?"),  # The program is in the loop's body, so its state cannot be copied.
        ("is_new", "?"),  # It has not yet trained with the others, or not since it was left out.
        ("knows_job", "?"),  # It has seen a running job.
        ("timed_out", "?"),
    ]
)


def digest(value: Any) -> int:
    text = json.dumps(value).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def new_record(description: Any) -> NDArray[Any]:
    record = np.zeros(1, RECORD)
    record["process"] = int.from_bytes(os.urandom(8), "little")
    record["host"] = digest(_host())
    record["label"] = f"pid {os.getpid()} on {socket.gethostname()}".encode(errors="replace")
    record["description"] = digest(description)
    return record


def _host() -> list[str]:
    """Processes share memory if they have one kernel and one network namespace."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return [boot, str(Path("/proc/self/ns/net").readlink())]
    except OSError:
        return [socket.gethostname()]


@dataclass(frozen=True)
class Resume:
    """No member has the state."""


@dataclass(frozen=True)
class FinishStep:
    """The `team` finishes the step that it is in. The others wait in the next roll call."""

    team: list[int]


@dataclass(frozen=True)
class Copy:
    """Each key gets the state from its value. Another roll call follows."""

    sources: dict[int, int]


@dataclass(frozen=True)
class Train:
    """All members are at the same step."""


def decide(
    steps: list[int], in_step: list[bool], hosts: list[int]
) -> Resume | FinishStep | Copy | Train:
    newest, ranks = max(steps), range(len(steps))
    if newest == NO_STATE:
        return Resume()
    # A collective can succeed on some members and fail on others, which are still in backward().
    oldest = min((steps[rank] for rank in ranks if in_step[rank]), default=newest)
    if oldest < newest:
        return FinishStep([rank for rank in ranks if in_step[rank] and steps[rank] == oldest])
    holders = [rank for rank in ranks if steps[rank] == newest]
    if len(holders) == len(steps):
        return Train()
    if sources := [rank for rank in holders if not in_step[rank]]:
        return Copy(_pair([rank for rank in ranks if steps[rank] < newest], sources, hosts))
    return FinishStep(holders)


def _pair(receivers: list[int], sources: list[int], hosts: list[int]) -> dict[int, int]:
    """The state crosses to each host once, and the hosts that have it double in each round."""
    local: dict[int, list[int]] = {}
    for source in sources:
        local.setdefault(hosts[source], []).append(source)
    senders = [ranks[-1] for ranks in local.values()]
    pairs, served = {}, set()
    for turn, receiver in enumerate(receivers):
        if neighbours := local.get(hosts[receiver]):
            pairs[receiver] = neighbours[turn % len(neighbours)]
        elif senders and hosts[receiver] not in served:
            pairs[receiver] = senders.pop()
            served.add(hosts[receiver])
    return pairs
