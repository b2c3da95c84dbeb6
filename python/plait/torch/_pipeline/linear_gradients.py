"""Adds a linear layer's weight gradient straight into `.grad`, within the matrix product.

Autograd would write the product to a temporary of the weight's size, and then add that. Saving
this pays for what splitting a backward pass costs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    rows: Tensor  # The layer's input.
    gradient: Tensor  # Of its output.


def as_linear(node: Any, positions: list[int], gradient: Tensor) -> Linear | None:
    """None unless the node is a plain linear layer's, with its parameters at `positions`."""
    kind = type(node).__name__
    if kind == "MmBackward0" and positions == [1]:
        rows = node._saved_self
    elif kind == "AddmmBackward0" and positions in ([2], [0, 2]):
        rows = node._saved_mat1
        if node._saved_alpha != 1 or node._saved_beta != 1:
            return None
    else:
        return None
    children = [child for child, _ in node.next_functions]
    if type(children[-1]).__name__ != "TBackward0" or not (_is_plain(rows) and _is_plain(gradient)):
        return None
    if (weight := _plain_parameter(children[-1].next_functions[0][0], 2)) is None:
        return None
    if positions[0] != 0:
        return Linear(weight, None, rows, gradient)
    bias = _plain_parameter(children[0], 1)
    is_broadcast = bias is None or bias.shape[0] != weight.shape[0]
    return None if is_broadcast else Linear(weight, bias, rows, gradient)


@torch.no_grad()
def accumulate(layers: list[Linear]) -> None:
    """Each product empties the caches, so as little Python as possible runs between two."""
    for _, bias, _, gradient in layers:
        if bias is not None:
            summed = gradient.sum(0)
            bias.grad = summed if bias.grad is None else bias.grad.add_(summed)
    for weight, columns, rows in [(each.weight, each.gradient.t(), each.rows) for each in layers]:
        if (total := weight.grad) is None:
            weight.grad = columns.mm(rows)
        else:
            total.addmm_(columns, rows)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_complex()


def _plain_parameter(node: Any, dimensions: int) -> Tensor | None:
    """The parameter that `node` accumulates into, unless it needs autograd for its hooks."""
    found = getattr(node, "variable", None)
    if type(found) is not nn.Parameter or found.dim() != dimensions or not found.is_contiguous():
        return None
    if found._backward_hooks or found._post_accumulate_grad_hooks or not found.requires_grad:
        return None
    gradient = found.grad
    if gradient is not None and (gradient.is_sparse or gradient.dtype != found.dtype):
        return None
    return found if getattr(found, "grad_dtype", found.dtype) == found.dtype else None
