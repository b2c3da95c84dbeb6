"""Runs a graph's steps. The native runner schedules the nodes, and calls back here to fire one."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from plait import _core
from plait._checks import as_integer
from plait._context import init
from plait._errors import ArgumentError, Error
from plait.pipeline._graph import Firing, Function, Graph, Node


class NodeError(Error):
    """A node's function raised. The step has ended on every rank, and the next can run.

    On the node's own rank, `__cause__` is what it raised.

    Attributes:
        node: The node's name.
        ranks: The node's rank, in the world.
    """

    __module__ = "plait.pipeline"

    def __init__(self, message: str, ranks: Iterable[int] = (), node: str = "") -> None:
        super().__init__(message, ranks)
        self.node = node


class _Actor:
    """A node of this rank. During a step only the node's own thread uses it."""

    def __init__(self, node: Node, function: Function) -> None:
        self.name = node.name
        self.kind = node._kind
        self.function = function
        self.inputs = 0
        self.selects: list[Hashable] = []  # Of each output.
        self.results: list[Any] = []

    def fire(self, firing: Firing, values: list[Any]) -> tuple[bool, list[Any]]:
        """Returns whether to leave the loop, and a value for each output."""
        if self.kind == "amplifier":
            count = len(values) // self.inputs
            values = [values[start : start + count] for start in range(0, len(values), count)]
        leaves, result = False, self.function(firing, *values)
        if self.kind == "loop":
            leaves, result = bool(result), values[0]
        elif self.kind == "sink":
            self.results.append(result)
        return leaves, [result if select is None else result[select] for select in self.selects]


class Runner:
    """Runs a graph on the members of a group, who all construct it and all make the same steps.

    Args:
        graph: Checked here. Later changes to it have no effect.
        group: By default the world of plait.init().
        fixed_order: Each thread keeps to the order that priorities give when all firings take
            equally long, whatever they really take. For functions that draw random numbers or
            call collectives. Not for graphs with loops.

    Raises:
        ArgumentError: The graph is unsound.
        MismatchError: The ranks' graphs differ.
    """

    def __init__(
        self, graph: Graph, group: _core.Group | None = None, *, fixed_order: bool = False
    ) -> None:
        if not isinstance(graph, Graph):
            raise ArgumentError(f"plait: graph must be a Graph, not {type(graph).__name__}")
        group = init().world if group is None else group
        if not isinstance(group, _core.Group):
            raise ArgumentError(f"plait: group must be a plait.Group, not {type(group).__name__}")
        own = [node for node in graph._nodes if node.rank == group.rank]
        self._actors = {n._index: _Actor(n, n._function) for n in own if n._function is not None}
        self._sinks = [actor for actor in self._actors.values() if actor.kind == "sink"]
        self._raised: dict[str, BaseException] = {}

        native = _core.PipelineGraph()
        for node in graph._nodes:
            node._add_to(native, runs_here=node._index in self._actors)
        for edge in graph._edges:
            edge.add_to(native)
            if producer := self._actors.get(edge.producer._index):
                producer.selects.append(edge.select)
            if consumer := self._actors.get(edge.consumer._index):
                consumer.inputs += 1
        self._native = _core.PipelineRunner.open(native, group, bool(fixed_order))

    def step(
        self, microbatches: int | None = None, *, timeout: float | None = None
    ) -> dict[str, list[Any]]:
        """Runs one step to its end on all ranks.

        Args:
            microbatches: Ranks with a source must give it, and the others may.
            timeout: Seconds for the whole step. By default the group's timeout.

        Returns:
            For each sink of this rank, by name, what its function returned at each firing.

        Raises:
            NodeError, ArgumentError, MismatchError: On every rank. The next step can run.
            PeerError, TimeoutError, CancelledError: Every later step raises it too.
        """
        if microbatches is not None:
            microbatches = as_integer("microbatches", microbatches, 64)
        try:
            failure = self._native.step(self._fire, self._describe, microbatches, timeout)
        finally:
            raised, self._raised = self._raised, {}
            results = {sink.name: sink.results for sink in self._sinks}
            for sink in self._sinks:
                sink.results = []
        if failure is None:
            return results
        error, node = failure
        try:
            for interrupt in (each for each in raised.values() if not isinstance(each, Exception)):
                raise interrupt
            raise NodeError(str(error), error.ranks, node) from raised.get(node)
        finally:
            raised.clear()  # Or this frame and the tracebacks would keep each other alive.

    def close(self) -> None:
        """Leaves the other ranks, and cancels a step that runs. Dropping the runner does too."""
        self._native.close()

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fire(
        self, node: int, step: int, microbatch: int, count: int, iteration: int, values: list[Any]
    ) -> tuple[bool, list[Any]]:
        return self._actors[node].fire(Firing(step, microbatch, count, iteration), values)

    def _describe(self, node: int, error: BaseException) -> bytes:
        self._raised.setdefault(self._actors[node].name, error)
        text = type(error).__name__
        try:
            text += f": {error}" if str(error) else ""
        except Exception:
            text += " that cannot be printed"
        return text.replace("\0", " ").encode(errors="backslashreplace")
