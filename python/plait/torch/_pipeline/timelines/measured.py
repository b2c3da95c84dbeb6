"""Makes a Timeline of the records of all stages, whose ranks' clocks may differ."""

import math
from typing import TypedDict

from plait.torch._pipeline.graphs import Layout, planned_order
from plait.torch._pipeline.timelines.timeline import Timeline
from plait.torch._pipeline.timelines.track import (
    Span,
    Track,
    lay_out,
    make_track,
    most_held,
    sender_of,
)


class PassRecord(TypedDict):
    times: list[float]  # Starts and ends in turn, of the first micro-batches.
    seconds: float  # Of all micro-batches together.
    end: float  # Of the last micro-batch.


class StageRecord(TypedDict):
    stage: int
    microbatches: int
    passes: dict[str, PassRecord]  # By kind.
    splits: bool  # Its weights passes had work to do.
    bytes: int  # The activations of its largest micro-batch.
    on_gpu: bool


def measure(
    layout: Layout, records: list[StageRecord], ranks: list[int], replica: int | None
) -> Timeline:
    count = records[0]["microbatches"]
    orders = planned_order(layout, count)
    means = [
        {kind: each["seconds"] / max(count, 1) for kind, each in record["passes"].items()}
        for record in records
    ]
    planned = lay_out(layout, orders, means)
    held = most_held(orders, [record["splits"] for record in records])
    return Timeline(
        schedule=layout.schedule.name,
        microbatches=count,
        ranks=ranks,
        stages=[layout.stages_of(rank) for rank in range(layout.ranks)],
        planned=planned,
        held=held,
        measured=_track(layout, records) if count else planned,
        peak_bytes=[most * record["bytes"] for most, record in zip(held, records, strict=True)],
        replica=replica,
        on_gpu=any(record["on_gpu"] for record in records),
    )


def _track(layout: Layout, records: list[StageRecord]) -> Track:
    offsets = _clock_offsets(layout, records)
    origin = records[0]["passes"]["forward"]["times"][0] + offsets[layout.rank_of(0)]
    duration, busy = 0.0, [0.0] * layout.ranks
    passes: list[list[Span]] = [[] for _ in busy]
    for stage, record in enumerate(records):
        rank = layout.rank_of(stage)
        shift = offsets[rank] - origin
        for kind, each in record["passes"].items():
            times = [time + shift for time in each["times"]]
            for microbatch, (start, end) in enumerate(zip(times[::2], times[1::2], strict=True)):
                passes[rank].append(Span(kind, stage, microbatch, start, end))
            busy[rank] += each["seconds"]
            duration = max(duration, each["end"] + shift)
    for row in passes:
        row.sort(key=lambda span: (span.start, span.end))
    return make_track(duration, busy, passes)


def _clock_offsets(layout: Layout, records: list[StageRecord]) -> dict[int, float]:
    """What to add to each rank's clock, so that no pass starts before its input was made.

    Messages to a rank bound its offset from below, and those from it bound it from above. Ranks of
    one host share a clock, so an earlier rank's offset is taken if it fits. Otherwise the fastest
    message in each direction is taken to have been equally fast.
    """
    gaps = _shortest_gaps(layout, records)
    offsets = {layout.rank_of(0): 0.0}
    for rank in map(layout.rank_of, range(layout.stages)):
        if rank not in offsets:
            known = offsets.items()
            low = max(offset - gaps.get((other, rank), math.inf) for other, offset in known)
            high = min(offset + gaps.get((rank, other), math.inf) for other, offset in known)
            fitting = (each for each in reversed(offsets.values()) if low <= each <= high)
            offsets[rank] = next(fitting, (low + high) / 2)
    return offsets


def _shortest_gaps(layout: Layout, records: list[StageRecord]) -> dict[tuple[int, int], float]:
    """From a pass's end to the start of the one that takes its result, by their two ranks."""
    gaps: dict[tuple[int, int], float] = {}
    for stage, record in enumerate(records):
        for kind, each in record["passes"].items():
            if (sender := sender_of(kind, stage, layout.stages)) is not None:
                sent = records[sender]["passes"][kind]["times"][1::2]
                gap = min(start - end for start, end in zip(each["times"][::2], sent, strict=True))
                pair = layout.rank_of(sender), layout.rank_of(stage)
                gaps[pair] = min(gap, gaps.get(pair, math.inf))
    return gaps
