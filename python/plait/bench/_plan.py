"""The benchmark's plan and its results, and how sizes are parsed and printed."""

import argparse
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

OPS = (
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
    "barrier",
    "send_recv",
)
OPS_WITH_PARTS = ("all_gather", "gather", "scatter", "reduce_scatter", "all_to_all")
ELEMENT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "int32": 4, "int64": 8}

_UNITS = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "B": 1}


@dataclass(frozen=True)
class Plan:
    ranks: int
    ops: Sequence[str]
    dtypes: Sequence[str]
    sizes: Sequence[int]  # In bytes, of the larger buffer: all ranks' parts together.
    rounds: int
    use_torch: bool


@dataclass(frozen=True)
class Result:
    library: str
    op: str
    dtype: str
    ranks: int
    size_bytes: int
    round_seconds: Sequence[float]  # For each round, the median of the slowest rank's times.

    @property
    def seconds(self) -> float:
        return statistics.median(self.round_seconds)

    @property
    def bus_bytes_per_second(self) -> float:
        """The rate that a rank's link would need, which compares across rank counts."""
        foreign = (self.ranks - 1) / self.ranks
        factor = foreign if self.op in OPS_WITH_PARTS else 1
        return (2 * foreign if self.op == "all_reduce" else factor) * self.size_bytes / self.seconds


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+) *(?:([KMG])(?:iB)?|B)?", text.strip(), re.IGNORECASE)
    if not match or int(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"expected a size such as 8, 4KiB or 25MiB, got {text!r}")
    return int(match[1]) * _UNITS[f"{match[2].upper()}iB" if match[2] else "B"]


def parse_sizes(text: str) -> list[int]:
    return sorted({parse_size(word) for word in text.split(",")})


def names_from(choices: Sequence[str]) -> Callable[[str], list[str]]:
    """An argparse type for a list such as `a,b`, or `all`."""

    def parse(text: str) -> list[str]:
        names = choices if text == "all" else [word.strip() for word in text.split(",")]
        for name in names:
            if name not in choices:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(choices)}")
        return list(dict.fromkeys(names))

    return parse


def format_size(size_bytes: int) -> str:
    unit = next((name for name, scale in _UNITS.items() if size_bytes % scale == 0), "B")
    return f"{size_bytes // _UNITS[unit]} {unit}" if size_bytes else "-"


def format_number(value: float) -> str:
    """At least three significant digits from 1 up, and never an exponent."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
