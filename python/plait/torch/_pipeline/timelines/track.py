"""The passes of a step along an axis of time, and the plan's: as early as their inputs allow."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from plait.torch._pipeline.graphs import Layout, Pass

# The passes of later micro-batches count in the totals, but are not listed.
KEPT_MICROBATCHES = 256


class Span(NamedTuple):
    kind: str
    stage: int
    microbatch: int
    start: float
    end: float


@dataclass(frozen=True)
class Track:
    """A step, planned or measured. Its time starts with its first pass.

    Attributes:
        duration: When its last pass ends.
        idle: For each rank, the share of the duration that it spends outside passes.
        passes: For each rank, in order, those of the first 256 micro-batches.
    """

    duration: float
    idle: list[float]
    passes: list[list[Span]] = field(repr=False)


def make_track(duration: float, busy: Sequence[float], passes: list[list[Span]]) -> Track:
    idle = [max(1 - each / duration, 0.0) if duration else 0.0 for each in busy]
    return Track(duration, idle, passes)


def sender_of(kind: str, stage: int, stages: int) -> int | None:
    """The stage whose pass of the same kind and micro-batch must come before this one.

    A skip adds nothing: the stages that it spans have run by then.
    """
    if kind == "forward":
        return stage - 1 if stage else None
    return stage + 1 if kind == "backward" and stage + 1 < stages else None


def lay_out(
    layout: Layout, orders: list[list[Pass]], costs: Sequence[Mapping[str, float]]
) -> Track:
    """Takes each rank's order, and what each kind of pass costs in each stage."""
    # When the passes ended whose results have not been used yet, by kind and stage.
    ends = {(kind, stage): deque[float]() for stage, own in enumerate(costs) for kind in own}
    inputs = {
        (kind, stage): ends[kind, sender]
        for kind, stage in ends
        if (sender := sender_of(kind, stage, layout.stages)) is not None
    }
    waiting = [deque(order) for order in orders]
    now, busy = [0.0] * layout.ranks, [0.0] * layout.ranks
    passes: list[list[Span]] = [[] for _ in orders]
    while any(waiting):
        for rank, order in enumerate(waiting):
            while order:
                kind, stage, microbatch = order[0]
                arrived = inputs.get((kind, stage))
                if arrived is not None and not arrived:
                    break
                order.popleft()
                start = max(now[rank], arrived.popleft()) if arrived else now[rank]
                cost = costs[stage][kind]
                now[rank] = start + cost
                busy[rank] += cost
                ends[kind, stage].append(now[rank])
                if microbatch < KEPT_MICROBATCHES:
                    passes[rank].append(Span(kind, stage, microbatch, start, now[rank]))
    return make_track(max(now), busy, passes)


def most_held(orders: list[list[Pass]], splits: Sequence[bool]) -> list[int]:
    """How many micro-batches' activations each stage holds at most.

    The weights pass frees them in a stage that splits its backward pass.
    """
    held, most = [0] * len(splits), [0] * len(splits)
    for order in orders:
        for kind, stage, _ in order:
            if kind == "forward":
                held[stage] += 1
                most[stage] = max(most[stage], held[stage])
            elif (kind == "weights") == splits[stage]:
                held[stage] -= 1
    return most
