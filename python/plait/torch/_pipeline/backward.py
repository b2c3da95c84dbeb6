"""Backward passes: whole, or split into the inputs' gradients now and the weights' later.

An autograd node is *upstream* if a gradient must pass through it to reach the stage's inputs. Some
upstream nodes, such as a linear layer's, also have edges that lead only to weights. The first half
runs the upstream nodes without those edges, and keeps the gradient that arrives at each such
*fork*. The second half calls each fork again, for those edges alone.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from plait.torch._pipeline import linear_gradients

Children = dict[Node, list[Node]]

# A private function, which a later PyTorch may lack.
_run_engine = getattr(torch.autograd.graph, "_engine_run_backward", None)
# Reentrant checkpoints refuse a pass that asks for some gradients only, and compiled code refuses
# one that keeps the graph.
_NEED_WHOLE_PASS = frozenset({"CheckpointFunctionBackward", "CompiledFunctionBackward"})


class _Fork(NamedTuple):
    node: Node
    positions: list[int]  # Of its edges that lead only to weights.
    arrived: list[tuple[Any, ...]]  # The node's gradients, once the first half has run.

    def edges(self) -> list[GradientEdge]:
        children: Any = self.node.next_functions
        return [GradientEdge(*children[position]) for position in self.positions]

    def call(self) -> None:
        results = self.node(*self.arrived[0])  # type: ignore[operator]
        if not isinstance(results, tuple):
            results = (results,)
        pairs = zip(self.edges(), (results[i] for i in self.positions), strict=True)
        if found := [(edge, result) for edge, result in pairs if result is not None]:
            # The graph is kept, since forks may share the nodes on the way to a weight.
            backward(*zip(*found, strict=True), retain_graph=True)  # type: ignore[misc]


class WeightGradients:
    """The second half of a backward pass. It keeps the activations until it is dropped."""

    def __init__(self, forks: list[_Fork]) -> None:
        self._forks = forks

    def accumulate(self, after_each: Callable[[], None] = lambda: None) -> None:
        """Adds the weights' gradients to their `.grad`.

        `after_each` follows each fork that autograd has run, before its gradient is dropped.
        """
        forks, self._forks, layers = self._forks, [], []
        for fork in forks:
            node, positions, arrived = fork
            if not arrived or all(gradient is None for gradient in arrived[0]):
                continue
            if layer := linear_gradients.as_linear(node, positions, arrived[0][0]):
                layers.append(layer)
                arrived.clear()
            else:
                self._forks.append(fork)
        linear_gradients.accumulate(layers)
        if not self._forks:
            return
        # A node computes only the results that the running pass asks for. So the forks are called
        # from a hook, in a pass that asks for their edges to weights but itself reaches nothing.
        # Starting a pass at each fork instead would walk the graph once for each, and repeat hooks.
        trigger = torch.zeros((), device="cpu", requires_grad=True)
        trigger.register_hook(lambda _: self._call_forks(after_each))  # type: ignore[no-untyped-call]
        edges = [edge for fork in self._forks for edge in fork.edges()]
        torch.autograd.grad(trigger, [trigger, *edges], allow_unused=True)  # type: ignore[arg-type]

    def _call_forks(self, after_each: Callable[[], None]) -> None:
        while self._forks:
            fork = self._forks.pop()
            fork.call()
            after_each()
            fork.arrived.clear()


def backward(
    outputs: tuple[Any, ...],
    seeds: tuple[Tensor, ...],
    inputs: tuple[GradientEdge, ...] = (),
    retain_graph: bool = False,
) -> None:
    """Skips the checks of torch.autograd.backward(), which take as long as a small layer."""
    if _run_engine is None or torch.overrides.has_torch_function(outputs):
        torch.autograd.backward(outputs, seeds, retain_graph, inputs=inputs or None)
    else:
        _run_engine(
            outputs,
            seeds,
            retain_graph,
            False,
            inputs,
            allow_unreachable=True,
            accumulate_grad=True,
        )


def backward_to_inputs(
    outputs: tuple[Tensor, ...], seeds: tuple[Tensor, ...], inputs: Sequence[Tensor]
) -> WeightGradients | None:
    """Fills the `.grad` of `inputs`, and returns what remains to be done.

    A weight whose gradient cannot be put off gets it now. If all do, the result is None.
    """
    roots = [output.grad_fn or get_gradient_edge(output).node for output in outputs]
    children = graph_below(roots) if inputs else {}
    own = {id(each) for each in inputs}
    targets = {node for node in _leaves(children) if id(getattr(node, "variable", None)) in own}
    forks = []
    if targets and not any(type(node).__name__ in _NEED_WHOLE_PASS for node in children):
        forks = _find_forks(children, roots, targets)
    if not forks:
        backward(outputs, seeds)
        return None
    for fork in forks:
        fork.node.register_prehook(fork.arrived.append)
    backward(outputs, seeds, tuple(GradientEdge(node, 0) for node in targets), retain_graph=True)
    return WeightGradients(forks)


def graph_below(roots: Iterable[Node]) -> Children:
    """Each node comes after its children."""
    graph: Children = {}
    pending: list[tuple[Node, list[Node] | None]] = [(root, None) for root in roots]
    while pending:
        node, below = pending.pop()
        if below is not None:
            graph[node] = below
        elif node not in graph:
            below = [child for child, _ in node.next_functions if child is not None]
            pending.append((node, below))
            pending += [(child, None) for child in below]
    return graph


def _leaves(children: Children) -> list[Node]:
    return [node for node, below in children.items() if not below]


def _find_forks(children: Children, roots: list[Node], targets: set[Node]) -> list[_Fork]:
    """Adds to `targets` the weights whose gradients must be computed with the inputs'."""
    while True:
        upstream = set(targets)
        forks = []
        for node, below in children.items():
            if not upstream.isdisjoint(below):
                upstream.add(node)
                if not upstream.issuperset(below):
                    forks.append(node)
        single_use = [
            child for node in forks if not _can_run_twice(node) for child in children[node]
        ]
        # A node on the way to a weight runs once for each fork above it.
        single_use += [
            node for node in children if node not in upstream and not _can_run_twice(node)
        ]
        if not (early := [node for node in (*roots, *single_use) if node not in upstream]):
            return [_Fork(node, _edges_that_leave(node, upstream), []) for node in forks]
        targets.update(_leaves(graph_below(early)))


def _edges_that_leave(node: Node, upstream: set[Node]) -> list[int]:
    return [
        position
        for position, (child, _) in enumerate(node.next_functions)
        if child is not None and child not in upstream
    ]


def _can_run_twice(node: Node) -> bool:
    """Only the nodes of PyTorch's own operators do each half's work alone, with no side effect.

    A saved tensor with hooks would be recomputed or fetched again, if its hooks allow that at all.
    """
    if isinstance(node, BackwardCFunction) or type(node).__name__ in ("CppFunction", "CopySlices"):
        return False
    return not any(each.unpack_hook for each in saved_tensors(node))


def saved_tensors(node: Node) -> Iterator[Any]:
    """The node's SavedTensor objects. Reading them unpacks nothing."""
    for name in _saved_attributes(type(node)):
        saved = getattr(node, name)
        yield from saved if isinstance(saved, tuple) else (saved,)


@functools.cache
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
