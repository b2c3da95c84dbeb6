"""A measured figure beside its target, and tables of them."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rich import box
from rich.table import Table

from plait.bench._plan import format_number, format_size

# For each contender (a library or a variant under test), the median seconds of each round.
Times = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Row:
    op: str
    ranks: int
    size_bytes: int
    values: Sequence[float]  # The figure, as each round gave it.
    at_least: float | None = None
    at_most: float | None = None
    round_seconds: Times = field(default_factory=dict)

    @property
    def value(self) -> float | None:
        return statistics.median(self.values) if self.values else None

    @property
    def met(self) -> bool | None:
        """Whether the figure meets its target; None if either is missing."""
        if self.value is None:
            return None
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most


def speed_ups(times: Times, subject: str, peers: Sequence[str]) -> list[float]:
    """Each round's speed-up over the fastest peer that ran. Pairing rounds cancels drift."""
    present = [times[peer] for peer in peers if peer in times]
    if subject not in times or not present:
        return []
    fastest = min(present, key=statistics.median)
    return [theirs / ours for theirs, ours in zip(fastest, times[subject], strict=True)]


def _result_cells(row: Row) -> list[str]:
    figure = "" if row.value is None else format_number(row.value)
    spread = target = ""
    if len(row.values) > 1:
        spread = f"{format_number(min(row.values))} to {format_number(max(row.values))}"
    if row.at_least is not None:
        target = f">= {row.at_least:.3g}"
    elif row.at_most is not None:
        target = f"<= {row.at_most:.3g}"
    outcome = {True: "[green]met", False: "[bold red]MISSED", None: ""}[row.met]
    return [figure, spread, target, outcome]


def make_table(title: str, figure: str, rows: Sequence[Row]) -> Table:
    contenders = list(dict.fromkeys(name for row in rows for name in row.round_seconds))
    table = Table("op", title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for heading in ("ranks", "size", *(f"{name} µs" for name in contenders)):
        table.add_column(heading, justify="right")
    for heading in (figure, "range", "target", ""):
        table.add_column(heading, justify="right")
    for row in rows:
        medians = {name: statistics.median(times) for name, times in row.round_seconds.items()}
        times = [
            format_number(medians[name] * 1e6) if name in medians else "" for name in contenders
        ]
        table.add_row(
            row.op, str(row.ranks), format_size(row.size_bytes), *times, *_result_cells(row)
        )
    return table
