"""Turns a schedule into graphs of actors, with a node for each kind of pass of each stage.

An edge from a stage's forward node to its backward node carries the activations, so that edge's
buffer is how many micro-batches the stage may have in flight. It bounds the edges between stages
too, which therefore need no credits of their own.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.pipeline import Graph, Node
from plait.torch._pipeline.schedules import Schedule
from plait.torch._pipeline.stage import FIRST_SKIP, NOTHING, OUTPUT, SAVED, WEIGHT_GRADIENTS

# This rank's stages by number, each with a method for each kind of pass.
Stages = Mapping[int, object]


@dataclass(frozen=True)
class Layout:
    ranks: int
    stages: int
    schedule: Schedule
    skips: Sequence[tuple[int, int]] = ()

    def rank_of(self, stage: int) -> int:
        return self.schedule.rank_of(stage, self.ranks)

    def stages_of(self, rank: int) -> list[int]:
        return self.schedule.stages_of(rank, self.ranks, self.stages)

    def max_in_flight(self, stage: int) -> int | None:
        return self.schedule.max_in_flight(stage, self.ranks, self.stages)


class Pass(NamedTuple):
    kind: str  # "forward", "backward" or "weights".
    stage: int
    microbatch: int


def _add_nodes(graph: Graph, kind: str, layout: Layout, own: Stages) -> list[Node]:
    def add(stage: int) -> Node:
        make = graph.compute
        if kind == "forward":
            make = graph.compute if stage else graph.source
        elif kind == "weights" or not (stage or layout.schedule.splits_backward):
            make = graph.sink
        return make(
            f"stage {stage} {kind}",
            getattr(own[stage], kind) if stage in own else None,
            rank=layout.rank_of(stage),
            priority=layout.schedule.priority(kind, stage, layout.ranks, layout.stages),
        )

    return [add(stage) for stage in range(layout.stages)]


def _edges(layout: Layout) -> list[tuple[int, int, int, int]]:
    """For each edge: its two stages, and its index in their forward and backward results."""
    edges = [(stage, stage + 1, OUTPUT, 0) for stage in range(layout.stages - 1)]
    for index, (start, end) in enumerate(layout.skips):
        earlier = layout.skips[:index]
        leaving = FIRST_SKIP + sum(other == start for other, _ in earlier)
        edges.append((start, end, leaving, 1 + sum(other == end for _, other in earlier)))
    return edges


def training_graph(layout: Layout, own: Stages) -> Graph:
    graph = Graph()
    forward = _add_nodes(graph, "forward", layout, own)
    backward = _add_nodes(graph, "backward", layout, own)
    for stage in range(layout.stages):
        graph.connect(
            forward[stage], backward[stage], buffer=layout.max_in_flight(stage), select=SAVED
        )
    for start, end, leaving, arriving in _edges(layout):
        graph.connect(forward[start], forward[end], buffer=None, select=leaving)
        graph.connect(backward[end], backward[start], buffer=None, select=arriving)
    if layout.schedule.splits_backward:
        for stage, weights in enumerate(_add_nodes(graph, "weights", layout, own)):
            held = layout.schedule.max_held(stage, layout.ranks, layout.stages)
            graph.connect(backward[stage], weights, buffer=None, select=WEIGHT_GRADIENTS)
            graph.connect(forward[stage], weights, buffer=held, select=NOTHING)
    return graph


def streaming_graph(layout: Layout, own: Stages) -> Graph:
    """Forward only. An edge holds a micro-batch for each stage that it spans, and two more."""
    graph = Graph()
    forward = _add_nodes(graph, "forward", layout, own)
    for start, end, leaving, _ in _edges(layout):
        graph.connect(forward[start], forward[end], buffer=end - start + 2, select=leaving)
    first = max(node._priority for node in forward) + 1
    done = graph.sink("done", lambda *_: None, rank=forward[-1].rank, priority=first)
    graph.connect(forward[-1], done, buffer=1)
    return graph


def planned_order(layout: Layout, microbatches: int) -> list[list[Pass]]:
    """Each rank's passes in a training step, in the order in which it does them."""
    orders: list[list[Pass]] = [[] for _ in range(layout.ranks)]
    fired: Counter[Node] = Counter()
    for node in training_graph(layout, {}).firing_order(microbatches):
        _, stage, kind = node.name.split()
        orders[node.rank].append(Pass(kind, int(stage), fired[node]))
        fired[node] += 1
    return orders
