"""Turns the differences between roll calls into events."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from plait._text import counted, name_ranks, say
from plait.torch._elastic.events import ElasticEvent, Kind

_VERBS: dict[Kind, str] = {
    "left": "left",
    "lost": "died or became unreachable",
    "dropped": "took too long, or froze",
}


class ChangeReporter:
    """Compares each roll call with the last one that found all members at one step."""

    def __init__(self, on_change: Callable[[ElasticEvent], object] | None) -> None:
        self._on_change = on_change
        self._members: dict[int, tuple[int, str]] = {}  # Rank and label, by process.
        self._leavers: set[int] = set()

    def expect_leavers(self, ranks: Sequence[int]) -> None:
        self._leavers = set(ranks)

    def forget(self) -> None:
        self._members = {}

    def note_departures(self, records: NDArray[Any], prints: bool) -> None:
        present = set(records["process"].tolist())
        gone = [self._members.pop(process) for process in list(self._members.keys() - present)]
        unplanned: Kind = "dropped" if records["timed_out"].any() else "lost"
        step, size = max(0, int(records["step"].max())), len(self._members)
        for rank, label in sorted(gone):
            kind = "left" if rank in self._leavers else unplanned
            text = f"rank {rank} ({label}) {_VERBS[kind]}; going on with {counted(size, 'rank')}"
            self.report(kind, step, size, [rank], text, prints)

    def note_arrivals(self, records: NDArray[Any], prints: bool) -> None:
        labels = [label.decode(errors="replace") for label in records["label"]]
        processes = records["process"].tolist()
        self._members = {process: (rank, labels[rank]) for rank, process in enumerate(processes)}
        self._leavers = set()
        new = records["is_new"].nonzero()[0].tolist()
        if 0 < len(new) < len(records):
            places = ", ".join(labels[rank] for rank in new)
            size = counted(len(records), "rank")
            text = f"{name_ranks(new)} ({places}) joined; going on with {size}"
            self.report("joined", int(records["step"][0]), len(records), new, text, prints)

    def report(
        self, kind: Kind, step: int, size: int, ranks: Sequence[int], text: str, prints: bool
    ) -> None:
        event = ElasticEvent(kind, step, size, tuple(ranks), f"step {step}: {text}")
        if self._on_change is not None:
            self._on_change(event)
        elif prints:
            say(event.message)
