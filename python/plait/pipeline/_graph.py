"""The nodes and edges of a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from plait import _core
from plait._checks import as_integer, is_text
from plait._errors import ArgumentError

Function = Callable[..., Any]


class Firing(NamedTuple):
    """The first argument of a node's function.

    Attributes:
        step: Counts the runner's steps, from 0.
        microbatch: From 0 in each step. Behind an amplifier it counts the groups.
        microbatches: How many there are of those in this step.
        iteration: At a loop and in its body, how often this micro-batch has been round.
    """

    step: int
    microbatch: int
    microbatches: int
    iteration: int


@dataclass(frozen=True, eq=False)
class Node:
    """What Graph's methods return, for connect()."""

    name: str
    rank: int
    _index: int = field(repr=False)
    _kind: str = field(repr=False)
    _every: int | None = field(repr=False)
    _thread: int = field(repr=False)
    _priority: int = field(repr=False)
    _function: Function | None = field(repr=False)

    def _add_to(self, native: _core.PipelineGraph, *, runs_here: bool = False) -> None:
        place = (self.rank, self._thread, self._priority)
        native.add(self._kind, self.name, self._every, *place, runs_here)


class Edge(NamedTuple):
    producer: Node
    consumer: Node
    buffer: int | None
    select: Hashable

    def add_to(self, native: _core.PipelineGraph) -> None:
        native.connect(self.producer._index, self.consumer._index, self.buffer)


class Graph:
    """Nodes on ranks and threads, and buffered edges between them. Every rank builds the same.

    A node fires when each input has a message and each output has room. Its function gets a
    Firing and one value for each input, in the order of connect(). What it returns goes to each
    output: as the same object within a rank, and as a copy to another rank. Copies may hold NumPy
    arrays, torch tensors, numbers, strings, bytes and None, in tuples, lists and dicts.

    All kinds of node take:
        name: Unique in the graph.
        function: May be None on the ranks that do not hold the node.
        rank: In the runner's group.
        thread: 0 is the thread that calls step(). A thread runs one function at a time.
        priority: Of a thread's nodes that can fire, the highest does; of equals, the last added.
    """

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._edges: list[Edge] = []
        self._native = _core.PipelineGraph()

    def source(
        self,
        name: str,
        function: Function | None,
        *,
        rank: int = 0,
        thread: int = 0,
        priority: int = 0,
    ) -> Node:
        """Has no inputs, and fires once for each micro-batch of each step."""
        return self._add("source", name, function, 1, rank, thread, priority)

    def compute(
        self,
        name: str,
        function: Function | None,
        *,
        rank: int = 0,
        thread: int = 0,
        priority: int = 0,
    ) -> Node:
        """Fires once for each message of its inputs."""
        return self._add("compute", name, function, 1, rank, thread, priority)

    def amplifier(
        self,
        name: str,
        function: Function | None,
        *,
        every: int | None,
        rank: int = 0,
        thread: int = 0,
        priority: int = 0,
    ) -> Node:
        """Fires once for `every` messages, and once for those left at the step's end.

        With None it fires once a step. `function` gets a list of values for each input.
        """
        every = None if every is None else as_integer("every", every, 64)
        return self._add("amplifier", name, function, every, rank, thread, priority)

    def loop(
        self,
        name: str,
        until: Function | None,
        *,
        rank: int = 0,
        thread: int = 0,
        priority: int = 0,
    ) -> Node:
        """Sends each value round its body until `until(firing, value)` holds, and then on.

        The body is the nodes on the way from the loop back to it. The buffer of the edge back
        bounds how many micro-batches are in the body at once. They leave in order.
        """
        return self._add("loop", name, until, 1, rank, thread, priority)

    def sink(
        self,
        name: str,
        function: Function | None,
        *,
        rank: int = 0,
        thread: int = 0,
        priority: int = 0,
    ) -> Node:
        """Has no outputs. Runner.step() returns what `function` returned."""
        return self._add("sink", name, function, 1, rank, thread, priority)

    def connect(
        self, producer: Node, consumer: Node, *, buffer: int | None = 2, select: Hashable = None
    ) -> None:
        """Adds an edge.

        Args:
            buffer: How many messages may exist on it, counting those being made and being
                consumed. None is as many as the step has.
            select: The edge carries `result[select]` rather than the producer's whole result.
        """
        for end in (producer, consumer):
            if not isinstance(end, Node) or self._nodes[end._index : end._index + 1] != [end]:
                raise ArgumentError(f"plait: the edge dangles: {end!r} is no node of this graph")
        buffer = None if buffer is None else as_integer("buffer", buffer, 64)
        edge = Edge(producer, consumer, buffer, select)
        edge.add_to(self._native)
        self._edges.append(edge)

    def check(self) -> None:
        """Raises ArgumentError for a dangling edge, unequal rates or buffers that must deadlock.

        Runner does this too.
        """
        self._native.check()

    def firing_order(self, microbatches: int) -> list[Node]:
        """The firings of a step under Runner's `fixed_order`: one thread's, then the next's."""
        order = self._native.firing_order(as_integer("microbatches", microbatches, 64))
        return [self._nodes[index] for index in order]

    def to_graphviz(self) -> str:
        """The graph in the DOT language, with a box for each rank and buffers on the edges."""
        return self._native.to_graphviz()

    def _add(
        self,
        kind: str,
        name: str,
        function: Function | None,
        every: int | None,
        rank: int,
        thread: int,
        priority: int,
    ) -> Node:
        if not is_text(name):
            raise ArgumentError(f"plait: a node's name must be a string of Unicode, not {name!r}")
        if function is not None and not callable(function):
            raise ArgumentError(f"plait: node {name!r} needs a function, not {function!r}")
        rank, thread = as_integer("rank", rank), as_integer("thread", thread)
        priority = as_integer("priority", priority)
        node = Node(name, rank, len(self._nodes), kind, every, thread, priority, function)
        node._add_to(self._native)
        self._nodes.append(node)
        return node
