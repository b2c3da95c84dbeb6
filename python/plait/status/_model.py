"""What `plait status` knows of a job. The fields are the keys of its JSON."""

from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass
class Rank:
    rank: int
    pid: int | None = None
    state: str = "silent"  # Or running, waiting, failed, stopped, dead, left, unreachable.
    host: str = ""
    role: str = ""
    groups: list[Json] = field(default_factory=list)
    collectives: int = 0
    # All its pending operations: those that block a thread first, then the longest-waiting.
    waits: list[Json] = field(default_factory=list)
    local: bool = True  # It runs on this host.

    @property
    def has_answered(self) -> bool:
        return self.state in ("running", "waiting", "failed")

    def awaited(self) -> set[int]:
        return {rank for wait in self.waits for rank in wait["missing"]}


@dataclass
class Edge:
    """One step of a cycle: `rank` waits for the rank `waits_for`, in the call that follows."""

    rank: int
    waits_for: int
    call: str
    subject: str
    group: str | None
    call_site: str
    seconds: float


@dataclass
class Job:
    id: str
    size: int
    ranks: list[Rank] = field(default_factory=list)
    stragglers: list[int] = field(default_factory=list)  # Awaited, and waiting for nobody.
    deadlocked: list[int] = field(default_factory=list)  # Waiting for one another.
    cycles: list[list[Edge]] = field(default_factory=list)


def has_fields(value: Any, **types: Any) -> bool:
    """Whether `value` is a JSON object with those keys, and values of those types."""
    return isinstance(value, dict) and all(
        key in value and isinstance(value[key], kind) for key, kind in types.items()
    )
