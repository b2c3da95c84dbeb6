"""Sends the gradients of table lookups once the whole backward pass has succeeded."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from plait._errors import ArgumentError
from plait.ps import Table
from plait.ps._waiting import LookupGradients
from plait.torch._placeholder import Placeholder

_queue_callback = torch.autograd.Variable._execution_engine.queue_callback
_OUTER = "plait.outer_pass"  # A key in the metadata of an autograd node.


class PassEnd:
    """Holds gradients until the running backward pass ends. A pass that fails drops them."""

    def __init__(self) -> None:
        self.gradients: list[LookupGradients] = []
        self.has_ended = False
        # The second callback follows all that the pass has queued, such as DDP's, which may fail.
        _queue_callback(lambda: _queue_callback(self._end))

    def _end(self) -> None:
        self.has_ended = True
        gradients, self.gradients = self.gradients, []
        node = torch._C._current_autograd_node()  # There is one if another pass runs this pass.
        outer = None if node is None else node.metadata.get(_OUTER)  # type: ignore[attr-defined]
        if outer is not None and not outer.has_ended:
            outer.gradients += gradients
            return
        for each in gradients:
            each.send()


def recomputing_pass() -> PassEnd | None:
    """In a forward call: the backward pass that makes the call, as checkpointing does."""
    if torch._C._current_graph_task_id() < 0:
        return None
    end = PassEnd()
    if (node := torch._C._current_autograd_node()) is not None:
        node.metadata[_OUTER] = end  # type: ignore[index]
    return end


class Lookup:
    """What the backward pass needs of one forward call.

    A recomputed call neither stores nor counts its keys. With non-reentrant checkpointing the first
    call has done so, and the recomputed graph never runs. With the reentrant kind the first call
    was under no_grad() and the recomputed graph does run, so backward() counts the keys then.
    """

    __slots__ = ("_outer", "_placeholder", "_tables")

    def __init__(
        self, placeholder: Tensor, tables: Collection[Table], outer: PassEnd | None
    ) -> None:
        """`tables` are those to train. `outer` is the result of recomputing_pass()."""
        self._placeholder = placeholder
        self._tables = tables
        self._outer = outer

    def backward(
        self, node: Any, prepare: Callable[[], Any], count: Callable[[], Any]
    ) -> Tensor | None:
        """Returns the gradient of the placeholder, which is the first input of `node`."""
        placeholder, outer = self._placeholder, self._outer
        if not (self._tables and placeholder.requires_grad):
            return None
        if _accumulates(node.next_functions[0][0]):
            if outer is not None:
                count()
            try:
                gradients = LookupGradients(self._tables, prepare())
            except ArgumentError as error:
                if not isinstance(placeholder, Placeholder) or placeholder.owner() is None:
                    raise
                # GradScaler may expect gradients that are not finite.
                gradients = LookupGradients(self._tables, error=str(error))
            (PassEnd() if outer is None or outer.has_ended else outer).gradients.append(gradients)
            if not placeholder._backward_hooks:
                return None  # Only a hook would see it.
        return torch.empty_like(placeholder)


def _accumulates(leaf_node: Any) -> bool:
    """False in torch.autograd.grad(), and if the `inputs` of backward() leave the leaf out."""
    try:
        return torch._C._will_engine_execute_node(leaf_node)
    except RuntimeError:  # Its answer for a leaf whose gradient torch.autograd.grad() returns.
        return False
