"""The schedules, each as buffer sizes and priorities on one kind of graph.

Stage `s` lives on rank `s % ranks`. An edge from its forward node to its backward node carries the
activations, so that edge's buffer is how many micro-batches the stage may hold. It bounds the edges
between stages too, which therefore need no credits of their own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from plait.pipeline import Graph, Node
from plait.torch._pipeline.stage import FIRST_SKIP, OUTPUT, SAVED, Stage

SCHEDULES = ("1f1b", "gpipe", "interleaved")


@dataclass(frozen=True)
class Layout:
    ranks: int
    stages: int
    schedule: str
    skips: Sequence[tuple[int, int]]

    def max_in_flight(self, stage: int) -> int | None:
        """How many micro-batches' activations the stage may hold; None is all.

        One for each stage up to the last keeps them all busy. With several stages a rank, twice
        the ranks does nearly as well.
        """
        return None if self.schedule == "gpipe" else min(self.stages - stage, 2 * self.ranks)


def _forward_nodes(graph: Graph, layout: Layout, own: Mapping[int, Stage]) -> list[Node]:
    """Forward passes come before backward ones, and later stages before earlier ones."""
    return [
        (graph.compute if stage else graph.source)(
            f"stage {stage} forward",
            own[stage].forward if stage in own else None,
            rank=stage % layout.ranks,
            priority=layout.stages + stage,
        )
        for stage in range(layout.stages)
    ]


def _edges(layout: Layout) -> list[tuple[int, int, int, int]]:
    """For each edge: its two stages, and its index in their forward and backward results."""
    edges = [(stage, stage + 1, OUTPUT, 0) for stage in range(layout.stages - 1)]
    for index, (start, end) in enumerate(layout.skips):
        earlier = layout.skips[:index]
        leaving = FIRST_SKIP + sum(other == start for other, _ in earlier)
        edges.append((start, end, leaving, 1 + sum(other == end for _, other in earlier)))
    return edges


def training_graph(layout: Layout, own: Mapping[int, Stage]) -> Graph:
    graph = Graph()
    forward = _forward_nodes(graph, layout, own)
    backward = [
        (graph.compute if stage else graph.sink)(
            f"stage {stage} backward",
            own[stage].backward if stage in own else None,
            rank=stage % layout.ranks,
            priority=stage,
        )
        for stage in range(layout.stages)
    ]
    for stage in range(layout.stages):
        graph.connect(
            forward[stage], backward[stage], buffer=layout.max_in_flight(stage), select=SAVED
        )
    for start, end, leaving, arriving in _edges(layout):
        graph.connect(forward[start], forward[end], buffer=None, select=leaving)
        graph.connect(backward[end], backward[start], buffer=None, select=arriving)
    return graph


def streaming_graph(layout: Layout, own: Mapping[int, Stage]) -> Graph:
    """Forward only. An edge holds a micro-batch for each stage that it spans, and two more."""
    graph = Graph()
    forward = _forward_nodes(graph, layout, own)
    for start, end, leaving, _ in _edges(layout):
        graph.connect(forward[start], forward[end], buffer=end - start + 2, select=leaving)
    done = graph.sink("done", lambda *_: None, rank=forward[-1].rank, priority=2 * layout.stages)
    graph.connect(forward[-1], done, buffer=1)
    return graph
